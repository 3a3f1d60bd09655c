"""From the plan's ids to chunks of raw records. A reader holds one window at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..base.errors import OptionError, printable
from ..contract import Chunk, IndexedSource, NarrowRows, Records, Rows, rows_of
from ..plan import Ints
from ..storage.remote.waiting import RequestPool
from .ahead import Ahead
from .blocks import BlockReader
from .stats import decoding_status, status_writer
from .window import NarrowWindow, Window, WindowMemory, window_of

_MOST_BLOCKS_KEPT = 32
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


class _Wanted(NamedTuple):
    """What the plan says of one window."""

    ids: Ints
    ascending: Ints
    """The ids to read, each once."""
    order: Ints
    """Each id's place among those."""


# A window's first record, and a list of one item, so that taking it frees the blocks whoever still has the list.
_Loaded = tuple[int, list[Window | Callable[[], Window]]]


class WindowReader:
    """It plans a window, loads it, and puts it in order. With threads, those work on three windows at once."""

    ended = False

    def __init__(
        self, source: IndexedSource, windows: Iterator[Ints], part: str | None = None, threads: int = 1
    ) -> None:
        self._source, self._part, self._write_status = source, part, status_writer()
        self._blocks, self._memory = BlockReader(source, threads), WindowMemory()
        self._ordering = RequestPool(threads) if threads > 1 else None
        self._kept: dict[int, Any] = {}
        self._window, self._first, self._at = _NO_WINDOW, 0, 0
        """`_first` and `_at` count this reader's records before the window, and before the next one to be read."""
        self._threads: list[Ahead[Any]] = []
        has_cores = self._blocks.has_threads and threads > _FEW_CORES
        planned = self._ahead(map(self._planned, windows), has_cores)
        loaded = self._ahead(self._loaded(planned), self._blocks.has_threads)
        self._windows = self._ahead(map(_in_order, loaded), has_cores)

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        chunks = []
        end = plan_index + count
        while plan_index < end:
            while self._at >= self._first + len(self._window.ids):
                self._window = _NO_WINDOW  # So that its memory can serve the next.
                self._first, self._window = next(self._windows)
                self._write_status(decoding_status(self._source))
            chunks.append(self._take(end - plan_index, plan_index))
            plan_index += len(chunks[-1].ids)
        return chunks

    def skip(self, count: int) -> None:
        self._at += count

    def pause(self) -> None:
        for thread in reversed(self._threads):
            thread.pause()
        self._blocks.pause()
        if self._ordering is not None:
            self._ordering.shutdown()
            self._ordering = RequestPool(self._blocks.threads)

    def close(self) -> None:
        for thread in reversed(self._threads):
            thread.close()
        if self._ordering is not None:
            self._ordering.shutdown(cancel_futures=True)
        self._blocks.close()
        # They refer to this reader, which would so keep its windows until the next garbage collection.
        self._windows, self._threads = iter(()), []

    def _ahead(self, items: Iterator[Any], is_wanted: bool) -> Iterator[Any]:
        if not is_wanted:
            return items
        self._threads.append(Ahead(items))
        return self._threads[-1]

    def _take(self, most: int, plan_index: int) -> Chunk:
        window, source, start = self._window, self._source, self._at - self._first
        stop = min(start + most, len(window.ids))
        self._at, rows = self._first + stop, window.rows(start, stop)
        if stop - start < most:
            # A copy, so that this window can go before the next is read.
            rows = rows.take(np.arange(stop - start))
        indexes = np.arange(plan_index, plan_index + stop - start)
        return Chunk(rows, window.ids[start:stop] + source.first_id, indexes, self._part, source)

    def _planned(self, ids: Ints) -> _Wanted:
        return (
            _Wanted(ids, ids, np.arange(len(ids))) if self._source.index.random_access else _Wanted(ids, *_unique(ids))
        )

    def _loaded(self, planned: Iterator[_Wanted]) -> Iterator[_Loaded]:
        """All but the windows that have been skipped."""
        first = 0
        for wanted, upcoming in pairwise(chain(planned, [None])):
            assert wanted is not None
            if first + len(wanted.ids) > self._at:
                yield first, [self._load(wanted, upcoming.ascending if upcoming else wanted.ids[:0])]
            first += len(wanted.ids)

    def _load(self, wanted: _Wanted, upcoming: Ints) -> Window | Callable[[], Window]:
        source, ids = self._source, wanted.ascending
        if source.index.random_access:
            return Window(Records(wanted.ids.tolist()), wanted.order, wanted.ids)
        parts: Iterator[Any] = source.picked(ids, self._note_file) or self._wanted_rows(ids, upcoming)
        first = next(parts)
        if isinstance(first, NarrowRows) and len(wanted.ids) == len(ids):
            return NarrowWindow(chain([first], parts), wanted.order, wanted.ids, self._memory)
        return partial(window_of, [first, *parts], wanted.order, wanted.ids, self._map, self._memory)

    def _map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        return (self._ordering.map if self._ordering else map)(function, items)

    def _note_file(self, name: str) -> None:
        self._write_status(f"reading {printable(name)}")

    def _wanted_rows(self, ids: Ints, upcoming: Ints) -> Iterator[Rows]:
        source = self._source
        blocks, bounds = _blocks_of(source, ids)
        # A block that the next window shares is kept, since a stream that cannot seek has passed it by then.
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


def _blocks_of(source: IndexedSource, ids: Ints) -> tuple[list[int], list[int]]:
    """The blocks that hold these ascending ids, and where among those each one begins, followed by their number."""
    if len(source.offsets) < len(ids):
        places = ids.searchsorted(source.offsets)
        blocks = np.flatnonzero(np.diff(places))
        return blocks.tolist(), [*places[blocks].tolist(), len(ids)]
    owners = source.blocks_of(ids)
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    return owners[firsts].tolist(), [*firsts.tolist(), len(ids)]


def _in_order(loaded: _Loaded) -> tuple[int, Window]:
    window = loaded[1].pop()
    return loaded[0], window if isinstance(window, Window) else window()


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
