"""Indented objects, and files whose only record more likely holds the records."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import JsonLines
from lightning_shards.base.errors import DataError
from tests.formats.cutting import CUTS, cut_small, first_fault
from tests.formats.text.test_json_array import RECORDS, VALUES, saved
from tests.reading import indexed_of, read_all

WRAPPER = {"info": {"authors": [{"name": "x"}]}, "labels": ["a"], "data": [{"a": 1}, {"a": 2}]}
WRAPPED = {
    "wrapper": ("a.json", WRAPPER, '"data", "info.authors", "labels".*field="data"'),
    "wrapper named jsonl": ("a.jsonl", WRAPPER, 'field="data"'),
    "array on one line": ("a.jsonl", [{"a": 1}, {"a": 2}], r'array of objects.*field="\*"'),
    "pandas": ("a.json", {"a": {"0": 1, "1": 2}, "b": {"0": "x", "1": "y"}}, 'orient="records", lines=True'),
    "pandas, named rows": ("a.json", {"a": {"x": 1}, "b": {"x": 2}}, 'orient="records", lines=True'),
    "pandas, split": ("a.json", {"columns": ["a"], "index": [0], "data": [[1000]]}, 'field="data"'),
    "largest last": ("a.json", {"tags": [{"a": 1}], "more": {"items": ["a" * 9]}, "n": 1}, 'field="more.items"'),
    "few texts": ("a.json", {"version": 1, "data": ["a", "b"]}, 'field="data"'),
    "under any key": ("a.json", {"version": 1, "texts": ["a", "b"]}, 'field="texts"'),
    "keyed": ("a.json", {"id1": {"a": 1}, "id2": {"a": 2}}, r'field="\*"'),
    "many keys": ("a.json", {str(key): "x" * 50 for key in range(2000)}, r'field="\*"'),
    "many texts": ("a.json", {"version": 1, "texts": ["x" * 50] * 2000}, 'field="texts"'),
}


@pytest.mark.parametrize("form", WRAPPED)
def test_a_lone_record_that_may_hold_the_records_is_refused(tmp_path, form):
    name, value, advice = WRAPPED[form]
    path = saved(tmp_path, json.dumps(value) + "\n", name)
    for _ in "cold", "warm":
        with pytest.raises(DataError, match=rf'{name} holds .*{advice}.*field="\."'):
            indexed_of(path)
    assert read_all(JsonLines(path, field=".")) == [value]


def test_a_shard_may_have_one_line(tmp_path):
    for number in range(2):
        saved(tmp_path, '{"messages": [{"a": 1}]}\n', f"{number}.jsonl")
    assert read_all(tmp_path) == [{"messages": [{"a": 1}]}] * 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"id": 1, "user": {"name": "x"}}'),
        ("a.json", '{"text": "[{"}'),
        ("a.json", '[{"data": [{"a": 1}]}]'),
        ("a.jsonl", '{"tokens": [1, 2]}'),
        ("a.jsonl", "[1, 2]"),
        ("a.jsonl", '{"messages": [{"a": 1}]}\n' * 2),
    ],
)
def test_ordinary_records_are_not_refused(tmp_path, name, text):
    assert len(read_all(saved(tmp_path, text, name))) == len(text.splitlines())


def test_each_file_of_one_indented_object_is_a_record(tmp_path):
    records = [{"id": number, "tags": ["a"], "box": {"x": 1}} for number in range(3)]
    for number, record in enumerate(records):
        saved(tmp_path, json.dumps(record, indent=number), f"{number}.json")
    assert read_all(tmp_path) == records


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(("indent", "between"), [(2, "\n"), (0, ""), (4, "\r\n\ufeff"), (None, ""), (None, " ")])
def test_objects_one_after_another_are_records(tmp_path, name, indent, between):
    records = [record | {"turns": [{"a": 1}]} for record in RECORDS]
    path = saved(tmp_path, between.join(json.dumps(record, indent=indent) for record in records), name)
    assert read_all(path) == records
    assert len(indexed_of(path).counts) > 4


@pytest.mark.parametrize("text", ['{"a": 1,\n "b": 2}', '{ "a": 1\n, "b": 2\n}', '{"a":\n1, "b": 2}'])
def test_other_ways_to_break_lines(tmp_path, text):
    assert read_all(saved(tmp_path, text + "\n" + text)) == [{"a": 1, "b": 2}] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(WRAPPER, indent=1), r' holds an object with arrays under "data".*field="data".*field="\."'),
        ('{"data": [\n{"a": 1}\n]}', ' holds .*field="data"'),
        (json.dumps({"a": {"b": [{}]}}, indent=1), r' holds .*field="a\.b"'),
        ('{\n"a": 1\n}\n{\n"a": 2', ", line 3: what follows here is not a whole JSON object"),
        ('{\n"a": 1\n}}\n{\n"a": 2}', ", line 3: .*a bracket closes nothing"),
        ('{\n"a": "x\n}\n{\n"a": "y\n}', ", line 2: .*a string is not closed"),
    ],
    ids=range(6),
)
def test_a_wrapper_or_a_broken_file_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=rf"a\.json{message}"):
        indexed_of(saved(tmp_path, text))


def test_a_bad_object_fails_alone(tmp_path):
    path = saved(tmp_path, '{\n"a": 1\n}\n{\n"a": oops\n}\n{\n"a": 3\n}\n')
    assert "a.json, line 4, byte 11: not valid JSON" in first_fault(path)
    assert indexed_of(path).records == 3


@pytest.mark.parametrize("first", ['{"a": 1,', '{"a": [', '{"a":', "{", '{"a": 1} {"a": 2}', '{"a": "x'])
def test_json_lines_whose_first_is_broken_stay_lines(tmp_path, first):
    path = saved(tmp_path, first + '\n{"a": 1}' * 3, "a.jsonl")
    assert indexed_of(path).records == 4
    assert "line 1: not valid JSON" in first_fault(path)


@given(
    st.lists(st.dictionaries(st.text('a"\\}{', max_size=2), VALUES, max_size=3), min_size=2, max_size=5),
    st.sampled_from([0, 2]),
    st.sampled_from(["\n", "\r\n", "\n\n "]),
    CUTS,
)
def test_objects_match_json_loads_wherever_the_file_is_cut(tmp_path_factory, values, indent, between, cuts):
    texts = [json.dumps(value, indent=indent, ensure_ascii=False) for value in values]
    path = saved(tmp_path_factory.mktemp("objects"), between.join(texts))
    with cut_small(JsonLines, *cuts):
        assert repr(read_all(path)) == repr(list(map(json.loads, texts)))


def test_a_bad_line_after_an_empty_object_fails_alone(tmp_path):
    assert indexed_of(saved(tmp_path, "{}\n1,\n2\n3\n")).records == 4
