"""Data that is in no file must be the same on every rank and on a resume, and ordinary data must pass."""

import json
import os
import pickle
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_shards import FromDataset, FromIterable, Mix, ShardedDataModule, ShardsError, Wrapper
from lightning_shards.sources import looking
from lightning_shards.testing import check
from tests.ranks import Trains, ids_of, make_trainer, on_ranks
from tests.reading import indexed_of

ROWS = [{"id": i, "label": i % 2} for i in range(64)]


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


class Table:
    """As a Hugging Face dataset, it keeps its order out of sight."""

    def __init__(self, seed):
        self._indices = shuffled(range(64), seed)

    def __len__(self):
        return 64

    def __getitem__(self, number):
        return dict(ROWS[self._indices[number]])


class Made:
    def __init__(self, make, length=64):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        return self.make(number)


REORDERED = {
    "list": lambda seed: FromDataset(shuffled(ROWS, seed)),
    "subset": lambda seed: FromDataset(Subset(ROWS, shuffled(range(64), seed))),
    "table": lambda seed: FromDataset(Table(seed)),
    "stream": lambda seed: FromIterable(lambda: shuffled(ROWS, seed)),
    "part": lambda seed: Mix({"a": Wrapper(FromDataset(Table(seed))), "b": FromDataset(ROWS)}),
    "texts": lambda seed: FromDataset(shuffled([f"<s>{i}</s>" for i in range(5000)], seed)),
    "tensors": lambda seed: FromDataset(TensorDataset(torch.arange(640.0).view(64, 10)[shuffled(range(64), seed)])),
    "all augmented": lambda seed: FromDataset(Subset(Made(lambda i: torch.rand(2)), shuffled(range(64), seed))),
}


class Raw(ShardedDataModule):
    def collate(self, samples, split):
        return samples


def state_of(source):
    loader = Raw(source, batch_size=2).loader("train")
    next(iter(loader))
    return json.loads(json.dumps(loader.state_dict()))


def resume(source, state, **options):
    Raw(source, batch_size=2, **options).loader("train").load_state_dict(state)


@pytest.mark.parametrize("kind", REORDERED)
def test_another_order_on_a_resume_is_an_error(kind):
    state = state_of(REORDERED[kind](0))
    resume(REORDERED[kind](0), state)
    for on_change in "raise", "continue":
        with pytest.raises(ShardsError, match=r"another order.*fixed seed.*restore_position=False"):
            resume(REORDERED[kind](1), state, on_change=on_change)
    assert len(json.dumps(state)) < 1000
    del state["glimpses"]
    resume(REORDERED[kind](1), state)


def test_between_passes_other_items_may_be_asked_for():
    loader = Raw(REORDERED["list"](0)).loader("train")
    list(loader)
    resume(REORDERED["list"](1), loader.state_dict(), on_change="continue")


def test_a_stored_glimpse_keeps_its_meaning():
    items = [{"id": i, "text": f"/a/{i}.txt", "x": np.arange(40) * i / 7, "y": [i, [2.5]]} for i in range(8)]
    stored = {"=id": "cLVILzwC", "=text": "HQPefzCY", "~x": "WDpYKiq6", "~y": "oFJ1qui7"}
    assert state_of(FromDataset(items))["glimpses"] == {"the 8 items": stored}


def augmenting(run):
    """Each has the same records in the same order, whatever the run."""
    own, image = np.random.default_rng(run), np.arange(12.0)
    return [
        Made(lambda i: {"id": i, "noise": random.random() + np.random.rand() + torch.rand(()).item()}),
        Made(lambda i: {"id": i, "x": image[:: own.choice([1, -1])] + i, "crop": int(own.integers(9))}),
        Made(lambda i: image[:: -1 if own.random() < 0.1 else 1] + i),
        Made(lambda i: image[:: own.choice([1, -1])] + i, 2),
        Made(lambda i: (np.random.default_rng([run, i]).random(3), i % 3)),
        Made(lambda i: {"id": i, "process": run, "tags": {str(run), "a"}}),
        Made(lambda i: (object(), threading.Lock(), torch.eye(2).to_sparse(), torch.ones(0), None, lambda: i)),
        Made(lambda i: torch.full((3,), i / 7 + run * 1e-7).bfloat16()),
        [f"/mount/{run}/{i}.jpg" for i in range(64)],
    ]


