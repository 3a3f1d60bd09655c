"""Files that are not text, and text that would take too much memory or time."""

import gzip
import io
import json
import re
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import Csv, JsonLines, TextLines
from lightning_shards.base.errors import DataError
from lightning_shards.formats.text import lines
from tests.formats.cutting import CUTS, cut_small
from tests.formats.text.test_json_array import saved
from tests.reading import indexed_of, read_all

LIMIT = 8 << 20
EMPTY_OBJECTS = "[" + "{}," * (LIMIT // 4) + "{}]"


@contextmanager
def within(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def archive_of(kind):
    stream = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr("a.csv", "a,b\n1,2\n")
    else:
        with tarfile.open(fileobj=stream, mode="w", format=getattr(tarfile, kind)) as archive:
            archive.addfile(tarfile.TarInfo("a.csv"))
    return stream.getvalue()


@pytest.mark.parametrize("source", [TextLines, Csv, JsonLines])
@pytest.mark.parametrize("kind", ["zip", "PAX_FORMAT", "GNU_FORMAT"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_archive_is_called_what_it_is(tmp_path, source, kind, compress):
    with pytest.raises(DataError, match=rf"a\.dat is a {'zip' if kind == 'zip' else 'tar'} archive") as error:
        indexed_of(source(saved(tmp_path, compress(archive_of(kind)), "a.dat")))
    assert "encoding" not in str(error.value)


def test_text_that_only_mentions_an_archive_is_text(tmp_path):
    text = "PK" + "x" * 255 + "ustar  00"
    assert read_all(saved(tmp_path, text, "a.txt")) == [text]


@pytest.mark.parametrize(
    ("name", "text", "field", "message"),
    [
        ("a.jsonl", "%s\n", None, r'line 1: .*once parsed.*max_record_bytes.*field="\*"'),
        ("a.jsonl", "1\n\n%s\n2\n", None, "line 3: .*once parsed.*max_record_bytes"),
        ("a.json", '{"data": %s}', None, 'line 1: .*once parsed.*field="data"'),
        ("a.json", "[1,\n%s]", None, "line 2, byte 4: .*once parsed"),
        ("a.json", '{"data": [1,\n%s]}', "data", "line 2, byte 13: .*once parsed"),
    ],
)
def test_a_record_that_would_grow_too_large_when_parsed_is_refused(tmp_path, name, text, field, message):
    path = saved(tmp_path, text % EMPTY_OBJECTS, name)
    with pytest.raises(DataError, match=rf"{name}, {message}"):
        indexed_of(JsonLines(path, field=field, max_record_bytes=LIMIT))


def test_refusing_such_a_record_takes_far_less_than_parsing_it(tmp_path):
    path = saved(tmp_path, gzip.compress(f"1\n{EMPTY_OBJECTS}\n2\n".encode()), "a.jsonl.gz")
    with within(5 * LIMIT), pytest.raises(DataError, match=r"line 2: .*once parsed"):
        indexed_of(JsonLines(path, max_record_bytes=LIMIT))


def test_brackets_in_a_string_do_not_count(tmp_path):
    path = saved(tmp_path, json.dumps('"' + EMPTY_OBJECTS), "a.jsonl")
    assert read_all(JsonLines(path, max_record_bytes=LIMIT)) == ['"' + EMPTY_OBJECTS]


def test_a_wrapper_above_the_limit_names_its_field(tmp_path):
    path = saved(tmp_path, json.dumps({"data": [{"a": 1}] * 500}))
    with pytest.raises(DataError, match=r'a\.json, line 1: a record is larger.*field="data"'):
        indexed_of(JsonLines(path, max_record_bytes=1000))


@pytest.mark.parametrize("blank", [b"\n", b" \r\n"])
@pytest.mark.parametrize("source", [JsonLines, lambda path: TextLines(path, records="paragraphs")])
def test_blank_lines_are_neither_held_nor_listed(tmp_path, source, blank):
    gap = gzip.compress(blank * ((1 << 20) // len(blank)))
    path = saved(tmp_path, gzip.compress(b"1\n") + gap * 40 + gzip.compress(b"2\n"), "a.jsonl.gz")
    with within(32 << 20):
        assert list(map(int, read_all(source(path)))) == [1, 2]
    assert indexed_of(source(path)).locate(1).endswith(f"line {40 * ((1 << 20) // len(blank)) + 2}")


@given(st.text("1 \t\r\n\n\n", max_size=80), st.sampled_from(["\n", "\r"]), st.booleans(), CUTS)
def test_the_quick_way_over_blank_lines_gives_the_same_blocks(tmp_path_factory, text, newline, compress, cuts):
    data = text.replace("\n", newline).encode()

    def outcome(quick):
        path = saved(tmp_path_factory.mktemp("blank"), gzip.compress(data, mtime=0) if compress else data, "a.jsonl")
        with cut_small(JsonLines, *cuts), pytest.MonkeyPatch.context() as patch:
            patch.setattr(lines, "is_mostly_blank", lambda data: quick)
            patch.setattr(lines, "_MAY_BE_SPARSE", 0 if quick else 1000)
            indexed = indexed_of(JsonLines(path))
            raws = [raw for block in indexed.read(0, len(indexed.counts)) for raw in block]
            places = [indexed.locate(record).rpartition(" ")[2] for record in range(indexed.records)]
        return indexed.fingerprint(), indexed.index.details.table.tolist(), raws, places

    assert outcome(quick=True) == outcome(quick=False)


UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, 3 * 10**9))
from lightning_shards import ShardedDataModule, ShardsError
try:
    print([batch["id"].tolist() for batch in ShardedDataModule(val=sys.argv[1], batch_size=8).loader("val")])
except ShardsError as error:
    print(error)
"""


def outcome_under_a_cap(path, pieces):
    """The batches or the error, in a process that may take 3 GB."""
    try:
        with open(path, "wb") as file:
            file.writelines(pieces)
        command = [sys.executable, "-c", UNDER_A_CAP, path]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=150).stdout.strip()
    finally:
        path.unlink()


@pytest.mark.long
@pytest.mark.parametrize(("before", "after"), [(b"", b"{}"), (b"[", b"{}]"), (b'{"data": [', b"{}]}")])
def test_a_line_of_192_megabytes_of_empty_objects_is_refused_under_a_cap(tmp_path, before, after):
    outcome = outcome_under_a_cap(tmp_path / "a.jsonl", [before, *[b"{}," * 10**6] * 64, after, b"\n"])
    assert re.search(r"a\.jsonl, line 1: .*once parsed.*max_record_bytes", outcome)


@pytest.mark.long
@pytest.mark.parametrize(("name", "compress"), [("a.jsonl", bytes), ("a.jsonl.gz", gzip.compress)])
def test_a_gigabyte_of_blank_lines_is_read_under_a_cap(tmp_path, name, compress):
    pieces = [compress(b'{"id": 1}\n'), *[compress(b"\n" * 10**6)] * 1000, compress(b'{"id": 2}\n')]
    assert outcome_under_a_cap(tmp_path / name, pieces) == "[[1, 2]]"
