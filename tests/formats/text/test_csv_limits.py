"""Rows that would exhaust memory are refused by name, in about three times `max_record_bytes`."""

import gzip
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import Csv
from lightning_shards.base.errors import DataError
from lightning_shards.formats.csv import source as csv_source
from lightning_shards.formats.csv import splitter
from lightning_shards.storage.compression.zstd_frames import zstd
from tests.formats.csv_files import AsRecords, saved
from tests.formats.cutting import CUTS, cut_small
from tests.reading import indexed_of, read_all

LIMIT = 16_000_000


def refusal_of(source):
    """The error of an epoch, which may take little more than three times the limit."""
    data = AsRecords(source, batch_size=2, shuffle=False)
    tracemalloc.start()
    try:
        with pytest.raises(DataError) as caught:
            list(data.loader("train"))
        assert tracemalloc.get_traced_memory()[1] < 3.6 * LIMIT
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize("options", [{}, {"header": False}, {"escapechar": "\\"}], ids=repr)
def test_an_unclosed_quote_before_many_short_rows(tmp_path, options):
    path = saved(tmp_path, gzip.compress(b'a,b\n1,"2\n' + b"3,4\n" * (LIMIT // 2), 1), "a.csv.gz")
    error = refusal_of(Csv(path, max_record_bytes=LIMIT, **options))
    assert "a.csv.gz, line 2: a record is larger than" in error and "quoting=False" in error


@pytest.mark.parametrize(
    ("header", "cell", "options", "cause"),
    [
        (b"a,b\n", b"xy,", {}, "line 2: the row has more than"),
        (b"a,b\n1,2\n", b'"x",', {}, "line 3: the row has more than"),
        (b"a,b\n1,2\n", b"12,", {"types": "float32"}, "line 3: the row has more than"),
        (b"a b\n1 2\n", b"xy ", {"delimiter": "whitespace"}, "line 3: the row has more than"),
        (b"", b"xy,", {}, "line 1: the first row has more than"),
        (b"", b"xy,", {"header": False}, "line 1: the first row has more than"),
    ],
)
def test_a_row_within_the_limit_that_has_millions_of_cells(tmp_path, header, cell, options, cause):
    path = saved(tmp_path, header + cell * (LIMIT * 3 // 4 // len(cell)) + b"\n")
    assert f"a.csv, {cause}" in refusal_of(Csv(path, max_record_bytes=LIMIT, **options))


def test_a_long_row_with_the_right_cells_is_a_record(tmp_path):
    cell = "x,\n" * 2_000_000
    assert read_all(saved(tmp_path, f'a,b\n1,"{cell}"\n2,3\n')) == [{"a": "1", "b": cell}, {"a": "2", "b": "3"}]


@given(st.text('""\t,\n\nxx\r', max_size=60), st.sampled_from(",\t"), st.sampled_from([20, 1000]), CUTS)
def test_the_way_of_scanning_much_data_gives_the_same_blocks_and_errors(tmp_path_factory, text, delimiter, limit, cuts):
    def outcome():
        path = saved(tmp_path_factory.mktemp("csv"), f"a{delimiter}b\n" + text)
        try:
            indexed = indexed_of(Csv(path, skip_lines=0, max_record_bytes=limit))
        except DataError as error:
            return str(error).removeprefix(str(path))
        rows = [row for block in indexed.read(0, len(indexed.counts)) for _, row in block]
        return indexed.index.details.table.tolist(), rows

    with cut_small(Csv, *cuts), pytest.MonkeyPatch.context() as patch:
        usual = outcome()
        patch.setattr(csv_source, "LARGE", 0)
        patch.setattr(splitter, "LARGE", 0)
        assert outcome() == usual


CAPPED = """
import ast, resource, sys
from lightning_shards import Csv, ShardedDataModule
from lightning_shards.base.errors import DataError

resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, 3 * 10**9))
try:
    list(ShardedDataModule(Csv(sys.argv[1], **ast.literal_eval(sys.argv[2])), batch_size=2).loader("train"))
except DataError as error:
    print(error)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("start", "piece", "megabytes", "options", "cause"),
    [
        (b'a,b\n1,"2\n', b"3,4\n", 1000, {}, "line 2: a record is larger than"),
        (b'a,b\n1,"2\n', b"3,4\n", 1000, {"escapechar": "\\"}, "line 2: a record is larger than"),
        (b'1,"2\n', b"3,4\n", 1000, {"header": False}, "line 1: a record is larger than"),
        (b"a,b\n", b"xy,", 192, {}, "line 2: the row has more than"),
        (b"a,b\n1,2\n", b'"x",', 192, {}, "line 3: the row has more than"),
        (b"a,b\n1,2\n", b"1,", 192, {"types": "float32"}, "line 3: the row has more than"),
        (b"", b"1,", 192, {}, "line 1: the first row has more than"),
    ],
)
def test_at_full_size_under_a_cap_of_3_gb(tmp_path, start, piece, megabytes, options, cause):
    path, megabyte = tmp_path / "a.csv.zst", piece * (1_000_000 // len(piece))
    with zstd.open(path, "wb") as file:
        file.writelines([start, *[megabyte] * megabytes, b"\n"])
    run = subprocess.run([sys.executable, "-c", CAPPED, path, repr(options)], capture_output=True, text=True)
    assert f"a.csv.zst, {cause}" in run.stdout, run.stderr
