"""Three ways to turn tasks into results: in this thread, in threads, or in processes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing.util import Finalize
from queue import SimpleQueue

import torch

from ..generators import THIS_THREAD
from .options import Options
from .process import WorkerProcess, stop
from .ring import Ring
from .worker import CollateTask, Result, Task, Worker

# How long to wait for a thread to end. One that is in a slow hook ends later, by itself.
_JOIN_SECONDS = 0.5


class Executor(ABC):
    """Its workers start with the first task, and end when it is closed or dropped."""

    @abstractmethod
    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        """Each worker does its tasks in order. Call the answer, at most once, to wait for the result."""

    @abstractmethod
    def close(self) -> None: ...

    def pids(self) -> list[int]:
        return []


def make_executor(new_worker: Callable[[], Worker], options: Options, workers: int, in_flight: int) -> Executor:
    if not options.num_workers:
        return _Inline(new_worker(), options.pins)
    if options.uses_threads:
        return _Threads(new_worker, workers, options.pins)
    return _Processes(new_worker(), options, workers, in_flight)


class _Inline(Executor):
    def __init__(self, worker: Worker, pins: bool) -> None:
        self._worker, self._pins = worker, pins

    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        run = partial(self._worker.run_here, task)
        return (lambda: run().pin_memory()) if self._pins else run

    def close(self) -> None:
        self._worker.close()


class _Threads(Executor):
    def __init__(self, new_worker: Callable[[], Worker], count: int, pins: bool) -> None:
        self._new_worker, self._count, self._pins = new_worker, count, pins
        self._threads: list[_WorkerThread] = []
        self._stop: Callable[[], object] = tuple

    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        if not self._threads:
            # New workers, because a thread of the last start may still be in a slow hook.
            self._threads = [_WorkerThread(self._new_worker(), self._pins) for _ in range(self._count)]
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

    def __init__(self, worker: Worker, pins: bool) -> None:
        super().__init__(name="lightning-shards-worker", daemon=True)
        self._worker = worker
        # Pinning starts a context on the thread's current device, which would be the first one on every rank.
        self._device = torch.accelerator.current_device_index() if pins else None
        self.jobs: SimpleQueue[tuple[Task | CollateTask, Future[Result]] | None] = SimpleQueue()
        self.is_wanted = True

    def run(self) -> None:
        THIS_THREAD.is_worker = True
        while (job := self.jobs.get()) and self.is_wanted:
            try:
                job[1].set_result(self._result_of(job[0]))
            except BaseException as error:
                job[1].set_exception(error)
            del job
        self._worker.close()

    def _result_of(self, task: Task | CollateTask) -> Result:
        if self._device is None:
            return self._worker.run(task)
        torch.accelerator.set_device_index(self._device)
        return self._worker.run(task).pin_memory()


def _stop_threads(threads: list[_WorkerThread]) -> None:
    for thread in threads:
        thread.is_wanted = False
        thread.jobs.put(None)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)


class _Processes(Executor):
    def __init__(self, worker: Worker, options: Options, count: int, in_flight: int) -> None:
        self._worker, self._options, self._count, self._in_flight = worker, options, count, in_flight
        self._processes: list[WorkerProcess] = []
        self._pinner: _Pinner | None = None
        self._stop: Callable[[], object] = tuple

    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        if not self._processes:
            self._start_processes()
        wait = self._processes[task.worker].submit(task)
        return self._pinner.pinning(wait) if self._pinner else wait

    def close(self) -> None:
        self._stop()
        self._pinner = None

    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._processes]

    def _start_processes(self) -> None:
        context = self._options.multiprocessing_context
        if context is None or isinstance(context, str):
            context = torch.multiprocessing.get_context(context)
        ring = Ring(self._in_flight)
        self._pinner = _Pinner() if self._options.pins else None
        # This also runs when the executor is dropped, and at exit before `multiprocessing` waits for its children.
        self._stop = Finalize(self, _stop, (self._processes, self._pinner), exitpriority=10)
        for number in range(self._count):
            self._processes.append(WorkerProcess(context, self._worker, ring, number, self._count))
        if self._pinner is not None:
            self._pinner.start()


def _stop(processes: list[WorkerProcess], pinner: "_Pinner | None") -> None:
    stop(processes)
    if pinner is not None:
        pinner.stop()


class _Pinner(threading.Thread):
    """Receives results and pins them, while the training thread is busy."""

    def __init__(self) -> None:
        super().__init__(name="lightning-shards-pinner", daemon=True)
        self._device = torch.accelerator.current_device_index()
        self._todo: SimpleQueue[tuple[Callable[[], Result], Future[Result]] | None] = SimpleQueue()

    def pinning(self, receive: Callable[[], Result]) -> Callable[[], Result]:
        future = Future[Result]()
        self._todo.put((receive, future))
        return future.result

    def run(self) -> None:
        torch.set_num_threads(1)  # For this thread only.
        while job := self._todo.get():
            try:
                torch.accelerator.set_device_index(self._device)
                job[1].set_result(job[0]().pin_memory())
            except BaseException as error:
                job[1].set_exception(error)
            del job

    def stop(self) -> None:
        self._todo.put(None)
        if self.is_alive() and self is not threading.current_thread():
            self.join(_JOIN_SECONDS)
