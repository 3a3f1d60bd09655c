import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections import namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_shards import ShardedDataModule
from lightning_shards.base.errors import DataError, OptionError
from lightning_shards.sources.shared import Shared
from tests.ranks import Evaluates, Failed, Trains, free_port, ids_of, make_trainer, on_ranks, wait_until

FORK = multiprocessing.get_context("fork")
SCRIPT = """
import os, sys
from functools import partial
from lightning_shards import ShardedDataModule
from lightning_shards.sources.shared import Shared
from tests.ranks import Evaluates, make_trainer
from tests.sources.test_shared import counted

if __name__ == "__main__":
    train, val = Shared(partial(counted, "log", 100, 20)), Shared(partial(counted, "log", 0, 5))
    data = ShardedDataModule(train, val, batch_size=4, cache_dir="cache")
    data.plan("train")
    make_trainer(devices=2, strategy=sys.argv[1]).fit(Evaluates(), data)
"""


def counted(log, start, count):
    with open(log, "a") as file:
        file.write(f"{start}\n")
    for i in range(start, start + count):
        yield {"id": i, "x": np.full(3, i)}


def runs(log):
    return sorted(map(int, log.read_text().split()))


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def items_of(source, cache):
    return [source.decode(i) for i in range(sum(source.index(cache).counts))]


def test_items_come_back_as_they_went_in(tmp_path):
    grid = np.arange(12, dtype=">f4").reshape(3, 4)
    gapped = np.dtype({"names": ["a", "b"], "formats": ["u1", ("f8", 2)], "offsets": [0, 8]})
    items = [
        [None, True, 1, -(2**63), 2**200, float("nan"), -0.0, 1 + 2j, "", "é\ud800", b"\0"],
        {"a": ({}, [], ()), 3: ["array", 1], (1, "b"): None},
        [grid, grid.T, grid[::2, ::-1], np.array(5), np.zeros((0, 2)), np.array(["ab", "ç"])],
        [np.array(["2020-01-01"], "M8[D]"), np.ones(2, gapped)],
        [np.float64(2), np.int8(-3), np.bool_(True), np.str_("text"), np.str_("")],
        [torch.arange(6).reshape(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16), torch.zeros(0, 2)],
        [torch.arange(4.0)[::4], torch.tensor([True]), torch.tensor([1j]).conj(), torch.ones(2, 1).bfloat16()],
    ]
    assert repr(items_of(Shared(lambda: iter(items)), tmp_path)) == repr(items)


def test_a_map_style_dataset_is_read_up_to_its_length(tmp_path):
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, i):
            return i * i

    assert items_of(Shared(Squares), tmp_path) == [0, 1, 4, 9]
    assert items_of(Shared(list), tmp_path) == []


@pytest.mark.parametrize(
    "value", [{1}, Path("a"), np.array([None]), np.ma.array([1]), namedtuple("P", "x")(1), torch.eye(2).to_sparse()]
)
def test_any_other_item_is_refused_by_its_place(tmp_path, value):
    with pytest.raises(DataError, match=r"item 1\['a'\]\[0\], a.*Convert it"):
        Shared(lambda: [0, {"a": [value]}]).index(tmp_path)
    assert not files_in(tmp_path)


