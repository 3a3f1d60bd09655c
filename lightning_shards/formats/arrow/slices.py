"""Some rows of a batch as pyarrow's arrays, made from only the bytes that they need.

pyarrow reads a batch whole, however large, and trusts its offsets. Here each size is known, and each offset checked,
before the bytes behind it are read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...plan import Ints, offsets_of
from .buffers import BatchBuffers
from .layout import BufferLayout
from .sizes import OversizeError

# What the rows that are read together may take, beyond what one of them may.
_ROOM = 128 << 20
_INLINE = 12

Bits = NDArray[np.uint8]


class DictionaryValues(NamedTuple):
    array: Any
    sizes: Ints


class Budget:
    """Adds up what some consecutive rows take, and raises `OversizeError` if that is too much."""

    def __init__(self, first: int, rows: int, limit: int) -> None:
        self.first, self.rows, self._limit, self.most = first, rows, limit, limit + _ROOM
        self.total = self._held = 0
        self._parts: list[tuple[Ints, int]] = []
        self.hold(8 * rows)

    def charge(self, edges: Ints, count: int, width: int) -> None:
        """For `count` values of `width` bytes. Row `i` has those from `edges[i]` to `edges[i + 1]`."""
        self._parts.append((edges, width))
        self.total += count * width
        if self.total > self._limit and (above := self.sizes() > self._limit).any():
            raise OversizeError(self.first + int(above.argmax()))

    def hold(self, size: int) -> None:
        """For bytes that are about to be read. They are fewer than those charged where rows share strings."""
        self._held += size
        if self._held > self.most:
            raise OversizeError(self.first, self.rows)

    def sizes(self) -> Ints:
        # As floats, which cannot overflow.
        sizes = sum((np.diff(edges) * float(width) for edges, width in self._parts), np.zeros(self.rows))
        self._parts = [(offsets_of(found := sizes.clip(0, self.most + 1).astype(np.int64)), 1)]
        return found


class Slicer:
    """Reads the rows of a `Budget`, one column at a time."""

    def __init__(
        self, buffers: BatchBuffers, budget: Budget, dictionary: Callable[[BufferLayout], DictionaryValues]
    ) -> None:
        self._buffers, self._budget, self._dictionary = buffers, budget, dictionary
        self._start, self._stop = budget.first, budget.first + budget.rows
        self._edges = np.arange(self._start, self._stop + 1)

    def column(self, layout: BufferLayout) -> Any:
        return self._array(layout, self._start, self._stop, self._edges, is_column=True)

    def values(self, layout: BufferLayout) -> Any:
        """Of a dictionary, which must have exactly its type."""
        return self._array(layout, self._start, self._stop, self._edges)

    def _array(self, layout: BufferLayout, start: int, stop: int, edges: Ints, is_column: bool = False) -> Any:
        """The values from `start` up to `stop`. `edges` says where each row's begin among them."""
        length, nulls = self._buffers.header.nodes[2 * layout.node : 2 * layout.node + 2]
        if not 0 <= start <= stop <= length:
            raise ValueError("an array is too short for its rows")
        count, form, width, kind = stop - start, layout.form, layout.width, layout.type
        self._budget.charge(edges, count, width)
        self._budget.hold(count * width)
        if form == "null" or not count:
            return pa.nulls(count, layout.extension or kind)
        first = self._buffers.first(layout)
        valid = self._bits(first, start, stop) if nulls else None
        buffers, children = [_bitmap(valid)], []
        if form == "fixed":
            buffers.append(self._copy(first + 1, start * width, stop * width))
        elif form == "bits":
            buffers.append(_bitmap(self._bits(first + 1, start, stop)))
        elif form == "struct":
            children = [self._array(child, start, stop, edges) for child in layout.children]
        elif form == "fixed list":
            size = kind.list_size
            children = [self._array(layout.children[0], start * size, stop * size, edges * size)]
        elif form in ("bytes", "list"):
            offsets = self._buffers.read(first + 1, start * width, (stop + 1) * width).copy().view(f"<i{width}")
            begin, end, edges = int(offsets[0]), int(offsets[-1]), offsets[edges - start].astype(np.int64)
            if begin < 0 or (offsets[1:] < offsets[:-1]).any():
                raise ValueError("the offsets of an array are out of order")
            offsets -= begin
            buffers.append(pa.py_buffer(offsets))
            if form == "list":
                children = [self._array(layout.children[0], begin, end, edges)]
                # pyarrow would abort the process.
                if pa.types.is_map(kind) and (children[0].null_count or children[0].field(0).null_count):
                    raise ValueError("a map has a null key")
            else:
                self._budget.charge(edges, end - begin, 1)
                self._budget.hold(end - begin)
                buffers.append(self._copy(first + 2, begin, end))
        else:
            data = self._buffers.read(first + 1, start * width, stop * width).copy()
            if valid is not None:
                # What lies under a null is arbitrary.
                data.reshape(count, width)[valid == 0] = 0
            if form == "dictionary":
                return _extended(layout, self._looked_up(layout, data, valid, edges - start))
            array = self._viewed(layout, data, valid, edges - start)
            # Rows are taken much faster from strings that are not views.
            return array if is_column and not layout.extension else _extended(layout, array.cast(kind))
        return _extended(layout, pa.Array.from_buffers(kind, count, buffers, children=children))

    def _looked_up(self, layout: BufferLayout, data: Bits, valid: Bits | None, edges: Ints) -> Any:
        kind, values = layout.type, self._dictionary(layout)
        indices = data.view(f"<u{layout.width}")
        used = indices if valid is None else indices[valid != 0]
        most = min(len(values.sizes), 1 << (8 * layout.width - pa.types.is_signed_integer(kind.index_type)))
        if len(used) and int(used.max()) >= most:
            raise ValueError("an index lies outside its dictionary")
        if len(used):
            self._charge_each(values.sizes[indices] * (1 if valid is None else valid), edges)
        buffers = [_bitmap(valid), pa.py_buffer(data)]
        return pa.DictionaryArray.from_buffers(kind, len(indices), buffers, values.array)

    def _viewed(self, layout: BufferLayout, data: Bits, valid: Bits | None, edges: Ints) -> Any:
        """A view is a length, and then a short string itself, or a prefix, a buffer and an offset in that."""
        views, numbers = data.view("<i4").reshape(-1, 4), self._buffers.of_strings(layout)
        if views[:, 0].min() < 0:
            raise ValueError("a string has a negative length")
        self._budget.hold(self._charge_each(views[:, 0].astype(np.int64), edges))
        rows = np.flatnonzero(views[:, 0] > _INLINE)
        used, owners = np.unique(views[rows, 2], return_inverse=True)
        if len(used) and not 0 <= used[0] <= used[-1] < len(numbers):
            raise ValueError("a string lies outside its buffers")
        offsets = views[rows, 3].astype(np.int64)
        starts, stops = np.full(len(used), 1 << 62), np.zeros(len(used), np.int64)
        np.minimum.at(starts, owners, offsets)
        np.maximum.at(stops, owners, offsets + views[rows, 0])
        views[rows, 2], views[rows, 3] = owners, offsets - starts[owners]
        wanted = [numbers[number] for number in used.tolist()]
        self._buffers.release(set(numbers).difference(wanted))
        if not self._buffers.ranges.is_mapped:
            self._budget.hold(max(int((stops - starts).sum() - views[rows, 0].sum()), 0))
        strings = map(self._buffers.read, wanted, starts.tolist(), stops.tolist())
        buffers = [_bitmap(valid), *map(pa.py_buffer, [data, *strings])]
        copy = pa.Array.from_buffers(pa.binary_view(), len(views), buffers).cast(pa.large_binary())
        return copy.view(pa.large_string()) if pa.types.is_string_view(layout.type) else copy

    def _charge_each(self, sizes: Ints, edges: Ints) -> int:
        ends = offsets_of(sizes)
        self._budget.charge(ends[edges], int(ends[-1]), 1)
        return int(ends[-1])

    def _bits(self, number: int, start: int, stop: int) -> Bits:
        bits = np.unpackbits(self._buffers.read(number, start // 8, -(-stop // 8)), bitorder="little")
        return bits[start % 8 : start % 8 + stop - start]

    def _copy(self, number: int, start: int, stop: int) -> Any:
        return pa.py_buffer(self._buffers.read(number, start, stop).copy())


def _bitmap(bits: Bits | None) -> Any:
    return None if bits is None else pa.py_buffer(np.packbits(bits, bitorder="little"))


def _extended(layout: BufferLayout, storage: Any) -> Any:
    return storage if layout.extension is None else pa.ExtensionArray.from_storage(layout.extension, storage)
