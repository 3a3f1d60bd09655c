import os
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests.storage.stores import clock, s3_front, s3_server, store  # noqa: F401 - fixtures

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, gloo's threads spin on locks whose holders they have just preempted.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True)
def private_environment(tmp_path_factory, monkeypatch):
    """No test sees the user's cache, another test's seed, or a cloud's metadata service."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    # Azure's default credential then reads its variables, and does not go on to a managed identity.
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def eager_workers(monkeypatch):
    """Has num_workers="auto" fork at its third task, however cheap the work is. Set `count` for how many."""
    from lightning_shards.workers import auto, pace

    eager = SimpleNamespace(count=3)
    monkeypatch.setattr(auto, "_PERIOD", 0.0)
    monkeypatch.setattr(auto, "_LEAST_LOST", 0.0)
    monkeypatch.setattr(auto.Auto, "_review_crew", lambda *_: None)
    monkeypatch.setattr(pace, "most_workers", lambda *_: eager.count)
    monkeypatch.setattr(pace, "workers_needed", lambda *_: eager.count)
    monkeypatch.setattr(pace, "gain", lambda *_: 1.0)
    return eager
