import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards.plan import Draw, by_row, offsets_of, with_neighbours
from lightning_shards.plan.hashing import scramble

NONE = Draw(0.0, 0)
DRAWS = st.builds(Draw, st.floats(0.001, 0.45), st.integers(0, 3))
COUNTS = st.lists(st.integers(0, 30) | st.integers(0, 30_000), min_size=1, max_size=5)
QUICK = settings(max_examples=60, deadline=None, derandomize=True)


def held(counts, val, test=NONE, key=0, together=1):
    bounds, keys = offsets_of(np.array(counts)), scramble(np.arange(len(counts)), key)
    return [side.positions() for side in by_row(bounds, keys, val, test, together)]


@QUICK
@given(COUNTS, DRAWS, DRAWS, st.integers(1, 4))
def test_the_sides_ascend_and_never_meet(counts, val, test, together):
    sides = held(counts, val, test, together=together)
    assert all((np.diff(side) > 0).all() and (side < sum(counts)).all() for side in sides)
    assert not np.intersect1d(*sides).size


@QUICK
@given(st.integers(1, 50_000), st.integers(1, 50_000), DRAWS, DRAWS)
def test_appended_rows_move_no_others_and_the_share_holds(count, more, val, test):
    for before, after, draw in zip(held([count], val, test), held([count + more], val, test), (val, test), strict=True):
        assert before.tolist() == after[after < count].tolist()
        assert abs(len(before) - draw.share * count) <= 4 + 0.02 * draw.share * count + count / 1000


@QUICK
@given(COUNTS, DRAWS, st.floats(0.001, 0.45))
def test_one_side_does_not_move_the_other_and_a_larger_share_has_the_smaller(counts, draw, share):
    other = Draw(share, draw.seed)
    assert held(counts, NONE, draw)[1].tolist() == held(counts, Draw(share, 9), draw)[1].tolist()
    assert held(counts, draw)[0].tolist() == held(counts, draw, other)[0].tolist()
    smaller, larger = (held(counts, one)[0] for one in sorted([draw, other]))
    assert np.isin(smaller, larger).all()


@pytest.mark.parametrize(
    ("count", "share"), [(10, 0.2), (20, 0.25), (380, 0.1), (1000, 0.1), (60_000, 0.05), (10**6, 0.1)]
)
def test_round_numbers_give_exactly_the_share(count, share):
    assert {len(held([count], Draw(share, 0), key=key)[0]) for key in range(20)} == {round(count * share)}


@pytest.mark.parametrize("count", [5000, 50_000, 1_234_500])
def test_a_twentieth_has_each_of_a_hundred_sorted_labels(count):
    assert {len(np.unique(held([count], Draw(0.05, 0), key=key)[0] // (count // 100))) for key in range(10)} == {100}


def test_many_tiny_files_give_the_share():
    assert len(held([1, 2, 3] * 5000, Draw(0.1, 0))[0]) == pytest.approx(3000, rel=0.05)


@pytest.mark.parametrize("period", [2, 10, 100, 1000])
def test_labels_that_come_in_turn_are_all_represented(period):
    (val, _), bins = held([200_000] * 10, Draw(0.1, 0)), min(period, 10)
    assert np.bincount(val % period * bins // period) == pytest.approx([200_000 / bins] * bins, rel=0.2)


@pytest.mark.parametrize("count", [100_000, 333_333, 2_050_000])
def test_a_rare_label_at_the_end_has_about_its_share(count):
    shares = [(held([count], Draw(0.01, 0), key=key)[0] >= 0.97 * count).mean() for key in range(40)]
    assert np.mean(shares) == pytest.approx(0.03, abs=0.004) and min(shares) > 0 and np.std(shares) < 0.012


@QUICK
@given(COUNTS, DRAWS, DRAWS, st.integers(1, 40))
def test_neighbours_are_those_within_reach_in_the_same_file(counts, val, test, reach):
    bounds, keys = offsets_of(np.array(counts)), scramble(np.arange(len(counts)), 0)
    sides, expected = by_row(bounds, keys, val, test), np.zeros(bounds[-1], bool)
    for one in np.concatenate([side.positions() for side in sides]):
        file = bounds.searchsorted(one, "right")
        expected[max(one - reach, bounds[file - 1]) : min(one + reach + 1, bounds[file])] = True
    assert with_neighbours(sides, bounds, reach).positions().tolist() == np.flatnonzero(expected).tolist()


def test_the_draw_is_the_one_that_checkpoints_and_trained_models_refer_to():
    sides = *held([7, 450, 123_456], Draw(0.05, 1), Draw(0.003, 2)), *held([999], Draw(0.3, 0), together=4)
    assert (
        hashlib.md5(b"".join(side.astype("<i8").tobytes() for side in sides)).hexdigest()
        == "054eb23cfbf0cf305e0b871769569e1a"
    )
