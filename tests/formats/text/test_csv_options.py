"""Files with no header, other dialects, chosen columns and short rows, and the errors that lead to those options."""

import pickle

import pytest

from lightning_shards import Csv
from lightning_shards.base.errors import DataError, OptionError
from tests.formats.csv_files import records_of, rows_of, saved
from tests.formats.cutting import cut_small, first_fault
from tests.reading import indexed_of, read_all

HEADERLESS = {
    "plain": ("5.1,3.5,a\n4.9,3.0,b\n", [["5.1", "3.5", "a"], ["4.9", "3.0", "b"]]),
    "quoted": ('"3","Title","Text, more"\n"4","A","B"\n', [["3", "Title", "Text, more"], ["4", "A", "B"]]),
    "repeated value": ("1,1,a\n2,3,b\n", [["1", "1", "a"], ["2", "3", "b"]]),
    "empty cells": ("1,,\n2,3,b\n", [["1", "", ""], ["2", "3", "b"]]),
    "several lines": ('1,"a\nb",c\r\n2,d,e\r\n', [["1", "a\nb", "c"], ["2", "d", "e"]]),
    "tabs": ("1\ta, b\tc\n2\td\te\n", [["1", "a, b", "c"], ["2", "d", "e"]]),
    "spaced": (
        "39, State-gov, 77516\n50, Private, 83311\n",
        [["39", "State-gov", "77516"], ["50", "Private", "83311"]],
    ),
    "byte order mark": ("\ufeff1;2;3\n", [["1", "2", "3"]]),
}


@pytest.mark.parametrize("form", HEADERLESS)
@pytest.mark.parametrize(("options", "keys"), [({"header": False}, "012"), ({"names": ["x", "y", "z"]}, "xyz")])
def test_a_file_with_no_header_gives_every_row(tmp_path, form, options, keys):
    text, rows = HEADERLESS[form]
    saved(tmp_path, text, "1.csv"), saved(tmp_path, text + text.lstrip("\ufeff") * 3, "2.csv")
    source = Csv(tmp_path, **options)
    assert records_of(source) == [dict(zip(keys, row, strict=True)) for row in rows * 5]
    assert indexed_of(source).locate(0).endswith("1.csv, line 1")


@pytest.mark.parametrize(
    "text",
    [
        "5.1,3.5,a\n4.9,3.0,b\n",
        '"3","Title","Text"\n"4","A","B"\n',
        "a,-1e-3,b\nc,1,d\n",
        "a;0,5;b\nc;1;d\n",
        "0,1,2\n3,4,5\n",
        "NA,.5\n1,2\n",
        "hám\tGo now\nspam\tWin\nhám\tOk\n",
    ],
)
def test_a_first_row_that_looks_like_data_is_refused_until_header_is_set(tmp_path, text):
    path, rows = saved(tmp_path, text), text.count("\n")
    assert len(read_all(Csv(path, header=True))) == rows - 1
    with pytest.raises(DataError, match=r"a\.csv, line 1: .*(number|'hám' comes again).*names=.*=False.*header=True"):
        read_all(path)
    assert len(read_all(Csv(path, header=False))) == rows


@pytest.mark.parametrize(
    "text",
    [
        ",f1,2nd,nan,1_000\n1,2,3,4,5\n",
        "id,2019,2020\n1,2,3\n",
        ",0,1\n0,a,b\n",
        "0,1,2\n0.5,1.0,2.5\n",
        "word,n\nword,5\n",
    ],
)
def test_a_header_that_the_rows_bear_out_needs_no_option(tmp_path, text):
    path = saved(tmp_path, text)
    assert [list(record) for record in read_all(path)] == [text.partition("\n")[0].split(",")]
    assert indexed_of(Csv(path, header=True)).fingerprint() == indexed_of(path).fingerprint()


def test_a_repeated_name_names_the_options(tmp_path):
    with pytest.raises(DataError, match=r"line 1: the column name 'a' is repeated.*names=.*header=False"):
        read_all(saved(tmp_path, "a,a,b\nc,d,e\n"))


