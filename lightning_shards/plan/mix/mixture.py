"""The plan of a mixture: `patterns.py` says which part fills each slot of a pass, and `cycles.py` with which record.

A part's draws are counted through all passes, so a record comes again only in the next cycle.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..hashing import Ints, key_of
from ..position import PassPosition, PastPhase
from ..ranges import Ranges
from ..runs import ShuffledOrder
from ..schedule import Schedule, Topology
from ..shards import Shards
from ..source import left_after
from .cycles import Cycles
from .patterns import OnePartPattern, Pattern
from .slots import Slots

# So many values stay in the CPU's cache.
_BATCHES_AT_ONCE = 1 << 14
# An order takes about 80 bytes for each run.
_MOST_RUNS_HELD = 1 << 19

# A part, and one of its cycles that goes to the readers in blocks.
Segment = tuple[int, int]


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """Whole numbers in proportion to the weights that add up to the total, by largest remainder."""
    whole = sum(weights)
    exact = [weight * total / whole for weight in weights]
    counts = [int(shard) for shard in exact]
    for part in sorted(range(len(exact)), key=lambda part: counts[part] - exact[part])[: total - sum(counts)]:
        counts[part] += 1
    return counts


@dataclass(frozen=True)
class MixPlan:
    """Of one pass."""

    pass_number: int
    parts: tuple[Cycles | None, ...]
    """Each with a seed of its own. None for a part that is not at hand, and whose slots are only counted."""
    pattern: Pattern
    first_draws: tuple[int, ...]
    drop_last: bool
    first_phase: int = 0
    """The phases before it ran on other data."""

    @property
    def counts(self) -> tuple[int, ...]:
        return self.pattern.counts

    def schedule(self, position: PassPosition) -> Schedule:
        if isinstance(self.pattern, OnePartPattern):
            return self.slots(position).schedule
        return Schedule(self.left_after(position.past), position.topology, self.drop_last)

    def left_after(self, phases: tuple[PastPhase, ...]) -> int:
        return left_after(sum(self.counts), phases[self.first_phase :], self.drop_last)

    def slots(self, position: PassPosition) -> Slots:
        """Those of its phase. Without the parts' orders, that is quick."""
        return replace(self, parts=(None,) * len(self.parts)).phase(position).slots

    def drawn(self, position: PassPosition) -> list[int]:
        """How many records each part has given since the first pass."""
        waiting = self.slots(position).after(position.as_past(), position.topology).waiting()
        return [
            first + count - left.total
            for first, count, left in zip(self.first_draws, self.counts, waiting, strict=True)
        ]

    def phase(self, position: PassPosition) -> "MixPhase":
        return self.phase_after(position.past[self.first_phase :], position.topology)

    def phase_after(self, phases: Sequence[PastPhase], topology: Topology) -> "MixPhase":
        first, *later = [*(past.topology for past in phases), topology]
        phase = MixPhase(self, Slots(self.pattern, Ranges.whole(sum(self.counts)), first, self.drop_last), ())
        for past, following in zip(phases, later, strict=True):
            phase = phase.after(past, following)
        return phase

    def stretches(self, part: int) -> Iterator[tuple[range, bool]]:
        cycles, first = self.parts[part], self.first_draws[part]
        return cycles.stretches(first, first + self.counts[part]) if cycles else iter(())

    def cycles(self, part: int) -> Cycles:
        cycles = self.parts[part]
        assert cycles is not None
        return cycles

    @cached_property
    def spans(self) -> list[dict[int, tuple[int, int]]]:
        """For each part's segments: their draws, counted from the start of the pass."""
        spans: list[dict[int, tuple[int, int]]] = [{} for _ in self.counts]
        for part, first in enumerate(self.first_draws):
            for cycle in (cycle for cycles, in_blocks in self.stretches(part) if in_blocks for cycle in cycles):
                low, high = self.cycles(part).span(cycle)
                spans[part][cycle] = low - first, high - first
        return spans

    @cached_property
    def is_small(self) -> bool:
        """Whether the orders of all parts may be held at once."""
        return sum(len(part.plan.runs.joined) for part in self.parts if part and part.plan.runs) <= _MOST_RUNS_HELD

    def share_of(self, segment: Segment) -> tuple[ShuffledOrder, Ranges]:
        """Its order, and the positions in that which belong to this pass."""
        part, cycle = segment
        (low, high), (order, left) = self.spans[part][cycle], self.cycles(part).rest(cycle)
        assert isinstance(order, ShuffledOrder)
        return order, left.between(max(-low, 0), min(self.counts[part], high) - low)


