"""`JsonLines(field=...)`: the records inside one document."""

import gzip
import json
import pickle
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import JsonLines
from lightning_shards.base.errors import DataError, OptionError
from tests.formats.cutting import CUTS, cut_small, first_fault
from tests.formats.text.test_json_array import RECORDS, VALUES, saved
from tests.reading import indexed_of, read_all

DOCUMENT = {"info": {"data": [0]}, "note": '"data": [1]', "data": RECORDS, "more": [{"data": [2]}]}
INDENTED = json.dumps(DOCUMENT, indent=2, ensure_ascii=False)
SAVED_AS = {
    "one line": json.dumps(DOCUMENT).encode(),
    "indented": INDENTED.encode(),
    "windows": INDENTED.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": INDENTED.replace("\n", "\r").encode(),
    "utf-16": INDENTED.encode("utf-16"),
    "gzip": gzip.compress(INDENTED.encode()),
}
KEYS = st.sampled_from(["a", "b", "a.b", "*", "é", '"', "\\", "]", "__key__"])


def with_keys(members):
    return [(value if isinstance(value, dict) else {"value": value}) | {"__key__": key} for key, value in members]


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_array_under_a_key_gives_the_records(tmp_path, form):
    assert read_all(JsonLines(saved(tmp_path, SAVED_AS[form]), field="data")) == RECORDS


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "field", "records"),
    [
        ({"info": {}, "data": [{"a": 1}, {"a": 2}]}, "data", [{"a": 1}, {"a": 2}]),
        ({"b": [0], "a": {"c": [1], "b": [2, 3]}}, "a.b", [2, 3]),
        ({"a.b": [1], "a": {"b": [2]}}, r"a\.b", [1]),
        ({"id1": {"a": 1}, "id2": {}}, "*", [{"a": 1, "__key__": "id1"}, {"__key__": "id2"}]),
        ({"a": {"x": "text"}}, "a.*", [{"value": "text", "__key__": "x"}]),
        ([{"a": 1}, 2], "*", [{"a": 1}, 2]),
        ({"data": [{"a": 1}]}, ".", [{"data": [{"a": 1}]}]),
        ([{"a": 1}, 2], ".", [[{"a": 1}, 2]]),
        ({"data": []}, "data", []),
    ],
)
def test_each_form_of_field(tmp_path, document, field, records, indent):
    assert read_all(JsonLines(saved(tmp_path, json.dumps(document, indent=indent)), field=field)) == records


def test_each_field_has_its_own_index_and_fingerprint(tmp_path):
    path = saved(tmp_path, '{"a": [1, 2], "b": [3, 4]}')
    a, b = (pickle.loads(pickle.dumps(JsonLines(path, field=field))) for field in "ab")
    assert [read_all(a), read_all(b), read_all(JsonLines(path, field="."))] == [
        [1, 2],
        [3, 4],
        [{"a": [1, 2], "b": [3, 4]}],
    ]
    assert indexed_of(a).fingerprint() != indexed_of(b).fingerprint()


@pytest.mark.parametrize("field", ["", "a..b", ".a", "a.", "*.a", "a\\", 0, ["a"]])
def test_a_malformed_field_is_refused(field):
    with pytest.raises(OptionError, match="field="):
        JsonLines("a.json", field=field)


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ('{"rows": [], "a.b": []}', "data", r"""has no key 'data'. Choose among "rows", "a\\\\.b"\."""),
        ('{"data": {"x": {}}}', "data", r'is an object.*field="data\.\*"'),
        ('{"data": null}', "data", "neither an array nor an object"),
        ('{"a": 1}', "a.b", '"a" is not an object'),
        ("[1]", "data", r'the document is an array.*field="\*"'),
        ('{"data": [1]}\n{"data": [2]}', "data", "line 2: more follows.*`transform`"),
        ('{"data": [1,\n2', "data", "line 1: .*array is never closed"),
        ('{"data": [1, 2]', "data", "never closed"),
        ('{"data": [1] 2, "b": 3}', "data", "not valid JSON"),
        ('{"data": [1, 2}}', "data", "not valid JSON"),
        ('{"data": [\n"a,\n"b"]}', "data", "line 2: .*a string is not closed"),
        ('// note\n{"data": [1]}', "data", "line 1: .*starts with '// note"),
        ("{data: [1]}", "data", "not valid JSON"),
    ],
)
def test_a_document_that_does_not_fit_is_refused(tmp_path, text, field, message):
    with pytest.raises(DataError, match=rf"a\.json, .*{message}"):
        indexed_of(JsonLines(saved(tmp_path, text), field=field))


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ('{"data": [1,\n  oops, 3]}', "data", "line 2, byte 15: not valid JSON.*oops"),
        ('{"a": {},\n"b": {"x": oops}}', "*", "line 2, byte 10: not valid JSON.*oops"),
        ('{"a": {},\n"b" {}}', "*", "line 2, byte 10: not valid JSON"),
        ('{"a": {},}', "*", "a comma too many"),
    ],
)
def test_a_bad_record_is_located(tmp_path, text, field, message):
    assert re.search(message, first_fault(JsonLines(saved(tmp_path, text), field=field)))


