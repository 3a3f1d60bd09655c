"""Weights by optimizer step, as a pattern of slots that runs through all passes."""

from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..schedule import ENDLESS
from .patterns import Pattern

# Between two of the steps that are given.
_MOST_STRETCHES = 1024
_SAME_WITHIN = 1e-3


class Course(NamedTuple):
    steps: tuple[int, ...]
    weights: tuple[tuple[float, ...], ...]
    """At each of those, in records of each part."""
    costs: tuple[tuple[float, ...], ...]
    """At each too: the share of an optimizer step that a record of each part fills."""
    first_step: float = 0
    """The one that has the first slot."""

    def between(self, first: int, stop: int) -> tuple[list[int], Pattern]:
        return _laid_out(self)[0].between(first, stop)

    def step_at(self, slot: int) -> float:
        pattern, steps = _laid_out(self)
        return float(np.interp(slot, pattern.starts, steps))

    def has_pace_of(self, other: "Course") -> bool:
        mine, others = (one.weights + one.costs for one in (self, other))
        return self.steps == other.steps and np.allclose(mine, others, _SAME_WITHIN, 0)

    def dump(self) -> list[Any]:
        return [list(self.steps), list(map(list, self.weights)), list(map(list, self.costs)), self.first_step]

    @classmethod
    def load(cls, values: list[Any] | None) -> "Course | None":
        if not values:
            return None
        steps, weights, costs, first_step = values
        return cls(tuple(steps), tuple(map(tuple, weights)), tuple(map(tuple, costs)), first_step)


@lru_cache(4)
def _laid_out(course: Course) -> tuple[Pattern, NDArray[np.float64]]:
    """With the step at which each stretch starts, and the last ends. Only plain arithmetic, which every CPU repeats."""
    marks = [course.first_step, *(step for step in course.steps if step > course.first_step)]
    spans = [(low, high - low, min(int(high - low) or 1, _MOST_STRETCHES)) for low, high in pairwise(marks)]
    steps = np.array([*(low + span * n / count for low, span, count in spans for n in range(count)), marks[-1]], float)
    # The slots from step s to s + 1 have the weights of s.
    middles = np.append((steps[:-1] + steps[1:] - 1) / 2, steps[-1])
    weights, costs = (
        [np.interp(middles, course.steps, of_part) for of_part in zip(*table, strict=True)]
        for table in (course.weights, course.costs)
    )
    per_step = np.stack(weights, 1) / sum(map(np.multiply, weights, costs), middles * 0)[:, None]
    lengths = np.append(np.diff(steps), ENDLESS / sum(per_step[-1].tolist()))
    drawn = (per_step * lengths[:, None]).cumsum(0).round().astype(np.int64)
    return Pattern(np.diff(drawn, axis=0, prepend=0)), np.append(steps, steps[-1] + lengths[-1])
