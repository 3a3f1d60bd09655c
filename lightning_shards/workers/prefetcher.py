"""Keeps one rank's workers ahead of training."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from time import perf_counter, thread_time
from typing import Any

from ..base.generators import enter_context, generators_alone
from ..batching.batcher import CollateJob
from ..plan import PassPosition
from ..reading.stats import Stats, WorkerStatus
from ..spec.planned.data import PlannedData
from ..spec.spec import Spec
from .auto import Auto
from .executors import make_executor
from .offload import Offload
from .worker import CollateTask, Result, Task, Worker

PREFETCH_FACTOR = 2
# Cheap steps are asked for several at a time, since each message has a fixed cost.
_SECONDS_PER_TASK, _TIMES_THAT_FOR_WORKERS = 0.008, 6
_BYTES_PER_TASK = 16 << 20
_MOST_PER_TASK = 32
# With "auto". It is the same on all ranks, since they agree on each of these batches together.
_COLLATED_AHEAD = 8


class Tasks:
    """Cuts the steps up to the end of `last_pass` into tasks. The attributes are read as late as possible.

    An `inline` task holds up its rank, and so every rank that waits for it. With several ranks, those end at
    multiples of a power of two, so that the ranks do their work at the same steps and not one after another.
    """

    def __init__(self, data: PlannedData, inline: bool, is_alone: bool = False) -> None:
        self._data, self.inline, self._is_alone = data, inline, is_alone
        self.last_pass: float = 0
        self.steps = 1
        """In each of the next tasks."""
        self.are_timed = False
        self.most_steps = _MOST_PER_TASK
        self.left_in_epoch: float = math.inf
        """Without workers, hooks see changes to the DataModule, so a task must stay within the epoch."""
        self.are_single = False
        """Whether tasks that are given out ahead have one step, since an epoch may end after any."""
        self.epoch, self.gpu_share = 0, 0.0
        self.pass_of_epoch: int | None = None
        """If each pass is an epoch: the one that is `epoch`."""

    def starting_at(self, position: PassPosition, rank: int, workers: Sequence[int]) -> Iterator[Task]:
        """Each of the rank's readers has one of these workers. If it has one reader, all of them take turns at it."""
        turns = cycle(workers)
        while position.pass_number <= self.last_pass:
            steps, readers = self._data.schedule(position).steps, position.topology.workers
            step = position.step
            while step < steps:
                aligned = self.inline and not self._is_alone and position.topology.world_size > 1
                later = 0 if self.pass_of_epoch is None else position.pass_number - self.pass_of_epoch
                if self.inline:
                    each = int(max(min(self.steps, self.left_in_epoch), 1))
                else:
                    each = 1 if self.are_single else self.steps
                period = 1 << (each.bit_length() - 1)
                end = min(step + (period - step % period if aligned else each * readers), steps)
                for first in range(step, min(step + readers, end)):
                    worker = next(turns) if readers == 1 else workers[first % readers]
                    yield Task(
                        position.at(first),
                        len(range(first, end, readers)),
                        rank,
                        worker,
                        self.are_timed,
                        self.epoch + later,
                        self.gpu_share,
                    )
                step = end
            position = position.next_pass()

    def adapt(self, task: Task, result: Result) -> None:
        # Reading comes in bursts, a window at a time, and says nothing of the next task.
        seconds = result.seconds.total() - result.longest_read
        wanted = _SECONDS_PER_TASK * (1 if self.inline else _TIMES_THAT_FOR_WORKERS)
        share = max(seconds / wanted, result.size / _BYTES_PER_TASK, 0.5)
        self.steps = max(min(int(task.steps / share), self.most_steps), 1)


@dataclass
class _Queue:
    """The coming steps of one rank of the plan."""

    tasks: Iterator[Task]
    expected: PassPosition
    steps: int
    """In the phase of `expected`."""
    awaited: deque[tuple[Task, Callable[[], Result]]] = field(default_factory=deque)
    ready: dict[tuple[int, int], Any] = field(default_factory=dict)


