"""The plan of one source, as a pure function of (block sizes, seed, pass, topology, position)."""

from dataclasses import dataclass, field

import numpy as np

from .hashing import Ints, key_of, scramble
from .orders import BlockOrder, FileOrder, Order, WindowOrder
from .phases import BlockPhase, Phase, StridePhase
from .position import PassPosition, PastPhase, rows_by_step
from .ranges import Ranges
from .runs import Runs, ShuffledOrder
from .schedule import Schedule, Topology
from .weights import drawn_by_weight


@dataclass(frozen=True)
class Plan:
    """Everything besides the position that defines the order."""

    records: int
    runs: Runs | None
    """None for a source without byte sizes."""
    buffer: int | None
    """The size of a window: in bytes with `runs`, in records without. None for random access."""
    stride: bool
    shuffle: bool
    drop_last: bool
    seed: int
    weights: Ints | None = field(default=None, compare=False)
    """With random access: the sums up to each record, if records are drawn by weight."""
    _recent: dict[PassPosition, Phase] = field(default_factory=dict, compare=False, repr=False, init=False)

    def phase(self, position: PassPosition) -> Phase:
        """The phase that a position is on."""
        start = position.at(0)
        phase = self._recent.get(start)
        if phase is None:
            self._recent.clear()
            phase = self._recent[start] = self._build(start)
        return phase

    def schedule(self, position: PassPosition) -> Schedule:
        """`phase(position).schedule`, without the cost of shuffling."""
        return Schedule(self.left_after(position.past), position.topology, self.drop_last)

    def left_after(self, phases: tuple[PastPhase, ...]) -> int:
        return left_after(self.records, phases, self.drop_last)

    def shuffled_order(self, pass_number: int) -> ShuffledOrder:
        assert self.runs is not None
        return ShuffledOrder.of(self.runs, key_of(self.seed, pass_number))

    def order(self, pass_number: int) -> Order:
        key = key_of(self.seed, pass_number)
        if self.runs is None or self.buffer is None:
            window = self.buffer or max(self.records, 1)
            order = WindowOrder(self.records, window, key if self.shuffle else None, self.buffer is not None)
            return order if self.weights is None else _ByWeight(self, order, pass_number)
        return BlockOrder(self.runs, self.buffer, key) if self.shuffle else FileOrder(self.runs, self.buffer)

    def by_weight(self, slots: Ints, passes: Ints) -> Ints:
        """The records that fill these slots. Without a shuffle, every pass has the same."""
        if self.weights is None:
            return slots
        return drawn_by_weight(self.weights, slots, scramble(passes * self.shuffle, key_of(self.seed, "weights")))

    def left_of(self, pass_number: int, phases: tuple[PastPhase, ...]) -> tuple[ShuffledOrder | Order, Ranges]:
        """A pass's order, and the positions in it that these phases leave."""
        by_blocks = self.runs is not None and self.shuffle and not self.stride
        base = self.shuffled_order(pass_number) if by_blocks else self.order(pass_number)
        remaining = base.everything() if isinstance(base, ShuffledOrder) else Ranges.whole(self.records)
        for number, past in enumerate(phases):
            remaining = _left_by(self._phase_over(base, remaining, past.topology, pass_number, number), past)
        return base, remaining

    def _build(self, position: PassPosition) -> Phase:
        base, remaining = self.left_of(position.pass_number, position.past)
        return self._phase_over(base, remaining, position.topology, position.pass_number, len(position.past))

    def _phase_over(
        self, base: ShuffledOrder | Order, remaining: Ranges, topology: Topology, pass_number: int, number: int
    ) -> Phase:
        schedule = Schedule(remaining.total, topology, self.drop_last)
        if not isinstance(base, ShuffledOrder):
            return StridePhase(base, remaining, schedule, by_rank=not self.stride)
        assert self.buffer is not None
        return BlockPhase(base, remaining, schedule, self.buffer, key_of(self.seed, pass_number, number))


@dataclass(frozen=True)
class _ByWeight:
    plan: Plan
    slots: Order
    pass_number: int

    def window_end(self, position: int) -> int:
        return self.slots.window_end(position)

    def ids(self, positions: Ints) -> Ints:
        return self.plan.by_weight(self.slots.ids(positions), np.array([self.pass_number]))


def left_after(records: int, phases: tuple[PastPhase, ...], drop_last: bool) -> int:
    for past in phases:
        taken = Schedule(records, past.topology, drop_last).taken(np.array(past.steps))
        records -= int(taken.sum()) - len(past.unused)
    return records


def _left_by(phase: Phase, past: PastPhase) -> Ranges:
    remaining = phase.remaining(np.broadcast_to(past.steps, past.topology.world_size))
    unused = [phase.positions(*slot)[rows] for slot, rows in rows_by_step(past.topology, past.unused).items()]
    return remaining.plus(np.concatenate(unused)) if unused else remaining