def test_misuse_is_explained(tmp_path):
    with pytest.raises(OptionError, match="needs a function"):
        Shared([1])
    for made in ({"x": np.zeros(3)}, "text", None):
        with pytest.raises(OptionError, match="one item for each record"):
            Shared(partial(copy.copy, made)).index(tmp_path)
    with pytest.raises(DataError, match=r"failed in its factory.*missing"):
        Shared((tmp_path / "missing").read_text).index(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Set cache_dir"):
        Shared(list).index(tmp_path / "file")


def test_a_change_in_place_reaches_nobody(tmp_path):
    source = Shared(lambda: [{"array": np.zeros(2), "tensor": torch.zeros(2), "list": [0]}])
    (item,) = items_of(source, tmp_path)
    before = repr(item)
    item["array"] += 1
    item["tensor"].add_(1)
    item["list"].append(1)
    assert repr(source.decode(0)) == before != repr(item)


def test_the_fingerprint_follows_the_content(tmp_path):
    def fingerprint(value):
        return Shared(lambda: [np.array([0, value])]).index(tmp_path / str(value)).fingerprint

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


def test_sources_that_look_alike_are_kept_apart(tmp_path):
    factory = partial(next, iter([[1], [2], [3], [4], [5]]))
    first, second = Shared(factory), Shared(factory)
    assert (items_of(first, tmp_path), items_of(second, tmp_path), items_of(first, tmp_path)) == ([1], [2], [1])
    twin = copy.copy(first)
    assert twin.decode(0) == 1
    assert items_of(twin, tmp_path) == [3]
    first.factory = factory
    assert items_of(first, tmp_path) == [4]


def test_a_pickled_source_brings_no_stale_data(tmp_path):
    (path := tmp_path / "data").write_text("old")
    source = Shared(partial(np.loadtxt, path, str, ndmin=1))
    assert items_of(source, tmp_path) == ["old"]
    path.write_text("new")
    assert items_of(pickle.loads(pickle.dumps(source)), tmp_path) == ["new"]


def test_a_spawned_worker_maps_what_a_lambda_built(tmp_path):
    source = Shared(lambda: counted(tmp_path / "log", 0, 6))
    data = ShardedDataModule(source, shuffle=False, num_workers=1, multiprocessing_context="spawn")
    loader = data.loader("train")
    assert [batch["x"][:, 0].tolist() for batch in loader] == [list(range(6))]
    loader.close()
    assert runs(tmp_path / "log") == [0]


def test_the_factory_runs_once_for_all_ranks_and_workers(tmp_path):
    log, cache = tmp_path / "log", tmp_path / "cache"

    def fit():
        if os.environ["LOCAL_RANK"] == "0":
            Shared(partial(counted, log, 500, 1))
        train, val = Shared(partial(counted, log, 0, 30)), Shared(partial(counted, log, 0, 7))
        data = ShardedDataModule(train, val, batch_size=4, num_workers=1, cache_dir=cache)
        make_trainer().fit(model := Evaluates(), data)
        return model.steps, model.validations[0]["seen"]

    steps, seen = zip(*on_ranks(3, fit), strict=True)
    assert ids_of(steps) == list(range(30))
    assert sorted(i for rank in seen for _, i in rank) == list(range(7))
    assert runs(log) == [0, 0]
    assert not files_in(cache)


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.long)])
def test_the_factory_runs_once_when_lightning_launches_the_ranks(tmp_path, strategy):
    (tmp_path / "train.py").write_text(SCRIPT)
    variables = {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "train.py", strategy]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, start_new_session=True) as job:
        try:
            assert job.wait(120) == 0
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    assert runs(tmp_path / "log") == [0, 100]
    # Rank 0 does not wait for the others to exit.
    wait_until(lambda: not files_in(tmp_path / "cache"))


def test_a_failing_factory_fails_every_rank(tmp_path):
    def broken():
        yield {"id": 0}
        raise RuntimeError("no more data")

    outcomes = on_ranks(
        2, lambda: make_trainer().fit(Trains(), ShardedDataModule(Shared(broken), cache_dir=tmp_path)), may_fail=True
    )
    assert all(isinstance(outcome, Failed) for outcome in outcomes)
    assert "no more data" in outcomes[0].text
    assert not files_in(tmp_path)


def test_two_jobs_at_once_keep_their_own_data(tmp_path):
    """They have the same script, parent and source object. Only what the factory finds differs."""
    source = Shared(lambda: counted(tmp_path / "log", int(os.environ["START"]), 8))

    def fit():
        make_trainer().fit(model := Trains(), ShardedDataModule(source, batch_size=2, cache_dir=tmp_path / "cache"))
        (tmp_path / f"done-{os.getpid()}").touch()
        wait_until(lambda: len(list(tmp_path.glob("done-*"))) == 4)
        return model.steps

    def job(start):
        os.environ["START"] = str(start)
        assert ids_of(on_ranks(2, fit)) == list(range(start, start + 8))

    jobs = [FORK.Process(target=job, args=(start,)) for start in (0, 100)]
    jobs[0].start()
    wait_until(lambda: len(list(tmp_path.glob("done-*"))) == 2)
    jobs[1].start()
    for process in jobs:
        process.join()
    assert [process.exitcode for process in jobs] == [0, 0]
    assert runs(tmp_path / "log") == [0, 100]
    assert not files_in(tmp_path / "cache")


@pytest.mark.parametrize("in_mid_build", [True, False])
def test_the_next_run_clears_up_after_a_killed_one(tmp_path, in_mid_build):
    tests = os.getpid()

    def factory():
        yield os.getpid()
        if in_mid_build and os.getpid() != tests:
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        source.index(tmp_path)
        os.kill(os.getpid(), signal.SIGKILL)

    source = Shared(factory)
    process = FORK.Process(target=run)
    process.start()
    process.join()
    left = files_in(tmp_path)
    assert process.exitcode == -signal.SIGKILL and left
    assert items_of(source, tmp_path) == [tests]
    assert not set(left) & set(files_in(tmp_path))
    source = None
    assert not files_in(tmp_path)


def test_another_nodes_files_are_swept_only_when_old(tmp_path):
    folder = tmp_path / f"shared-{os.getuid()}" / "other-host@other-boot"
    folder.mkdir(parents=True)
    (folder / "new.items").touch()
    (folder / "old.items").touch()
    os.utime(folder / "old.items", (0, 0))
    Shared(list).index(tmp_path)
    assert files_in(folder) == [folder / "new.items"]
