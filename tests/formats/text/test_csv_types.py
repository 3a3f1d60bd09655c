"""`Csv(types=...)`: numbers that are parsed in bulk, and cells that are none."""

import gzip
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import Aligned, Csv, ShardedDataModule
from lightning_shards.base.errors import DataError, ShardsError
from lightning_shards.formats.csv import typed
from tests.formats.csv_files import AsRecords, batches_on, records_of, saved
from tests.formats.cutting import CUTS, cut_small
from tests.reading import indexed_of, read_all

COUNT = 600
TYPES = {"id": "int16", "x": "float32"}


def table(delimiter=",", ending="\n", cell="{}", bad=None):
    rows = [["id", "x", "text"], *([number, number / 4, f"00{number}"] for number in range(COUNT))]
    for number, row in (bad or {}).items():
        rows[number + 1] = row
    return "".join(delimiter.join(map(cell.format, row)) + ending for row in rows)


RECORDS = [{"id": number, "x": number / 4, "text": f"00{number}"} for number in range(COUNT)]
# The last item says whether pyarrow splits the rows too.
FORMS = {
    "plain": (table(), {}, True),
    "quoted": (table(";", "\r\n", '"{}"'), {}, True),
    "other quotes": (table(cell="'{}'"), {"quotechar": "'"}, True),
    "blank lines": (table("\t", "\n\n"), {}, True),
    "spaced": (table(", "), {}, True),
    "colons": (table("::"), {"delimiter": "::"}, True),
    "lined up": (table("\t", " \r\n", "{:>8}"), {"delimiter": "whitespace"}, True),
    "gzip": (gzip.compress(table().encode()), {}, True),
    "utf-16": (table().encode("utf-16"), {}, True),
    "old mac": (table(ending="\r"), {}, False),
    "rows of delimiters": (table(ending="\n,\n"), {}, False),
    "empty last columns": (table(ending=",,\n"), {}, False),
}


class AsColumns(ShardedDataModule):
    def transform_batch(self, columns, split):
        assert [type(columns[name]) for name in columns] == [np.ndarray, np.ndarray, list]
        return dict(columns)


class PerRecord(Csv):
    def decode(self, raw):
        return super().decode(raw) | {"seen": True}


def ids_in(batches):
    return sorted(int(one) for _, batch in batches for one in batch["id"])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_numbers(tmp_path, monkeypatch, form):
    text, options, in_one_call = FORMS[form]
    if in_one_call:
        monkeypatch.delattr(typed, "cells_of")
    assert repr(read_all(Csv(saved(tmp_path, text), types=TYPES, **options))) == repr(RECORDS)


@pytest.mark.parametrize("ranks", [1, 3])
def test_transform_batch_gets_arrays_of_the_types(tmp_path, ranks):
    batches = batches_on(ranks, AsColumns(Csv(saved(tmp_path, table()), types=TYPES), batch_size=32))
    assert ids_in(batches) == list(range(COUNT))
    for ids, batch in batches:
        assert (batch["id"].dtype, batch["x"].dtype) == (torch.int16, torch.float32)
        assert batch["id"].tolist() == (4 * batch["x"]).tolist() == list(map(int, batch["text"])) == list(ids)


def test_one_type_is_for_all_chosen_columns_and_for_the_fill(tmp_path):
    path = saved(tmp_path, "a,x,y\nb, 1.5 ,-2e3\nc,NaN,inf\nd,+7\n")
    source = Csv(path, types=np.float32, columns=["y", "x"], fill="0")
    assert repr(records_of(source)) == "[{'y': -2000.0, 'x': 1.5}, {'y': inf, 'x': nan}, {'y': 0.0, 'x': 7.0}]"


def test_large_integers_are_exact(tmp_path):
    source = Csv(saved(tmp_path, f"{2**63 - 1},{2**64 - 1}\n"), header=False, types={"0": "int64", "1": "uint64"})
    assert read_all(source) == [{"0": 2**63 - 1, "1": 2**64 - 1}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([1, "n/b", "t"], "the cell 'n/b' in column 'x' is not a number of type float32"),
        ([1, '"1,5"', "t"], "the cell '1,5' in column 'x'"),
        (["", 1, "t"], "the cell in column 'id' is empty"),
        (["0xFFFF", 1, "t"], "the cell '0xFFFF' in column 'id'"),
        (["1e9999", 1, "t"], "the cell '1e9999' in column 'id'"),
        ([1.5, "?", "t"], "the cell '1.5' in column 'id' is not a number of type int16"),
        ([32768, 1, "t"], "the cell '32768' in column 'id'"),
        ([1, 2], "the row has 2 cells"),
    ],
)
def test_a_cell_that_does_not_parse_is_named_by_the_one_rank_that_has_it(tmp_path, row, cause):
    data = AsColumns(Csv(saved(tmp_path, table(bad={300: row})), types=TYPES), batch_size=32)
    errors = []
    for rank in range(3):
        try:
            list(data.loader("train", rank=rank, world_size=3))
        except DataError as error:
            errors.append(str(error))
    assert len(errors) == 1 and f"a.csv, line 302: {cause}" in errors[0]


