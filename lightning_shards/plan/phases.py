"""A phase is the part of a pass that runs on one topology. It shards whatever earlier phases left."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np

from .hashing import Ints
from .orders import Order
from .ranges import Ranges, offsets_of
from .runs import ShuffledOrder
from .schedule import Schedule
from .shards import Shards

_RECORDS_AT_ONCE = 1 << 14


class Phase(Protocol):
    schedule: Schedule

    def windows(self, rank: int, step: int) -> Iterator[Ints]:
        """The ids of this batch and of its reader's later ones, cut into the groups to read together."""

    def deferred_windows(self, rank: int, step: int) -> Iterator[Ints | Callable[[], Ints]]:
        """The same. Those that take long come as functions, which threads may call side by side."""
        return self.windows(rank, step)

    def positions(self, rank: int, step: int) -> Ints:
        """Where the records of one batch stand in the pass."""

    def remaining(self, steps: Ints) -> Ranges:
        """The positions that are left when each rank has done `steps[rank]` steps."""


class BlockPhase(Phase):
    """Each reader has runs of its own, exactly as many records as its batches need."""

    def __init__(self, order: ShuffledOrder, remaining: Ranges, schedule: Schedule, buffer: int, key: int) -> None:
        self.schedule = schedule
        self._shard_sizes = schedule.taken(schedule.steps)
        self._shards = Shards(order, remaining, self._shard_sizes, buffer, key)

    def windows(self, rank: int, step: int) -> Iterator[Ints]:
        return (window() for window in self.deferred_windows(rank, step))

    def deferred_windows(self, rank: int, step: int) -> Iterator[Callable[[], Ints]]:
        return self._windows_from(rank, step, self._shards.ids)

    def positions(self, rank: int, step: int) -> Ints:
        size, found = self.schedule.size(step, rank), np.zeros(0, np.int64)
        windows = self._windows_from(rank, step, self._shards.positions)
        while len(found) < size:
            found = np.concatenate([found, next(windows)()[: size - len(found)]])
        return found

    def remaining(self, steps: Ints) -> Ranges:
        return self._shards.remaining(self.schedule.taken(steps))

    def _windows_from(
        self, rank: int, step: int, values_of: Callable[[int, tuple[int, int]], Ints]
    ) -> Iterator[Callable[[], Ints]]:
        reader = self.schedule.topology.reader(rank, step)
        offset = int(self.schedule.taken(step)[reader])
        while offset < self._shard_sizes[reader]:
            span = self._shards.span(reader, offset)
            yield partial(_from, partial(values_of, reader, span), offset - span[0])
            offset = span[1]


def _from(values: Callable[[], Ints], start: int) -> Ints:
    return values()[start:]


class StridePhase(Phase):
    """Readers take turns at the batches of one global order.

    With `by_rank`, each rank has a stretch of the order to itself, and only its workers take turns.
    """

    def __init__(self, order: Order, remaining: Ranges, schedule: Schedule, by_rank: bool) -> None:
        self.schedule = schedule
        self._order, self._remaining = order, remaining
        self._rank_bounds = offsets_of(self._per_rank(schedule.steps)) if by_rank else None

    def windows(self, rank: int, step: int) -> Iterator[Ints]:
        batches = self.schedule.batches(rank, step)
        at_once = _RECORDS_AT_ONCE // self.schedule.topology.batch_size + 1
        held = np.zeros(0, np.int64)
        while len(some := np.fromiter(islice(batches, at_once), np.int64)):
            held = np.concatenate([held, self._positions(some)])
            while len(held) and held[-1] >= (end := self._order.window_end(int(held[0]))):
                cut = np.searchsorted(held, end)
                yield self._order.ids(held[:cut])
                held = held[cut:]
        if len(held):
            yield self._order.ids(held)

    def positions(self, rank: int, step: int) -> Ints:
        return self._positions(np.array([step * self.schedule.topology.world_size + rank]))

    def remaining(self, steps: Ints) -> Ranges:
        if self._rank_bounds is not None:
            begins = self._rank_bounds[:-1]
            return self._remaining.without(begins, begins + self._per_rank(steps))
        ranks = self.schedule.topology.world_size
        common = int(steps.min())
        ahead = np.concatenate([np.arange(common, done) * ranks + rank for rank, done in enumerate(steps)])
        before = self.schedule.before
        return self._remaining.without(before(np.append(ahead, 0)), before(np.append(ahead + 1, common * ranks)))

    def _per_rank(self, steps: Ints | int) -> Ints:
        taken: Ints = self.schedule.taken(steps).reshape(-1, self.schedule.topology.world_size).sum(axis=0)
        return taken

    def _positions(self, batches: Ints) -> Ints:
        """The positions in some ascending batches of one reader."""
        topology = self.schedule.topology
        sizes = self.schedule.sizes(batches)
        if self._rank_bounds is None:
            firsts = self.schedule.before(batches)
        else:
            steps, rank = batches // topology.world_size, batches[0] % topology.world_size
            # Of the batches before a rank's last one, only the one just before it can be short.
            firsts = steps * topology.batch_size
            if steps[-1] == self.schedule.steps - 1:
                firsts[-1] = self._per_rank(int(steps[-1]))[rank]
            firsts += self._rank_bounds[rank]
        offsets = np.arange(sizes.sum()) + np.repeat(firsts - offsets_of(sizes)[:-1], sizes)
        return self._remaining.at(offsets)
