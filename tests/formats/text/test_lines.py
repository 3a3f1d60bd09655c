import gzip
import json
import math
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import JsonLines, ShardsError, TextLines
from lightning_shards.formats.csv.source import Csv
from tests.formats.cutting import CUTS, cut_small, first_fault
from tests.reading import indexed_of, read_all

LINES = [f"línea {i} " + "x" * (i % 50) for i in range(700)]
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_records(tmp_path, form):
    (tmp_path / "a.txt").write_bytes(SAVED_AS[form]("".join(line + "\n" for line in LINES)))
    as_json = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
    (tmp_path / "a.jsonl").write_bytes(SAVED_AS[form](as_json))
    assert read_all(tmp_path / "a.txt") == read_all(tmp_path / "a.jsonl") == LINES


def test_other_line_breaks_stay_inside_a_record_and_blank_lines_are_records(tmp_path):
    records = ["a\u2028b\u2029c", "", "d\x85e\x0cf", "  ", "g\rh", ""]
    (tmp_path / "a.txt").write_bytes("".join(line + "\n" for line in records).encode())
    assert read_all(tmp_path / "a.txt") == records


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "shift_jis", "utf-16-le"])
def test_a_named_encoding_is_read(tmp_path, encoding):
    word = "表ソ" if encoding == "shift_jis" else "café"
    (tmp_path / "a.jsonl").write_bytes(f'"{word}"\n'.encode(encoding) * 2000)
    assert read_all(JsonLines(tmp_path / "a.jsonl", encoding=encoding)) == [word] * 2000


def test_utf16_without_a_mark_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes("one\ntwo\n".encode("utf-16-le"))
    with pytest.raises(ShardsError, match=r"a\.txt, line 1.*encoding="):
        read_all(tmp_path / "a.txt")


def test_json_is_what_json_loads_gives(tmp_path):
    texts = ["Infinity", "1" * 30, "-" + "9" * 30, '"\\ud800"', "1e999", '{"a": 1, "a": 2}', "[1.0, null]"]
    (tmp_path / "a.JSONL").write_text("\n \t\n\n".join(["NaN", *texts]))
    first, *rest = read_all(tmp_path / "a.JSONL")
    assert math.isnan(first)
    assert repr(rest) == repr([json.loads(text) for text in texts])


def test_a_line_is_located_past_blank_lines(tmp_path):
    (tmp_path / "a.ndjson").write_text("\n\n".join(["[1, 2, 3]"] * 3000))
    assert indexed_of(tmp_path / "a.ndjson").locate(2500).endswith("a.ndjson, line 5001")


def test_a_record_above_the_limit_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("short\n" + "x" * 5000 + "\n")
    with pytest.raises(ShardsError, match=r"a\.txt, line 2.*max_record_bytes"):
        read_all(TextLines(tmp_path / "a.txt", max_record_bytes="4KB"))


@given(st.text("ab \r\né", max_size=80), CUTS)
def test_lines_match_the_standard_library_wherever_the_file_is_cut(tmp_path_factory, text, cuts):
    path = tmp_path_factory.mktemp("lines") / "a.txt"
    path.write_bytes(("first\n" + text).encode())
    with open(path, encoding="utf-8", newline="\n") as file:
        expected = [line.removesuffix("\r\n").removesuffix("\n") for line in file]
    with cut_small(TextLines, *cuts):
        assert read_all(path) == expected


@given(st.lists(st.sampled_from(["", " ", "\t\r", "1", ' "a b" ', "[2]\r", '{"é": null}'])), st.booleans(), CUTS)
def test_json_lines_match_the_standard_library_wherever_the_file_is_cut(tmp_path_factory, texts, ended, cuts):
    path = tmp_path_factory.mktemp("lines") / "a.jsonl"
    texts = ["0", *texts]
    path.write_bytes(("\n".join(texts) + "\n" * ended).encode())
    expected = {number: json.loads(text) for number, text in enumerate(texts, 1) if text.strip()}
    with cut_small(JsonLines, *cuts):
        assert read_all(path) == list(expected.values())
        indexed = indexed_of(path)
    assert [indexed.locate(record) for record in range(indexed.records)] == [f"{path}, line {n}" for n in expected]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_the_wrong_encoding_names_the_line_and_the_option(tmp_path, name):
    (tmp_path / name).write_bytes(('"plain"\n' * 900 + '"café"\n').encode("cp1252"))
    assert re.search(rf"{name}, line 901: byte 0xe9 is not valid utf-8.*encoding=", first_fault(tmp_path / name))


def test_bytes_that_the_named_encoding_lacks_are_located(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\ntwo\x81\n")
    assert "a.txt, line 2: byte 0x81" in first_fault(TextLines(tmp_path / "a.txt", encoding="cp1252"))
    with pytest.raises(ShardsError, match=r"a\.txt, line 2: byte 0x81.*encoding="):
        indexed_of(TextLines(tmp_path / "a.txt", encoding="shift_jis"))


@pytest.mark.parametrize("encoding", ["utf-9", "hex", None])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(ShardsError, match="encoding="):
        TextLines("a.txt", encoding=encoding)


def test_records_may_differ_and_keep_their_other_line_breaks(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"a":\r"x\u2028y\x85"}\n{"b": 1}\n[]\nnull\n'.encode())
    assert read_all(tmp_path / "a.jsonl") == [{"a": "x\u2028y\x85"}, {"b": 1}, [], None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"a": 1', "not valid JSON: Expecting ','"), ("1 2", "Extra data"), ("[" * 99_999, "nested too deeply")],
    ids=range(3),
)
def test_a_bad_line_fails_alone(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f"1\n\n{line}\n2\n")
    assert re.search(rf"a\.jsonl, line 3: .*{cause}", first_fault(tmp_path / "a.jsonl"))
    assert indexed_of(tmp_path / "a.jsonl").records == 3


@pytest.mark.parametrize(
    ("source", "start"),
    [(TextLines, b""), (JsonLines, b'1\n"'), (JsonLines, b'["'), (Csv, b""), (Csv, b'a,b\n1,2\n3,"\n')],
)
def test_a_huge_record_is_refused_within_a_few_times_the_limit(tmp_path, source, start):
    limit = 4 << 20
    (tmp_path / "a.gz").write_bytes(gzip.compress(start) + gzip.compress(b"x" * (1 << 20)) * 200)
    tracemalloc.start()
    try:
        with pytest.raises(ShardsError, match=r"a\.gz, line \d.*max_record_bytes"):
            indexed_of(source(tmp_path / "a.gz", max_record_bytes=limit))
        assert tracemalloc.get_traced_memory()[1] < 4 * limit
    finally:
        tracemalloc.stop()