def test_the_size_limit_is_for_a_record_and_not_for_what_is_passed_over(tmp_path):
    path = saved(tmp_path, json.dumps({"other": ["x" * 1000], "data": RECORDS}))
    assert read_all(JsonLines(path, field="data", max_record_bytes=200)) == RECORDS
    with pytest.raises(DataError, match=r"a\.json, line 1.*max_record_bytes"):
        indexed_of(JsonLines(path, field="other", max_record_bytes=200))


@pytest.mark.parametrize("field", ["data", "keyed.*"])
def test_indexing_does_not_hold_the_document(tmp_path, field):
    values = {str(number): "x" * 1000 for number in range(15_000)}
    path = saved(tmp_path, json.dumps({"data": list(values.values()), "keyed": values}))
    tracemalloc.start()
    try:
        indexed = indexed_of(JsonLines(path, field=field))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
    assert indexed.records == 15_000 and len(indexed.counts) > 100 and not indexed.joined.any()


@st.composite
def documents(draw):
    """Text in which keys may repeat, and the keys that lead to an array or an object in it."""
    indent, escape = draw(st.sampled_from([None, 0, 2])), draw(st.booleans())
    space = draw(st.sampled_from(["", " ", "\r\n\t"]))

    def dumps(value):
        return json.dumps(value, indent=indent, ensure_ascii=escape)

    def object_of(members):
        return "{" + ",".join(space + dumps(key) + space + ":" + text + space for key, text in members) + space + "}"

    members = st.lists(st.tuples(KEYS, VALUES.map(dumps)), max_size=5)
    text = draw(st.lists(VALUES, max_size=6).map(dumps) | members.map(object_of))
    keys = draw(st.lists(KEYS, max_size=3))
    for key in reversed(keys):
        text = object_of([*draw(members), (key, text), *(one for one in draw(members) if one[0] != key)])
    return space + text + space, keys


@given(documents(), st.booleans(), st.booleans(), CUTS)
def test_records_match_json_loads_wherever_the_file_is_cut(tmp_path_factory, document, star, compress, cuts):
    text, keys = document
    value = json.loads(text)
    for key in keys:
        value = value[key]
    star = star or isinstance(value, dict) or not keys
    field = ".".join([re.sub(r"[.*\\]", r"\\\g<0>", key) for key in keys] + ["*"] * star)
    path = saved(tmp_path_factory.mktemp("field"), gzip.compress(text.encode()) if compress else text)
    with cut_small(JsonLines, *cuts):
        records = read_all(JsonLines(path, field=field))
    if isinstance(value, dict):
        # A key that repeats is at the place of its last value here, and of its first in a dict.
        records.sort(key=lambda record: list(value).index(record["__key__"]))
        value = with_keys(value.items())
    assert repr(records) == repr(value)


def test_the_last_value_of_a_key_counts_at_its_own_place(tmp_path):
    path = saved(tmp_path, '{"b": 1, "a": 2, "\\u0062": 3, "c": 4}')
    assert read_all(JsonLines(path, field="*")) == with_keys([("a", 2), ("b", 3), ("c", 4)])
