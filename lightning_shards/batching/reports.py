"""What the ranks tell each other before a step, and what a checkpoint needs of that."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..plan import BufferState, pick
from ..ranks.group import union
from .skips import SkipCounts


class StepReport(NamedTuple):
    """Of one or more ranks. Its dicts are by rank."""

    ready: dict[int, int]
    """Batches in the queue."""
    reading: int
    """How many of the ranks have more to read."""
    samples: dict[int, int]
    """How many they hold. It has all ranks only before a phase's first step, and if none has more to read."""
    changed: dict[int, bytes]
    """The pickled buffer states that do not follow from the last ones. Only a checkpoint unpickles them."""
    skipped: SkipCounts
    errors: dict[int, str]

    @classmethod
    def of_error(cls, rank: int, error: Exception) -> "StepReport":
        return cls({}, 0, {}, {}, SkipCounts(), {rank: f"{type(error).__name__}: {error}"})

    @classmethod
    def merged(cls, reports: list["StepReport"]) -> "StepReport":
        ready, reading, samples, changed, skips, errors = zip(*reports, strict=True)
        skipped = SkipCounts()
        for some in skips:
            skipped.add(some)
        return cls(union(ready), sum(reading), union(samples), union(changed), skipped, union(errors))

    def without_states(self) -> "StepReport":
        return self._replace(changed={})


def pickled(state: BufferState) -> bytes:
    return pickle.dumps(tuple(state), pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class ReportedBuffers(Sequence[BufferState]):
    """The ranks' buffers before a step, worked out from their last reports when they are asked for."""

    reports: tuple[tuple[int, bytes], ...]
    """For each rank: the step before which it reported, and its state then."""
    step: int
    turn_at: Callable[[int], int | None]

    def __len__(self) -> int:
        return len(self.reports)

    def __getitem__(self, rank: Any) -> Any:
        reported_at, pickled_state = self.reports[rank]
        state = BufferState(*pickle.loads(pickled_state))
        queue = list(state.queue)
        for step in range(reported_at, min(self.step, reported_at + len(queue))):
            del queue[pick(len(queue), self.turn_at(step))]
        return state._replace(queue=tuple(queue))

    def __iter__(self) -> Iterator[BufferState]:
        return map(self.__getitem__, range(len(self)))