class _Ended(NamedTuple):
    """A phase, and by segment what its readers took and which of that they did not use."""

    phase: "MixPhase"
    taken: dict[Segment, Ints]
    unused: dict[Segment, dict[int, Ints]]


class MixPhase:
    """Ranks stride over the slots. A large part's records go to the readers in blocks, as many as each has slots.

    A segment's order is worked out when a reader needs it, so that only one need be in memory.
    """

    def __init__(self, plan: MixPlan, slots: Slots, earlier: tuple[_Ended, ...]) -> None:
        self._plan, self._earlier, self._spans = plan, earlier, plan.spans
        self.slots, self._topology = slots, slots.schedule.topology
        self._segments = [(part, cycle) for part, cycles in enumerate(plan.spans) for cycle in cycles]
        self._shard_sizes: dict[Segment, Ints] | None = None
        self._recent: dict[int, tuple[int, Shards]] = {}

    def windows(self, rank: int, step: int) -> Callable[[int], Iterator[Ints]]:
        """Given a part: the ids, within it, of its records in this batch and in its reader's later ones."""
        topology, reader = self._topology, self._topology.reader(rank, step)
        earlier = range(reader, step * topology.world_size + rank, topology.readers)
        given = cache(partial(self._count, earlier, np.zeros_like, 1))

        def of_part(part: int) -> Iterator[Ints]:
            for cycles, in_blocks in self._plan.stretches(part):
                if in_blocks:
                    for cycle in cycles:
                        yield from self._in_blocks((part, cycle), reader, int(given()[part, cycle][0]))
                else:
                    draws = (self._plan.first_draws[part] + some for some in self.slots.draws(part, rank, step))
                    yield from self._plan.cycles(part).strided(cycles, draws)

        return of_part

    def cycles_left(self) -> Iterator[Cycles | None]:
        """What each part has yet to give, at the start of this phase."""
        plan = self._plan
        for part, (cycles, waiting) in enumerate(zip(plan.parts, self.slots.waiting(), strict=True)):
            first, left = plan.first_draws[part], {cycle: self._left((part, cycle))[1] for cycle in self._spans[part]}
            draws = Ranges(first + waiting.starts, waiting.counts)
            yield cycles and cycles.after(draws, first + plan.counts[part], left)

    def after(self, past: PastPhase, topology: Topology) -> "MixPhase":
        ranks, readers = past.topology.world_size, past.topology.readers
        steps = np.broadcast_to(past.steps, ranks)

        def owner_of(batches: Ints) -> Ints:
            return batches % readers + readers * (batches // ranks >= steps[batches % ranks])

        # The taken records of each reader, and then its other ones.
        counted = self._count(range(self.slots.schedule.steps * ranks), owner_of, 2 * readers)
        self._shard_sizes = {segment: counts[:readers] + counts[readers:] for segment, counts in counted.items()}
        ended = _Ended(self, {segment: counts[:readers] for segment, counts in counted.items()}, self._unused(past))
        return MixPhase(self._plan, self.slots.after(past, topology), (*self._earlier, ended))

    def _unused(self, past: PastPhase) -> dict[Segment, dict[int, Ints]]:
        """Where each reader's unused records stand in its shard of each segment."""
        unused: dict[Segment, dict[int, Ints]] = {segment: {} for segment in self._segments}
        for rows in self.slots.rows(past.unused if unused else ()):
            earlier = range(rows.reader, int(rows.batches[-1]), self._topology.readers)
            next_with_unused: Callable[..., Any] = partial(np.searchsorted, rows.batches, side="right")
            given = self._count(earlier, next_with_unused, len(rows.batches))
            for part in np.unique(rows.parts[rows.asked_for]).tolist():
                for cycle, (low, high) in self._spans[part].items():
                    its = np.flatnonzero((rows.parts == part) & (rows.draws >= low) & (rows.draws < high))
                    batch = rows.batch[its]
                    offsets = given[part, cycle].cumsum()[batch] + np.arange(len(its)) - batch.searchsorted(batch)
                    unused[part, cycle][rows.reader] = offsets[np.isin(its, rows.asked_for)]
        return unused

    def _count(self, batches: range, owner_of: Callable[[Ints], Ints], owners: int) -> dict[Segment, Ints]:
        """How many slots of each segment these batches have, added up by their owners."""
        counted = {segment: np.zeros(owners, np.int64) for segment in self._segments}
        for first in range(0, len(batches) if counted else 0, _BATCHES_AT_ONCE):
            some = batches[first : first + _BATCHES_AT_ONCE]
            numbers = np.arange(some.start, some.stop, some.step)
            batch, belows = self.slots.stretches(numbers)
            owner = np.append(owner_of(numbers), owners)[batch]
            for part, below in enumerate(belows if len(batch) else ()):
                for cycle, (low, high) in self._spans[part].items():
                    if low < below[-1] and below[0] < high:
                        inside = below if low <= below[0] and below[-1] <= high else below.clip(low, high)
                        counts = np.bincount(owner, inside[1:] - inside[:-1], owners)
                        counted[part, cycle] += counts[:owners].astype(np.int64)
        return counted

    def _sizes(self, segment: Segment) -> Ints:
        if self._shard_sizes is None:
            readers, batches = self._topology.readers, range(self.slots.schedule.steps * self._topology.world_size)
            self._shard_sizes = self._count(batches, lambda numbers: numbers % readers, readers)
        return self._shard_sizes[segment]

    def _left(self, segment: Segment) -> tuple[ShuffledOrder, Ranges]:
        """At the start of this phase."""
        order, left = self._plan.share_of(segment)
        for phase, taken, unused in self._earlier:
            shards = phase.dealt(segment, order, left)
            positions = [one for reader, some in unused[segment].items() for one in _positions_at(shards, reader, some)]
            left = shards.remaining(taken[segment]).plus(np.array(positions, np.int64))
        return order, left

    def dealt(self, segment: Segment, order: ShuffledOrder, left: Ranges) -> Shards:
        plan, (part, cycle) = self._plan, segment
        key = key_of(plan.cycles(part).plan.seed, cycle, plan.pass_number, plan.first_phase + len(self._earlier))
        return Shards(order, left, self._sizes(segment), plan.cycles(part).buffer, key)

    def _shards(self, segment: Segment, reader: int, offset: int) -> tuple[Shards, int]:
        """They hold for this reader from this offset, up to the one that comes with them."""
        if not self._plan.is_small:
            return self.dealt(segment, *self._left(segment)).excerpt(reader, offset)
        part, cycle = segment
        # Read once, since worker threads share this object and may be in different cycles.
        recent = self._recent.get(part)
        if recent is None or recent[0] != cycle:
            recent = self._recent[part] = cycle, self.dealt(segment, *self._left(segment))
        return recent[1], self._sizes(segment)[reader]

    def _in_blocks(self, segment: Segment, reader: int, offset: int) -> Iterator[Ints]:
        while offset < self._sizes(segment)[reader]:
            shards, stop = self._shards(segment, reader, offset)
            while offset < stop:
                span = shards.span(reader, offset)
                yield shards.ids(reader, span)[offset - span[0] :]
                offset = span[1]


def _positions_at(shards: Shards, reader: int, offsets: Ints) -> Iterator[int]:
    while len(offsets):
        span = shards.span(reader, int(offsets[0]))
        here = offsets.searchsorted(span[1])
        yield from shards.positions(reader, span)[offsets[:here] - span[0]].tolist()
        offsets = offsets[here:]
