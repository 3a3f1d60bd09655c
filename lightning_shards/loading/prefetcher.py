"""Keeps one rank's workers ahead of training."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

from ..plan.position import PassPosition
from .executors import make_executor
from .planned.data import PlannedData
from .spec import Spec
from .stats import Stats, WorkerStatus
from .worker import Result, Task, Worker

# Cheap steps are asked for several at a time, since each message has a fixed cost.
_SECONDS_PER_TASK = 0.008
_BYTES_PER_TASK = 1 << 20
_MOST_PER_TASK = 32


class Tasks:
    """Tasks for the workers in turn, from `start` to the end of `last_pass`. Both are read as late as possible.

    An `inline` task holds up its rank, and so every rank that waits for it. With several ranks, those end at
    multiples of a power of two, so that the ranks do their work at the same steps and not one after another.
    """

    def __init__(self, data: PlannedData, inline: bool) -> None:
        self._data, self._inline = data, inline
        self.start: PassPosition | None = None
        self.last_pass: float = 0
        self.steps = 1
        """In each of the next tasks."""
        self.left_in_epoch: float = math.inf
        """Without workers, hooks see changes to the DataModule, so a task must stay within the epoch."""

    def __iter__(self) -> Iterator[Task]:
        position = self.start
        while position is not None and position.pass_number <= self.last_pass:
            steps, workers = self._data.schedule(position).steps, position.topology.workers
            step, aligned = position.step, self._inline and position.topology.world_size > 1
            while step < steps:
                each = int(max(min(self.steps, self.left_in_epoch), 1)) if self._inline else self.steps
                period = 1 << (each.bit_length() - 1)
                end = min(step + (period - step % period if aligned else each * workers), steps)
                for first in range(step, min(step + workers, end)):
                    yield Task(position.at(first), len(range(first, end, workers)))
                step = end
            position = position.next_pass()

    def adapt(self, result: Result) -> None:
        # Reading comes in bursts, a window at a time, and says nothing of the next task.
        seconds = result.seconds.total() - result.longest_read
        share = max(seconds / _SECONDS_PER_TASK, result.size / _BYTES_PER_TASK, 0.5)
        self.steps = max(min(int(result.task.steps / share), _MOST_PER_TASK), 1)


class Prefetcher:
    """Gives the output of any step. Asked for one out of turn, it has the workers start again from there."""

    def __init__(self, spec: Spec, stats: Stats) -> None:
        options = spec.worker_options
        self._spec, self._stats = spec, stats
        stats.status = WorkerStatus(spec.topology.workers, options.num_workers > 0 and not options.uses_threads)
        self.tasks = Tasks(spec.data, inline=not options.num_workers)
        self.executor = make_executor(partial(Worker, spec, spec.reading_rank or 0, stats.status), options, self.tasks)
        self._results: Iterator[Result] = iter(())
        self._ready: dict[tuple[int, int], Any] = {}
        self._expected: PassPosition | None = None
        self._steps = 0

    def steps(self, position: PassPosition) -> int:
        return self._spec.data.schedule(position).steps

    def get(self, position: PassPosition) -> Any:
        self._stats.waiting_for = position.step % position.topology.workers
        if position != self._expected:
            self._restart(position)
        key = position.pass_number, position.step
        try:
            while key not in self._ready:
                result = next(self._results, None)
                if result is None:
                    self._restart(position)
                else:
                    self._accept(result)
            output = self._ready.pop(key)
            if isinstance(output, Exception):
                raise output
        except BaseException:
            self.close()
            raise
        self._stats.waiting_for = None
        self._expected = position.at(position.step + 1)
        if self._expected.step == self._steps:
            self._expected = position.next_pass()
            self._steps = self.steps(self._expected)
        return output

    def read_again(self, position: PassPosition, rank: int, steps: list[int]) -> list[Any]:
        with closing(Worker(self._spec, rank)) as worker:
            return [worker.output_at(position.at(step)) for step in steps]

    def spent(self, stage: str, seconds: float) -> None:
        self._stats.seconds[stage] += seconds

    def close(self) -> None:
        self._results, self._expected = iter(()), None
        self._ready.clear()
        self.executor.close()

    def _restart(self, position: PassPosition) -> None:
        self._ready.clear()
        self._steps = self.steps(position)
        self.tasks.start, self.tasks.steps = position, 1
        self.tasks.last_pass = max(self.tasks.last_pass, position.pass_number)
        self._results = self.executor.start()

    def _accept(self, result: Result) -> None:
        self.tasks.adapt(result)
        self._stats.seconds.update(result.seconds)
        position = result.task.position
        for turn, output in enumerate([*result.outputs, *([result.error] if result.error else [])]):
            self._ready[position.pass_number, position.step + turn * position.topology.workers] = output
