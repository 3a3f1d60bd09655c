"""From steps of the plan to a reader's records."""

from ..plan.position import PassPosition, plan_index_of
from ..sources.contract.chunk import Chunk
from .planned.data import PlannedData
from .reader import Reader

# Records. Skipping costs the planning of each window on the way.
_MOST_SKIPPED = 1 << 22


class StepReader:
    """Reads the steps of one reader of the plan, in ascending order."""

    def __init__(self, data: PlannedData, start: PassPosition, rank: int) -> None:
        self._data, self.start, self.rank = data, start, rank
        self.schedule = data.schedule(start)
        self._next_step = start.step
        self._reader: Reader | None = None

    @property
    def ended(self) -> bool:
        return self._reader is not None and self._reader.ended

    def reaches(self, position: PassPosition) -> bool:
        """Whether going on to that step is possible, and cheaper than starting there."""
        steps, rest = divmod(position.step - self._next_step, position.topology.workers)
        near = 0 <= steps * position.topology.batch_size <= _MOST_SKIPPED
        return near and not rest and position.at(self.start.step) == self.start

    def read(self, steps: range, count: int) -> list[Chunk]:
        """The `count` records of these steps."""
        topology = self.start.topology
        if self._reader is None:
            self._reader = self._data.reader(self.start.at(steps.start), self.rank)
        elif steps.start > self._next_step:
            between = self.schedule.taken(steps.start) - self.schedule.taken(self._next_step)
            self._reader.skip(int(between[topology.reader(self.rank, steps.start)]))
        self._next_step = steps[-1] + topology.workers
        return self._reader.read(count, plan_index_of(topology, self.rank, steps.start, 0))

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
