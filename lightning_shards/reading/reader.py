"""From the plan's ids to chunks of raw records. A reader holds one window at a time."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from ..base.errors import OptionError
from ..contract import Chunk, IndexedSource, Records
from .ahead import Ahead
from .loading import Planned, WindowLoader, in_order
from .stats import decoding_status, status_writer
from .window import Window

# With no core to spare, more threads than the one that loads would only cost memory.
_FEW_CORES = 2


class Reader(Protocol):
    """One worker's records, from some position on."""

    ended: bool
    """True once data of unknown length has no more for this reader."""

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        """The next records, of which the first has this plan index. A chunk is of one window of one source."""

    def skip(self, count: int) -> None:
        """Passes over the next records, and reads as few of them as it can."""

    def pause(self) -> None:
        """Keeps what it has read, and no thread or open file, so that a fork of this process can read on."""
        raise OptionError("Only the rank can read data whose length is unknown.")

    def close(self) -> None: ...


_NO_WINDOW = Window(Records([]), np.zeros(0, np.int64), np.zeros(0, np.int64))


class WindowReader:
    """With threads, the stages of `loading.py` work on several windows at once."""

    ended = False

    def __init__(
        self, source: IndexedSource, windows: Iterator[Planned], part: str | None = None, threads: int = 1
    ) -> None:
        self._source, self._part, self._write_status = source, part, status_writer()
        self._loader = loader = WindowLoader(source, threads)
        self._window, self._first = _NO_WINDOW, 0
        """With the number of this reader's records before it."""
        self._threads: list[Ahead[Any]] = []
        has_cores = loader.has_threads and threads > _FEW_CORES
        planned = loader.planned_ahead(windows) if has_cores else map(loader.planned, windows)
        loaded = self._ahead(loader.loaded(planned), loader.has_threads)
        self._windows = self._ahead(map(in_order, loaded), has_cores)

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        chunks = []
        end = plan_index + count
        while plan_index < end:
            while self._loader.next_record >= self._first + len(self._window.ids):
                self._window = _NO_WINDOW  # So that its memory can serve the next.
                self._first, self._window = next(self._windows)
                self._write_status(decoding_status(self._source))
            chunks.append(self._take(end - plan_index, plan_index))
            plan_index += len(chunks[-1].ids)
        return chunks

    def skip(self, count: int) -> None:
        self._loader.next_record += count

    def pause(self) -> None:
        for thread in reversed(self._threads):
            thread.pause()
        self._loader.pause()

    def close(self) -> None:
        for thread in reversed(self._threads):
            thread.close()
        self._loader.close()

    def _ahead(self, items: Iterator[Any], is_wanted: bool) -> Iterator[Any]:
        if not is_wanted:
            return items
        self._threads.append(Ahead(items))
        return self._threads[-1]

    def _take(self, most: int, plan_index: int) -> Chunk:
        window, source, start = self._window, self._source, self._loader.next_record - self._first
        stop = min(start + most, len(window.ids))
        self._loader.next_record, rows = self._first + stop, window.rows(start, stop)
        if stop - start < most:
            # A copy, so that this window can go before the next is read.
            rows = rows.take(np.arange(stop - start))
        indexes = np.arange(plan_index, plan_index + stop - start)
        return Chunk(rows, window.ids[start:stop] + source.first_id, indexes, self._part, source)