@pytest.mark.parametrize(
    "options", [{}, {"names": ["id", "é"]}, {"names": ["n", "t"], "header": True}, {"types": {"id": "int8"}}]
)
def test_the_header_is_left_out_wherever_it_comes_again(tmp_path, options):
    source = Csv(saved(tmp_path, 'id,é\n1,à\nid,é\n2,id\n\ufeff"id","é"\r\n3,c\nid,é\n'), **options)
    assert [(int(number), text) for number, text in rows_of(source)] == [(1, "à"), (2, "id"), (3, "c")]
    assert indexed_of(source).locate(2).endswith("line 6")


def test_a_row_that_only_may_be_the_header_stays(tmp_path):
    assert rows_of(Csv(saved(tmp_path, "word\na\nword\n"), names=["word"])) == [["a"], ["word"]]
    assert rows_of(Csv(saved(tmp_path, "0,1\n0,1\n", "b.csv"), header=True)) == [["0", "1"]]


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_row_of_empty_cells_is_a_record_between_others(tmp_path, delimiter):
    path = saved(tmp_path, ("a,b\n1,2\n,\n\n3,4\n" + ",\n" * 40).replace(",", delimiter))
    assert rows_of(path) == [["1", "2"], ["", ""], ["3", "4"]]
    assert repr(rows_of(Csv(path, types="float32"))) == "[[1.0, 2.0], [nan, nan], [3.0, 4.0]]"
    assert indexed_of(path).locate(2).endswith("line 5")


def test_names_replace_a_header_and_must_cover_it(tmp_path):
    path = saved(tmp_path, "a,a,\n1,2,\n")
    assert records_of(Csv(path, header=True, names=["x", "y"])) == [{"x": "1", "y": "2"}]
    with pytest.raises(DataError, match="line 1: the header has 2 names, and names= has 1"):
        read_all(Csv(path, header=True, names=["x"]))


def test_too_few_names_lose_no_cell_in_silence(tmp_path):
    path = saved(tmp_path, "1,2,3\n4,5,6\n")
    assert "line 1: the row has 3 cells where names= has 2" in first_fault(Csv(path, names=["x", "y"]))


def test_without_a_header_no_row_is_taken_for_a_title(tmp_path):
    path = saved(tmp_path, "Sales\n\n1,2\n3,4\n5,6\n")
    assert "line 1: the row has 1 cell" in first_fault(Csv(path, names=["x", "y"]))
    assert rows_of(Csv(path, header=False, skip_lines=1)) == [["1", "2"], ["3", "4"], ["5", "6"]]


def test_without_a_header_a_stated_delimiter_keeps_the_spaces_after_it(tmp_path):
    path = saved(tmp_path, "1, a\n2, b\n")
    assert rows_of(Csv(path, header=False, delimiter=",")) == [["1", " a"], ["2", " b"]]
    assert rows_of(Csv(path, header=False, delimiter=", ")) == [["1", "a"], ["2", "b"]]


UNQUOTED = 'id\ttext\n1\t"Yes"\n' + "2\tplain\n" * 20 + '3\t"No" he said\n'


@pytest.mark.parametrize("cuts", [(7, 7), (1 << 20, 4096)])
def test_a_tsv_file_with_a_bare_quote_is_read_as_written(tmp_path, cuts):
    path = saved(tmp_path, UNQUOTED, "a.tsv")
    for quoting, first in (None, '"Yes"'), (True, "Yes"), (False, '"Yes"'):
        with cut_small(Csv, *cuts):
            records = read_all(Csv(path, quoting=quoting))
        assert [list(record.values())[1] for record in records] == [first, *["plain"] * 20, '"No" he said']


def test_tsv_files_that_disagree_about_quotes_are_refused(tmp_path):
    saved(tmp_path, 'a\tb\n1\t"Yes"\n', "1.tsv"), saved(tmp_path, 'a\tb\n2\tx\n3\t5" disk\n', "2.tsv")
    with pytest.raises(DataError, match=r"1\.tsv, line 2: .*2\.tsv, line 3 .*quoting=False.*quoting=True"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('a\tb\n1\t"Yes"\n2\t"say ""No"""\r\n3\t"x\ny"\n', ["Yes", 'say "No"', "x\ny"]),
        ('a\tb\n1\t5" disk\n2\t"No" he \\"said\\"\n', ['5" disk', '"No" he \\"said\\"']),
        ('a,b\n1,"Yes"\n2,"No" he said\n', ["Yes", '"No" he said']),
        ('a,b\n"C:\\","D:\\"\n2,"say \\""hi\\"""\n', ["D:\\", 'say \\"hi\\"']),
    ],
)
def test_regular_quoting_and_quotes_that_all_stay_need_no_option(tmp_path, text, cells):
    assert [record["b"] for record in read_all(saved(tmp_path, text))] == cells


