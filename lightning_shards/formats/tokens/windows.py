"""Fills a reader's window with tokens. They need no decoding, so the cost is in copies and in opening files."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...plan.hashing import Ints
from ...plan.ranges import find
from ...sources.contract.indexing import FileLayout
from ...sources.contract.source import Index, Source
from ...storage.stored import StoredFile
from .rows import TokenRows
from .source import Tokens


class WindowMemory:
    """Gives each window the memory of the last one, if no row of that is in use. New memory must first be zeroed."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._in_use: Callable[[], object] = lambda: None

    def empty(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = shape[0] * shape[1] * dtype.itemsize
        if self._in_use() is not None or len(self._bytes) < size:
            self._bytes = np.empty(size + size // 16, np.uint8)  # Windows differ a little in size.
        # An array over a memoryview is the base of all its views, so it lives exactly as long as one of them does.
        array = np.frombuffer(self._bytes[:size].data, dtype)
        self._in_use = weakref.ref(array)
        return array.reshape(shape)


def in_order(parts: Iterable[TokenRows], order: Ints, memory: WindowMemory) -> TokenRows:
    """Row `i` is row `order[i]` of the parts, which names each once. Each is copied while still in the CPU's cache."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    rows, at = np.empty((0, 0), np.uint8), 0
    for part in parts:
        if not at:
            rows = memory.empty((len(order), part.array.shape[1]), part.array.dtype.newbyteorder("="))
        elif not np.can_cast(part.array.dtype, rows.dtype):
            rows = rows.astype(np.int64)
        array = part.array if part.array.dtype == rows.dtype else part.array.astype(rows.dtype, order="C")
        _as_items(rows)[places[at : (at := at + len(part))]] = _as_items(array)
    return TokenRows(rows)


def _as_items(rows: NDArray[Any]) -> NDArray[np.void]:
    """A view with one item for each row, which NumPy indexes faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


def are_local_tokens(source: Source, index: Index) -> bool:
    """Whether `local_rows` can read them. A subclass may read in another way."""
    return type(source) is Tokens and all(
        type(file.stored) is StoredFile and not file.codec for file in index.details.files
    )


def local_rows(
    source: Any, layout: FileLayout, offsets: Ints, ids: Ints, on_open: Callable[[str], None]
) -> Iterator[TokenRows]:
    """The rows with these ascending ids, a block's at a time. `offsets` has each block's first id.

    Each file is opened once, and checked for a change after its last row. So use no row before the iterator has ended.
    """
    owners = find(offsets, ids)
    begins = np.flatnonzero(np.diff(owners, prepend=-1))
    blocks, ends = owners[begins], np.append(begins[1:], len(ids))
    skipped, counts = ids[begins] - offsets[blocks], ids[ends - 1] - ids[begins] + 1
    spans = np.stack([blocks, layout.table[blocks, 1], skipped, counts, begins, ends], 1).tolist()
    for number, its_spans in groupby(spans, lambda span: layout.file_of(span[0])):
        file = layout.files[number]
        on_open(file.name)
        dtype = np.dtype(file.notes["dtype"])
        stride, shared = (source.length - source.overlap) * dtype.itemsize, source.overlap * dtype.itemsize
        with file.open() as stream:
            for _, offset, skip, count, begin, end in its_spans:
                data = np.empty(count * stride + shared, np.uint8)
                stream.seek(offset + skip * stride)
                if stream.readinto(data.data) < len(data):  # type: ignore[attr-defined]
                    raise file.stored.changed()
                rows = np.ndarray((count, source.length), dtype, data, 0, (stride, dtype.itemsize))
                yield TokenRows(rows if end - begin == count else rows[ids[begin:end] - ids[begin]])
        file.stored.check()
