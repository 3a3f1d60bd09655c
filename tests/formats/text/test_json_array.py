import gzip
import json
import re
import tracemalloc
import zlib
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards.base.errors import DataError
from lightning_shards.formats.json.source import JsonLines
from lightning_shards.storage.datafile import DataFile
from lightning_shards.storage.stored import StoredFile
from tests.formats.cutting import CUTS, cut_small, first_fault
from tests.reading import indexed_of, read_all

RECORDS = [{"id": i, "text": 'é "],[{ \\' * (i % 4), "tags": [[i], {}]} for i in range(500)]
PRETTY = json.dumps(RECORDS, indent=2, ensure_ascii=False)
SAVED_AS = {
    "one line": json.dumps(RECORDS).encode(),
    "pretty": PRETTY.encode(),
    "space around": f"\n\n {PRETTY}\n\n".encode(),
    "windows": PRETTY.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PRETTY.replace("\n", "\r").encode(),
    "utf-16": PRETTY.encode("utf-16"),
    "gzip": gzip.compress(PRETTY.encode()),
}
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text('a"\\[]{},\né', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\]', max_size=2), inner, max_size=3),
    max_leaves=6,
)
SPACES = st.text(" \t\n", max_size=3) | st.sampled_from(["\r\n", " " * 25])


