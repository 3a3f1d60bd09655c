"""Finds the share of the pictures that the workers must leave to the GPU, for training not to wait for them."""

from time import perf_counter

from .executors import Executor
from .pace import next_gpu_share
from .worker import Result, Task

_LEAST_SECONDS = 0.25


class Offload:
    def __init__(self) -> None:
        self._share = 0.0
        self.begin()

    def begin(self) -> None:
        """Measures anew, from the next result on."""
        self._since: float | None = None
        self._tasks, self._waited, self._worked = 0, 0.0, 0.0

    def after(self, task: Task, result: Result, waited: float, executor: Executor) -> float:
        """The share for the next tasks. It changes only once all workers have been seen at the present one."""
        if task.gpu_share != self._share or self._since is None:
            self.begin()
            self._since = perf_counter()
            return self._share
        self._tasks, self._waited, self._worked = (
            self._tasks + 1,
            self._waited + waited,
            self._worked + result.seconds.total(),
        )
        if self._tasks > executor.count and (seconds := perf_counter() - self._since) >= _LEAST_SECONDS:
            share = next_gpu_share(self._share, self._waited / seconds, self._worked / seconds / max(executor.count, 1))
            self._share = min(share, self._share) if executor.can_grow else share
            self.begin()
        return self._share