@pytest.mark.parametrize("cell", ['"say \\"hi\\""', '"a\\",b"', '"5\\""', '"\\"a\\"\nb"'])
def test_quotes_after_a_backslash_are_refused_until_escapechar_is_set(tmp_path, cell):
    path = saved(tmp_path, f'id,text\n1,"x,y"\n2,{cell}\n3,z\n')
    with pytest.raises(DataError, match=r"a\.csv, line 3: .*escapechar="):
        read_all(path)
    assert read_all(Csv(path, escapechar="\\"))[1]["text"] == cell[1:-1].replace("\\", "")


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ('1,"say \\"hi\\""\n2,"a\\\\"\n3,"b\\",\nc"\n', {"escapechar": "\\"}, ['say "hi"', "a\\", 'b",\nc']),
        ('1,a\\,b\n2,c\\\nd\n3,"e""f"\n', {"escapechar": "\\"}, ["a,b", "c\nd", 'e"f']),
        ('1,"a\\,b\n2,c"\n3,d\n', {"escapechar": "\\", "quoting": False}, ['"a,b', 'c"', "d"]),
        ("1,'a,b'\n2,'it''s\n\"so\"'\n3,\"c\"\n", {"quotechar": "'"}, ["a,b", 'it\'s\n"so"', '"c"']),
        ("1,it's\n2,'tis\n3,so\n", {"quotechar": "'"}, ["it's", "'tis", "so"]),
        ('1::Star Wars: IV, 1977\n2::"a::b\nc"\n3:::\n', {"delimiter": "::"}, ["Star Wars: IV, 1977", "a::b\nc", ":"]),
        ('  1   a,b \n 2\t"c  d"\r\n\n3 \t e\xa0f\n', {"delimiter": "whitespace"}, ["a,b", "c  d", "e\xa0f"]),
    ],
)
def test_other_dialects_with_a_header_and_without(tmp_path, text, options, rows):
    wanted = [{"id": str(number), "text": cell} for number, cell in enumerate(rows, 1)] * 3
    assert records_of(Csv(saved(tmp_path, text * 3), names=["id", "text"], **options)) == wanted
    header = "id" + options.get("delimiter", ",").replace("whitespace", "   ") + "text\n"
    assert records_of(Csv(saved(tmp_path, header + text * 3, "b.csv"), **options)) == wanted


def test_a_first_cell_in_other_quotes_does_not_decide_the_delimiter(tmp_path):
    path = saved(tmp_path, "'a,b';1\n'c,d';2\n")
    assert rows_of(Csv(path, quotechar="'", header=False)) == [["a,b", "1"], ["c,d", "2"]]


STRAY = "v1,v2,,,\nham,Hello,,,\nspam,Win, now,a prize,\n" + "ham,Bye,,,\n" * 5


def test_columns_takes_some_in_its_order_and_ignores_stray_cells(tmp_path):
    path = saved(tmp_path, STRAY)
    assert "line 3: the cell ' now'" in (fault := first_fault(path)) and "columns=['v1', 'v2']" in fault
    assert rows_of(Csv(path, columns=["v2", "v1"])) == [["Hello", "ham"], ["Win", "spam"], *[["Bye", "ham"]] * 5]


