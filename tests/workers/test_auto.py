"""num_workers="auto" gives what 0 gives, with workers or after it has let them go."""

import os
import random
import signal
from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_shards import (
    BadRecord,
    FromDataset,
    FromIterable,
    JsonLines,
    Mix,
    Packing,
    ShardedDataModule,
    ShardsError,
    TokenBudget,
)
from lightning_shards.batching.messages import digest_of
from lightning_shards.storage.stored import StoredFile
from lightning_shards.workers import auto, prefetcher
from tests.formats import awkward
from tests.ranks import Noisy, Trains, ids_of, make_trainer, on_ranks, warnings_from, write_records
from tests.testing.test_guarantees import SOURCES, small_files_here  # noqa: F401 - a fixture
from tests.trainer.test_resume import SaveAndStop, run

pytestmark = [pytest.mark.usefixtures("eager_workers"), pytest.mark.filterwarnings("error:Workers would")]


def draws(split):
    return [random.random(), np.random.rand(), torch.rand(()).item(), split.rng.random(), split.epoch]


class Draws(ShardedDataModule):
    def transform(self, record, split):
        return record, draws(split)

    def collate(self, samples, split):
        return samples, draws(split)


def played(data, split="train", epochs=2, state=None, steps=None, **rank):
    """Each batch with its ids and the state after it, and the most workers that there were."""
    loader, seen, workers = data.loader(split, **rank), [], 0
    if state:
        loader.load_state_dict(state)
    for batch in islice(chain.from_iterable([loader] * epochs), steps):
        state = loader.state_dict()
        seen.append((digest_of(batch), loader.batch_info(state["done"] - 1).ids, state))
        workers = max(workers, len(loader.stream.worker_pids()))
    loader.close()
    return seen, workers


def assert_same(make, workers=3, **how):
    """Also across a resume from one to the other."""
    (alone, none), (spread, some) = played(make(num_workers=0), **how), played(make(), **how)
    assert (none, some) == (0, workers) and spread == alone
    middle = len(alone) // 4
    assert played(make(), state=alone[middle][2], **how)[0] == alone[middle + 1 :]
    assert played(make(num_workers=0), state=spread[middle][2], **how)[0] == alone[middle + 1 :]


@pytest.mark.parametrize("kind", sorted(SOURCES.keys() - {"dataset factory"}))
def test_every_source(kind):
    source = SOURCES[kind]()
    size = max(ShardedDataModule(source).plan().records // 24, 1)
    assert_same(lambda **options: Draws(source, batch_size=size, shuffle_buffer="8KB", **options))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "npz", "tokens", "files", "csv with every option"])
@pytest.mark.parametrize("count", [1, 3])
def test_with_no_hook(kind, count, eager_workers):
    source, eager_workers.count = SOURCES[kind](), count
    assert_same(lambda **options: ShardedDataModule(source, batch_size=2, shuffle_buffer="8KB", **options), count)


class Columns(ShardedDataModule):
    def transform_batch(self, columns, split):
        columns["x"] += split.rng.random(len(columns["x"]))
        return columns | {"gaps": columns.get("gaps")}


@pytest.mark.parametrize("batch_size", [300, pytest.param(9000, marks=pytest.mark.long)])
def test_columns_of_every_kind_reach_the_hook_in_a_worker(batch_size):
    ids = np.arange(12 * batch_size)
    columns = {"x": ids / 2, "nan": pa.array(ids / 4, mask=ids % 3 == 0), "text": ids.astype(str), "id": ids}
    columns["wide"] = pa.FixedSizeListArray.from_arrays(np.repeat(ids, 3), 3)
    pq.write_table(pa.table(columns | {"gaps": pa.array(ids, mask=ids % 5 == 0)}), "a.parquet", batch_size)
    options = {"batch_size": batch_size, "shuffle_buffer": 400 * batch_size}
    make = lambda **more: type("Some", (Columns,), {"collate": Draws.collate})("a.parquet", **options, **more)  # noqa: E731
    assert_same(make)


