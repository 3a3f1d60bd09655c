"""Where a loader's time goes, and what each of its readers is doing now. `DataMonitor` reads these."""

import ctypes
import multiprocessing
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nlargest
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")
Seconds = Any  # A Counter of floats by stage. Its stubs allow only ints.

_LINE = 256
_MOST_RECORDS = 20
_THIS_THREAD = threading.local()


@dataclass
class Stats:
    seconds: Seconds = field(default_factory=Counter)
    """That the readers spent, by stage: read, decode, transform, collate and transfer."""
    is_timed: bool = False
    """Whether the next two are kept."""
    busy: Seconds = field(default_factory=Counter)
    """The CPU's share of `seconds`."""
    slowest: dict[str, list[float]] = field(default_factory=dict)
    """By a record's place: what the hooks took over it, each time that it was among the slowest."""
    waited_for_ranks: float = 0.0
    waited: float = 0.0
    """Seconds that the training process spent getting batches."""
    waiting_since: float | None = None
    waiting_for: int | None = None
    """The worker whose batch is awaited. None while the wait is for other ranks."""
    status: "WorkerStatus | None" = None

    def add(self, seconds: Seconds, busy: Seconds, slowest: Iterable[tuple[str, float]] = ()) -> None:
        self.seconds.update(seconds)
        if self.is_timed:
            self.busy.update(busy)
            for place, took in slowest:
                self.slowest.setdefault(place, []).append(took)
            if len(self.slowest) > 2 * _MOST_RECORDS:
                self.slowest = dict(nlargest(_MOST_RECORDS, self.slowest.items(), lambda item: sum(item[1])))

    def timed(self, items: Iterator[T]) -> Iterator[T]:
        while True:
            self.waiting_since = began = perf_counter()
            try:
                item = next(items, None)
            finally:
                self.waited += perf_counter() - began
                self.waiting_since = None
            if item is None:
                return
            yield item


class WorkerStatus:
    """A line of text for each worker, which the training process can read while the worker is stuck."""

    def __init__(self, workers: int, across_processes: bool) -> None:
        self._lines: Any = bytearray(_LINE * workers)
        if across_processes:
            # Without shared memory, the lines just stay empty.
            with suppress(OSError):
                self._lines = multiprocessing.RawArray(ctypes.c_char, _LINE * workers)

    def write(self, worker: int, text: str) -> None:
        line = text.encode(errors="replace")
        line = line if len(line) <= _LINE else line[:20] + b"..." + line[23 - _LINE :]
        self._lines[worker * _LINE : (worker + 1) * _LINE] = line.ljust(_LINE)

    def read(self, worker: int) -> str:
        return bytes(self._lines[worker * _LINE : (worker + 1) * _LINE]).decode(errors="replace").strip("\0 ")


def set_status_writer(write: Callable[[str], None]) -> None:
    _THIS_THREAD.write = write


def status_writer() -> Callable[[str], None]:
    """Writes to the line of the reader that this thread is working as."""
    return getattr(_THIS_THREAD, "write", lambda text: None)


def decoding_status(source: Any) -> str:
    return f"decoding records of {source.label}, or in a hook"
