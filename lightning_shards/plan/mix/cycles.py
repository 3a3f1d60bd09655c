"""The records that a part of a mixture gives, draw by draw: all of them in a shuffled *cycle*, and then the next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from ..hashing import Ints, permute, scramble
from ..ranges import Ranges, find, offsets_of
from ..runs import ShuffledOrder
from ..source import Plan
from .rests import Renumbered, Rest, mixed

_MOST_SLABS = 64
_IDS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Cycles:
    """Cycle c has the draws from `c * plan.records`. After a change of data, the `rests` lie just before `whole`."""

    plan: Plan
    buffer: int
    """The part's share of `shuffle_buffer`."""
    rests: tuple[Rest, ...] = ()
    whole: int = 0
    """The first cycle that is not begun."""

    @classmethod
    def of(cls, plan: Plan, buffer: int, small: int) -> "Cycles":
        """A part of at most `small` bytes is held whole by each reader, so any order is as cheap as another."""
        if plan.runs is not None and (np.diff(plan.runs.offsets) * plan.runs.weights).sum() <= small:
            return cls(replace(plan, stride=True, buffer=None), buffer)
        return cls(replace(plan, stride=plan.stride or not plan.shuffle), buffer)

    @cached_property
    def _bounds(self) -> Ints:
        offsets = offsets_of(np.array([rest.left.total for rest in self.rests], np.int64))
        return offsets + (self.whole * self.plan.records - offsets[-1])

    @property
    def first_draw(self) -> int:
        return int(self._bounds[0])

    def number_at(self, draw: int) -> int:
        if draw >= self._bounds[-1]:
            return draw // self.plan.records
        return self.whole - len(self.rests) + int(find(self._bounds, np.array([draw]))[0])

    def span(self, number: int) -> tuple[int, int]:
        """The draws of a cycle."""
        if number >= self.whole:
            return number * self.plan.records, (number + 1) * self.plan.records
        return int(self._bounds[number - self.whole - 1]), int(self._bounds[number - self.whole])

    def rest(self, number: int) -> Rest:
        if number < self.whole:
            return self.rests[number - self.whole]
        if self.plan.stride and self.plan.buffer is None:
            return Rest(_Scattered(self.plan, number), Ranges.whole(self.plan.records))
        return Rest(*self.plan.left_of(number, ()))

    def stretches(self, begin: int, end: int) -> Iterator[tuple[range, bool]]:
        """The cycles that hold these draws, in groups that are read alike, and whether that is in blocks."""
        if begin < end:
            first, stop = self.number_at(begin), self.number_at(end - 1) + 1
            begun = range(first, min(stop, self.whole))
            for in_blocks, some in groupby(begun, lambda number: isinstance(self.rest(number).order, ShuffledOrder)):
                numbers = list(some)
                yield range(numbers[0], numbers[-1] + 1), in_blocks
            if stop > self.whole:
                yield range(max(first, self.whole), stop), not self.plan.stride

    def strided(self, numbers: range, draws: Iterator[Ints]) -> Iterator[Ints]:
        """The records at those of these ascending draws that lie in these cycles, a window at a time."""
        draws = _within(draws, self.span(numbers[0])[0], self.span(numbers[-1])[1])
        if numbers[0] >= self.whole and self.plan.buffer is None:
            return _scattered(self.plan, draws)
        return self._by_window(draws)

    def after(self, waiting: Ranges, end: int, left: Mapping[int, Ranges]) -> "Cycles":
        """When all draws below `end` are done, but for the `waiting`. `left` has those of cycles that go in blocks."""
        waiting = waiting.joined()
        front = int(waiting.starts[-1]) if end in waiting.ends[-1:] else end
        whole = max(self.whole, self.number_at(front - 1) + 1) if front > self.first_draw else self.whole
        stop, begins = whole * self.plan.records, np.append(waiting.starts, end)
        waiting, rests = Ranges.of(begins, np.minimum(np.append(waiting.ends, stop), stop) - begins), []
        while waiting.total:
            number = self.number_at(int(waiting.starts[0]))
            (low, high), rest = self.span(number), self.rest(number)
            its = waiting.between(0, waiting.below(high))
            if number in left:
                later = rest.left.between(min(end, high) - low, high - low)
                starts, counts = (
                    np.append(left[number].starts, later.starts),
                    np.append(left[number].counts, later.counts),
                )
                rests.append(Rest(rest.order, Ranges.of(starts, counts)))
            else:
                rests.append(Rest(rest.order, rest.left.slices(its.starts - low, its.ends - low)[0]))
            waiting = waiting.between(its.total, waiting.total)
        return replace(self, rests=tuple(rests), whole=whole)

    def with_added(self, added: "Cycles", first_id: int) -> "Cycles":
        """New records, numbered from `first_id`, join the last cycle that is begun."""
        order, left = added.rest(0)
        order = order.renumbered(first_id) if isinstance(order, ShuffledOrder) else Renumbered(order, first_id)
        rests = [*self.rests[-1:], Rest(order, left)]
        if len(rests) == 2 and self.plan.shuffle:
            rests = [mixed(rests[0], rests[1], added.plan, first_id)]
        return replace(self, rests=(*self.rests[:-1], *rests))

    def _by_window(self, draws: Iterator[Ints]) -> Iterator[Ints]:
        held, low, high = np.zeros(0, np.int64), 0, None
        while True:
            more = next(draws, None)
            held = held if more is None else np.concatenate([held, more])
            while len(held):
                if high is None or held[0] >= high:
                    number = self.number_at(int(held[0]))
                    (low, high), (order, left) = self.span(number), self.rest(number)
                assert not isinstance(order, ShuffledOrder)
                cut = np.searchsorted(held, low + left.below(order.window_end(int(left.at(held[:1] - low)[0]))))
                if cut == len(held) and more is not None:
                    break
                yield order.ids(left.at(held[:cut] - low))
                held = held[cut:]
            if more is None:
                return


def _within(draws: Iterator[Ints], low: int, high: int) -> Iterator[Ints]:
    for some in draws:
        begin, end = some.searchsorted([low, high])
        if begin < end:
            yield some[begin:end]
        if end < len(some):
            return


@dataclass(frozen=True)
class _Scattered:
    """One cycle of a part that has random access, or is held whole."""

    plan: Plan
    cycle: int

    def window_end(self, position: int) -> int:
        return self.plan.records if self.plan.runs else position + _IDS_AT_ONCE

    def ids(self, positions: Ints) -> Ints:
        return _scattered_ids(self.plan, positions + self.cycle * self.plan.records)


def _scattered(plan: Plan, draws: Iterator[Ints]) -> Iterator[Ints]:
    for some in draws:
        held = [some]
        # Files are read whole for each window, so a window should be worth it.
        while plan.runs and len(held) < _MOST_SLABS and sum(map(len, held)) < plan.records:
            held.append(next(draws, some[:0]))
        yield _scattered_ids(plan, np.concatenate(held))


def _scattered_ids(plan: Plan, draws: Ints) -> Ints:
    cycles, places = np.divmod(draws, plan.records)
    if plan.shuffle:
        places = permute(places, np.full(len(places), plan.records), scramble(cycles, plan.seed))
    return plan.by_weight(places, cycles)
