import csv
import gzip
import io
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards.base.errors import DataError
from lightning_shards.contract.conversion import rows_of
from lightning_shards.contract.rows import concat
from lightning_shards.formats.csv.dialect import Dialect
from lightning_shards.formats.csv.source import Csv
from tests.formats.csv_files import saved
from tests.formats.cutting import CUTS, cut_small, first_fault
from tests.formats.windows import records_at
from tests.reading import indexed_of, read_all

TEXTS = ["café", 'say "hi", twice', "two\nlines", "null", "NA", "007", "", " padded ", "a;b|c", "x\u2028y\x85z\x0c"]
RECORDS = [{"id": str(i), "text": TEXTS[i % len(TEXTS)], "label": f"l{i % 3}"} for i in range(600)]


def written(rows=None, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows or [RECORDS[0], *(record.values() for record in RECORDS)])
    return text.getvalue()


SAVED_AS = {
    "crlf": written(),
    "lf": written(lineterminator="\n"),
    "cr cr lf": written(lineterminator="\r\r\n"),
    "old mac": written().replace("\r\n", "\r"),
    "no final newline": written()[:-2],
    "bom": written(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf-16": written(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(written().encode()),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "spaces after delimiters": written(delimiter="^", quoting=csv.QUOTE_ALL).replace("^", ", "),
    "spaces around names": written().replace("id,text,label", " id,text ,label ", 1),
    "sep line": "sep=:\r\n" + written(delimiter=":"),
    "blank rows": "\n \n" + written(lineterminator="\r\n\r\n \t\r\n"),
    "rows of separators": ";;\r\n" + written(delimiter=";", lineterminator="\r\n;\r\n") + ";;\r\n" * 3000,
    "empty last columns": written(lineterminator=",,\r\n"),
    "title and a gap": "Sales, by region\nDraft\n\n" + written(delimiter=";"),
    "padded title": "Sales,,\r\n" + written(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_records(tmp_path, form):
    assert read_all(saved(tmp_path, SAVED_AS[form])) == RECORDS


def test_files_may_differ_in_delimiter_column_order_and_encoding(tmp_path):
    saved(tmp_path, "a;b\né;2\n".encode("cp1252"), "1.csv")
    saved(tmp_path, "b\ta\n4\té\n".encode("utf-8-sig"), "2.TSV")
    saved(tmp_path, "a,b\n", "3.csv")
    saved(tmp_path, "\n\n", "4.csv")
    indexed = pickle.loads(pickle.dumps(indexed_of(Csv(tmp_path, encoding="cp1252"))))
    window = concat(list(map(rows_of, indexed.read(0, 2))))
    assert indexed.records == 2
    assert records_at(indexed.source, window, [1, 0]) == [{"a": "é", "b": "4"}, {"a": "é", "b": "2"}]


def test_a_huge_cell_is_intact_and_the_csv_module_keeps_its_limit(tmp_path):
    limit, cell = csv.field_size_limit(), 'a "line", of text\n' * 70_000
    records = read_all(saved(tmp_path, written([["a", "b"], [cell, "1"], ["2", "x" * 200_000]])))
    assert records == [{"a": cell, "b": "1"}, {"a": "2", "b": "x" * 200_000}]
    assert csv.field_size_limit() == limit


def test_the_lines_of_a_long_first_cell_are_not_taken_for_a_table(tmp_path):
    cell = "a,b\n" * 50_000
    assert read_all(saved(tmp_path, written([["text"], [cell]]))) == [{"text": cell}]


def test_a_header_longer_than_the_first_read(tmp_path):
    names = [f"column {i}" for i in range(20_000)]
    assert read_all(saved(tmp_path, written([names, ["x"] * 20_000], delimiter=";"))) == [dict.fromkeys(names, "x")]


@pytest.mark.parametrize(
    ("text", "records"),
    [
        ('a,b\n5" disk,1\n3" disk,2\n', [['5" disk', "1"], ['3" disk', "2"]]),
        ("a,b\nx\ry,1\n", [["x\ry", "1"]]),
        ('a,b\n"Yes" he said,1\n', [['"Yes" he said', "1"]]),
        ('a\tb\n"open\t1\nplain\t2\n', [['"open', "1"], ["plain", "2"]]),
        ('a\tb\n"\t1\nsay "hi"\t2\n"x\ny"\t3\n', [['"', "1"], ['say "hi"', "2"], ["x\ny", "3"]]),
        ('a\tb\n"open\t1\nplain\t2\ndisk\t5"\n', [['"open', "1"], ["plain", "2"], ["disk", '5"']]),
        ('a\tb\n"open\t5"\n', [['"open', '5"']]),
        ('a\tb\n"x\ty"\t"say ""hi"""\n', [["x\ty", 'say "hi"']]),
        ('a,b\n"x,y\nz",1\n"",""\n', [["x,y\nz", "1"], ["", ""]]),
    ],
)
def test_only_well_formed_quotes_enclose_a_cell(tmp_path, text, records):
    assert read_all(saved(tmp_path, text)) == [{"a": a, "b": b} for a, b in records]


def test_quotes_that_may_swallow_whole_rows_need_a_choice(tmp_path):
    path = saved(tmp_path, 'word\ttag\nHe\tPRP\n"\tQ\nhi\tUH\n"\tQ\n', "a.tsv")
    with pytest.raises(DataError, match=r"a\.tsv, line 3.*quoting=False.*quoting=True"):
        read_all(path)
    assert [record["word"] for record in read_all(Csv(path, quoting=False))] == ["He", '"', "hi", '"']
    assert [record["word"] for record in read_all(Csv(path, quoting=True))] == ["He", "\tQ\nhi\tUH\n"]


@pytest.mark.parametrize("end", ["", 'z"\t1\n'])
def test_a_lone_quote_swallows_nothing_however_far_the_next_one_is(tmp_path, end):
    path = saved(tmp_path, 'a\tb\n"x\t1\n' + "y\t2\n" * 2000 + end)
    with cut_small(Csv, 100, 1000):
        records = read_all(Csv(path, max_record_bytes=500))
    assert [record["a"] for record in records] == ['"x', *["y"] * 2000, *(['z"'] if end else [])]


@pytest.mark.parametrize("cell", ["x" * 5000, '"' + "x\n" * 2500 + '"', '"' + "x\n" * 2500])
def test_a_row_above_the_limit_is_refused(tmp_path, cell):
    with pytest.raises(DataError, match=r"a\.csv, line 3.*max_record_bytes"):
        read_all(Csv(saved(tmp_path, f"a,b\n1,2\n3,{cell}\n4,5\n"), max_record_bytes="4KB"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [(b"1,2,3,4", "4 cells where the header has 3"), (b'"1\n1",2', "2 cells"), (b"1,caf\xe9,3", "0xe9.*encoding=")],
)
def test_a_bad_row_fails_alone_and_is_located_by_its_physical_line(tmp_path, row, cause):
    before = ("sep=,\n" + written() + "\n,\n").encode()
    path = saved(tmp_path, before + row + b"\n7,8,9\n")
    line = before.count(b"\n") + 1
    assert re.search(rf"a\.csv, line {line}: .*{cause}", first_fault(path))
    assert indexed_of(path).records == len(RECORDS) + 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\na,b,a\n1,2,3\n", "line 2: the column name 'a' is repeated"),
        (b"caf\xe9,b\n1,2\n", "line 1: byte 0xe9.*encoding="),
        ("name;price, EUR\ntea;1,5\n", "line 1: the delimiter could be ',' or ';'.*delimiter="),
    ],
)
def test_a_bad_header_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=rf"a\.csv, {message}"):
        indexed_of(saved(tmp_path, text))


@pytest.mark.parametrize("title", ["Sales", "Sales;", "Sales, 2024, draft", "Sales;2024;draft"])
def test_a_title_that_may_be_the_header_names_the_option(tmp_path, title):
    path = saved(tmp_path, f"{title}\na;b\n1;2\n3;4\n")
    with pytest.raises(DataError, match=r"a\.csv, line 1.*skip_lines=1"):
        read_all(path)
    assert read_all(Csv(path, skip_lines=1)) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
    with pytest.raises(DataError, match="no header after its first 9 lines"):
        read_all(Csv(path, skip_lines=9))


@pytest.mark.parametrize(
    ("name", "text", "options", "records"),
    [
        ("a.csv", 'text\na;b\n""\n"c,d"\n', {}, [{"text": "a;b"}, {"text": ""}, {"text": "c,d"}]),
        ("a.tsv", "text\na,b\nc,d\n", {}, [{"text": "a,b"}, {"text": "c,d"}]),
        ("a.csv", "text\na;b\nc;d\n", {"skip_lines": 0}, [{"text": "a;b"}, {"text": "c;d"}]),
        ("a.csv", ",text\n0,a\n1,b\n", {}, [{"": "0", "text": "a"}, {"": "1", "text": "b"}]),
        ("a.csv", '"a;b",c\n1;2,3\n', {}, [{"a;b": "1;2", "c": "3"}]),
        ("a.csv", "a;b, c\n1;2\n", {}, [{"a": "1", "b, c": "2"}]),
        ("a.csv", "a;b, c\n1;2,5\n", {"delimiter": ";"}, [{"a": "1", "b, c": "2,5"}]),
        ("a.csv", "a, b\n1, 2\n3,4\n", {}, [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ("a.csv", "a^b\n1^2\n", {"delimiter": "^"}, [{"a": "1", "b": "2"}]),
    ],
)
def test_the_header_decides_the_columns(tmp_path, name, text, options, records):
    assert read_all(Csv(saved(tmp_path, text, name), **options)) == records


def test_a_value_in_a_column_with_no_name_is_not_dropped(tmp_path):
    assert "line 3: the cell 'x' is in a column that has no name" in first_fault(saved(tmp_path, "a,b,\n1,2,\n3,4,x\n"))


@given(
    st.lists(st.lists(st.text('a,\t;"\r\n é', max_size=6), min_size=2, max_size=2), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    CUTS,
)
def test_rows_match_the_csv_module_wherever_the_file_is_cut(tmp_path_factory, rows, delimiter, ending, quoting, cuts):
    # A writer quotes only the line breaks that are in its own terminator.
    lines = [written([row], delimiter=delimiter, quoting=quoting)[:-2] + ending for row in [["a", "b"], *rows]]
    text = "".join(lines)
    parsed = list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter))
    filled = [number for number, line in enumerate(lines[1:]) if line.replace(delimiter, "").strip()]
    kept = range(max(filled, default=-1) + 1)
    source = Csv(saved(tmp_path_factory.mktemp("csv"), text), quoting=True, header=True)
    with cut_small(Csv, *cuts):
        assert read_all(source) == [parsed[number] for number in kept]
        indexed = indexed_of(source)
    for record, number in enumerate(kept):
        assert indexed.locate(record).endswith(f"line {''.join(lines[: number + 1]).count(ending[-1]) + 1}")


@given(
    st.lists(st.sampled_from(['"', '"', "\t", "\n", "\n", "x", "\r"]), max_size=40).map("".join),
    st.sampled_from([None, True]),
    CUTS,
)
def test_stray_quotes_give_the_same_rows_wherever_the_file_is_cut(tmp_path_factory, text, quoting, cuts):
    def rows(chunk, block):
        path = saved(tmp_path_factory.mktemp("csv"), "a\tb\n" + text)
        with cut_small(Csv, chunk, block):
            try:
                indexed = indexed_of(Csv(path, skip_lines=0, quoting=quoting))
            except DataError as error:
                return str(error).removeprefix(str(path))
        return [row for n in range(len(indexed.counts)) for _, row in next(indexed.read(n, n + 1))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dialect, "regular_quotes", lambda *_: None)
        whole = rows(1000, 1000)
    assert rows(*cuts) == whole
    if isinstance(whole, list):
        assert b"".join(b"".join(whole).split()) == "".join(text.split()).encode()