class Tokens(ShardedDataModule):
    def keep(self, record, split):
        return split.rng.random() < 0.8

    def transform(self, record, split):
        if record["id"] % 97 == 5 and self.on_error != "raise":
            raise BadRecord("odd")
        return {"input_ids": torch.randint(9, (1 + record["id"] % 7,))}


class Padded(Tokens):
    def collate(self, samples, split):
        return samples, draws(split)


def mixture():
    return Mix({"a": "a.jsonl", "b": FromDataset([{"id": i, "text": ""} for i in range(90)])}, {"a": 3, "b": 1})


@pytest.mark.filterwarnings("ignore:.*bad")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Padded, {}),
        (Padded, {"collate_in_workers": True}),
        (Padded, {"on_error": "skip", "canonical_ranks": 2}),
        (Padded, {"sharding": "files"}),
        (Tokens, {"batching": TokenBudget(40, pool_size=64)}),
        (Tokens, {"batching": Packing(4, too_long="split"), "canonical_ranks": 2}),
        (Tokens, {"batching": TokenBudget(40, pool_size=64), "train": mixture}),
        (Draws, {"train": mixture, "canonical_ranks": 4}),
        (Draws, {"canonical_ranks": 3}),
        (Draws, {"steps_per_epoch": 25}),
        (Draws, {"val": 0.2, "sharding": "stride"}),
        (Draws, {"persistent_workers": False}),
        (Draws, {"train": lambda: FromIterable(lambda: range(700))}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else value.__name__,
)
def test_with_options(kind, options, tmp_path):
    write_records(tmp_path / "a.jsonl", 700)
    options = {"batch_size": 8} | options | {"train": options.get("train", lambda: "a.jsonl")()}
    assert_same(lambda **more: kind(**options, **more))


def test_evaluation_with_padding():
    make = lambda **options: Draws(val=FromDataset(range(61)), batch_size=1, **options)  # noqa: E731
    alone, spread = (played(data, "val", rank=2, world_size=3) for data in (make(num_workers=0), make()))
    assert spread == (alone[0], 3)


def test_on_real_ranks_with_a_resume_on_others(tmp_path):
    records, path = write_records(tmp_path / "a.jsonl", 300), tmp_path / "a.ckpt"

    def steps(first, second):
        make = lambda workers: Noisy(records, records, batch_size=4, num_workers=workers)  # noqa: E731
        before = on_ranks(2, lambda: run(make(first), stop=SaveAndStop(path, "step", 0, 19), max_epochs=1)["steps"])
        return before + on_ranks(3, lambda: run(make(second), path, max_epochs=1)["steps"])

    spread = steps("auto", "auto")
    assert spread == steps(0, 0) and ids_of(spread) == list(range(300))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("buffer", ["64MB", "200KB"])
def test_each_byte_is_read_as_often_as_without_workers(kind, buffer, tmp_path, monkeypatch):
    rows = [{"id": i, "text": f"{i:0200}"} for i in range(4000)]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", 100)
    path = "a.parquet" if kind == "parquet" else awkward.save("a.jsonl", awkward.jsonl(rows))
    Draws(path).plan()
    opened, log = StoredFile.open, tmp_path / "log"

    def noting(file, offset=0, size=None):
        with open(log, "a") as lines:
            print(offset, file=lines)
        return opened(file, offset, size)

    monkeypatch.setattr(StoredFile, "open", noting)
    reads = []
    for workers in 0, 0, "auto":
        log.write_text("")
        assert played(Draws(path, batch_size=50, shuffle_buffer=buffer, num_workers=workers), epochs=1)[1] == 3 * bool(
            workers
        )
        reads.append(Counter(log.read_text().split()))
    assert reads[2] == reads[1]


def numbers(kind, count=400, **options):
    return kind(FromDataset(range(count)), batch_size=2, shuffle=False, **options)


def test_an_error_in_a_hook_is_raised_at_its_step_with_its_own_traceback():
    class Fails(ShardedDataModule):
        def transform(self, record, split):
            return 1 // (record - 301)

    loader, taken, workers = numbers(Fails).loader("train"), 0, []
    with pytest.raises(ZeroDivisionError) as error:
        for _ in loader:
            taken, workers = taken + 1, loader.stream.worker_pids() or workers
    assert (taken, len(workers), error.traceback[-1].name) == (150, 3, "transform")
    assert not any(map(psutil.pid_exists, workers))


