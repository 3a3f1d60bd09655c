import gzip
import json
import pickle
import random
import threading
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_shards import FromDataset, FromIterable, ShardedDataModule, ShardedDataset, ShardsError
from lightning_shards.contract.indexed import IndexedSource
from lightning_shards.workers.prefetcher import Tasks
from tests.ranks import write_records


class Augments(ShardedDataModule):
    def transform(self, record, split):
        return record["id"], random.random(), np.random.rand(), torch.rand(()).item()


def listed(loader, count=None):
    return [[column.tolist() for column in batch] for batch in islice(loader, count)]


def ids(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", 500)


@pytest.mark.parametrize("context", ["spawn", pytest.param("forkserver", marks=pytest.mark.long)])
def test_epochs_differ_and_do_not_depend_on_the_start_method(path, context):
    forked, other = (
        Augments(path, num_workers=2, multiprocessing_context=name).loader("train") for name in ("fork", context)
    )
    epochs = [listed(forked) for _ in range(3)]
    assert [listed(other) for _ in range(3)] == epochs
    assert len({str(epoch[0][0]) for epoch in epochs}) == 3
    other.set_epoch(1)
    assert listed(other) == epochs[1]


def test_augmentations_differ_by_rank_and_epoch_and_leave_the_generators_alone(path):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = draw()
    seed()
    data = Augments(path, shuffle=False)
    batches = [listed(data.loader("train", rank=r, world_size=2, epoch=e)) for r in range(2) for e in range(2)]
    listed(Augments(path, num_workers=1).loader("train"))
    assert draw() == expected
    assert len({value for loader in batches for batch in loader for column in batch[1:] for value in column}) > 2990


@pytest.mark.parametrize("options", [{}, {"persistent_workers": False}, {"worker_type": "thread"}], ids=str)
def test_kinds_of_workers_give_the_same_batches_and_do_not_outlive_the_loader(path, options):
    children, threads = psutil.Process().children(), threading.active_count()
    shared = {"batch_size": 8, "num_workers": 2, "shuffle_buffer": "4KB"}
    expected = [ids(ShardedDataModule(path, **shared).loader("train", epoch=epoch)) for epoch in range(3)]
    loader = ShardedDataModule(path, **shared, **options).loader("train")
    next(iter(loader))
    assert [ids(loader) for _ in range(3)] == expected
    del loader
    assert set(psutil.Process().children()) <= set(children)
    assert "worker_type" not in options or threading.active_count() <= threads + 2


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("sharding", ["blocks", "stride"])
def test_unshuffled_is_file_order(path, workers, sharding):
    data = ShardedDataModule(val=path, batch_size=7, num_workers=workers, sharding=sharding, shuffle_buffer=1)
    assert ids(data.loader("val")) == list(range(500))


def test_without_workers_ranks_work_at_the_same_steps_whatever_their_first_tasks_were():
    loader = ShardedDataModule(FromDataset(range(128)), batch_size=1).loader("train", world_size=2)
    for first, later in [(1, 8), (3, 11), (5, 15)]:
        tasks, steps = Tasks(loader.stream.spec.data, inline=True), []
        tasks.steps = first
        for task in tasks.starting_at(loader.stream.start.position.at(3), 0, [0]):
            steps.append(range(task.position.step, task.position.step + task.steps))
            tasks.steps = later
        assert [step for task in steps for step in task] == list(range(3, 64))
        assert steps[-7:] == [range(start, start + 8) for start in range(8, 64, 8)]


def test_a_loader_resumes_from_every_step_and_transforms_nothing_twice(path):
    transformed = []

    class Counts(Augments):
        def transform(self, record, split):
            transformed.append(record["id"])
            return super().transform(record, split)

    data = Counts(path, batch_size=60, shuffle_buffer="8KB")
    whole, following = listed(data.loader("train")), listed(data.loader("train", epoch=1))
    for done in range(len(whole) + 1):
        first, second = data.loader("train"), data.loader("train")
        listed(first, done)
        second.load_state_dict(first.state_dict())
        second.set_epoch(0)
        transformed.clear()
        assert len(second) == len(whole) - done and listed(second) == whole[done:]
        assert transformed == [i for batch in whole[done:] for i in batch[0]]
        assert listed(second) == following


def test_blocks_are_read_about_once_and_a_resume_reads_one_window_again(tmp_path, monkeypatch):
    path, read, original = write_records(tmp_path / "a.jsonl", 40_000), [], IndexedSource.read

    def counting(self, start, stop):
        for block in original(self, start, stop):
            read.append(len(block))
            yield block

    monkeypatch.setattr(IndexedSource, "read", counting)
    data = ShardedDataModule(path, batch_size=100, shuffle_buffer="256KB")
    for rank in range(4):
        list(data.loader("train", rank=rank, world_size=4))
    assert 40_000 <= sum(read) < 44_000
    first, second = data.loader("train"), data.loader("train")
    list(islice(first, 360))
    second.load_state_dict(first.state_dict())
    read.clear()
    assert len(ids(second)) == 4000 and sum(read) < 4000 + 3500


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 2}, "seed was 1 and is 2"),
        ({"shuffle": False}, "shuffle was True"),
        ({"shuffle_buffer": "1MB"}, "shuffle_buffer was"),
        ({"sharding": "stride"}, "sharding was 'blocks'"),
        ({"drop_last": True}, "drop_last was False"),
    ],
)
def test_a_changed_order_is_refused(path, change, message):
    state = ShardedDataModule(path, seed=1).loader("train").state_dict()
    with pytest.raises(ShardsError, match=f"{message}.*restore_position=False"):
        ShardedDataModule(path, **{"seed": 1} | change).loader("train").load_state_dict(state)


