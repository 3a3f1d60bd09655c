"""Three ways to turn tasks into results, in order: in this thread, in threads, or in processes."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from itertools import cycle, islice
from multiprocessing.util import Finalize
from queue import SimpleQueue

import torch

from ..generators import THIS_THREAD
from .options import Options
from .process import WorkerProcess, stop
from .ring import Ring
from .worker import Result, Task, Worker

PREFETCH_FACTOR = 2
# How long to wait for a thread to end. One that is in a slow hook ends later, by itself.
_JOIN_SECONDS = 0.5


class Executor(ABC):
    @abstractmethod
    def start(self) -> Iterator[Result]:
        """Iterates over the tasks anew. Work in progress is thrown away."""

    @abstractmethod
    def close(self) -> None: ...

    def pids(self) -> list[int]:
        return []


def make_executor(new_worker: Callable[[], Worker], options: Options, tasks: Iterable[Task]) -> Executor:
    if not options.num_workers:
        return _Inline(new_worker(), tasks, options.pins)
    return _Threads(new_worker, tasks, options) if options.uses_threads else _Processes(new_worker(), tasks, options)


class _Inline(Executor):
    def __init__(self, worker: Worker, tasks: Iterable[Task], pins: bool) -> None:
        self._worker, self._tasks, self._pins = worker, tasks, pins

    def start(self) -> Iterator[Result]:
        results = map(self._worker.run_here, self._tasks)
        return map(Result.pin_memory, results) if self._pins else results

    def close(self) -> None:
        self._worker.close()


class _Threads(Executor):
    def __init__(self, new_worker: Callable[[], Worker], tasks: Iterable[Task], options: Options) -> None:
        self._new_worker, self._tasks, self._options = new_worker, tasks, options
        self._results: Generator[Result, None, None] | None = None

    def start(self) -> Iterator[Result]:
        self.close()
        # New workers, because a thread of the last start may still be in a slow hook.
        workers = [self._new_worker() for _ in range(self._options.num_workers)]
        self._results = _in_threads(workers, iter(self._tasks), self._options)
        return self._results

    def close(self) -> None:
        results, self._results = self._results, None
        if results is not None:
            results.close()


class _WorkerThread(threading.Thread):
    """A daemon, so that a hook that never returns does not keep the process from ending."""

    def __init__(self, worker: Worker, pins: bool) -> None:
        super().__init__(name="lightning-shards-worker", daemon=True)
        self._worker, self._pins = worker, pins
        # Pinning starts a context on the thread's current device, which would be the first one on every rank.
        self._device = torch.accelerator.current_device_index() if pins else None
        self.tasks: SimpleQueue[Task | None] = SimpleQueue()
        self.results: SimpleQueue[Result | BaseException] = SimpleQueue()
        self.is_wanted = True

    def run(self) -> None:
        THIS_THREAD.is_worker = True
        try:
            if self._device is not None:
                torch.accelerator.set_device_index(self._device)
            while (task := self.tasks.get()) and self.is_wanted:
                result = self._worker.run(task)
                self.results.put(result.pin_memory() if self._pins else result)
            self._worker.close()
        except BaseException as error:
            self.results.put(error)


def _in_threads(workers: list[Worker], tasks: Iterator[Task], options: Options) -> Generator[Result, None, None]:
    """The threads end when this generator is closed or dropped."""
    threads = [_WorkerThread(worker, options.pins) for worker in workers]
    turns, busy = cycle(threads), list[_WorkerThread]()

    def send(count: int) -> None:
        for task in islice(tasks, count):
            busy.append(next(turns))
            busy[-1].tasks.put(task)

    for thread in threads:
        thread.start()
    try:
        send((options.prefetch_factor or PREFETCH_FACTOR) * len(threads))
        while busy:
            result = busy.pop(0).results.get()
            if isinstance(result, BaseException):
                raise result
            send(1)
            yield result
    finally:
        for thread in threads:
            thread.is_wanted = False
            thread.tasks.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)


class _Processes(Executor):
    def __init__(self, worker: Worker, tasks: Iterable[Task], options: Options) -> None:
        self._worker, self._tasks, self._options = worker, tasks, options
        self._ahead = (options.prefetch_factor or PREFETCH_FACTOR) * options.num_workers
        self._processes: list[WorkerProcess] = []
        self._awaited: deque[Callable[[], Result]] = deque()
        self._pinner: _Pinner | None = None
        self._stop: Callable[[], object] = tuple

    def start(self) -> Iterator[Result]:
        if not self._processes:
            self._start_processes()
        while self._awaited:
            self._awaited.popleft()()
        turns = zip(enumerate(self._tasks), cycle(self._processes))
        return _in_processes(turns, self._awaited, self._ahead, self._pinner)

    def close(self) -> None:
        self._awaited.clear()
        self._stop()
        self._pinner = None

    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._processes]

    def _start_processes(self) -> None:
        context, count = self._options.multiprocessing_context, self._options.num_workers
        if context is None or isinstance(context, str):
            context = torch.multiprocessing.get_context(context)
        # A task is given out only once an earlier result has been received.
        self._ring = Ring(self._ahead + 1)
        self._pinner = _Pinner() if self._options.pins else None
        # This also runs when the executor is dropped, and at exit before `multiprocessing` waits for its children.
        self._stop = Finalize(self, _stop, (self._processes, self._pinner), exitpriority=10)
        for number in range(count):
            self._processes.append(WorkerProcess(context, self._worker, self._ring, number, count))
        if self._pinner is not None:
            self._pinner.start()


def _in_processes(
    turns: Iterator[tuple[tuple[int, Task], WorkerProcess]],
    awaited: deque[Callable[[], Result]],
    ahead: int,
    pinner: "_Pinner | None",
) -> Iterator[Result]:
    def send(count: int) -> None:
        for (number, task), worker in islice(turns, count):
            worker.send(number, task)
            awaited.append(pinner.pinning(worker.receive) if pinner else worker.receive)

    send(ahead)
    while awaited:
        result = awaited.popleft()()
        send(1)
        yield result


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
