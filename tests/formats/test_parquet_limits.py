"""Small Parquet files whose lists stand for far more than a record may hold."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from lightning_shards import Parquet, ShardsError
from lightning_shards.formats.parquet import file as parquet_file
from lightning_shards.formats.parquet import repeats
from lightning_shards.formats.parquet import source as parquet
from tests.formats.test_parquet import save
from tests.reading import indexed_of, read_all

UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
import pyarrow as pa
from lightning_shards import Parquet, ShardsError
from tests.reading import read_all
for path in sys.argv[1:]:
    try:
        read_all(Parquet(path))
    except ShardsError as error:
        print(error)
print(pa.default_memory_pool().max_memory())
"""


def repeating(length, times, before=0):
    """A column of lists, in which the row after `before` short ones repeats a long string."""
    indices = np.repeat(np.array([0, 1], np.int32), [before, times])
    values = pa.DictionaryArray.from_arrays(indices, ["short", "x" * length])
    return pa.ListArray.from_arrays([*range(before + 1), before + times], values)


def save_repeats(path, column, store_schema=False, **options):
    options = {"compression": "zstd", "write_statistics": False, "dictionary_pagesize_limit": 4 << 20, **options}
    return save(path, pa.table({"parts": column}), store_schema=store_schema, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="The cap is Linux's.")
def test_a_tiny_file_that_repeats_a_megabyte_is_refused_under_a_memory_cap(tmp_path):
    paths = [
        save_repeats(tmp_path / "alone.parquet", repeating(1 << 20, 10_000)),
        save_repeats(tmp_path / "typed.parquet", repeating(1 << 20, 10_000), store_schema=True),
        save_repeats(tmp_path / "late.parquet", repeating(1 << 20, 10_000, before=5000)),
    ]
    assert paths[0].stat().st_size < 500
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, timeout=120)
    *errors, peak = run.stdout.splitlines()
    for error, path, row in zip(errors, paths, [0, 0, 5000], strict=True):
        assert error.startswith(f"{path}, row {row}: a record is larger than 256"), run.stderr
    assert int(peak) < 64 << 20


def nested(column):
    turns = pa.StructArray.from_arrays([pa.array(range(len(column.values))), column.values], ["number", "text"])
    return pa.StructArray.from_arrays([pa.ListArray.from_arrays(column.offsets, turns)], ["turns"])


def mapped(column):
    return pa.MapArray.from_arrays(column.offsets, pa.array(range(len(column.values))), column.values)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("shape", [lambda column: column, nested, mapped], ids=["list", "structs", "map"])
def test_the_row_is_named_before_its_strings_are_copied(tmp_path, monkeypatch, shape, is_streamed):
    if is_streamed:
        monkeypatch.setattr(parquet, "_WHOLE_GROUP", 8 << 10)
        monkeypatch.setattr(parquet, "_JOINED_BLOCK", 4 << 10)
    monkeypatch.setattr(repeats, "_STEP_VALUES", 100)
    column = shape(repeating(10_000, 100, before=3777))
    path = save_repeats(tmp_path / "a.parquet", column, row_group_size=2000)
    assert read_all(Parquet(path, max_record_bytes="1MB")) == [{"parts": row} for row in column.to_pylist()]
    # Without the look at rows that have been read, only the look ahead can refuse.
    monkeypatch.setattr("lightning_shards.formats.arrow.sizes.first_row_above", lambda batch, limit: None)
    with pytest.raises(ShardsError, match=r"a\.parquet, row 3777: a record is larger.*max_record_bytes"):
        read_all(Parquet(path, max_record_bytes="900KB"))


def test_the_look_ahead_ends_where_no_row_can_be_too_large(tmp_path, monkeypatch):
    looked, look = [], repeats.first_expanded_row_above
    monkeypatch.setattr(repeats, "_STEP_VALUES", 200)
    monkeypatch.setattr(repeats, "first_expanded_row_above", lambda *args: looked.append(args) or look(*args))
    tags = [[f"tag {i % 7}", "all"] for i in range(5000)]
    texts = [[f"{i}".rjust(300), "all"] for i in range(5000)]
    for name, rows in {"tags": tags, "texts": texts}.items():
        path = save_repeats(tmp_path / f"{name}.parquet", rows, dictionary_pagesize_limit=20_000, write_batch_size=100)
        indexed = indexed_of(Parquet(path, max_record_bytes="100KB"))
        looked.clear()
        assert [row["parts"] for block in indexed.read(0, len(indexed.counts)) for row in block] == rows
        assert 0 < len(looked) < 5


@pytest.mark.parametrize(("kind", "limit"), [("int8", 1 << 20), ("int64", 8 << 20)])
def test_a_list_of_equal_numbers_is_refused_from_the_footer(tmp_path, kind, limit):
    column = pa.ListArray.from_arrays([0, 1 << 20], np.zeros(1 << 20, kind))
    path = save_repeats(tmp_path / "a.parquet", column)
    assert indexed_of(Parquet(path, max_record_bytes=limit)).records == 1
    with pytest.raises(ShardsError, match=r"a\.parquet, row group 0, from row 0: a record is larger"):
        indexed_of(Parquet(path, max_record_bytes=limit // 2))


def test_a_lack_of_memory_is_not_called_corruption(tmp_path, monkeypatch):
    def fail(*args):
        raise pa.ArrowMemoryError("malloc of size 4294967296 failed")

    indexed = indexed_of(Parquet(save_repeats(tmp_path / "a.parquet", repeating(10, 10))))
    monkeypatch.setattr(parquet_file, "fetch", fail)
    with pytest.raises(ShardsError, match=r"a\.parquet: .* needs more memory .*columns="):
        next(indexed.read(0, 1))