def test_one_changed_byte_is_noticed_on_resume_and_during_a_run(tmp_path):
    path = write_records(tmp_path / "a.jsonl", 5000)
    loader = ShardedDataModule(path).loader("train")
    path.write_text(path.read_text().replace("record 1234", "Record 1234"))
    with pytest.raises(ShardsError, match="content was"):
        ShardedDataModule(path).loader("train").load_state_dict(loader.state_dict())
    with pytest.raises(ShardsError, match=r"a\.jsonl has changed"):
        list(loader)


def test_the_state_of_a_billion_records_is_small():
    data, state = ShardedDataModule(FromDataset(range(10**9)), seed=np.int64(3)), None
    for world_size in range(1000, 1020):
        loader = data.loader("train", world_size=world_size)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        state = loader.state_dict()
    assert json.loads(json.dumps(state)) == state and len(state["past"]) == 19 and len(pickle.dumps(state)) < 1200


def test_steps_per_epoch_without_a_trainer(path):
    stream = ShardedDataModule(path, batch_size=50).loader("train")
    expected = ids(stream) + ids(stream)
    data = ShardedDataModule(path, batch_size=50, steps_per_epoch=4)
    loader = data.loader("train")
    assert len(loader) == 4 and [i for _ in range(5) for i in ids(loader)] == expected
    assert ids(data.loader("train", epoch=2)) == expected[400:600]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_dataset_in_a_users_own_dataloader(path, workers):
    dataset = ShardedDataset(path, batch_size=16, rank=1, world_size=2)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    data = ShardedDataModule(path, batch_size=16, num_workers=workers)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert len(loader) == 16 and ids(loader) == ids(data.loader("train", rank=1, world_size=2, epoch=epoch))


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize(("workers", "done"), [(0, 5), (2, 1), (2, 5), (2, 15)])
def test_the_dataset_resumes_in_a_stateful_dataloader(path, workers, done):
    def make(epoch):
        dataset = ShardedDataset(path, batch_size=32)
        dataset.set_epoch(epoch)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    first, second = make(1), make(1)
    head = ids(islice(first, done))
    second.load_state_dict(first.state_dict())
    assert head + ids(second) == ids(make(1))
    second.dataset.set_epoch(2)
    assert ids(second) == ids(make(2))