def test_columns_that_are_left_out_may_differ_between_files_or_share_a_name(tmp_path):
    saved(tmp_path, "x,a,x,b\n0,1,0,2\n", "1.csv"), saved(tmp_path, "b;y;a\n4;0;3\n", "2.csv")
    assert records_of(Csv(tmp_path, columns=["a", "b"])) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
    with pytest.raises(DataError, match=r"2\.csv: columns= names 'x', but the columns are \['b', 'y', 'a'\]"):
        read_all(Csv(tmp_path / "2.csv", columns=["x"]))
    with pytest.raises(DataError, match=r"1\.csv, line 1: the column name 'x' is repeated"):
        read_all(Csv(tmp_path, columns=["x"]))


@pytest.mark.parametrize("fill", ["", "nan"])
def test_fill_completes_short_rows_even_if_most_are_short(tmp_path, fill):
    path = saved(tmp_path, "a,b,c\n" + "1,2\n" * 6 + "3\n4,5,6\n")
    assert rows_of(Csv(path, fill=fill)) == [*[["1", "2", fill]] * 6, ["3", fill, fill], ["4", "5", "6"]]
    assert rows_of(Csv(path, fill=fill, columns=["c"])) == [*[[fill]] * 7, ["6"]]
    assert 'fill=""' in first_fault(Csv(path, skip_lines=0))


@pytest.mark.parametrize("options", [{"fill": ""}, {"columns": ["a"]}])
def test_a_row_wider_than_the_header_stays_bad(tmp_path, options):
    assert "line 3: the row has 3 cells" in first_fault(Csv(saved(tmp_path, "a,b\n1,2\n3,4,5\n"), **options))


@pytest.mark.parametrize(
    "options",
    [
        *({"delimiter": bad} for bad in ["\\t", '"', "", "tab", "\\s+", "\n", "§"]),
        *({"quotechar": bad} for bad in [None, "", "''", ","]),
        *({"escapechar": bad} for bad in ['"', "\\\\", " "]),
        *({"names": bad} for bad in ["abc", [], ["a", "a"], [0, 1]]),
        *({"types": bad} for bad in ["text", "float16", {}, {"a": None}, {0: "int64"}, ["int64"]]),
        {"delimiter": "'", "quotechar": "'"},
        {"skip_lines": -1},
        {"quoting": 3},
        {"header": 0},
        {"columns": "a"},
        {"fill": 0},
    ],
    ids=repr,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(OptionError, match=f"{next(iter(options))}="):
        Csv("a.csv", **options)


def test_each_option_has_its_own_index_and_fingerprint_and_survives_pickling(tmp_path):
    path = saved(tmp_path, "a,b\n1,2\n3,4\n")
    options = [{}, {"header": False}, {"names": ["x", "y"]}, {"names": ["x", "y"], "header": True}, {"fill": ""}]
    options += [{"columns": ["a"]}, {"quotechar": "'"}, {"escapechar": "\\"}, {"types": "int8"}]
    sources = [pickle.loads(pickle.dumps(Csv(path, **one))) for one in options]
    assert len({repr(source.scan_options()) for source in sources}) == len(options)
    assert len({repr(indexed_of(source).fingerprint()) for source in sources}) == len(options)


def test_every_option_at_once(tmp_path):
    text = "".join(f"{number}::'a\\'\n::b'" + "::c" * (number % 2) + "\n" for number in range(600))
    options = {"delimiter": "::", "quotechar": "'", "escapechar": "\\", "fill": "", "columns": ["text", "id"]}
    source = Csv(saved(tmp_path, text), names=["id", "text", "more"], types={"id": "int32"}, **options)
    assert read_all(source) == [{"text": "a'\n::b", "id": number} for number in range(600)]


@pytest.mark.parametrize("text", ["2020-01-01,a\n2020-01-02,b\n2020-01-03,c\n", "9.jpg,a\n10.jpg,b\n11.jpg,c\n"])
def test_a_first_row_of_dates_or_numbered_names_is_no_header(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=r"only in its digits.*header=False"):
        read_all(path)


@pytest.mark.parametrize(
    "text", [",0\n0,a\n1,b\n", "0,1\n0.5,0.25\n1.5,2.0\n", "0,1,label\n0.5,0.1,a\n1.5,2.0,b\n", "q1,q2\nq2,a\nb,c\n"]
)
def test_the_numbers_that_pandas_gives_columns_are_a_header(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    assert [list(record) for record in read_all(path)] == [text.split()[0].split(",")] * 2