def saved(folder, text, name="a.json"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_elements_are_the_records(tmp_path, form):
    assert read_all(saved(tmp_path, SAVED_AS[form])) == RECORDS


def test_readers_can_share_one_line(tmp_path):
    indexed = indexed_of(saved(tmp_path, SAVED_AS["one line"]))
    assert len(indexed.counts) > 4
    assert not indexed.joined.any()


def test_a_folder_may_mix_arrays_and_lines(tmp_path):
    saved(tmp_path, "[1, 2]\n", "1.json")
    saved(tmp_path, "[3, 4]\n\n[5]\n", "2.json")
    saved(tmp_path, "[6, 7]\n", "3.jsonl")
    saved(tmp_path, '{"a": 8}\n{"a": 9}', "4.json")
    saved(tmp_path, " [\n ]\n", "5.json")
    saved(tmp_path, "\n", "6.json")
    saved(tmp_path, '["é"]'.encode("cp1252"), "7.JSON")
    assert read_all(JsonLines(tmp_path, encoding="cp1252")) == [1, 2, [3, 4], [5], [6, 7], {"a": 8}, {"a": 9}, "é"]


@pytest.mark.parametrize("broken", ['["a', "]"])
def test_a_broken_line_among_arrays_is_only_a_bad_record(tmp_path, broken):
    path = saved(tmp_path, f"[1]\n{broken}\n[2]\n")
    assert indexed_of(path).records == 3
    assert "line 2: not valid JSON" in first_fault(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n1,\n{"a": 2', ", line 2: the JSON array is never closed"),
        ("[", ", line 1: the JSON array is never closed"),
        ('[\n"a,\n"b",\n"c,\n"d"]', ", line 2: not valid JSON: a string is not closed"),
        ("[\n1,\n2}", ", line 3: not valid JSON: ']' should come before '}'"),
        ("[\n1\n]\n[\n2\n]", ", line 4: more follows the end"),
        ("[1][2]", ", line 1: more follows the end"),
    ],
)
def test_a_file_that_is_not_one_array_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=rf"a\.json{message}"):
        indexed_of(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "[1,\n\n  oops, 3]", "line 3, byte 7: not valid JSON.*oops"),
        ("a.json", "[1,\r\r  oops, 3]", "line 3, byte 7: not valid JSON"),
        ("a.json", "[1, 2,]", "line 1, byte 6: .*a comma too many"),
        ("a.json", b'[1, "caf\xe9"]', "line 1, byte 4: .*encoding="),
        ("a.json", "[1," + "[" * 50_000 + "]" * 50_001, "line 1, byte 3: .*nested too deeply"),
        ("a.json", '{"a": 1,\n{"a": 2}\n', "line 1: not valid JSON"),
        ("a.jsonl", "[\n1,\n2\n]", r"line 1: .*name it \.json"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_located(tmp_path, name, text, message):
    assert re.search(message, first_fault(saved(tmp_path, text, name)))


@pytest.mark.parametrize("end", ['"]', ""])
def test_the_size_limit_is_for_an_element(tmp_path, end):
    assert read_all(JsonLines(saved(tmp_path, SAVED_AS["one line"]), max_record_bytes=200)) == RECORDS
    with pytest.raises(DataError, match=r"b\.json, line 2.*max_record_bytes"):
        indexed_of(JsonLines(saved(tmp_path, '[1,\n2, "' + "x" * 300 + end, "b.json"), max_record_bytes=200))


def test_indexing_does_not_hold_the_array(tmp_path):
    path = saved(tmp_path, json.dumps(["x" * 1000] * 20_000))
    tracemalloc.start()
    try:
        assert indexed_of(path).records == 20_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


@given(st.lists(VALUES, max_size=6), st.sampled_from([None, 0, 2]), st.booleans(), CUTS)
def test_elements_match_json_loads_wherever_the_file_is_cut(tmp_path_factory, values, indent, escape, cuts):
    text = json.dumps(values, indent=indent, ensure_ascii=escape)
    path = saved(tmp_path_factory.mktemp("array"), text)
    with cut_small(JsonLines, *cuts):
        assert repr(read_all(path)) == repr(json.loads(text))
        indexed = indexed_of(path)
    for record, value in enumerate(values):
        line, byte = map(int, re.search(r"line (\d+), byte (\d+)", indexed.locate(record)).groups())
        assert repr(json.JSONDecoder().raw_decode(text.encode()[byte:].decode())[0]) == repr(value)
        assert line == text.encode().count(b"\n", 0, byte) + 1


def expected_blocks(data, bounds, base, chunk, target):
    """The rule that checkpoints rely on. `bounds` are where the elements start, and where the last one ends.

    The elements that end in one chunk are cut into blocks of equal width, as near to the target as can be.
    """
    for _, group in groupby(pairwise(bounds), lambda span: (span[1] - 1) // chunk):
        spans = list(group)
        first, size = spans[0][0], spans[-1][1] - spans[0][0]
        width = -(-size // max(round(size / target), 1))
        for _, members in groupby(spans, lambda span, first=first, width=width: (span[0] - first) // width):
            starts, ends = zip(*members, strict=True)
            yield len(starts), base + starts[0], ends[-1] - starts[0], data.count(b"\n", 0, starts[0]) + 1


@given(
    st.lists(st.tuples(SPACES, VALUES, SPACES), max_size=8),
    st.tuples(SPACES, SPACES, SPACES),
    st.sampled_from([None, 2]),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.sampled_from([None, "*"]),
    CUTS,
)
def test_blocks_and_checksum_follow_their_rule(tmp_path_factory, elements, spaces, indent, mark, field, cuts):
    (before, inside, after), chunk = spaces, cuts[0]
    texts = [left + json.dumps(value, indent=indent, ensure_ascii=False) + right for left, value, right in elements]
    data = f"{before}[{inside}{','.join(texts)}]{after}".encode()
    bounds = [len(before) + 1 + len(inside)]
    for text in texts:
        bounds.append(bounds[-1] + len(text.encode()) + 1)
    bounds[0] = len(data) - len(data[bounds[0] :].lstrip())
    path = saved(tmp_path_factory.mktemp("array"), mark + data)
    file = DataFile(StoredFile.local(str(path), path.stat()), None, None)
    with cut_small(JsonLines, *cuts):
        blocks = [block[:4] for block in JsonLines(path, field=field).scan(file)]
    assert blocks == list(expected_blocks(data, bounds, len(mark), *cuts))
    last_chunk_ends = -(-(len(data) - len(after)) // chunk) * chunk
    assert file.notes["checksum"] == zlib.crc32(data if field else data[bounds[0] : last_chunk_ends])
