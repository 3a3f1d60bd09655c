"""What "auto" decides from its measurements, and what it takes the machine to have."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import FromDataset, ShardedDataModule
from lightning_shards.base import machine
from lightning_shards.workers import auto, pace
from lightning_shards.workers.pace import Costs, Reading


def chosen(reading, cores, step, work, read=0.0, step_cpu=0.0, computes=1.0, sending=0.0):
    cpu = (work + read) * computes
    costs = Costs(step, work + read, read, work, cpu + step_cpu, cpu, sending, sending, sending, 1)
    count = pace.workers_needed(costs, reading, cores, pace.most_workers(costs, reading, cores))
    return count if pace.gain(costs, reading, cores, count) >= pace.LEAST_GAIN else 0


@pytest.mark.parametrize(
    ("times", "count"),
    [
        ({"reading": Reading.BY_EACH, "cores": 16, "step": 20, "work": 1000}, 16),
        ({"reading": Reading.BY_EACH, "cores": 16, "step": 100, "work": 300}, 4),
        ({"reading": Reading.BY_ONE, "cores": 2, "step": 30, "work": 40}, 3),
        ({"reading": Reading.BY_THE_RANK, "cores": 2, "step": 30, "work": 40}, 2),
        ({"reading": Reading.BY_ONE, "cores": 16, "step": 30, "work": 5, "read": 5}, 1),
        # They wait for a store, so there may be more than cores.
        ({"reading": Reading.BY_EACH, "cores": 2, "step": 10, "work": 500, "computes": 0.05}, 8),
        # Loading is a small part, the step takes all the cores, sending costs as much, or the rank has to read.
        ({"reading": Reading.BY_ONE, "cores": 16, "step": 100, "work": 2}, 0),
        ({"reading": Reading.BY_ONE, "cores": 1, "step": 30, "work": 40, "step_cpu": 30}, 0),
        ({"reading": Reading.BY_ONE, "cores": 16, "step": 1, "work": 1, "sending": 1}, 0),
        ({"reading": Reading.BY_THE_RANK, "cores": 16, "step": 30, "work": 1, "read": 40}, 0),
    ],
)
def test_the_number_of_workers(times, count):
    assert chosen(**times) == count


SECONDS = st.floats(1e-6, 100)


@given(st.sampled_from(Reading), st.floats(0.1, 256), SECONDS, SECONDS, SECONDS, SECONDS)
def test_work_that_computes_gets_no_more_workers_than_cores_and_a_reader(reading, cores, step, work, read, sending):
    assert 0 <= chosen(reading, cores, step, work, read, sending=sending) < cores + 2


@given(SECONDS, SECONDS, SECONDS, st.floats(0, 64))
def test_the_gpu_gets_only_what_the_cores_cannot_do(step, decoding, other, cores):
    share = pace.gpu_share(step, decoding, other, cores)
    assert 0 <= share <= 1 and pace.gpu_share(step, decoding, other, cores + 1) <= share
    assert not share or decoding + other > 0.8 * cores * step
    assert (1 - share) * decoding <= max(cores * step - other, 0.06 * step) + 1e-9


def test_a_short_run_starts_no_worker():
    loader = ShardedDataModule(FromDataset(range(100)), batch_size=10).loader("train")
    assert len(list(loader)) == 10 and not loader.stream.worker_pids()


class Clock:
    """Time that passes only when the test says so."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(auto, "perf_counter", lambda: self.now)
        monkeypatch.setattr(auto, "process_time", lambda: self.now)


@pytest.mark.parametrize("is_slower", [False, True])
def test_workers_that_prove_slower_are_let_go(is_slower, monkeypatch):
    from lightning_shards.workers.crew import Crew
    from lightning_shards.workers.worker import Worker

    clock, run_here, wait_for = Clock(monkeypatch), Worker.run_here, Crew.wait_for

    def taking(seconds, method):
        def timed(*args):
            result = method(*args)
            clock.now += seconds * len(result.outputs)
            return result

        return timed

    monkeypatch.setattr(Worker, "run_here", taking(0.1, run_here))
    monkeypatch.setattr(Crew, "wait_for", taking(0.2 if is_slower else 0.01, wait_for))
    monkeypatch.setattr(pace, "gain", lambda *_: 1.0)
    monkeypatch.setattr(pace, "workers_needed", lambda *_: 1)
    loader = ShardedDataModule(FromDataset(range(600)), batch_size=1).loader("train")
    workers = [len(loader.stream.worker_pids()) for _ in loader]
    assert max(workers) == 1 and workers[-1] == (not is_slower)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    for name in "LOCAL_WORLD_SIZE", "WORLD_SIZE", "SLURM_CPUS_PER_TASK", "SLURM_NTASKS":
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("quota", "variables", "ranks", "cores"),
    [
        ("max 100000", {}, None, 32),
        ("max 100000", {}, 8, 4),
        ("600000 100000", {}, 4, 1.5),
        ("max 100000", {"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "64"}, None, 8),
        ("max 100000", {"SLURM_CPUS_PER_TASK": "32", "SLURM_NTASKS": "16"}, 8, 32),
        ("max 100000", {"SLURM_CPUS_PER_TASK": "32", "SLURM_NTASKS": "1"}, 8, 4),
    ],
)
def test_the_cores_of_a_rank(cgroup, monkeypatch, quota, variables, ranks, cores):
    (cgroup / "cpu.max").write_text(quota)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.cores_of_a_rank(ranks) == cores


@pytest.mark.parametrize(("cache", "is_short"), [(0, True), (300, False)])
def test_a_containers_memory_is_short_unless_it_is_page_cache(cgroup, cache, is_short):
    for name, text in {"max": 1000, "current": 990, "stat": f"active_file {cache}\ninactive_file 0\n"}.items():
        (cgroup / f"memory.{name}").write_text(str(text))
    assert machine.is_short_of_memory() == is_short
