"""Finds the share of the pictures that the workers must leave to the GPU, for training not to wait for them."""

from collections import deque
from statistics import median
from time import perf_counter

from .pace import gpu_share
from .worker import Result, Task

_TASKS_KEPT = 32
# With a larger share, the few pictures that are left say little about a core's speed.
_MOST_TO_LEARN_FROM = 0.9


class Offload:
    def __init__(self) -> None:
        self._steps, self._decoding, self._other = (deque[float](maxlen=_TASKS_KEPT) for _ in range(3))
        self._left_at: float | None = None

    def begin_epoch(self) -> None:
        self._left_at = None

    def after(self, task: Task, result: Result, began: float, cores: float) -> float:
        """The share for the next tasks. The wait for this one `began` then."""
        if self._left_at is not None:
            self._steps.append((began - self._left_at) / task.steps)
        if task.gpu_share <= _MOST_TO_LEARN_FROM:
            self._decoding.append(result.seconds["decode"] / task.steps / (1 - task.gpu_share))
        self._other.append((result.seconds.total() - result.seconds["decode"]) / task.steps)
        self._left_at = perf_counter()
        if not self._steps:
            return task.gpu_share
        # The longest is left out, since a validation or a checkpoint may lie between two steps.
        steps = sorted(self._steps)[:-1] or self._steps
        return gpu_share(sum(steps) / len(steps), median(self._decoding), median(self._other), cores)