def without_workers(data, why):
    """All batches. It must say once why it has none."""
    batches = []
    (warning,) = warnings_from(lambda: batches.extend(data.loader("train")), "Workers would")
    assert why in warning
    return torch.cat(batches).tolist()


@pytest.mark.parametrize("at", [0, 301], ids=["at once", "later"])
@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: signal.pause(), "no answer"),
    ],
    ids=["error", "death", "hang"],
)
def test_what_a_worker_cannot_do_the_rank_does(fault, why, at, monkeypatch):
    for name in "_PATIENCE_AT_FIRST", "_PATIENCE":
        monkeypatch.setattr(auto, name, 1 if why == "no answer" else 30)
    rank = os.getpid()

    class Fails(ShardedDataModule):
        def transform(self, record, split):
            if record >= at and os.getpid() != rank:
                fault()
            return record

    assert without_workers(numbers(Fails, 310), why) == list(range(310))


def test_a_fault_that_on_error_would_hide_skips_no_record():
    rank = os.getpid()

    class Items:
        def __len__(self):
            return 600

        def __getitem__(self, number):
            assert os.getpid() == rank
            return number

    data = ShardedDataModule(FromDataset(Items()), shuffle=False, on_error="skip")
    assert without_workers(data, "another batch") == list(range(600))


def test_state_in_a_native_object():
    counter = iter(range(10_000))

    class Counts(ShardedDataModule):
        def transform(self, record, split):
            return next(counter)

    assert without_workers(numbers(Counts), "another batch") == list(range(400))


@pytest.mark.parametrize("every", [1, 150])
def test_a_hook_that_counts_on_the_datamodule_loses_nothing(every):
    class Counts(ShardedDataModule):
        def transform(self, record, split):
            self.seen += record % every == every - 1
            return record

    data = numbers(Counts)
    data.seen = 0
    warnings_from(lambda: list(data.loader("train")))
    assert data.seen == 400 // every


def test_a_change_within_an_epoch_reaches_the_next_batch(monkeypatch):
    monkeypatch.setattr(prefetcher, "_MOST_PER_TASK", 1)

    class Shifted(ShardedDataModule):
        shift = 0

        def transform(self, record, split):
            return self.shift

    data, shifts, workers = numbers(Shifted), [], []
    for step, batch in enumerate(loader := data.loader("train"), 1):
        shifts.append(int(batch[0]))
        workers.append(len(loader.stream.worker_pids()))
        data.shift = step // 100
    assert shifts == [0] * 100 + [1] * 100 and workers[99:101] == [3, 0] and workers[-1] == 3


class Settings:
    shift = 0


@dataclass(slots=True)
class Slotted:
    shift: int = 0


class Shifts:
    def __call__(self, record):
        return record + Settings.shift


@pytest.mark.parametrize("steps_per_epoch", [None, 70])
def test_a_change_that_cannot_be_seen_reaches_the_next_epoch(steps_per_epoch, monkeypatch):
    class Shifted(ShardedDataModule):
        def transform(self, record, split):
            return int(os.environ["SHIFT"]), split.epoch

    loader, workers = numbers(Shifted, steps_per_epoch=steps_per_epoch).loader("train"), []
    for epoch in range(4):
        monkeypatch.setenv("SHIFT", str(epoch))
        assert {int(value) for batch in loader for column in batch for value in column} == {epoch}
        workers.append(len(loader.stream.worker_pids()))
    assert workers == [3] * 4


@pytest.mark.parametrize("holder", ["class", "callable", "slots", "tensor"])
def test_changes_that_are_seen_within_an_epoch(holder, monkeypatch):
    monkeypatch.setattr(prefetcher, "_MOST_PER_TASK", 1)
    monkeypatch.setattr(Settings, "shift", 0)
    slotted, tensor, shifts = Slotted(), torch.zeros(1), Shifts()
    hooks = {
        "class": lambda self, record, split: Settings.shift,
        "callable": lambda self, record, split: shifts(0),
        "slots": lambda self, record, split: slotted.shift,
        "tensor": lambda self, record, split: int(tensor),
    }
    seen = []
    for step, batch in enumerate(
        numbers(type("D", (ShardedDataModule,), {"transform": hooks[holder]})).loader("train")
    ):
        seen.append(int(batch[0]))
        Settings.shift = slotted.shift = tensor[0] = (step + 1) // 100
    assert seen == [0] * 100 + [1] * 100


