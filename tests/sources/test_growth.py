"""Costs that could grow too fast, in what can be counted. benchmarks/growth.py has the times."""

import re
import resource
import sys
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from lightning_shards import FromDataset, Mix, ShardedDataModule, Tokens
from lightning_shards.plan import Ranges, Topology, shards
from lightning_shards.plan.mix import mixture, slots
from lightning_shards.testing._job import play
from tests.ranks import on_ranks, write_records

pytestmark = pytest.mark.filterwarnings("ignore:.* is shuffled poorly")


def sparse_tokens(folder, files, tokens):
    folder.mkdir()
    for number in range(files):
        with open(folder / f"{number}.bin", "wb") as file:
            file.truncate(2 * tokens)
    return Tokens(folder, 1024, dtype="uint16")


def test_a_reader_of_a_mixture_of_much_data_holds_a_few_bytes_for_each_block(tmp_path):
    parts = {name: sparse_tokens(tmp_path / name, 4, 5_000_000_001) for name in "abcdef"}
    tracemalloc.start()
    try:
        loader = ShardedDataModule(Mix(parts), batch_size=12, shuffle_buffer="6MB").loader("train", world_size=64)
        next(batches := iter(loader))
        held = tracemalloc.get_traced_memory()[0]
        batches.close()
    finally:
        tracemalloc.stop()
    assert held / sum(len(part.counts) for part in loader.stream.spec.opened.leaves()) < 40


@pytest.mark.parametrize("pieces", [1, 7])
def test_excerpts_of_the_parts_orders_give_the_batches_of_the_whole_orders(tmp_path, monkeypatch, pieces):
    parts = {name: write_records(tmp_path / f"{name}.jsonl", count) for name, count in [("a", 3000), ("b", 700)]}
    data = ShardedDataModule(Mix(parts, {"a": 1, "b": 1}), batch_size=50, shuffle_buffer="16KB")

    def ids():
        first = play(data, (2, 0), steps=9)
        return [[step.ids for step in its] for its in first.ranks + play(data, (3, 0), state=first.state).ranks]

    whole = ids()
    monkeypatch.setattr(mixture, "_MOST_RUNS_HELD", 0)
    monkeypatch.setattr(shards, "_PIECES_IN_EXCERPT", pieces)
    assert ids() == whole


def test_the_first_draws_of_all_parts_take_work_in_proportion_to_their_number(monkeypatch):
    def counted(pattern, cursor, first, walk=slots.Pattern.walk):
        for step in walk(pattern, cursor, first):
            work[-1] += 1
            yield step

    monkeypatch.setattr(slots.Pattern, "walk", counted)
    work = []
    for parts in 100, 1000:
        work.append(0)
        counts, total = [1_000_000 // parts] * parts, 1_000_000
        some = slots.Slots(slots.Pattern([counts]), Ranges.whole(total), Topology(1, 1, 64), False)
        firsts = [next(some.draws(part, 0, 0)) for part in range(parts)]
        assert sum(map(len, firsts)) == 1 << 16
        assert all(np.array_equal(draws, np.arange(len(draws))) for draws in firsts)
    assert work[1] <= 20 * work[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", ["tokens", pytest.param("dataset", marks=pytest.mark.long)])
def test_a_holdout_of_a_billion_records_fits_in_little_memory(tmp_path, kind):
    source = sparse_tokens(tmp_path / "a", 100, 1024 * 10**7) if kind == "tokens" else FromDataset(range(10**9))

    def capped():
        used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (600 << 20),) * 2)
        data = ShardedDataModule(source, 0.03, batch_size=64)
        train, val = (data.loader(split) for split in ("train", "val"))
        for loader in train, val:
            list(islice(loader, 1))
        held, trained = val.stream.spec.opened, np.array(train.batch_info(0).ids)
        assert np.array_equal(held.below(trained), held.below(trained + 1))
        return train.stream.spec.data.records, held.records

    ((train, val),) = on_ranks(1, capped)
    assert train + val == 10**9 and val == pytest.approx(3e7, rel=0.01)
