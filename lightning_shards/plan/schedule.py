"""How many records each batch holds, so that all ranks take equal steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

from .hashing import Ints
from .ranges import offsets_of

T = TypeVar("T")

# The length that is planned for when the real one is unknown. Readers say when they reach the end.
ENDLESS = 1 << 50


@dataclass(frozen=True)
class Topology:
    """A reader is one worker of one rank. Worker `step % workers` makes a rank's batch for that step."""

    world_size: int
    workers: int
    batch_size: int

    @property
    def readers(self) -> int:
        return self.world_size * self.workers

    def reader(self, rank: int, step: int) -> int:
        return step % self.workers * self.world_size + rank


def shard_of(items: Iterable[T], reader: int, readers: int) -> Iterator[T]:
    """One reader's items, when the readers (rank x workers) take turns."""
    return islice(items, reader, None, readers)


class Schedule:
    """Batches are numbered `step * world_size + rank`. All are full, but for those of the last two steps.

    A batch of size 0 stands for padding.
    """

    def __init__(self, records: int, topology: Topology, drop_last: bool) -> None:
        self.topology = topology
        ranks = topology.world_size
        self._full_steps, self._tail = divmod(records, ranks * topology.batch_size)
        self.dropped = self._tail if drop_last else 0
        self._tail -= self.dropped
        self.steps = self._full_steps + (self._tail > 0)
        if 0 < self._tail < ranks and self._full_steps and topology.batch_size > 1:
            self._full_steps -= 1
            self._tail += ranks * topology.batch_size
        self._tail_batches = (self.steps - self._full_steps) * ranks
        self.padded = max(self._tail_batches - self._tail, 0)

    def before(self, batches: Ints) -> Ints:
        """The number of records in all batches with a lower number."""
        full = np.minimum(batches, self._full_steps * self.topology.world_size)
        each, extra = divmod(self._tail, self._tail_batches or 1)
        late = batches - full
        return full * self.topology.batch_size + late * each + np.minimum(late, extra)

    def sizes(self, batches: Ints) -> Ints:
        return self.before(batches + 1) - self.before(batches)

    def records_in(self, first: int, stop: int) -> int:
        """Of the batches with these numbers."""
        if stop <= self._full_steps * self.topology.world_size:
            return (stop - first) * self.topology.batch_size
        return int(np.diff(self.before(np.array([first, stop])))[0])

    def size(self, step: int, rank: int) -> int:
        if step < self._full_steps:
            return self.topology.batch_size
        return int(self.sizes(np.array([step * self.topology.world_size + rank]))[0])

    def taken(self, steps: Ints | int) -> Ints:
        """The records that each reader has handed over when each rank has done so many steps."""
        ranks, workers = self.topology.world_size, self.topology.workers
        done = np.broadcast_to(steps, ranks)
        turns = (np.minimum(done, self._full_steps) - np.arange(workers)[:, None] + workers - 1) // workers
        taken: Ints = turns * self.topology.batch_size
        for step in range(self._full_steps, self.steps):
            taken[step % workers] += self.sizes(step * ranks + np.arange(ranks)) * (done > step)
        return taken.ravel()

    def batches(self, rank: int, step: int) -> Iterator[int]:
        """The batch of this rank and step, and the later ones of the same reader."""
        ranks = self.topology.world_size
        return shard_of(range(step * ranks, self.steps * ranks), rank, self.topology.readers)


class ScheduleByPart(Schedule):
    """No step has records of two parts. All parts' whole steps come first, and then the last steps of each."""

    def __init__(self, counts: Sequence[int], topology: Topology, drop_last: bool) -> None:
        parts, ranks = [Schedule(count, topology, drop_last) for count in counts], topology.world_size
        self.topology, self.step_size = topology, ranks * topology.batch_size
        self.whole_steps = [part._full_steps for part in parts]  # noqa: SLF001 - this class's own
        self._full_steps, self.steps = sum(self.whole_steps), sum(part.steps for part in parts)
        self.dropped, self.padded = sum(part.dropped for part in parts), sum(part.padded for part in parts)
        last = zip(parts, self.whole_steps, strict=True)
        self._last = offsets_of(np.concatenate([one.sizes(np.arange(n * ranks, one.steps * ranks)) for one, n in last]))

    def before(self, batches: Ints) -> Ints:
        full = np.minimum(batches, self._full_steps * self.topology.world_size)
        return full * self.topology.batch_size + self._last[np.minimum(batches - full, len(self._last) - 1)]
