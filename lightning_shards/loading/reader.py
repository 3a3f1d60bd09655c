"""From the plan's ids to chunks of raw records. A reader holds one window at a time."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..plan.hashing import Ints
from ..sources.chunk import Chunk
from ..sources.contract.rows import Records, Rows, concat
from ..sources.conversion import rows_of
from ..sources.indexed import IndexedSource
from .blocks import BlockReader
from .stats import status_writer

_MOST_BLOCKS_KEPT = 32


class Reader(Protocol):
    """One worker's records, from some position on."""

    ended: bool
    """True once data of unknown length has no more for this reader."""

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        """The next records, of which the first has this plan index. A chunk is of one window of one source."""

    def close(self) -> None: ...


class _Window(NamedTuple):
    rows: Rows
    order: Ints
    """The row of each record, in planned order."""
    ids: Ints


_NO_WINDOW = _Window(Records([]), np.zeros(0, np.int64), np.zeros(0, np.int64))


class WindowReader:
    ended = False

    def __init__(self, source: IndexedSource, windows: Iterator[Ints], part: str | None = None) -> None:
        self._source, self._windows, self._part = source, windows, part
        self._write_status = status_writer()
        self._blocks = BlockReader(source)
        self._upcoming = next(windows, None)
        self._kept: dict[int, Any] = {}
        self._ahead: Future[_Window] | None = None
        self._window, self._at = _NO_WINDOW, 0

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        chunks = []
        end = plan_index + count
        while plan_index < end:
            if self._at == len(self._window.ids):
                self._advance()
            chunks.append(self._take(end - plan_index, plan_index))
            plan_index += len(chunks[-1])
        return chunks

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.exception()
        self._blocks.close()

    def _take(self, most: int, plan_index: int) -> Chunk:
        rows, order, ids = self._window
        start, stop = self._at, min(self._at + most, len(ids))
        self._at = stop
        indexes = np.arange(plan_index, plan_index + stop - start)
        source = self._source
        return Chunk(rows.take(order[start:stop]), ids[start:stop] + source.first_id, indexes, self._part, source)

    def _advance(self) -> None:
        ahead, self._ahead, self._window, self._at = self._ahead, None, _NO_WINDOW, 0
        self._window = ahead.result() if ahead else self._load()
        self._write_status(f"decoding records of {self._source.label}, or in a hook")
        if self._source.index.concurrency > 1 and self._upcoming is not None:
            thread = ThreadPoolExecutor(1)
            self._ahead = thread.submit(self._load)
            thread.shutdown(wait=False)

    def _load(self) -> _Window:
        ids, self._upcoming = self._upcoming, next(self._windows, None)
        assert ids is not None
        if self._source.index.random_access:
            return _Window(Records(ids.tolist()), np.arange(len(ids)), ids)
        by_id = np.argsort(ids)
        ascending = ids[by_id]
        # A small part of a mixture may come round more than once in a window.
        new = np.diff(ascending, prepend=-1) > 0
        order = np.empty_like(by_id)
        order[by_id] = np.cumsum(new) - 1
        return _Window(concat(list(self._wanted_rows(ascending[new]))), order, ids)

    def _wanted_rows(self, ids: Ints) -> Iterator[Rows]:
        source = self._source
        owners = source.blocks_of(ids)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        blocks, bounds = owners[firsts].tolist(), [*firsts.tolist(), len(ids)]
        # A block that the next window shares is kept, since a stream that cannot seek has passed it by then.
        upcoming = np.sort(self._upcoming) if self._upcoming is not None else ids[:0]
        kept, self._kept = self._kept, {}
        fresh, noted = self._blocks.read([block for block in blocks if block not in kept]), None
        for block, begin, end in zip(blocks, bounds, bounds[1:], strict=False):
            if (file := source.file_of(block)) is not noted:
                self._write_status(f"reading {(noted := file)}")
            records = kept.pop(block) if block in kept else next(fresh)
            if end - begin == len(records):
                yield rows_of(records)
                continue
            first, after = upcoming.searchsorted(source.offsets[block : block + 2])
            if first < after and len(self._kept) < _MOST_BLOCKS_KEPT:
                self._kept[block] = records
            yield rows_of(records, ids[begin:end] - source.offsets[block])
        next(fresh, None)
