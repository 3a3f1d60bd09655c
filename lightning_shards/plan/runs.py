"""From a source's blocks to one pass's shuffled order of records."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .hashing import Ints, Keys, key_of, permute, scramble, shuffled
from .ranges import Ranges, find, narrowed, offsets_of

# What Python spends to hold a record, so that a window of tiny records stays within its budget too.
RECORD_OVERHEAD = 64


@dataclass(frozen=True)
class Runs:
    """Neighbouring blocks, grouped into the pieces that a shuffle moves.

    A *joined* run is cheap to read only just after the one before it. A *unit* is a run that is not
    joined, with the joined ones that follow it.
    """

    offsets: Ints
    """The id of each run's first record, followed by the number of records. They may be `narrowed`."""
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
        if len(weights) and weights.min() == weights.max():
            weights = np.broadcast_to(weights[0], len(weights))
        return cls(narrowed(offsets_of(records)), weights, joined[first])

    @property
    def records(self) -> int:
        return int(self.offsets[-1])


@dataclass(frozen=True, eq=False)
class ShuffledOrder:
    """All records of one pass: the units in random order, and each run shuffled within itself.

    It does not depend on the topology, so a *position* in it names the same record after any resume.
    Taking the front of a run takes a random sample of that run. The fields have a value for each run, in that order.
    """

    first_ids: Ints
    counts: Ints
    keys: Keys
    weights: Ints
    units: Ints | None
    """None if each run is a unit."""

    @classmethod
    def of(cls, runs: Runs, key: int) -> "ShuffledOrder":
        first, units = np.flatnonzero(~runs.joined), None
        order = turn = shuffled(len(first), key_of(key, "units"))
        if len(first) < len(runs.joined):
            lengths = np.diff(first, append=len(runs.joined))[turn]
            units = np.repeat(np.arange(len(first)), lengths)
            order = np.arange(len(runs.joined)) + (first[turn] - offsets_of(lengths)[:-1])[units]
        keys = scramble(np.arange(len(order)), key_of(key, "records"))
        offsets = runs.offsets.astype(np.int64)
        return cls(offsets[order], np.diff(offsets)[order], keys, runs.weights[order], units)

    @cached_property
    def offsets(self) -> Ints:
        return offsets_of(self.counts)

    def everything(self) -> Ranges:
        return Ranges(self.offsets[:-1], self.counts)

    def runs_at(self, positions: Ints) -> Ints:
        return find(self.offsets, positions)

    def ids(self, positions: Ints) -> Ints:
        run = self.runs_at(positions)
        return self.first_ids[run] + permute(positions - self.offsets[run], self.counts[run], self.keys[run])

    def ids_in(self, pieces: Ranges) -> Ints:
        """`ids(pieces.positions())` with no search for each position. No piece may cross the end of a run."""
        run, counts = self.runs_at(pieces.starts), pieces.counts
        rows = Ranges(pieces.starts - self.offsets[run], counts).positions()
        rows = permute(rows, np.repeat(self.counts[run], counts), np.repeat(self.keys[run], counts))
        rows += np.repeat(self.first_ids[run], counts)
        return rows

    def renumbered(self, first_id: int) -> "ShuffledOrder":
        return replace(self, first_ids=self.first_ids + first_id)

    def merged(self, left: Ranges, other: "ShuffledOrder") -> tuple["ShuffledOrder", Ranges]:
        """An order with the other's units spread evenly over what is `left` of this one, and what is left of that."""
        units, middles = zip(_middles(self, left), _middles(other, other.everything()), strict=True)
        turn = np.argsort(np.concatenate(middles), kind="stable")
        has_units = self.units is not None or other.units is not None
        merged = ShuffledOrder(
            np.append(self.first_ids, other.first_ids)[turn],
            np.append(self.counts, other.counts)[turn],
            np.append(self.keys, other.keys)[turn],
            np.append(self.weights, other.weights)[turn],
            np.append(units[0], units[1] + len(self.counts))[turn] if has_units else None,
        )
        moved, run = merged.offsets[np.argsort(turn)], self.runs_at(left.starts)
        starts = np.append(left.starts - self.offsets[run] + moved[run], moved[len(self.counts) :])
        return merged, Ranges.of(starts, np.append(left.counts, other.counts))


def _middles(order: ShuffledOrder, left: Ranges) -> tuple[Ints, NDArray[np.float64]]:
    """For each run: its unit, counted in order, and the share of what is `left` that comes before the unit's middle."""
    units = (
        np.arange(len(order.counts)) if order.units is None else np.cumsum(np.diff(order.units, prepend=-1) != 0) - 1
    )
    records = np.bincount(units[order.runs_at(left.starts)], left.counts, units[-1] + 1)
    return units, ((records.cumsum() - records / 2) / left.total)[units]
