import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards.plan import holdout, id_set
from lightning_shards.plan.hashing import scramble
from lightning_shards.plan.holdout import Draw, FileShapes, Held, by_value
from lightning_shards.plan.id_set import IdSet

NONE = Draw(0.0, 0)
# Each file is the records in its units, and the bytes of a record.
files = st.lists(
    st.tuples(st.lists(st.integers(1, 400), min_size=1, max_size=60), st.sampled_from([10, 5_000, 100_000])),
    min_size=1,
    max_size=5,
)
draws = st.builds(Draw, st.floats(0.001, 0.49), st.integers(0, 3))


def shapes(files):
    sizes = np.array([sum(units) * size for units, size in files])
    units = np.array([count for units, _ in files for count in units])
    return FileShapes(units, np.array([len(units) for units, _ in files]), sizes, scramble(sizes, 7))


def by_blocks(*arguments):
    return Held(*(side.all() for side in holdout.by_blocks(*arguments)))


def assert_disjoint(held, records):
    both = np.concatenate(held)
    assert len(set(both.tolist())) == len(both)
    assert all((np.diff(ids) > 0).all() and ((ids >= 0) & (ids < records)).all() for ids in held)


@given(files, draws, draws)
@settings(max_examples=150)
def test_the_sides_never_meet(files, val, test):
    assert_disjoint(by_blocks(shapes(files), val, test), shapes(files).units.sum())


@given(st.integers(1, 3000), st.integers(1, 300), st.sampled_from([100, 100_000]), draws, draws)
@settings(max_examples=100)
def test_a_file_of_equal_units_gives_the_share(units, length, size, val, test):
    held = by_blocks(shapes([([length] * units, size)]), val, test)
    for ids, draw in zip(held, (val, test), strict=True):
        # Each unit rounds its count at random.
        assert abs(len(ids) - draw.share * units * length) <= 1 + 2.5 * units**0.5


@given(files, files, draws, draws)
@settings(max_examples=100)
def test_new_files_move_no_record_of_the_others(old, new, val, test):
    before, after = by_blocks(shapes(old), val, test), by_blocks(shapes(new + old + new), val, test)
    start, length = shapes(new).units.sum(), shapes(old).units.sum()
    for was, now in zip(before, after, strict=True):
        assert was.tolist() == (now[(now >= start) & (now < start + length)] - start).tolist()


@given(files, draws, st.floats(0.001, 0.49))
@settings(max_examples=60)
def test_adding_val_moves_no_test_record(files, test, share):
    alone, both = (by_blocks(shapes(files), val, test) for val in (NONE, Draw(share, 1)))
    assert alone.test.tolist() == both.test.tolist()


@given(st.integers(2_000, 40_000), st.floats(0.002, 0.05), st.integers(0, 100))
@settings(max_examples=30)
def test_on_a_large_file_few_units_are_read_and_they_are_spread(units, share, seed):
    val = by_blocks(shapes([([200] * units, 650)]), Draw(share, seed), NONE).val
    read = np.unique(val // 200)
    assert len(read) <= max(3 * share * units, 16)  # 16 are 2 MB.
    assert np.diff(read, prepend=0, append=units).max() <= 6 * units / len(read)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 4)), min_size=1, max_size=400), draws, draws)
@settings(max_examples=100)
def test_groups_stay_whole_and_strata_give_their_share(rows, val, test):
    groups, strata = (scramble(np.array(column), 3) for column in zip(*rows, strict=True))
    for held in by_value(groups, None, val, test), by_value(groups, strata, val, test):
        assert_disjoint(held, len(rows))
        for ids in held:
            assert ids.tolist() == np.flatnonzero(np.isin(groups, groups[ids])).tolist()
    held = by_value(None, strata, val, test)
    assert_disjoint(held, len(rows))
    for stratum in set(strata.tolist()):
        for ids, draw in zip(held, (val, test), strict=True):
            assert abs((strata[ids] == stratum).sum() - draw.share * (strata == stratum).sum()) <= 1.001


@given(files, draws, draws, st.integers(100, 5000))
@settings(max_examples=60)
def test_a_set_of_ids_that_is_made_a_stretch_at_a_time_answers_as_their_list_does(files, val, test, at_once):
    sides, records = holdout.by_blocks(shapes(files), val, test), int(shapes(files).units.sum())
    listed = np.union1d(*(side.all() for side in sides))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(id_set, "_IDS_AT_ONCE", at_once)
        ids = IdSet([sides[0], sides[1].all()], records)
    assert ids.digest == hashlib.blake2b(listed.astype("<i8").data, digest_size=8).hexdigest()
    assert np.array_equal(ids.at(np.arange(len(ids))), listed)
    assert np.array_equal(ids.others_at(np.arange(records - len(ids))), np.setdiff1d(np.arange(records), listed))
    assert np.array_equal(ids.below(np.arange(records + 1)), listed.searchsorted(np.arange(records + 1)))


def test_the_draw_is_the_one_that_checkpoints_and_trained_models_refer_to():
    """These ids must never change."""
    small, large = shapes([([50, 70], 10)]), shapes([([5] * 400, 100_000)])
    values = scramble(np.arange(60) // 3, 1), scramble(np.arange(60) // 30, 2)
    drawn = [
        by_blocks(small, Draw(0.05, 0), NONE),
        by_blocks(small, Draw(0.05, 1), Draw(0.03, 2)),
        by_blocks(large, Draw(0.003, 0), Draw(0.002, 0)),
        by_value(values[0], None, Draw(0.1, 0), Draw(0.1, 0)),
        by_value(None, values[1], Draw(0.1, 0), Draw(0.05, 0)),
        by_value(*values, Draw(0.1, 0), NONE),
    ]
    assert [[ids.tolist() for ids in held] for held in drawn] == [
        [[3, 37, 46, 71, 80, 114], []],
        [[18, 32, 46, 85, 99, 113], [27, 80, 94]],
        [[610, 1040, 1043, 1398, 1825, 1828], [184, 538, 968, 1753]],
        [[3, 4, 5, 18, 19, 20], [12, 13, 14, 30, 31, 32, 33, 34, 35, 45, 46, 47]],
        [[0, 7, 23, 36, 44, 55], [9, 16, 33]],
        [[12, 13, 14, 42, 43, 44], []],
    ]


@pytest.mark.parametrize("share", [0, 0.001, 0.02, 0.2, 0.999])
def test_the_ids_that_a_set_lacks_are_the_same_asked_for_in_bulk_or_a_few_at_a_time(share):
    draw = np.random.default_rng(0)
    is_listed = draw.random(300_001) < share
    is_listed[1000:3000] = share > 0
    others, ids = np.flatnonzero(~is_listed), IdSet([np.flatnonzero(is_listed)], len(is_listed))
    numbers = np.arange(len(others))
    for some in numbers, numbers[numbers // 5000 % 3 == 1], numbers[::100], draw.integers(len(others), size=5000):
        some = draw.permutation(some)
        assert np.array_equal(ids.others_at(some), others[some])
