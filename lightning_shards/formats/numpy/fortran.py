"""Rows of an array in Fortran order, whose file holds one whole column after another."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...contract import Block
from ...storage.remote.waiting import RequestPool
from ...storage.stored import StoredFile
from . import npy

# How much of an array is gathered at a time. Where it is compressed, each time costs a pass over all of it.
_SCATTERED, _ONE_PASS = 8 << 20, 64 << 20
# Reading past a gap of this size is cheaper than another read from a disk, or than another request.
_DISK_GAP, _STORE_GAP = 8 << 10, 256 << 10
_COLUMNS_IN_A_BLOCK = _MOST_BLOCKS = 32
_REQUESTS = 16

# Takes ascending pairs of an offset and a size, and yields those bytes of an array's values.
ReadSpans = Callable[[list[tuple[int, int]]], Iterator[bytes]]


def block_bytes(headers: list[npy.NpyHeader], target: int) -> int:
    """A block costs a read for each column, so those of a wide array are larger."""
    columns = sum(math.prod(header.shape[1:]) for header in headers if header.fortran)
    return target * min(max(columns // _COLUMNS_IN_A_BLOCK, 1), _MOST_BLOCKS)


def scattered_rows(
    stored: StoredFile, start: int, header: npy.NpyHeader, blocks: Sequence[Block]
) -> Iterator[NDArray[Any]]:
    """Each block's rows, of an array whose values lie in the file as they are, from `start` on."""

    def fetch(offset: int, size: int) -> bytes:
        with stored.open(start + offset, size) as stream:
            return stream.read(size)

    def from_a_store(spans: list[tuple[int, int]]) -> Iterator[bytes]:
        pool = RequestPool(_REQUESTS)
        try:
            for at in range(0, len(spans), _REQUESTS):
                replies = [pool.submit(fetch, *span) for span in spans[at : at + _REQUESTS]]
                yield from (reply.result() for reply in replies)
        finally:
            pool.shutdown(cancel_futures=True)

    def from_a_disk(spans: list[tuple[int, int]]) -> Iterator[bytes]:
        with stored.open(start + spans[0][0], spans[0][1]) as stream:
            for offset, size in spans:
                stream.seek(start + offset)
                yield stream.read(size)

    read, gap = (from_a_store, _STORE_GAP) if stored.concurrency > 1 else (from_a_disk, _DISK_GAP)
    return _rows(read, gap, header, blocks, _SCATTERED)


def streamed_rows(
    values: Callable[[], npy.ByteStream], header: npy.NpyHeader, blocks: Sequence[Block]
) -> Iterator[NDArray[Any]]:
    """Each block's rows, of an array that can only be read from its start. Each call of `values` starts there."""

    def read(spans: list[tuple[int, int]]) -> Iterator[bytes]:
        stream, at = values(), 0
        for offset, size in spans:
            stream.skip(offset - at)
            yield stream.read(size)
            at = offset + size

    return _rows(read, npy.CHUNK, header, blocks, _ONE_PASS)


def _rows(
    read: ReadSpans, gap: int, header: npy.NpyHeader, blocks: Sequence[Block], ahead: int
) -> Iterator[NDArray[Any]]:
    """Neighbouring blocks are gathered together, up to `ahead` bytes of all that their records hold."""
    at = 0
    while at < len(blocks):
        together = blocks[at : at + max(ahead // blocks[at].size, 1)]
        first = together[0].line
        array = _gathered(read, gap, header, first, together[-1].line + together[-1].records - first)
        for block in together:
            yield array[block.line - first :][: block.records].copy(order="C")
        del array
        at += len(together)


def _gathered(read: ReadSpans, gap: int, header: npy.NpyHeader, first: int, rows: int) -> NDArray[Any]:
    if not header.row_size:
        return header.array(b"", rows)
    item, columns = header.dtype.itemsize, math.prod(header.shape[1:])
    length, size = header.shape[0] * item, rows * item
    step = max(npy.CHUNK // length, 1) if length - size <= gap else 1
    starts = range(0, columns, step)
    spans = [(column * length + first * item, (min(step, columns - column) - 1) * length + size) for column in starts]
    table = np.empty((columns, size), np.uint8)
    for column, (_, wanted), data in zip(starts, spans, read(spans), strict=True):
        if len(data) < wanted:
            raise ValueError(f"the array is truncated. {npy.CORRUPT}")
        part = table[column : column + step]
        part[:] = np.ndarray(part.shape, np.uint8, data, strides=(length, 1))
    return header.array(table.reshape(-1).data, rows)
