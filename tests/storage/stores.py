"""Fixtures that put the same files on a disk, a web server, a cloud store's stand-in or in memory."""

import json
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import fsspec
import pytest

from lightning_shards.finding.discovery import find_files
from lightning_shards.storage.remote import client, waiting
from tests.storage.cloud_servers import AzureServer, GcsServer, HubServer
from tests.storage.http_server import HttpServer


def jsonl(count, width=50):
    """Records, and their bytes."""
    records = [{"id": number, "text": "x" * (number % width)} for number in range(count)]
    return records, "".join(json.dumps(record) + "\n" for record in records).encode()


@dataclass
class Store:
    url: str
    write: Any
    options: dict | None = None
    server: HttpServer | None = None
    """Sees every request, and can spoil its reply."""

    def put(self, name, data):
        self.write(name, data)
        return f"{self.url}/{name}"

    def file(self, name, data):
        """The listed object, with the listing's requests forgotten."""
        (file,) = find_files([self.put(name, data)], (), self.options)
        if self.server:
            self.server.requests.clear()
        return file


class Clock:
    """Only pauses between attempts move it, and they take no time."""

    def __init__(self):
        self.now, self.pauses = 0.0, []
        self.on_pause = lambda: None

    def pause(self, seconds, quit):
        self.pauses.append(seconds)
        self.now += seconds + 1e-9  # As a real one, it moves on however short the pause.
        self.on_pause()
        return True


@pytest.fixture
def clock(store, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(waiting, "now", lambda: clock.now)
    monkeypatch.setattr(waiting, "pause", clock.pause)
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.25)
    return clock


@pytest.fixture(scope="session")
def s3_server():
    from tests.storage.s3_server import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    """A web server, unless `on` names other kinds."""
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.0005)
    monkeypatch.setattr(client, "_answered", set())
    monkeypatch.setattr(client, "_warned_at", {})
    kind, root = getattr(request, "param", "http"), tmp_path / "store"
    root.mkdir()

    def write(name, data):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)

    with ExitStack() as stack:
        if kind == "s3":
            from tests.storage.s3_server import options_for

            s3, front = request.getfixturevalue("s3_server"), request.getfixturevalue("s3_front")
            url = s3.bucket({})
            front.faults.clear()
            front.requests.clear()
            front.fault_for = lambda request: None
            yield Store(url, lambda name, data: s3.put(f"{url}/{name}", data), options_for(front.url), front)
        elif kind in ("gs", "az"):
            server = stack.enter_context(GcsServer() if kind == "gs" else AzureServer())
            yield Store(f"{kind}://bucket", server.put, server.options, server)
        elif kind == "hf":
            server = stack.enter_context(HubServer())
            keep_the_hub_client_on(server.url, monkeypatch)
            yield Store(f"hf://datasets/{server.REPO}", server.put, server.options, server)
        elif kind == "memory":
            url, memory = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
            stack.callback(memory.store.clear)
            yield Store(url, lambda name, data: memory.pipe_file(f"{url}/{name}", data))
        elif kind == "http":
            server = stack.enter_context(HttpServer(root))
            yield Store(server.url, write, server=server)
        else:
            yield Store(root.as_uri() if kind == "file" else str(root), write)


def keep_the_hub_client_on(url, monkeypatch):
    """It reads its variables when it is imported."""
    from huggingface_hub import constants

    for name, value in {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(int(value)))
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setenv("HF_ENDPOINT", url)


@pytest.fixture(scope="session")
def s3_front(s3_server):
    """One for all tests, since each new endpoint costs a new botocore client."""
    with HttpServer(s3_server.url) as server:
        yield server


def on(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)