@pytest.mark.parametrize(
    ("module", "source"), [(AsColumns, Csv), (ShardedDataModule, Csv), (ShardedDataModule, PerRecord)]
)
def test_only_the_bad_rows_are_skipped(tmp_path, module, source):
    bad = {0: ["", 1, "t"], 7: [1, "x", "t"], 8: [1], 300: [1, 2, 3, 4], COUNT - 1: [1 << 20, 1, "t"]}
    path = saved(tmp_path, table(bad=bad))
    data = module(source(path, types=TYPES, skip_lines=0), batch_size=32, on_error="skip", max_bad_share=0.5)
    batches = [(None, batch) for batch in data.loader("train")]
    assert ids_in(batches) == [number for number in range(COUNT) if number not in bad]
    assert all(batch["id"].tolist() == (4 * batch["x"]).tolist() for _, batch in batches)


def test_a_bad_row_is_named_as_a_part_of_aligned(tmp_path):
    parts = {"row": Csv(saved(tmp_path, "a\n1\nx\n"), types="int8"), "line": saved(tmp_path, "p\nq\n", "b.txt")}
    with pytest.raises(DataError, match=r"a\.csv, line 3 and .*b\.txt, line 2: the cell 'x'"):
        list(AsRecords(Aligned(parts), batch_size=2).loader("train"))


@pytest.mark.parametrize("whole", ["1", "1.0", "+1", "1.000e+00", "0x1"])
def test_missing_floats_are_nan_and_whole_floats_are_integers(tmp_path, whole):
    path = saved(tmp_path, f"n,x\n{whole},\n{2**53 + 1},NA\n3,0.5\n")
    records = read_all(Csv(path, types={"n": "int64", "x": "float32"}))
    assert repr([list(record.values()) for record in records]) == f"[[1, nan], [{2**53 + 1}, nan], [3, 0.5]]"


def test_a_type_may_name_a_column_that_only_the_evaluation_data_lacks(tmp_path):
    saved(tmp_path, "x,y\n1,2\n", "train.csv"), saved(tmp_path, "x\n3\n", "test.csv")
    data = ShardedDataModule(splits_from=Csv(tmp_path, types={"x": "int64", "y": "int64"}))
    assert [batch["x"].tolist() for split in ("train", "test") for batch in data.loader(split)] == [[1], [3]]
    with pytest.raises(DataError, match=r"train\.csv: types= names 'z', but the columns are \['x', 'y'\]"):
        list(ShardedDataModule(Csv(tmp_path / "train.csv", types={"z": "int64"})).loader("train"))


def test_without_pyarrow_the_error_comes_before_any_reading(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.csv", None)
    with pytest.raises(ShardsError, match="pip install pyarrow"):
        indexed_of(Csv(saved(tmp_path, table()), types="float32"))


def outcomes(source):
    """Each row's record, or why it has none."""
    indexed, found = indexed_of(source), []
    for block in indexed.read(0, len(indexed.counts)):
        for row in range(len(block)):
            try:
                found.append(source.decode(block[row]))
            except ValueError as error:
                found.append(str(error))
    return found


NUMBERS = ["1", "-2", "+3", "007", "0x1F", "300", "1.5", ".5", "1e3", "1e99", "nan", "-inf", "nanny", "", " 4 ", '"5"']
TEXTS = ["a", "é", "", '"x,\ny"', '"a" b', '5"', '"', "x\ry", "\ufeff", "\\,", " ", "\x1f", "\0", ":", "\t"]


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from(TEXTS), st.sampled_from(NUMBERS), st.sampled_from(TEXTS)), max_size=6),
    st.sampled_from([",", "\t", "::", "whitespace"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([{"quoting": True}, {"quoting": False}, {"escapechar": "\\"}, {"quoting": True, "fill": "9"}]),
    st.sampled_from(["float32", "int8", "uint64"]),
    CUTS,
)
def test_a_rows_outcome_does_not_depend_on_the_rows_that_it_is_parsed_with(
    tmp_path_factory, rows, delimiter, ending, options, kind, cuts
):
    between = delimiter.replace("whitespace", "  ")
    path = saved(
        tmp_path_factory.mktemp("csv"), "".join(between.join(row) + ending for row in [["first", "n", "b"], *rows])
    )
    options = options | {"delimiter": delimiter, "skip_lines": 0, "header": True}
    source = Csv(path, types={"n": kind}, **options)
    with cut_small(Csv, *cuts), pytest.MonkeyPatch.context() as patch:
        together = outcomes(source)
        patch.setattr(typed, "_AT_ONCE", 1)
        by_block = outcomes(source)
        patch.setattr(typed, "read_columns", lambda *_: None)
        assert repr(together) == repr(by_block) == repr(outcomes(source))
        for record, texts in zip(together, outcomes(Csv(path, **options)), strict=True):
            if isinstance(record, dict):
                number = int(texts["n"], 16) if "x" in texts["n"] else float(texts["n"].strip() or "nan")
                with np.errstate(over="ignore"):
                    assert repr(record) == repr(texts | {"n": np.dtype(kind).type(number).item()})
