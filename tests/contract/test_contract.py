"""What a user's source may yield, and what it may say of its `decode` and its `read`."""

import os
import random
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import Index, Parquet, ShardedDataModule, ShardsError, Source, TextLines, decoder
from lightning_shards.contract.conversion import as_rows
from lightning_shards.contract.rows import concat
from lightning_shards.testing import check
from tests.ranks import wait_until

FORMS = {
    "list": lambda ids: [{"id": i, "half": i / 2} for i in ids.tolist()],
    "dict": lambda ids: {"id": ids, "half": (ids / 2).tolist()},
    "batch": lambda ids: pa.record_batch({"id": ids, "half": ids / 2}),
    "table": lambda ids: pa.concat_tables(pa.table({"id": some, "half": some / 2}) for some in np.array_split(ids, 2)),
}


class Numbers(Source):
    def __init__(self, form, **index):
        self.form, self.fields = form, index

    def index(self, cache_dir):
        return Index(**{"counts": [30] * 7, "sizes": [3000] * 7} | self.fields)

    def read(self, index, start, stop):
        return (self.form(np.arange(30 * block, 30 * block + 30)) for block in range(start, min(stop, 7)))


class Halves(ShardedDataModule):
    def transform_batch(self, columns, split):
        return {"id": np.asarray(columns["id"]), "half": np.asarray(columns["half"])}


def plain(data):
    return [{key: (value.dtype, value.tolist()) for key, value in batch.items()} for batch in data.loader("train")]


@pytest.mark.parametrize(
    "index", [{}, {"open_ended": True, "counts": [], "sizes": None, "buffer_records": 50}], ids=str
)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_block_gives_the_same_batches(form, index):
    options = {"batch_size": 16, "shuffle_buffer": "8KB"}
    expected = plain(ShardedDataModule(Numbers(FORMS["list"], **index), **options))
    assert sorted(i for batch in expected for i in batch["id"][1]) == list(range(210))
    for kind in ShardedDataModule, Halves:
        assert plain(kind(Numbers(FORMS[form], **index), **options)) == expected
    check(Halves(Numbers(FORMS[form], **index), **options), topologies=[(2, 0), (3, 0)])


def test_a_block_of_uneven_columns_is_refused():
    with pytest.raises(ShardsError, match="gave a block that is a dict of columns of different lengths"):
        plain(ShardedDataModule(Numbers(lambda ids: {"a": ids, "b": ids[1:]})))


KINDS = [
    lambda values: [{"a": value} for value in values],
    lambda values: {"a": values},
    lambda values: {"a": np.array(values, np.int16)},
    lambda values: {"a": torch.tensor(values)},
    lambda values: pa.record_batch({"a": pa.array(values, pa.int8())}),
    lambda values: pa.record_batch({"a": pa.array(values).dictionary_encode()}),
]
parts = st.lists(st.tuples(st.sampled_from(KINDS), st.lists(st.integers(0, 99), min_size=1, max_size=4)), min_size=1)


@given(st.lists(parts, min_size=1, max_size=3), st.data())
def test_rows_of_any_kinds_join_and_are_taken_as_lists_are(groups, data):
    rows = concat([concat([as_rows(kind(values)) for kind, values in group]) for group in groups])
    expected = [value for group in groups for _, values in group for value in values]
    for _ in range(2):
        wanted = data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1))
        rows, expected = rows.take(np.array(wanted)), [expected[row] for row in wanted]
        assert [int(record["a"]) for record in rows] == list(map(int, rows.field("a"))) == expected
        assert [int(record["a"]) for record in rows.slice(1, len(rows)).for_collate()] == expected[1:]


def parse_all(source, lines):
    source.calls.append(len(lines))
    return np.array(lines, np.float32)


class Floats(TextLines):
    @decoder(bulk=parse_all, random=False)
    def decode(self, line):
        raise AssertionError("the bulk form is called in its place")


@pytest.fixture
def floats(tmp_path):
    (tmp_path / "a.txt").write_text("1\n2\nthree\n4\n")
    source = Floats(tmp_path / "a.txt")
    source.index(tmp_path)
    Floats.calls = []
    return source


def test_decoding_in_bulk_falls_back_to_single_records_to_find_a_bad_one(floats):
    with pytest.raises(ShardsError, match=r"a\.txt, line 3: could not convert"):
        list(ShardedDataModule(val=floats).loader("val"))
    assert floats.calls == [4, 1, 1, 1]
    with pytest.warns(UserWarning, match="Skipp"):
        (batch,) = ShardedDataModule(val=floats, on_error="skip").loader("val")
    assert batch.dtype == torch.float32 and batch.tolist() == [1, 2, 4]


def test_what_is_said_of_decode_does_not_hold_for_an_override(floats):
    class Noisy(Floats):
        def decode(self, line):
            return random.random()

    first, second = (next(iter(ShardedDataModule(Noisy(floats.paths)).loader("train"))).tolist() for _ in range(2))
    assert first == second and len(set(first)) == 4 and not floats.calls


def test_a_bulk_decode_that_loses_a_record_is_an_error(floats):
    class Loses(TextLines):
        @decoder(bulk=lambda source, lines: lines[1:])
        def decode(self, line):
            return line

    with pytest.raises(ShardsError, match=r"`bulk` function of Loses.* returned 3 records for 4"):
        list(ShardedDataModule(Loses(floats.paths), on_error="skip").loader("train"))


def test_a_bulk_decode_that_works_only_on_single_records_is_named(floats):
    class Single(TextLines):
        @decoder(bulk=lambda source, lines: [len(*lines)])
        def decode(self, line):
            return len(line)

    with pytest.warns(UserWarning, match="Single.* failed on a step's records together.*TypeError"):
        assert next(iter(ShardedDataModule(val=Single(floats.paths)).loader("val"))).tolist() == [2, 2, 6, 2]


class Watched(Parquet):
    def read_blocks(self, file, blocks):
        self.threads.add(threading.current_thread())
        return super().read_blocks(file, blocks)


class WatchedInThreads(Watched):
    releases_gil = True

    def read_blocks(self, file, blocks):
        return super().read_blocks(file, blocks)


def test_only_a_class_that_asks_for_it_is_read_in_threads_and_they_end_with_the_loader(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))
    pq.write_table(pa.table({"id": np.arange(2000)}), tmp_path / "a.parquet", row_group_size=20)
    epochs = []
    for kind in Watched, WatchedInThreads:
        kind.threads = set()
        data = ShardedDataModule(kind(tmp_path), shuffle_buffer="16KB")
        epochs.append(plain(data))
        assert list(islice(data.loader("train"), 3))
        others = kind.threads - {threading.current_thread()}
        assert bool(others) == (kind is WatchedInThreads)
        wait_until(lambda others=others: not any(thread.is_alive() for thread in others))
    assert epochs[0] == epochs[1]
