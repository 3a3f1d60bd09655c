"""From a source's blocks to one pass's shuffled order of records."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .hashing import Ints, key_of, permute, scramble, shuffled
from .ranges import Ranges, find, offsets_of

# What Python spends to hold a record, so that a window of tiny records stays within its budget too.
RECORD_OVERHEAD = 64


@dataclass(frozen=True)
class Runs:
    """Neighbouring blocks, grouped into the pieces that a shuffle moves.

    A *joined* run is cheap to read only just after the one before it. A *unit* is a run that is not
    joined, with the joined ones that follow it.
    """

    offsets: Ints
    """The id of each run's first record, followed by the number of records."""
    weights: Ints
    """Bytes per record in each run."""
    joined: NDArray[np.bool_]

    @classmethod
    def of(cls, counts: Ints, sizes: Ints, joined: NDArray[np.bool_], buffer: int, finer: int = 1) -> "Runs":
        ends = np.cumsum(sizes)
        total = int(ends[-1]) if len(ends) else 0
        # A window mixes well from 256 runs. Small data gets shorter runs, so that each reader still has
        # many, and huge data longer ones, to bound the cost of planning.
        target = max(min(buffer // 256, total // 1024) // finer, min(buffer // 64, total >> 20), 1)
        ends -= 1
        ends //= target
        opens = np.ones(len(counts), bool)
        opens[1:] = ends[1:] != ends[:-1]
        del ends
        opens |= joined
        opens[:-1] |= joined[1:]
        opens[1:] |= joined[:-1]
        first = np.flatnonzero(opens)
        records = np.add.reduceat(counts, first)
        weights = np.add.reduceat(sizes, first) // np.maximum(records, 1) + RECORD_OVERHEAD
        return cls(offsets_of(records), weights, joined[first])

    @property
    def records(self) -> int:
        return int(self.offsets[-1])


class ShuffledOrder:
    """All records of one pass: the units in random order, and each run shuffled within itself.

    It does not depend on the topology, so a *position* in it names the same record after any resume.
    Taking the front of a run takes a random sample of that run.
    """

    def __init__(self, runs: Runs, key: int) -> None:
        self._key = key_of(key, "records")
        first = np.flatnonzero(~runs.joined)
        turn = shuffled(len(first), key_of(key, "units"))
        if len(first) == len(runs.joined):
            order = turn
            self.units: Ints | None = None
        else:
            lengths = np.diff(first, append=len(runs.joined))[turn]
            self.units = np.repeat(np.arange(len(first)), lengths)
            order = np.arange(len(runs.joined)) + (first[turn] - offsets_of(lengths)[:-1])[self.units]
        self._first_ids = runs.offsets[order]
        self._counts = np.diff(runs.offsets)[order]
        self._offsets = offsets_of(self._counts)
        self.weights = runs.weights[order]

    def everything(self) -> Ranges:
        return Ranges(self._offsets[:-1], self._counts)

    def runs_at(self, positions: Ints) -> Ints:
        return find(self._offsets, positions)

    def ids(self, positions: Ints) -> Ints:
        run = self.runs_at(positions)
        rows = permute(positions - self._offsets[run], self._counts[run], scramble(run, self._key))
        return self._first_ids[run] + rows

    def ids_in(self, pieces: Ranges) -> Ints:
        """`ids(pieces.positions())` with no search for each position. No piece may cross the end of a run."""
        run, counts = self.runs_at(pieces.starts), pieces.counts
        rows = Ranges(pieces.starts - self._offsets[run], counts).positions()
        rows = permute(rows, np.repeat(self._counts[run], counts), np.repeat(scramble(run, self._key), counts))
        rows += np.repeat(self._first_ids[run], counts)
        return rows
