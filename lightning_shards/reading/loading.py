"""The three stages by which a window comes about: it is planned, loaded, and put in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import printable
from ..contract import IndexedSource, NarrowRows, Records, Rows, rows_of
from ..plan import Ints
from ..storage.remote.waiting import RequestPool
from .blocks import BlockReader
from .stats import status_writer
from .window import NarrowWindow, Window, WindowMemory, window_of

_MOST_BLOCKS_KEPT, _PLANNED_AHEAD = 32, 2

Planned = Ints | Callable[[], Ints]
"""A window's ids, or a function that works them out."""


def ids_of(window: Planned) -> Ints:
    return window() if callable(window) else window


class _Wanted(NamedTuple):
    """What the plan says of one window."""

    ids: Ints
    ascending: Ints
    """The ids to read, each once."""
    order: Ints
    """Each id's place among those."""


# A window's first record, and a list of one item, so that taking it frees the blocks whoever still has the list.
_Loaded = tuple[int, list[Window | Callable[[], Window]]]


class WindowLoader:
    def __init__(self, source: IndexedSource, threads: int) -> None:
        self._source, self._write_status = source, status_writer()
        self._blocks, self._memory = BlockReader(source, threads), WindowMemory()
        self._ordering = RequestPool(threads) if threads > 1 else None
        self._kept: dict[int, Any] = {}
        self.has_threads = self._blocks.has_threads
        self.next_record = 0
        """Counted through all windows. Those that end before it are not loaded."""

    def pause(self) -> None:
        self._blocks.pause()
        if self._ordering is not None:
            self._ordering.shutdown()
            self._ordering = RequestPool(self._blocks.threads)

    def close(self) -> None:
        if self._ordering is not None:
            self._ordering.shutdown(cancel_futures=True)
        self._blocks.close()

    def planned_ahead(self, windows: Iterator[Planned]) -> Iterator[_Wanted]:
        """Several at once. On many cores, planning one takes longer than decoding it."""
        coming: deque[Future[_Wanted]] = deque()
        for window in windows:
            assert self._ordering is not None
            coming.append(self._ordering.submit(self.planned, window))
            if len(coming) > _PLANNED_AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()

    def planned(self, window: Planned) -> _Wanted:
        ids = ids_of(window)
        return (
            _Wanted(ids, ids, np.arange(len(ids))) if self._source.index.random_access else _Wanted(ids, *_unique(ids))
        )

    def loaded(self, planned: Iterator[_Wanted]) -> Iterator[_Loaded]:
        first = 0
        for wanted, upcoming in pairwise(chain(planned, [None])):
            assert wanted is not None
            if first + len(wanted.ids) > self.next_record:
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


def in_order(loaded: _Loaded) -> tuple[int, Window]:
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
