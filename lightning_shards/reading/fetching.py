"""Reads records that are each a file."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain, islice
from time import perf_counter

import numpy as np

from ..base.errors import printable
from ..contract import Chunk, Fetchable, IndexedSource, Records, Subset
from ..finding import in_background
from ..plan import Ints
from .loading import Planned, ids_of
from .reader import Reader, WindowReader
from .stats import decoding_status, status_writer

_MOST_AHEAD = 128
# A disk whose files take longer than this, step after step, is cold or on a network, and threads help.
_SLOW_SECONDS, _SLOW_STEPS = 0.001, 3


def reader_of(
    source: IndexedSource, windows: Iterator[Planned], buffer: int, part: str | None = None, threads: int = 1
) -> Reader:
    if isinstance(source, Subset):
        windows, source = map(partial(partial, _in_the_whole, source), windows), source.whole
    if source.layout.file_is_record and not source.stored():
        return FetchingReader(source, map(ids_of, windows), buffer, part)
    return WindowReader(source, windows, part, threads)


def _in_the_whole(subset: Subset, window: Planned) -> Ints:
    return subset.ids(ids_of(window))


class FetchingReader:
    """From a store or a slow disk, it fetches the next steps' files side by side, up to about `buffer` bytes."""

    ended = False

    def __init__(self, source: IndexedSource, windows: Iterator[Ints], buffer: int, part: str | None) -> None:
        self._source, self._part, self._buffer = source, part, buffer
        self._numbers: Iterator[int] = chain.from_iterable(window.tolist() for window in windows)
        self._ahead: deque[tuple[Fetchable, Future[int]]] = deque()
        self._slow_steps = _SLOW_STEPS if source.layout.is_remote else 0
        self._files = self._bytes = 0
        self._quit, self._write_status = threading.Event(), status_writer()

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        raws = self._here(count) if self._slow_steps < _SLOW_STEPS else self._side_by_side(count)
        self._write_status(decoding_status(self._source))
        ids = np.array([raw.number for raw in raws]) + self._source.first_id
        return [Chunk(Records(raws), ids, np.arange(plan_index, plan_index + count), self._part, self._source)]

    def skip(self, count: int) -> None:
        """What comes after a skip is mostly skipped too, so nothing more is fetched ahead."""
        self._buffer = 0
        while count and self._ahead:
            self._ahead.popleft()[1].cancel()
            count -= 1
        deque(islice(self._numbers, count), maxlen=0)

    def pause(self) -> None:
        wait([size for _, size in self._ahead])

    def close(self) -> None:
        self._quit.set()
        while self._ahead:
            self._ahead.pop()[1].cancel()

    def _here(self, count: int) -> list[Fetchable]:
        raws, slow = self._source.layout.raw_records(islice(self._numbers, count)), 0
        self._write_status(f"reading {self._name_of(raws[0])} and the files after it")
        for raw in raws:
            began = perf_counter()
            raw.fetch(self._quit)
            slow += perf_counter() - began > _SLOW_SECONDS
        self._slow_steps = self._slow_steps + 1 if 2 * slow > count else 0
        return raws

    def _side_by_side(self, count: int) -> list[Fetchable]:
        self._ask_for(count)
        raws = []
        for _ in range(count):
            raw, size = self._ahead.popleft()
            if not size.done():
                self._write_status(f"reading {self._name_of(raw)}")
            self._files, self._bytes = self._files + 1, self._bytes + size.result()
            raws.append(raw)
        self._ask_for(min(self._buffer * self._files // max(self._bytes, 1), max(_MOST_AHEAD, count)))
        return raws

    def _name_of(self, raw: Fetchable) -> str:
        return printable(self._source.place(raw.number)[0] or "")

    def _ask_for(self, count: int) -> None:
        for raw in self._source.layout.raw_records(islice(self._numbers, max(count - len(self._ahead), 0))):
            self._ahead.append((raw, in_background(partial(raw.fetch, self._quit))))
