"""Which records are held out of training. Checkpoints and trained models refer to this, so it never changes.

The items of a set (a file's records, say) are put in an order in which every stretch is spread evenly over the set.
Validation takes the front of that order, and test the back. So neither depends on the other's share.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import gcd, isqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .hashing import Ints, Keys, key_of, scramble
from .ranges import Ranges, offsets_of

SMALL_FILE = 4 << 20
"""Up to this size, a file gives records from all over it. A larger one gives them from some of its units only."""
_READ_PER_SHARE = 2.5
# A large share is asked of little data, where a sample from many places matters more than the cost of reading it.
_FEWEST_UNITS, _UNITS_PER_SQUARED_SHARE = 4, 12_800
_FEWEST_BYTES = 2 << 20
_EQUAL_UNIT = 1 << 20
# Below this, files may well have the same size and count, and would all give the same rows.
_FEW_RECORDS = 100
_GOLDEN_RATIO = (5**0.5 - 1) / 2

Floats = NDArray[Any]


class Draw(NamedTuple):
    """One side's wish."""

    share: float
    seed: int


class Held(NamedTuple):
    """Ascending ids."""

    val: Ints
    test: Ints


@dataclass(frozen=True)
class Spread:
    """So many items of each set, from a place in its order on. Items are numbered through all sets.

    The order goes round the set in equal strides, from a random item. The fields are of the sets that give any.
    """

    starts: Ints
    lengths: Ints
    strides: Ints
    begins: Ints
    """The first item that is taken, within its set."""
    counts: Ints

    @classmethod
    def of(cls, lengths: Ints, keys: Keys, firsts: Ints, counts: Ints) -> "Spread":
        some = np.flatnonzero(counts)
        starts, lengths, keys = offsets_of(lengths)[some], lengths[some], keys[some]
        strides = np.fromiter(map(_stride, map(int, lengths), map(int, keys >> np.uint64(62))), np.int64)
        begins = (keys % lengths.astype(np.uint64)).astype(np.int64) + _times(firsts[some], strides, lengths)
        return cls(starts, lengths, strides, begins % lengths, counts[some])

    def __len__(self) -> int:
        return int(self.counts.sum())

    def between(self, low: int, high: int) -> Ints:
        """Those from `low` and below `high`, ascending. The work follows their number, however large the sets are."""
        first, stop = self.starts.searchsorted([low, high])
        sets = np.arange(max(first - 1, 0), stop)
        is_inside = (self.starts[sets] >= low) & (self.starts[sets] + self.lengths[sets] <= high)
        whole, counts = sets[is_inside], self.counts[sets[is_inside]]
        owners = np.repeat(whole, counts)
        items = self._at(owners, Ranges(np.zeros_like(whole), counts).positions()) + self.starts[owners]
        items = np.concatenate([items, *(self._of_one(one, low, high) for one in sets[~is_inside])])
        items.sort()
        return items

    def all(self) -> Ints:
        return self.between(0, np.iinfo(np.int64).max)

    def _at(self, sets: Any, turns: Ints) -> Ints:
        lengths = self.lengths[sets]
        return (_times(turns, self.strides[sets], lengths) + self.begins[sets]) % lengths

    def _of_one(self, one: int, low: int, high: int) -> Ints:
        """Each stretch of the order is the first one, moved round the set. So that one is sorted, and searched."""
        start, length, count = self.starts[one], self.lengths[one], self.counts[one]
        low, high, size = min(max(low - start, 0), length), min(high - start, length), isqrt(count)
        steps = np.sort(_times(np.arange(size), self.strides[one], length))
        steps, fronts = np.append(steps - length, steps), self._at(one, np.arange(count // size) * size)
        firsts = steps.searchsorted(low - fronts)
        counts = steps.searchsorted(high - fronts) - firsts
        rest = self._at(one, np.arange(len(fronts) * size, count))
        items = steps[Ranges(firsts, counts).positions()] + np.repeat(fronts, counts)
        return np.append(items, rest[(rest >= low) & (rest < high)]) + start


@dataclass(frozen=True)
class FileShapes:
    """All that a draw without a field knows of the data."""

    units: Ints
    """The records in each unit, through all files."""
    units_per_file: Ints
    sizes: Ints
    contents: Keys
    """A hash of some bytes of each file."""

    @classmethod
    def in_equal_units(cls, records: Ints, sizes: Ints, contents: Keys) -> "FileShapes":
        counts = np.minimum(-(-sizes // _EQUAL_UNIT), records)
        file_of = np.repeat(np.arange(len(sizes)), counts)
        numbers = np.arange(len(file_of)) - offsets_of(counts)[file_of]
        length, rest = np.divmod(records[file_of], counts[file_of])
        return cls(length + (numbers < rest), counts, sizes, contents)


def by_blocks(files: FileShapes, val: Draw, test: Draw) -> tuple[Spread, Spread]:
    """For val and for test, in runs that began before state format 3. New runs go by `holdout_by_row.py`."""
    file_of = np.repeat(np.arange(len(files.sizes)), files.units_per_file)
    numbers = np.arange(len(file_of)) - offsets_of(files.units_per_file)[file_of]
    records = np.diff(offsets_of(files.units)[offsets_of(files.units_per_file)])
    keys = np.where(records < _FEW_RECORDS, files.contents, combined(scramble(records, 0), files.sizes))
    # From here on, a small file is one unit.
    is_small = files.sizes <= SMALL_FILE
    opens = np.flatnonzero(~is_small[file_of] | (numbers == 0))
    starts, file_of, numbers = offsets_of(files.units)[opens], file_of[opens], numbers[opens]
    lengths = np.diff(starts, append=records.sum())
    units = np.bincount(file_of, minlength=len(records))
    densities, in_fewest_bytes = [], units * _FEWEST_BYTES // np.maximum(files.sizes, 1)
    for draw, from_back in (val, False), (test, True):
        fewest = np.maximum(in_fewest_bytes, max(_FEWEST_UNITS, _UNITS_PER_SQUARED_SHARE * draw.share**2))
        counts = np.minimum(np.maximum(_READ_PER_SHARE * draw.share * units, fewest).astype(np.int64), units)
        chosen = Spread.of(units, seeded(keys, draw.seed, "units"), (units - counts) * from_back, counts).all()
        reached = np.bincount(file_of[chosen], lengths[chosen], len(records))
        density = np.zeros(len(starts))
        density[chosen] = np.minimum(draw.share * records / np.maximum(reached, 1), 1)[file_of[chosen]]
        densities.append(density)
    contents = combined(files.contents[file_of], numbers)
    return _from_each(lengths, combined(keys[file_of], numbers), contents, val, test, *densities)


def by_value(groups: Keys | None, strata: Keys | None, val: Draw, test: Draw) -> Held:
    """From a hash of each record's group, or of its stratum, or both. A group's stratum is its first record's."""
    if groups is None:
        assert strata is not None
        return _by_stratum(strata, val, test)
    if strata is None:
        places = fractions(seeded(groups, common_seed(val, test), "groups"))
        first = gap_before(val, test) * (1 - val.share - test.share)
        in_val = (places >= first) & (places < first + val.share)
        return Held(np.flatnonzero(in_val), np.flatnonzero(places >= 1 - test.share))
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    return Held(*(np.flatnonzero(np.isin(group_of, held)) for held in _by_stratum(strata[firsts], val, test)))


def _by_stratum(strata: Keys, val: Draw, test: Draw) -> Held:
    keys, lengths = np.unique(strata, return_counts=True)
    order = np.argsort(strata, kind="stable")
    sides = _from_each(lengths, keys, keys, val, test, val.share, test.share)
    return Held(*(np.sort(order[side.all()]) for side in sides))


def _from_each(
    lengths: Ints, keys: Keys, contents: Keys, val: Draw, test: Draw, *shares: Floats | float
) -> tuple[Spread, Spread]:
    """Of sets that lie end to end. Counts are rounded at random, so that many tiny sets still give the share."""
    seed = common_seed(val, test)
    chance = fractions(seeded(contents, seed, "rounding"))
    in_test = np.minimum((shares[1] * lengths + (1 - chance) * (1 - 1e-9)).astype(np.int64), lengths)
    in_val = np.minimum((shares[0] * lengths + chance).astype(np.int64), lengths - in_test)
    first = (gap_before(val, test) * (lengths - in_val - in_test)).astype(np.int64)
    keys = seeded(keys, seed, "records")
    return Spread.of(lengths, keys, first, in_val), Spread.of(lengths, keys, lengths - in_test, in_test)


def common_seed(val: Draw, test: Draw) -> int:
    """Both sides take from one order, so that they cannot meet."""
    return test.seed if test.share else val.seed


def gap_before(val: Draw, test: Draw) -> float:
    """Where the order is not of its own seed, that seed says where validation starts in it."""
    return 0.0 if val.seed == common_seed(val, test) else key_of(val.seed, "gap") / 2**64


@lru_cache(1 << 16)
def _stride(length: int, choice: int) -> int:
    """One of four that reach every item, and leave the most even gaps: those whose ratios are most like the golden."""
    middle = round(length * _GOLDEN_RATIO)
    strides = [stride for stride in range(max(middle - 24, 1), min(middle + 25, length)) if gcd(stride, length) == 1]
    strides.sort(key=lambda stride: (_largest_quotient(length, stride), stride))
    best = [stride for stride in strides[:4] if _largest_quotient(length, stride) <= 4] or strides[:1] or [0]
    return best[choice % len(best)]


def _largest_quotient(larger: int, smaller: int) -> int:
    """In Euclid's algorithm. The gaps that a stride leaves differ by about this factor."""
    largest = 0
    while smaller:
        largest, larger, smaller = max(largest, larger // smaller), smaller, larger % smaller
    return largest


def _times(one: Ints, other: Ints, modulus: Ints) -> Ints:
    """With no overflow, for a modulus below 2**41."""
    return ((one * (other >> 20) % modulus << 20) + one * (other & 0xFFFFF)) % modulus


def seeded(keys: Keys, seed: int, purpose: str) -> Keys:
    return scramble(keys, key_of(seed, purpose))


def combined(keys: Keys, numbers: Ints) -> Keys:
    return scramble(keys + scramble(numbers, 1), 2)


def fractions(keys: Keys) -> Floats:
    return (keys >> np.uint64(11)) / 2**53
