"""Which part of a mixture fills each slot of a pass, and with which of its records.

Part p has `counts[p]` slots in each pass, spread evenly. Its slots, counted through all passes, walk through
its own shuffled *cycles*, so a record comes again only in the next cycle.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from .hashing import Ints, key_of, permute, scramble
from .orders import WindowOrder
from .phases import StridePhase
from .position import PassPosition, PastPhase, rows_by_step
from .ranges import Ranges, find
from .runs import ShuffledOrder
from .schedule import Schedule, Topology
from .shards import Shards
from .source import Plan

_BATCHES_AT_ONCE = 1 << 18
_MOST_SLABS = 64

# A part and one of its cycles.
Segment = tuple[int, int]


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """Whole numbers in proportion to the weights that add up to the total, by largest remainder."""
    exact = [weight * total / sum(weights) for weight in weights]
    counts = [int(shard) for shard in exact]
    for part in sorted(range(len(exact)), key=lambda part: counts[part] - exact[part])[: total - sum(counts)]:
        counts[part] += 1
    return counts


@dataclass(frozen=True)
class MixPlan:
    parts: tuple[Plan, ...]
    """Each with a seed of its own. A part that strides has one order for all readers."""
    counts: tuple[int, ...]
    advances: bool
    """False makes every pass the same, for evaluation."""
    drop_last: bool

    def before(self, slots: Ints) -> Ints:
        """result[p, i] is the number of part p's slots below `slots[i]`."""
        result = np.zeros((len(self.counts), len(slots)), np.int64)
        rest, total = slots, sum(self.counts)
        for part, count in enumerate(self.counts):
            if count:
                # rest * count may overflow. The remainder, which is small, survives the wrap-around.
                near = (rest * (count / total)).astype(np.int64)
                result[part] = near + (rest * count + total // 2 - near * total) // total
                rest, total = rest - result[part], total - count
        return result

    def parts_at(self, slots: Ints) -> Ints:
        return (self.before(slots + 1) - self.before(slots)).argmax(axis=0)

    def first_draw(self, part: int, pass_number: int) -> int:
        return pass_number * self.counts[part] * self.advances

    def phase(self, position: PassPosition) -> "MixPhase":
        first, *later = [*(past.topology for past in position.past), position.topology]
        phase = MixPhase(self, position.pass_number, first)
        for past, topology in zip(position.past, later, strict=True):
            phase = phase.after(past, topology)
        return phase


class MixPhase:
    """Ranks stride over the slots. A large part's records go to the readers in blocks, as many as each has slots."""

    def __init__(
        self,
        mixture: MixPlan,
        pass_number: int,
        topology: Topology,
        left: tuple[Ranges, dict[Segment, Ranges]] | None = None,
        number: int = 0,
    ) -> None:
        self._mixture, self._pass, self._number = mixture, pass_number, number
        total = sum(mixture.counts)
        self._slots, self._left = left or (Ranges.whole(total), dict(self._whole_segments()))
        self.schedule = Schedule(self._slots.total, topology, mixture.drop_last)
        self._stride = StridePhase(WindowOrder(total, total, None, False), self._slots, self.schedule, by_rank=False)
        self._fronts = mixture.before(self._slots.starts)
        in_ranges = mixture.before(self._slots.starts + self._slots.counts) - self._fronts
        self._sums = np.pad(in_ranges.cumsum(axis=1), ((0, 0), (1, 0)))
        self._bounds = {segment: self._bounds_of(segment, in_ranges) for segment in self._left}
        self._shard_sizes = self._drawn(np.full(topology.world_size, self.schedule.steps))
        self._recent: dict[int, tuple[int, ShuffledOrder, Shards]] = {}

    def labels(self, rank: int, step: int) -> Iterator[Ints]:
        """The part of each record in this batch and in its reader's later ones, some batches at a time."""
        return map(self._mixture.parts_at, self._stride.windows(rank, step))

    def windows(self, part: int, rank: int, step: int) -> Iterator[Ints]:
        """The ids, within the part, of those records that are this part's."""
        if self._mixture.parts[part].stride:
            return self._strided(part, rank, step)
        return (order.ids(positions) for _, order, positions in self._sharded(part, rank, step))

    def drawn(self, past: PastPhase) -> list[int]:
        """How many records each part has given since the first pass, when this phase stops there."""
        left = self._slots_left(past)
        waiting = (self._mixture.before(left.starts + left.counts) - self._mixture.before(left.starts)).sum(axis=1)
        ends = [self._mixture.first_draw(part, self._pass) + count for part, count in enumerate(self._mixture.counts)]
        return (ends - waiting).tolist()

    def after(self, past: PastPhase, topology: Topology) -> "MixPhase":
        taken = self._drawn(np.broadcast_to(past.steps, past.topology.world_size))
        unused: dict[Segment, list[int]] = {segment: [] for segment in self._left}
        for (rank, step), rows in rows_by_step(past.topology, past.unused).items():
            parts = np.sort(self._mixture.parts_at(self._stride.positions(rank, step)))
            for part in {part for part, _ in self._left} & set(parts[rows].tolist()):
                sharded = self._sharded(part, rank, step)
                flat = ((cycle, int(position)) for cycle, _, positions in sharded for position in positions)
                mine = np.flatnonzero(parts == part).tolist()
                for row, (cycle, position) in zip(mine, islice(flat, len(mine)), strict=True):
                    if row in rows:
                        unused[part, cycle].append(position)
        left = {
            segment: self._shards(segment)[1].remaining(taken[segment]).plus(np.array(positions, np.int64))
            for segment, positions in unused.items()
        }
        return MixPhase(self._mixture, self._pass, topology, (self._slots_left(past), left), self._number + 1)

    def _slots_left(self, past: PastPhase) -> Ranges:
        unused = [np.zeros(0, np.int64)]
        for (rank, step), rows in rows_by_step(past.topology, past.unused).items():
            slots = self._stride.positions(rank, step)
            # Within a batch, records are grouped by part.
            unused.append(slots[np.argsort(self._mixture.parts_at(slots), kind="stable")][rows])
        return self._stride.remaining(np.broadcast_to(past.steps, past.topology.world_size)).plus(
            np.concatenate(unused)
        )

    def _whole_segments(self) -> Iterator[tuple[Segment, Ranges]]:
        for part, plan in enumerate(self._mixture.parts):
            first, size = self._mixture.first_draw(part, self._pass), plan.records
            end = first + self._mixture.counts[part]
            for cycle in range(first // size, (end - 1) // size + 1) if end > first and not plan.stride else ():
                begin, stop = max(first - cycle * size, 0), min(end - cycle * size, size)
                yield (
                    (part, cycle),
                    plan.shuffled_order(cycle).everything().without(np.array([0, stop]), np.array([begin, size])),
                )

    def _bounds_of(self, segment: Segment, in_ranges: Ints) -> tuple[int, int]:
        """Which of the part's remaining slots, counted in order, belong to this cycle."""
        part, cycle = segment
        size, first = self._mixture.parts[part].records, self._mixture.first_draw(part, self._pass)
        begin, end = (
            np.clip(c * size - first - self._fronts[part], 0, in_ranges[part]).sum() for c in (cycle, cycle + 1)
        )
        return int(begin), int(end)

    def _per_batch(self, batches: Ints) -> Iterator[tuple[Segment, Ints]]:
        """How many slots of each segment these ascending batches have."""

        def below(offsets: Ints) -> Ints:
            item = np.minimum(find(self._slots.offsets, offsets), len(self._slots.starts) - 1)
            slots = self._slots.starts[item] + offsets - self._slots.offsets[item]
            return self._sums[:, item] + self._mixture.before(slots) - self._fronts[:, item]

        if len(batches) and self._bounds:
            begins, ends = below(self.schedule.before(batches)), below(self.schedule.before(batches + 1))
            for (part, cycle), (low, high) in self._bounds.items():
                if begins[part, 0] < high and low < ends[part, -1]:
                    yield (part, cycle), ends[part].clip(low, high) - begins[part].clip(low, high)

    def _drawn(self, steps: Ints) -> dict[Segment, Ints]:
        """How many records of each segment each reader has given, when each rank has done so many steps."""
        topology = self.schedule.topology
        drawn = {segment: np.zeros(topology.readers, np.int64) for segment in self._left}
        end = int(steps.max()) * topology.world_size if drawn else 0
        for first in range(0, end, _BATCHES_AT_ONCE):
            batches = np.arange(first, min(first + _BATCHES_AT_ONCE, end))
            batches = batches[batches // topology.world_size < steps[batches % topology.world_size]]
            for segment, counts in self._per_batch(batches):
                np.add.at(drawn[segment], batches % topology.readers, counts)
        return drawn

    def _shards(self, segment: Segment) -> tuple[ShuffledOrder, Shards]:
        part, cycle = segment
        # Read once, since worker threads share this object and may be in different cycles.
        recent = self._recent.get(part)
        if recent is None or recent[0] != cycle:
            plan = self._mixture.parts[part]
            assert plan.buffer is not None
            order, key = plan.shuffled_order(cycle), key_of(plan.seed, cycle, self._pass, self._number)
            shards = Shards(order, self._left[segment], self._shard_sizes[segment], plan.buffer, key)
            recent = self._recent[part] = cycle, order, shards
        return recent[1:]

    def _sharded(self, part: int, rank: int, step: int) -> Iterator[tuple[int, ShuffledOrder, Ints]]:
        topology = self.schedule.topology
        reader = topology.reader(rank, step)
        given = dict(self._per_batch(np.arange(reader, step * topology.world_size + rank, topology.readers)))
        for segment, shard_sizes in self._shard_sizes.items():
            offset = int(given[segment].sum()) if segment in given else 0
            while segment[0] == part and offset < shard_sizes[reader]:
                order, shards = self._shards(segment)
                span = shards.span(reader, offset)
                yield segment[1], order, shards.positions(reader, span)[offset - span[0] :]
                offset = span[1]

    def _strided(self, part: int, rank: int, step: int) -> Iterator[Ints]:
        plan, first = self._mixture.parts[part], self._mixture.first_draw(part, self._pass)
        slabs = self._stride.windows(rank, step)
        mine = (slots[self._mixture.parts_at(slots) == part] for slots in slabs)
        draws = (first + self._mixture.before(slots)[part] for slots in mine if len(slots))
        if plan.buffer is not None:
            return _through_cycles(plan, draws)
        return _scattered(plan, draws)


def part_plan(plan: Plan, small: int) -> Plan:
    """A part of at most `small` bytes is held whole by each reader, so any order is as cheap as another."""
    if plan.runs is not None and (np.diff(plan.runs.offsets) * plan.runs.weights).sum() <= small:
        return replace(plan, stride=True, buffer=None)
    return replace(plan, stride=plan.stride or not plan.shuffle)


def _scattered(plan: Plan, draws: Iterator[Ints]) -> Iterator[Ints]:
    for some in draws:
        held = [some]
        # Files are read whole for each window, so a window should be worth it.
        while plan.runs and len(held) < _MOST_SLABS and sum(map(len, held)) < plan.records:
            held.append(next(draws, some[:0]))
        cycles, places = np.divmod(np.concatenate(held), plan.records)
        sizes = np.full(len(places), plan.records)
        yield permute(places, sizes, scramble(cycles, plan.seed)) if plan.shuffle else places


def _through_cycles(plan: Plan, draws: Iterator[Ints]) -> Iterator[Ints]:
    held, cycle, order = np.zeros(0, np.int64), -1, None
    while True:
        more = next(draws, None)
        held = held if more is None else np.concatenate([held, more])
        while len(held):
            if order is None or held[0] // plan.records != cycle:
                cycle = int(held[0]) // plan.records
                order = plan.order(cycle)
            base = cycle * plan.records
            cut = np.searchsorted(held, base + min(order.window_end(int(held[0]) - base), plan.records))
            if cut == len(held) and more is not None:
                break
            yield order.ids(held[:cut] - base)
            held = held[cut:]
        if more is None:
            return
