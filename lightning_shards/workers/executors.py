"""Three ways to turn tasks into results: in this thread, in threads, or in processes. `auto.py` has a fourth."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing.util import Finalize
from queue import SimpleQueue

import torch

from ..base.cancelling import ENDS, EXITING
from ..base.generators import THIS_THREAD
from ..spec.options import Options
from .process import WorkerProcess, as_in_a_dataloader, stop
from .worker import CollateTask, Result, Task, Worker

# How long to wait for a thread to end. One that is in a slow hook ends later, by itself.
_JOIN_SECONDS = 0.5


class Executor(ABC):
    """Its workers start with the first task, and end when it is closed or dropped."""

    ahead = 0
    """How many tasks to have under way for each rank of the plan. With 0, a task is done when it is waited for."""
    count = 0
    """Of its workers."""
    cores = 0.0
    """That its workers have, or would get if they were needed."""

    @abstractmethod
    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        """Each worker does its tasks in order. Call the answer, at most once, to wait for the result."""

    @abstractmethod
    def close(self) -> None: ...

    def pids(self) -> list[int]:
        return []

    def begin_epoch(self, epoch: int | None) -> None:  # noqa: B027 - most have nothing to do
        """None says that each task has its right epoch, also if it was given out in the epoch before."""


def make_executor(
    new_worker: Callable[[], Worker], options: Options, workers: int, ahead: int, in_flight: int
) -> Executor:
    if not options.workers:
        return _Inline(new_worker())
    executor = _Threads(new_worker) if options.uses_threads else _Processes(new_worker(), options, in_flight)
    executor.ahead, executor.count, executor.cores = ahead, workers, min(workers, options.cores)
    return executor


class _Inline(Executor):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        return partial(self._worker.run_here, task)

    def close(self) -> None:
        self._worker.close()


class _Threads(Executor):
    def __init__(self, new_worker: Callable[[], Worker]) -> None:
        self._new_worker = new_worker
        self._threads: list[_WorkerThread] = []
        self._stop: Callable[[], object] = tuple

    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        if not self._threads:
            # New workers, because a thread of the last start may still be in a slow hook.
            self._threads = [_WorkerThread(self._new_worker()) for _ in range(self.count)]
            for thread in self._threads:
                thread.start()
            self._stop = Finalize(self, _stop_threads, (self._threads,))
        future = Future[Result]()
        self._threads[task.worker].jobs.put((task, future))
        return future.result

    def close(self) -> None:
        self._threads = []
        self._stop()


class _WorkerThread(threading.Thread):
    """A daemon, so that a hook that never returns does not keep the process from ending."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(name="lightning-shards-worker", daemon=True)
        self._worker = worker
        # A hook that uses the GPU would otherwise get the first one on every rank.
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self.jobs: SimpleQueue[tuple[Task | CollateTask, Future[Result]] | None] = SimpleQueue()
        self.unwanted = threading.Event()

    def run(self) -> None:
        THIS_THREAD.is_worker = True
        ENDS.set((EXITING, self.unwanted))
        if self._device is not None:
            torch.cuda.set_device(self._device)
        while (job := self.jobs.get()) and not self.unwanted.is_set():
            try:
                job[1].set_result(self._worker.run(job[0]))
            except BaseException as error:
                job[1].set_exception(error)
            del job
        self._worker.close()


def _stop_threads(threads: list[_WorkerThread]) -> None:
    for thread in threads:
        thread.unwanted.set()
        thread.jobs.put(None)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)


class _Processes(Executor):
    def __init__(self, worker: Worker, options: Options, in_flight: int) -> None:
        self._worker, self._options, self._in_flight = worker, options, in_flight
        self._processes: list[WorkerProcess] = []
        self._stop: Callable[[], object] = tuple

    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        if not self._processes:
            self._start_processes()
        process, arrived = self._processes[task.worker], list[Result]()
        process.submit(task, arrived.append)
        return partial(_wait_for, process, arrived)

    def close(self) -> None:
        self._stop()

    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._processes]

    def _start_processes(self) -> None:
        context = self._options.multiprocessing_context
        if context is None or isinstance(context, str):
            context = torch.multiprocessing.get_context(context)
        # This also runs when the executor is dropped, and at exit before `multiprocessing` waits for its children.
        self._stop = Finalize(self, stop, (self._processes,), exitpriority=10)
        for number in range(self.count):
            prepare = partial(as_in_a_dataloader, self._worker, number, self.count)
            self._processes.append(WorkerProcess(context, self._worker, -(-self._in_flight // self.count) + 1, prepare))


def _wait_for(process: WorkerProcess, arrived: list[Result]) -> Result:
    while not arrived:
        process.receive()
    return arrived.pop()
