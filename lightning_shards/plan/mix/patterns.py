"""Which part of a mixture fills each slot. A part's *draws* are its slots, counted in order.

A pattern says how many draws each part has below some slots. It goes through the parts one at a time, so that hundreds
of them cost little time and no memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..hashing import Ints
from ..ranges import Ranges, find, offsets_of
from ..schedule import Schedule, ScheduleByPart, Topology


class Pattern:
    """The slots are cut into stretches. Within each, every part's are spread evenly."""

    def __init__(self, stretches: Sequence[Sequence[int]] | Ints) -> None:
        """For each stretch, the slots of each part."""
        self._counts = counts = np.array(stretches, np.int64)
        self._before = np.concatenate([counts[:1] * 0, counts.cumsum(0)])
        self._with_later = np.maximum(counts[:, ::-1].cumsum(1)[:, ::-1], 1)
        self.starts: Ints = self._before.sum(1)
        self.counts: tuple[int, ...] = tuple(self._before[-1].tolist())
        self._may_overflow = int(counts.sum(1).max()) * int(counts.max()) >= 1 << 62

    def below(self, slots: Ints) -> Iterator[Ints]:
        """For each part, the number of its slots below each of these."""
        return (below for below, _ in self.walk(self.cursor(slots), 0))

    def cursor(self, slots: Ints) -> Any:
        stretch = find(self.starts[:-1], slots) if len(self._counts) > 1 else 0
        return stretch, slots - self.starts[stretch]

    def walk(self, cursor: Any, first: int) -> Iterator[tuple[Ints, Any]]:
        """As `below`, from a part on and the cursor for that. Each comes with the cursor for the next part."""
        stretch, rest = cursor
        for part in range(first, len(self.counts)):
            count, total = self._counts[stretch, part], self._with_later[stretch, part]
            if self._may_overflow:
                # The remainder, which is small, survives the wrap-around.
                near = (rest * (count / total)).astype(np.int64)
                below = near + (rest * count + total // 2 - near * total) // total
            else:
                below = rest * count
                below += total // 2
                below //= total
            rest = rest - below
            yield below + self._before[stretch, part] if len(self._counts) > 1 else below, (stretch, rest)

    def between(self, first: int, stop: int) -> tuple[list[int], "Pattern"]:
        """Each part's draws before these slots, and the slots as a pattern of their own."""
        low, high = np.stack(list(self.below(np.array([first, stop]))), 1)
        inner = self._before[(first < self.starts) & (self.starts < stop)]
        return low.tolist(), Pattern(np.diff(np.vstack([low, inner, high]), axis=0))

    def dealt(self, left: Ranges, topology: Topology, drop_last: bool) -> tuple["Pattern", Ranges, Schedule]:
        """For a phase that has these slots left: its pattern, its slots in that, and its batches."""
        return self, left, Schedule(left.total, topology, drop_last)


class OnePartPattern(Pattern):
    """Each step has one part. Whole steps are spread evenly, and each part's last records follow in steps of their own.

    That depends on the topology, so each phase has a pattern of its own, for the draws that are not `done`.
    """

    def __init__(self, counts: Sequence[int], done: Sequence[int] = (), schedule: ScheduleByPart | None = None) -> None:
        self.counts, self._done = tuple(counts), done or [0] * len(counts)
        steps, self._size = (schedule.whole_steps, schedule.step_size) if schedule else (counts, 1)
        self._steps, self._whole = Pattern([steps]), sum(steps)
        self._tails = np.subtract(counts, self._done) - np.multiply(steps, self._size)
        self._tail_starts = self._whole * self._size + offsets_of(self._tails)

    def cursor(self, slots: Ints) -> Any:
        step, row = np.divmod(np.minimum(slots, self._tail_starts[0]), self._size)
        return self._steps.cursor(np.stack([step, np.minimum(step + 1, self._whole)])), row, slots

    def walk(self, cursor: Any, first: int) -> Iterator[tuple[Ints, Any]]:
        steps, row, slots = cursor
        for part, ((before, through), following) in enumerate(self._steps.walk(steps, first), first):
            in_tail = (slots - self._tail_starts[part]).clip(0, self._tails[part])
            yield self._done[part] + before * self._size + (through - before) * row + in_tail, (following, row, slots)

    def dealt(self, left: Ranges, topology: Topology, drop_last: bool) -> tuple[Pattern, Ranges, Schedule]:
        """Its batches are planned, so the slots that are left are the last."""
        done = [int(below[0]) for below in self.below(self._tail_starts[-1:] - left.total)]
        schedule = ScheduleByPart(np.subtract(self.counts, done).tolist(), topology, drop_last)
        return OnePartPattern(self.counts, done, schedule), Ranges.whole(left.total), schedule
