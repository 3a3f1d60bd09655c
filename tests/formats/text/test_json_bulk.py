import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards.batching.collate import collate, collate_rows
from lightning_shards.formats.json.rows import decode_all, decode_columns
from tests.batching.test_collate import spelled_out

KINDS = [st.integers(), st.floats(), st.booleans(), st.text(max_size=3), st.integers(0, 2**60) | st.floats(0, 1)]
KINDS += [st.none() | st.integers() | st.booleans() | st.text(max_size=1) | st.lists(st.integers(), max_size=1)]
keys = st.text('ab"é\\ ', max_size=2)
shapes = st.dictionaries(keys, st.sampled_from(KINDS), max_size=3).map(st.fixed_dictionaries)
GOOD = b'{"n": 1, "x": 0.5, "text": "a", "ok": true}\n'


def collate_objects(lines):
    columns = decode_columns(lines)
    return columns and collate_rows(columns)


@settings(max_examples=300)
@given(st.lists(shapes, min_size=1, max_size=2).flatmap(lambda some: st.lists(st.one_of(some), min_size=2, max_size=4)))
def test_the_fast_path_gives_the_same_batch_or_none(records):
    lines = [json.dumps(record).encode() + b"\n" for record in records]
    batch, values = collate_objects(lines), decode_all(lines)
    assert batch is None or spelled_out(batch) == spelled_out(collate(records))
    assert values is None or repr(values) == repr(records)


def test_plain_records_take_it():
    assert spelled_out(collate_objects([GOOD] * 2)) == spelled_out(collate([json.loads(GOOD)] * 2))
    assert decode_all([GOOD, b"[1]\r\n", b"null"]) == [json.loads(GOOD), [1], None]


@pytest.mark.parametrize(
    "broken",
    [
        [GOOD.strip() + GOOD],
        [GOOD[:9]],
        [b""],
        # Each of these has as many values as lines.
        [GOOD[:7], GOOD[8:], GOOD.strip() + b"," + GOOD],
        [b"[1\n", b"2]\n", b"3, 4, 5\n"],
        [b'"a', b'b"', b"3, 4, 5\n"],
    ],
)
def test_broken_lines_do_not_make_up_for_each_other(broken):
    assert decode_all([GOOD, *broken]) is collate_objects([GOOD, *broken]) is None
