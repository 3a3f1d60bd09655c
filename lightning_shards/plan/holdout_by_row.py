"""Which rows of a file are held out. It goes by the row's number and the file's key alone, so it never changes.

Each row has a place from 0 to 1, and a side takes the rows whose places lie in its interval. The rows are cut into
*strata* of 1% to 2% of the rows before them, and each stratum gives the share in a few runs. So sorted data is
represented, a large file is read in few places, and rows that are appended move no others.
"""

from collections.abc import Iterator

import numpy as np

from .hashing import Ints, Keys, key_of
from .holdout import Draw, Floats, combined, common_seed, fractions, gap_before, seeded
from .ranges import Ranges, offsets_of

# 100 rows stand alone, and 900 in tens. Then each tenfold has strata of such lengths that round numbers end one.
_LENGTHS = np.concatenate(
    [[1] * 100, [10] * 90, *(np.repeat([2, 4, 5, 10], [50, 50, 20, 50]) * 10**power for power in range(1, 13))]
)
_STARTS = offsets_of(_LENGTHS)
# A stratum has up to so many lanes. A share of less than one lane is taken from only some strata, and reads less.
_LANES = 100
# A share of several lanes gives up to so many runs, so that it reaches more of the labels of sorted data.
_SECTIONS = 5
# The first two, and the last two and so on, lie opposite each other, and the gaps are filled evenly.
_EVEN_ORDER = np.array([0, 5, 2, 7, 4, 9, 1, 6, 3, 8])
_STRATA_AT_ONCE = 1 << 18


def by_row(
    bounds: Ints, keys: Keys, val: Draw, test: Draw, together: int = 1, before: float = 0.0
) -> tuple[Ranges, Ranges]:
    """The ids of val and of test. `bounds` are the files' first ids and the total. So many rows go `together`.

    Where val is a fold, the earlier folds have the share `before` it.
    """
    keys = seeded(keys, common_seed(val, test), "rows")
    first = before + gap_before(val, test) * (1 - val.share - test.share)
    return _within(bounds, keys, first, val.share, together), _within(
        bounds, keys, 1 - test.share, test.share, together
    )


def with_neighbours(sides: tuple[Ranges, ...], bounds: Ints, reach: int) -> Ranges:
    """The ids of all sides, and those within reach of one in the same file."""
    held = Ranges.of(*(np.concatenate(part) for part in zip(*((one.starts, one.counts) for one in sides), strict=True)))
    files = bounds.searchsorted(held.starts, "right")
    ends = np.minimum(held.ends + reach, bounds[files])
    starts = np.maximum(np.maximum(held.starts - reach, bounds[files - 1]), np.append(0, ends[:-1]))
    return Ranges.of(starts, ends - starts)


def _within(bounds: Ints, keys: Keys, low: float, share: float, together: int) -> Ranges:
    """The rows whose places are from `low` on and below `low + share`."""
    starts, counts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for files, strata in _strata(-(-np.diff(bounds) // together)) if share else ():
        lanes, own = np.minimum(_LENGTHS[strata], _LANES), keys[files]
        # Lane n has the place (n + offset) / lanes.
        offsets = _offsets(own, strata)
        first, stop = (np.ceil(round(edge, 12) * lanes - offsets).astype(np.int64) for edge in (low, low + share))
        # The lanes are dealt to the stratum's sections in turn, and those of a section are one run.
        sections = np.minimum(lanes, _SECTIONS)
        runs = np.minimum(stop - first, sections)
        of, some = np.repeat(np.arange(len(runs)), runs), runs > 0
        lane = Ranges(first[some], runs[some]).positions()
        files, strata, sections = files[of], strata[of], sections[of]
        lanes, taken, length = lanes[of] // sections, -((lane - stop[of]) // sections), _LENGTHS[strata] // sections
        turn = (combined(own[of] + np.uint64(key_of("turn")), strata) >> np.uint64(32)).astype(np.int64)
        start, first = (
            _STARTS[strata] + (2 * lane + turn) % sections * length,
            (lane // sections + turn // sections) % lanes,
        )
        # A run that passes the section's end goes on at its start.
        edges = np.stack([0 * first, np.maximum(first + taken - lanes, 0), first, np.minimum(first + taken, lanes)])
        rows = (start + edges * (length // lanes)) * together
        begins, ends = np.minimum(bounds[files] + rows, bounds[files + 1]).T.reshape(-1, 2).T
        starts.append(begins[ends > begins])
        counts.append((ends - begins)[ends > begins])
    return Ranges.of(np.concatenate(starts), np.concatenate(counts))


def _strata(rows: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Those of all files, in pieces: each one's file, and its number in that."""
    firsts = offsets_of(_STARTS.searchsorted(rows))
    for start in range(0, firsts[-1], _STRATA_AT_ONCE):
        numbers = np.arange(start, min(start + _STRATA_AT_ONCE, firsts[-1]))
        files = firsts.searchsorted(numbers, "right") - 1
        yield files, numbers - firsts[files]


def _offsets(keys: Keys, strata: Ints) -> Floats:
    """Each is uniform from 0 to 1. Those of ten strata, and of a hundred, are equally spaced, in no fixed pattern."""
    tenths = _EVEN_ORDER[strata % 10] + (10 * fractions(combined(keys, strata // 10))).astype(np.int64)
    shift = fractions(combined(keys + np.uint64(key_of("shift")), strata // 100))
    return ((10 * tenths + _EVEN_ORDER[strata // 10 % 10]) % 100 / 100 + shift) % 1
