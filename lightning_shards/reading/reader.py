"""From the plan's ids to chunks of raw records. A reader holds one window at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..base.errors import OptionError, printable
from ..contract import Chunk, IndexedSource, NarrowRows, Records, Rows, rows_of
from ..plan import Ints
from ..storage.remote.waiting import RequestPool
from .blocks import BlockReader
from .stats import decoding_status, status_writer
from .window import NarrowWindow, Window, WindowMemory, window_of

_MOST_BLOCKS_KEPT = 32
# With no core to spare, putting the next window in order ahead of time would only cost the memory for it.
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


class _Wanted(NamedTuple):
    """What the plan says of one window."""

    ids: Ints
    ascending: Ints
    """The ids to read, each once."""
    order: Ints
    """Each id's place among those."""


class WindowReader:
    ended = False

    def __init__(
        self, source: IndexedSource, windows: Iterator[Ints], part: str | None = None, threads: int = 1
    ) -> None:
        self._source, self._windows, self._part = source, windows, part
        self._write_status = status_writer()
        self._blocks = BlockReader(source, threads)
        self._memory = WindowMemory()
        self._upcoming = self._plan_next()
        self._kept: dict[int, Any] = {}
        self._ahead: tuple[int, Future[Callable[[], Window]]] | None = None
        """The next window, with the number of its records."""
        self._thread = RequestPool(1)
        self._window, self._at = _NO_WINDOW, 0

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        chunks = []
        end = plan_index + count
        while plan_index < end:
            if self._at >= len(self._window.ids):
                self._advance()
            chunks.append(self._take(end - plan_index, plan_index))
            plan_index += len(chunks[-1].ids)
        return chunks

    def skip(self, count: int) -> None:
        self._at += count

    def pause(self) -> None:
        self._thread.shutdown()
        self._thread = RequestPool(1)
        self._blocks.pause()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._blocks.close()

    def _take(self, most: int, plan_index: int) -> Chunk:
        window, source = self._window, self._source
        start, stop = self._at, min(self._at + most, len(window.ids))
        self._at, rows = stop, window.rows(start, stop)
        if stop - start < most:
            # A copy, so that this window can go before the next is read.
            rows = rows.take(np.arange(stop - start))
        indexes = np.arange(plan_index, plan_index + stop - start)
        return Chunk(rows, window.ids[start:stop] + source.first_id, indexes, self._part, source)

    def _advance(self) -> None:
        self._window, self._at = _NO_WINDOW, self._at - len(self._window.ids)
        self._window = self._next_window()
        if self._blocks.has_threads and self._upcoming is not None:
            self._ahead = (
                len(self._upcoming.ids),
                self._thread.submit(self._load_next, self._blocks.threads > _FEW_CORES),
            )

    def _next_window(self) -> Window:
        (records, ahead), self._ahead = self._ahead or (0, None), None
        if ahead is not None:
            if self._at < records:
                return ahead.result()()
            ahead.exception()
            self._at -= records
        while self._upcoming is not None and self._at >= len(self._upcoming.ids):
            self._at -= len(self._pop_wanted().ids)
        return self._load_next(False)()

    def _load_next(self, orders_now: bool) -> Callable[[], Window]:
        """Call the answer to put the records in order."""
        source, wanted = self._source, self._pop_wanted()
        if source.index.random_access:
            return partial(Window, Records(wanted.ids.tolist()), wanted.order, wanted.ids)
        parts: Iterator[Any] = source.picked(wanted.ascending, self._note_file) or self._wanted_rows(wanted.ascending)
        first = next(parts)
        is_narrow = isinstance(first, NarrowRows) and len(wanted.ids) == len(wanted.ascending)
        ordered: Callable[[], Window] = (
            partial(NarrowWindow, chain([first], parts), wanted.order, wanted.ids, self._memory)
            if is_narrow
            else partial(window_of, [first, *parts], wanted.order, wanted.ids, self._blocks.map, self._memory)
        )
        if is_narrow or orders_now:
            ordered = partial(next, iter([ordered()]))
        self._write_status(decoding_status(source))
        return ordered

    def _note_file(self, name: str) -> None:
        self._write_status(f"reading {printable(name)}")

    def _pop_wanted(self) -> _Wanted:
        wanted, self._upcoming = self._upcoming, self._plan_next()
        assert wanted is not None
        return wanted

    def _plan_next(self) -> _Wanted | None:
        ids = next(self._windows, None)
        if ids is None:
            return None
        if self._source.index.random_access:
            return _Wanted(ids, ids, np.arange(len(ids)))
        return _Wanted(ids, *_unique(ids))

    def _wanted_rows(self, ids: Ints) -> Iterator[Rows]:
        source = self._source
        owners = source.blocks_of(ids)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        blocks, bounds = owners[firsts].tolist(), [*firsts.tolist(), len(ids)]
        # A block that the next window shares is kept, since a stream that cannot seek has passed it by then.
        upcoming = self._upcoming.ascending if self._upcoming is not None else ids[:0]
        kept, self._kept = self._kept, {}
        fresh, noted = self._blocks.read([block for block in blocks if block not in kept]), None
        for block, begin, end in zip(blocks, bounds, bounds[1:], strict=False):
            if (file := source.file_of(block)) is not noted:
                self._note_file(noted := file)
            records = kept.pop(block) if block in kept else next(fresh)
            if end - begin == len(records):
                yield rows_of(records)
                continue
            first, after = upcoming.searchsorted(source.offsets[block : block + 2])
            if first < after and len(self._kept) < _MOST_BLOCKS_KEPT:
                self._kept[block] = records
            yield rows_of(records, ids[begin:end] - source.offsets[block])
        next(fresh, None)


def _unique(ids: Ints) -> tuple[Ints, Ints]:
    """`np.unique` with its inverse. A small part of a mixture may come round more than once in a window."""
    bits = len(ids).bit_length()
    if int(ids.max()) >> (63 - bits):
        return np.unique(ids, return_inverse=True)
    # Sorting each id with its place in the low bits is several times faster than argsort.
    packed = ids << bits
    packed |= np.arange(len(ids))
    packed.sort()
    ascending = packed >> bits
    packed &= (1 << bits) - 1
    new = np.diff(ascending, prepend=-1) > 0
    inverse = np.empty_like(packed)
    inverse[packed] = np.cumsum(new) - 1
    return ascending[new], inverse