def test_augmented_and_odd_items_are_not_refused():
    for run in range(1, 6):
        for before, after in zip(augmenting(0), augmenting(run), strict=True):
            resume(FromDataset(after), state_of(FromDataset(before)))


def test_looking_is_cheap_and_leaves_no_trace(monkeypatch):
    class Lazy(Made):
        file, shard = None, -1

        def __getitem__(self, number):
            self.file, self.shard = self.file or object(), number
            return self.make(number)

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    calls = []
    lazy = Lazy(lambda i: calls.append(i) or draws(), 10**9)
    seed()
    indexed_of(FromDataset(ConcatDataset([Subset(lazy, range(10**9))])))
    indexed_of(FromIterable(lambda: iter(draws, None)))
    after = draws()
    seed()
    assert after == draws() and len(calls) == 64 and (lazy.file, lazy.shard) == (None, -1)
    monkeypatch.setattr(looking, "_SECONDS", -1)
    indexed_of(FromDataset(lazy))
    assert len(calls) == 65


def test_a_stream_that_is_random_or_cannot_start_again_is_an_error():
    once = iter(ROWS)
    for factory in lambda: shuffled(ROWS, None), lambda: once, lambda: np.random.default_rng().random((64, 3)):
        with pytest.raises(ShardsError, match=r"started again.*fixed seed"):
            Raw(FromIterable(factory)).loader("train").state_dict()


@pytest.mark.parametrize("seeds", [False, True])
def test_a_stream_may_shuffle_by_the_global_generators_but_not_in_threads(seeds):
    def stream():
        if seeds:
            random.seed(3)
        return random.sample(range(64), 64)

    loaders = [Raw(FromIterable(stream, 64)).loader("train", rank=rank, world_size=2) for rank in range(2)]
    assert sorted(i for loader in loaders for batch in loader for i in batch) == list(range(64))
    with pytest.raises(ShardsError, match='worker_type="process"'):
        list(Raw(FromIterable(stream, 64), num_workers=2, worker_type="thread").loader("train"))


def unsorted():
    return shuffled(ROWS, None)


def by_variable():
    return ROWS[int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]


def by_group():
    return ROWS[32 * dist.get_rank() :][:32] if dist.is_initialized() else ROWS


def test_a_worker_that_builds_another_order_is_an_error():
    in_worker = pickle.loads(pickle.dumps(indexed_of(FromDataset(unsorted)).source))
    with pytest.raises(ShardsError, match=r"in a worker.*another order"):
        in_worker.decode(0)


@pytest.mark.parametrize(
    "source", [FromDataset(unsorted), FromDataset(by_variable), FromIterable(by_variable), FromIterable(by_group)]
)
def test_check_catches_them_without_ranks(source):
    with pytest.raises(AssertionError, match=r"another rank.*split (it )?by rank"):
        check(source)


def test_ranks_with_other_items_are_an_error_and_augmenting_ranks_are_not():
    def fit(make):
        def rank():
            number = int(os.environ["LOCAL_RANK"])
            os.environ.update(RANK=str(number), WORLD_SIZE="2")
            make_trainer().fit(model := Trains(), ShardedDataModule(make(number), batch_size=8))
            return model.steps

        return on_ranks(2, rank, may_fail=True)

    streams = [lambda _, factory=factory: FromIterable(factory) for factory in (by_variable, by_group)]
    for make in REORDERED["list"], REORDERED["subset"], REORDERED["table"], *streams:
        first, second = fit(make)
        assert "Rank 1 sees other train data than rank 0" in second.text and "another order" in second.text
        assert first.text
    assert ids_of(fit(lambda rank: FromDataset(augmenting(rank)[1]))) == list(range(64))