class Prefetcher:
    """Gives the output of any step. Asked for one out of turn, it has the workers start again from there."""

    def __init__(self, spec: Spec, stats: Stats, ranks: Sequence[int]) -> None:
        """`ranks` are those of the plan that this process reads for."""
        options = spec.options
        self._spec, self._stats = spec, stats
        each = max(options.workers // max(len(ranks), 1), 1)
        count = max(options.workers if spec.collates_in_workers else min(options.workers, each * len(ranks)), 1)
        factor = options.prefetch_factor or PREFETCH_FACTOR
        self.collates_ahead = spec.collates_in_workers * (factor * options.workers or _COLLATED_AHEAD)
        """How many batches to hand to `collate` beyond the one that is needed."""
        self._collators, self._closes = cycle(range(count)), 0
        self._workers = {rank: [(n * each + k) % count for k in range(each)] for n, rank in enumerate(ranks)}
        # With `batching`, a rank takes a whole pool at once, so each needs as much ready as if it were the only one.
        ahead = factor * (count if options.batches_by_length else each)
        stats.status = WorkerStatus(count, bool(options.num_workers) and not options.uses_threads)
        self.tasks = Tasks(spec.data, inline=not options.workers, is_alone=spec.world_size == 1)
        if len(ranks) > 1 and not options.workers:
            # The batches of all ranks wait side by side, and would leave the CPU's cache.
            self.tasks.most_steps //= 2
        if spec.steps_per_epoch and spec.user_code and not options.workers:
            self.tasks.are_single = True
            if spec.synced:
                self.tasks.most_steps = 1
        new_worker, in_flight = (
            partial(Worker, spec, stats.status),
            ahead * len(ranks) + self.collates_ahead + spec.turns,
        )
        self.executor = (
            Auto(spec, new_worker(), len(ranks))
            if options.chooses_workers
            else make_executor(new_worker, options, count, ahead, in_flight)
        )
        self._offload: Offload | None = None
        self._queues: dict[int, _Queue] = {}

    def leave_pictures(self, share: float | None) -> None:
        """Has the workers leave this share of them for the GPU to decode. None means as many as they cannot do."""
        self.tasks.gpu_share, self._offload = share or 0.0, Offload() if share is None else None

    def begin_epoch(self, epoch: int | None) -> None:
        self.executor.begin_epoch(epoch)
        if self._offload:
            self._offload.begin_epoch()

    def steps(self, position: PassPosition) -> int:
        return self._spec.data.schedule(position).steps

    def expect(self, position: PassPosition, rank: int) -> None:
        if rank not in self._queues and position.step < self.steps(position):
            try:
                self._submit(self._restart(position, rank), self.executor.ahead)
            except BaseException:
                self.close()
                raise

    def get(self, position: PassPosition, rank: int) -> Any:
        key, queue = (position.pass_number, position.step), self._queues.get(rank)
        try:
            if queue is None or position != queue.expected:
                queue = self._restart(position, rank)
            while key not in queue.ready:
                if not self._receive(queue):
                    queue = self._restart(position, rank)
            output = queue.ready.pop(key)
            if isinstance(output, Exception):
                raise output
        except BaseException:
            self.close()
            raise
        queue.expected = position.at(position.step + 1)
        if queue.expected.step == queue.steps:
            queue.expected = position.next_pass()
            queue.steps = self.steps(queue.expected)
        return output

    def read_again(self, position: PassPosition, rank: int, steps: list[int]) -> Iterator[Any]:
        with closing(Worker(self._spec)) as worker:
            for step in steps:
                yield worker.output_at(position.at(step), rank, self.tasks.epoch)

    def collate(self, job: CollateJob) -> Callable[[], Any]:
        if not (self.collates_ahead and self.executor.ahead):
            return partial(self._collate_here, job)
        task = CollateTask(job, next(self._collators), self._stats.is_timed, job.epoch)
        return partial(self._collated, task, self.executor.submit(task), self._closes)

    def waited_for_ranks(self, seconds: float) -> None:
        self._stats.waited_for_ranks += seconds

    def close(self) -> None:
        self._closes += 1
        self._queues.clear()
        self.executor.close()

    def _collate_here(self, job: CollateJob) -> Any:
        began, busy = perf_counter(), self._stats.is_timed and thread_time()
        enter_context(self._spec.context._replace(epoch=job.epoch))
        with generators_alone() if job.seeds else nullcontext():
            value = self._spec.collator.run(job)
        self._stats.add({"collate": perf_counter() - began}, {"collate": busy and thread_time() - busy})
        return value

    def _collated(self, task: CollateTask, wait: Callable[[], Result], closes: int) -> Any:
        """If the workers were stopped in the meantime, new ones do it again."""
        try:
            result = self._wait(task, wait if closes == self._closes else self.executor.submit(task))
            if result.error is not None:
                raise result.error
        except BaseException:
            self.close()
            raise
        self._stats.add(result.seconds, result.busy)
        return result.outputs[0]

    def _wait(self, task: Task | CollateTask, wait: Callable[[], Result]) -> Result:
        self._stats.waiting_for = task.worker
        result = wait()
        self._stats.waiting_for, self.tasks.inline = None, not self.executor.ahead
        return result

    def _restart(self, position: PassPosition, rank: int) -> _Queue:
        self.tasks.steps, self.tasks.last_pass = 1, max(self.tasks.last_pass, position.pass_number)
        self.tasks.inline = not self.executor.ahead
        tasks = self.tasks.starting_at(position, rank, self._workers[rank])
        queue = self._queues[rank] = _Queue(tasks, position, self.steps(position))
        return queue

    def _submit(self, queue: _Queue, ahead: int) -> None:
        self.tasks.are_timed = self._stats.is_timed
        for task in islice(queue.tasks, max(ahead - len(queue.awaited), 0)):
            queue.awaited.append((task, self.executor.submit(task)))

    def _receive(self, queue: _Queue) -> bool:
        """False if no task is left."""
        self._submit(queue, max(self.executor.ahead, 1))
        if not queue.awaited:
            return False
        task, wait = queue.awaited.popleft()
        began, result = perf_counter(), self._wait(task, wait)
        if self._offload:
            self.tasks.gpu_share = self._offload.after(task, result, began, self.executor.cores)
        self._submit(queue, self.executor.ahead)
        self.tasks.adapt(task, result)
        self._stats.add(result.seconds, result.busy, result.slowest)
        position = task.position
        for turn, output in enumerate([*result.outputs, *([result.error] if result.error else [])]):
            queue.ready[position.pass_number, position.step + turn * position.topology.workers] = output
        return True