def test_an_iterable_is_not_started_again_for_new_workers():
    class Stamped(ShardedDataModule):
        def transform(self, record, split):
            return record, split.epoch

    def from_zero():
        starts.write_text(starts.read_text() + "x")
        yield from range(10**9)

    (starts := Path("starts")).write_text("")
    data = Stamped(FromIterable(from_zero), steps_per_epoch=40, batch_size=2, shuffle=False)
    loader, before = data.loader("train"), starts.read_text()
    seen = [(int(batch[0][0]), int(batch[1][0])) for _ in range(3) for batch in loader]
    assert seen == [(2 * step, step // 40) for step in range(120)]
    assert (starts.read_text(), len(loader.stream.worker_pids())) == (before + "x", 3)


def test_state_that_only_the_device_hook_uses_leaves_the_workers_alone():
    class Augments(ShardedDataModule):
        def transform(self, record, split):
            return record

        def transform_on_device(self, batch, split):
            self.last["batch"] = batch.tolist()[0]
            return batch

    data = numbers(Augments)
    data.last = {}
    assert played(data, epochs=1)[1] == 3


@pytest.mark.parametrize(("name", "has_workers"), [("current_epoch", True), ("global_step", False)])
def test_a_hook_that_reads_the_trainer(name, has_workers, tmp_path, monkeypatch):
    monkeypatch.setattr(prefetcher, "_MOST_PER_TASK", 1)

    class ByEpoch(ShardedDataModule):
        def transform(self, record, split):
            return {"id": record["id"], "noise": float(self.trainer.current_epoch), "pid": os.getpid()}

    class ByStep(ShardedDataModule):
        def transform(self, record, split):
            return {"id": record["id"], "noise": float(self.trainer.global_step), "pid": os.getpid()}

    monkeypatch.setattr(auto, "digest_of", len)  # It would see the process's number.
    model, pids = Trains(), set()
    model.on_train_batch_start = lambda batch, _: pids.update(batch["pid"].tolist())
    data = (ByEpoch if has_workers else ByStep)(write_records(tmp_path / "a.jsonl", 30), batch_size=1)
    told = warnings_from(lambda: make_trainer(max_epochs=3).fit(model, data), "keeps changing")
    assert [step["noise"][0] for step in model.steps] == [step // 30 if has_workers else step for step in range(90)]
    assert (len(pids) > 1, len(told)) == (has_workers, not has_workers)


def test_workers_go_when_memory_runs_short(monkeypatch):
    monkeypatch.setattr(auto, "is_short_of_memory", lambda: True)
    assert without_workers(numbers(ShardedDataModule, 4000), "short of memory") == list(range(4000))


def test_what_cannot_be_pickled_stays_in_the_rank():
    class Lambdas(ShardedDataModule):
        def collate(self, samples, split):
            return lambda: samples

    batches = []
    assert warnings_from(lambda: batches.extend(numbers(Lambdas).loader("train")), "cannot do the work")
    assert [number for batch in batches for number in batch()] == list(range(400))


def test_a_bad_line_is_named(tmp_path):
    path = write_records(tmp_path / "a.jsonl", 500)
    path.write_text(path.read_text() + "{oops\n")
    with pytest.raises(ShardsError, match=r"a\.jsonl, line 501"):
        list(Draws(JsonLines(path), batch_size=2, shuffle=False).loader("train"))


def test_workers_end_with_their_loader():
    loader = numbers(Draws).loader("train")
    assert len(list(loader)) == 200
    workers, descriptors = loader.stream.worker_pids(), psutil.Process().num_fds()
    del loader
    assert len(workers) == 3 and not any(map(psutil.pid_exists, workers)) and psutil.Process().num_fds() < descriptors
