"""Three ways to turn tasks into results, in order: in this thread, in threads, or in processes."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import cycle, islice
from queue import SimpleQueue
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..batching.messages import Message
from ..generators import THIS_THREAD
from ..torch_internals import stop_workers, worker_pids
from .options import Options
from .ring import Ring
from .transport import open_result, pack_result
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


class _TaskDataset(Dataset[Message]):
    """A map-style dataset whose indices are tasks, which makes `DataLoader` run them in order."""

    def __init__(self, worker: Worker, ring: Ring) -> None:
        self._worker, self._ring = worker, ring

    def __getitem__(self, numbered: tuple[int, Task]) -> Message:
        number, task = numbered
        message = pack_result(self._worker.run(task))
        message.body = self._ring.put(number, message.body)
        return message


class _Numbered:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = tasks

    def __iter__(self) -> Iterator[tuple[int, Task]]:
        return enumerate(self._tasks)


class _Processes(Executor):
    def __init__(self, worker: Worker, tasks: Iterable[Task], options: Options) -> None:
        self._worker, self._tasks, self._options = worker, tasks, options
        self._loader: DataLoader[Message] | None = None

    def start(self) -> Iterator[Result]:
        if self._loader is None:
            options = self._options
            prefetch_factor = options.prefetch_factor or PREFETCH_FACTOR
            # DataLoader gives out a task only once it has received a result, and waits for its workers to restart.
            ring = Ring(prefetch_factor * options.num_workers + 1)
            self._loader = DataLoader(
                _TaskDataset(self._worker, ring),
                batch_size=None,
                sampler=_Numbered(self._tasks),
                collate_fn=_unchanged,
                num_workers=options.num_workers,
                pin_memory=options.pins,
                prefetch_factor=prefetch_factor,
                persistent_workers=True,
                multiprocessing_context=options.multiprocessing_context,
                generator=torch.Generator(),  # Without its own, DataLoader draws on the global one.
            )
        return map(open_result, self._loader)

    def close(self) -> None:
        loader, self._loader = self._loader, None
        if loader is not None:
            stop_workers(loader)

    def pids(self) -> list[int]:
        return [] if self._loader is None else worker_pids(self._loader)


def _unchanged(message: Any) -> Any:
    return message
