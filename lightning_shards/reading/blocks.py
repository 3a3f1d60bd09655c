"""Reads a source's blocks in as few calls as it can, in threads where the source asks for them."""

from collections import OrderedDict
from collections.abc import Generator, Iterator
from typing import Any

from ..contract import IndexedSource
from ..plan import OPEN_UNITS
from ..storage.remote.waiting import RequestPool


class BlockReader:
    """Reads blocks. It keeps its place in units that cannot seek, so that going on there costs nothing."""

    def __init__(self, source: IndexedSource, threads: int = 1) -> None:
        self._source, threads = source, max(source.index.concurrency, threads)
        self.has_threads = threads > 1 and not source.index.random_access
        self.threads, self._threads = threads, RequestPool(threads) if self.has_threads else None
        # By the end of the unit: the next block, and the stream that gives it.
        self._open: OrderedDict[int, tuple[int, Generator[Any, None, None]]] = OrderedDict()

    def read(self, blocks: list[int]) -> Iterator[Any]:
        """The raw records of each of these ascending blocks."""
        stretches = self._stretches(blocks)
        if self._threads is None or len(stretches) == 1:
            for stretch in stretches:
                yield from self._read(stretch)
        else:
            for records in self._threads.map(lambda stretch: list(self._read(stretch)), stretches):
                yield from records
        while len(self._open) > 2 * OPEN_UNITS:
            self._open.popitem(last=False)[1][1].close()

    def pause(self) -> None:
        """Ends its threads and streams. They start again when they are needed."""
        self.close()
        self._threads = RequestPool(self.threads) if self.has_threads else None

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
        while self._open:
            self._open.popitem()[1][1].close()

    def _stretches(self, blocks: list[int]) -> list[list[int]]:
        """Groups the blocks into those of one unit, and short rows of neighbours that can seek."""
        stretches: list[list[int]] = []
        end, in_unit = 0, False
        for block in blocks:
            sequential = self._in_unit(block)
            if block < end and (in_unit or (not sequential and block == stretches[-1][-1] + 1)):
                stretches[-1].append(block)
            else:
                stretches.append([block])
                in_unit = sequential
                end = self._source.unit_end(block) if in_unit else block + 16
        return stretches

    def _in_unit(self, block: int) -> bool:
        return True in self._source.joined[block : block + 2].tolist()

    def _read(self, stretch: list[int]) -> Iterator[Any]:
        if not self._in_unit(stretch[0]):
            yield from self._source.read(stretch[0], stretch[-1] + 1)
            return
        end = self._source.unit_end(stretch[0])
        at, stream = self._open.pop(end, (end, None))
        if stream is None or at > stretch[0]:
            if stream is not None:
                stream.close()
            at, stream = stretch[0], self._source.read(stretch[0], end)
        for block in stretch:
            for _ in range(at, block):
                next(stream)
            records, at = next(stream), block + 1
            if at == end:
                stream.close()
            elif block == stretch[-1]:
                self._open[end] = at, stream
            yield records