def test_sorted_data_is_mixed_about_as_well_as_by_a_full_shuffle(tmp_path):
    line = '{"label": %2d, "text": "' + "x" * 625 + '"}\n'
    with open(tmp_path / "sorted.jsonl", "w") as file:
        file.writelines(line % label * 1540 for label in range(100))
    data = ShardedDataModule(tmp_path / "sorted.jsonl", batch_size=64)
    batches = [batch for rank in range(4) for batch in data.loader("train", rank=rank, world_size=4)]
    assert np.mean([len(batch["label"].unique()) for batch in batches]) >= 0.85 * 100 * (1 - 0.99**64)
    (tmp_path / "sorted.jsonl").unlink()


def test_printing_the_module_reads_nothing_and_shows_no_secret():
    text = str(ShardedDataModule("missing.jsonl", val="https://me:secret@127.0.0.1/a.jsonl"))
    assert text.startswith("ShardedDataModule(train='missing.jsonl', val=") and "secret" not in text


def test_plan(path):
    plan = ShardedDataModule(path, drop_last=True).plan("train", world_size=3)
    assert (plan.records, plan.steps, plan.global_batch_size, plan.dropped, plan.padded) == (500, 5, 96, 20, 0)
    assert plan.sharding == "blocks" and "5 on each of 3 ranks" in str(plan)
    assert ShardedDataModule(val={"a": path}, batch_size=1).plan("val", name="a", world_size=3).padded == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"eval_batch_size": 0}, "eval_batch_size must be"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"shuffle_buffer": "lots"}, "is not a size"),
        ({"sharding": "random"}, "sharding must be one of"),
        ({"batch_size": 501, "drop_last": True}, "leaves no step"),
        ({"train": FromDataset([])}, "holds no records"),
        ({"train": [1, 2]}, "FromDataset"),
        ({"train": "lightning_shards.JsonLines"}, "init_args"),
        ({"train": FromIterable(lambda: range(5), 6)}, "length=6, but gave only 5"),
        ({"train": FromIterable(lambda: range(5), 4)}, "length=4, but gave more"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(ShardsError, match=message):
        list(ShardedDataModule(**{"train": path} | options).loader("train"))


@pytest.mark.parametrize("workers", [0, 2])
def test_errors_name_the_line_and_come_after_the_good_batches(tmp_path, workers):
    class Divides(ShardedDataModule):
        def transform(self, record, split):
            return 1 / record

    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b"1\n" * 100 + b"0\n" + b'"caf\xe9"\n'))
    good = []
    with pytest.raises(ZeroDivisionError) as caught:
        good.extend(Divides(val=path, batch_size=1, num_workers=workers).loader("val"))
    assert len(good) == 100 and "a.jsonl.gz, line 101" in caught.value.__notes__[0]
    with pytest.raises(ShardsError, match=r"a\.jsonl\.gz, line 102: .*encoding="):
        list(ShardedDataModule(path, num_workers=workers).loader("train"))


def test_steps_that_are_decoded_together_give_the_batches_that_they_give_alone(tmp_path):
    class OneByOne(ShardedDataModule):
        def transform(self, record, split):
            return record

    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"x": i // 2 if i % 7 < 3 else i / 2}) + "\n" for i in range(900)) + "{oops\n")
    results = []
    for kind in ShardedDataModule, OneByOne:
        results.append([])
        with pytest.raises(ShardsError, match="line 901"):
            for batch in kind(val=path, batch_size=2).loader("val"):
                results[-1].append((batch["x"].dtype, batch["x"].tolist()))
    assert results[0] == results[1] and len(results[0]) == 450
    assert {dtype for dtype, _ in results[0]} == {torch.int64, torch.float64}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}], ids=str)
@pytest.mark.parametrize("hook", ["decode", "keep", "transform_batch", "transform", "collate"])
def test_a_stop_iteration_in_users_code_is_an_error_and_not_the_end_of_anything(hook, options):
    def stops(self, value, split=None):
        if 5 in np.ravel(value):
            raise StopIteration
        return True if hook == "keep" else value

    source = type("Source", (FromDataset,), {hook: stops})(range(16))
    loader = type("Data", (ShardedDataModule,), {hook: stops})(val=source, batch_size=4, **options).loader("val")
    good = []
    with pytest.raises((RuntimeError, ShardsError), match="StopIteration"):
        for batch in loader:
            good.append(list(batch))
    assert good == [[0, 1, 2, 3]]
