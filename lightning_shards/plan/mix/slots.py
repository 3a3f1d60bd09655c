"""A pattern's slots as the batches of a phase. Work goes by the ends of batches, and not by their slots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..hashing import Ints
from ..orders import WindowOrder
from ..phases import StridePhase
from ..position import PastPhase, rows_by_step
from ..ranges import Ranges, offsets_of
from ..schedule import Topology
from .patterns import Pattern

# Draws are handed over in slabs of so many slots of the pass. Random draws in `decode` can tell where one ends.
_SLAB = 1 << 16
_MOST_BATCHES = 2048
_MARK_EVERY = 16
# Parts read ahead by different lengths, so a mark is kept for many stretches of the pass, up to this size.
_BYTES_PER_MARK, _ARRAY_BYTES = 1 << 20, 256


def _array_of(numbers: range) -> Ints:
    return np.arange(numbers.start, numbers.stop, numbers.step)


class BatchRows(NamedTuple):
    """The records of some batches of one reader, in the order of their rows: within a batch, by part."""

    reader: int
    batches: Ints
    batch: Ints
    """For each record, a place in `batches`."""
    slots: Ints
    parts: Ints
    draws: Ints
    asked_for: Ints
    """Places among the records."""


class Slots:
    """Those that are `left` for a phase. Ranks stride over them."""

    def __init__(self, pattern: Pattern, left: Ranges, topology: Topology, drop_last: bool) -> None:
        self._pattern, left, self.schedule = pattern.dealt(left, topology, drop_last)
        self._left, self._drop_last = left.joined(), drop_last
        self._marks: dict[range, tuple[Ranges, list[Any]]] = {}

    def waiting(self) -> Iterator[Ranges]:
        """The draws of each part that are left."""
        for below in self._pattern.below(np.stack([self._left.starts, self._left.ends])):
            yield Ranges.of(below[0], below[1] - below[0])

    def after(self, past: PastPhase, topology: Topology) -> "Slots":
        stride = StridePhase(WindowOrder(0, 1, None, False), self._left, self.schedule, by_rank=False)
        unused = [rows.slots[rows.asked_for] for rows in self.rows(past.unused)]
        remaining = stride.remaining(np.broadcast_to(past.steps, past.topology.world_size))
        left = remaining.plus(np.concatenate(unused)) if unused else remaining
        return Slots(self._pattern, left, topology, self._drop_last)

    def stretches(self, batches: Ints) -> tuple[Ints, Iterator[Ints]]:
        """Cuts the pass where these ascending batches start and end.

        It gives the place in `batches` of the one that has each stretch, or -1, and each part's draws below the cuts.
        """
        pieces, batch = self._pieces(batches)
        cuts, owners = np.stack([pieces.starts, pieces.ends], 1).ravel(), np.stack([batch, batch * 0 - 1], 1).ravel()
        needed = np.diff(cuts, append=-1) != 0
        return owners[needed][:-1], self._pattern.below(cuts[needed])

    def rows(self, plan_indexes: Sequence[int]) -> Iterator[BatchRows]:
        """For each reader, the batches that hold any of these records."""
        topology = self.schedule.topology
        by_reader: dict[int, dict[int, list[int]]] = defaultdict(dict)
        for (rank, step), rows in rows_by_step(topology, plan_indexes).items():
            by_reader[topology.reader(rank, step)][step * topology.world_size + rank] = rows
        for reader, by_batch in by_reader.items():
            batches = np.array(list(by_batch))
            pieces, batch = self._pieces(batches)
            slots, batch = pieces.positions(), np.repeat(batch, pieces.counts)
            parts, draws = np.zeros((2, len(slots)), np.int64)
            for part, (below, through) in enumerate(self._pattern.below(np.stack([slots, slots + 1]))):
                its = np.flatnonzero(through > below)
                parts[its], draws[its] = part, below[its]
            order, firsts = np.lexsort((parts, batch)), offsets_of(self.schedule.sizes(batches))
            asked_for = np.concatenate([first + rows for first, rows in zip(firsts, by_batch.values(), strict=False)])
            yield BatchRows(reader, batches, batch, slots[order], parts[order], draws[order], asked_for)

    def by_part(self, rank: int, step: int) -> Iterator[Ints]:
        """How many records each part has in this batch, and in each of its reader's later ones that has any."""
        for batches in self._batches(rank, step):
            owners, belows = self.stretches(_array_of(batches))
            counts = [np.bincount(owners + 1, np.diff(below), len(batches) + 1)[1:] for below in belows]
            table = np.stack(counts, 1).astype(np.int64)
            yield from table[table.any(1)]

    def draws(self, part: int, rank: int, step: int) -> Iterator[Ints]:
        """A part's in this batch and in its reader's later ones, a slab at a time."""
        held, slabs = np.zeros((2, 0), np.int64)
        for batches in self._batches(rank, step):
            pieces, cursors = self._marked(batches)
            mark, further = divmod(part, _MARK_EVERY)
            below, _ = next(islice(self._pattern.walk(cursors[mark], part - further), further, None))
            its = Ranges(below[0], below[1] - below[0])
            held = np.concatenate([held, its.positions()])
            slabs = np.concatenate([slabs, np.repeat(pieces.starts // _SLAB, its.counts)])
            *whole, held = np.split(held, np.flatnonzero(np.diff(slabs)) + 1)
            slabs = slabs[len(slabs) - len(held) :]
            yield from whole
        if len(held):
            yield held

    def _marked(self, batches: range) -> tuple[Ranges, list[Any]]:
        """Their slots, cut where slabs end. And at every so many parts, the pattern's cursor at their ends.

        A part's draws follow from those of all parts before it, which from a mark on are few.
        """
        marked = self._marks.get(batches)
        if marked is None:
            pieces = self._pieces(_array_of(batches))[0].joined()
            pieces = pieces.cut(np.flatnonzero(pieces.positions() % _SLAB == 0))
            first = self._pattern.cursor(ends := np.stack([pieces.starts, pieces.ends]))
            later = islice(self._pattern.walk(first, 0), _MARK_EVERY - 1, len(self._pattern.counts) - 1, _MARK_EVERY)
            if len(self._marks) * (ends.nbytes + _ARRAY_BYTES) > _BYTES_PER_MARK:
                self._marks = {}
            marked = self._marks[batches] = pieces, [first, *(cursor for _, cursor in later)]
        return marked

    def _batches(self, rank: int, step: int) -> Iterator[range]:
        topology = self.schedule.topology
        batches = range(step * topology.world_size + rank, self.schedule.steps * topology.world_size, topology.readers)
        at_once = min(_SLAB // topology.batch_size + 1, _MOST_BATCHES)
        return (batches[first : first + at_once] for first in range(0, len(batches), at_once))

    def _pieces(self, batches: Ints) -> tuple[Ranges, Ints]:
        return self._left.slices(self.schedule.before(batches), self.schedule.before(batches + 1))
