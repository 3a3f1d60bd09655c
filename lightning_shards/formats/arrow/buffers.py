"""Parts of the buffers of one batch, decompressed."""

from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from ...storage.stored import Readable
from .layout import BufferLayout
from .messages import BatchHeader
from .ranges import Bytes, FileRanges

# A stream holds this much of its output anyway.
_WHOLE = 1 << 20
_STEP = 1 << 20
# The next rows start with the last offset, or in the last byte of a bitmap, that the rows before them had.
_OVERLAP = 8
_NOTHING = np.zeros(0, np.uint8)


class BatchBuffers:
    """In a compressed batch, it is quick only to go forwards through each buffer."""

    def __init__(self, ranges: FileRanges, header: BatchHeader) -> None:
        self.ranges, self.header = ranges, header
        self._view_buffers = list(accumulate(header.view_buffers, initial=0))
        self._open: dict[int, _Decompressed] = {}

    def first(self, layout: BufferLayout) -> int:
        """The number of an array's first buffer."""
        return layout.buffer + self._view_buffers[layout.views_before]

    def of_strings(self, layout: BufferLayout) -> range:
        """The numbers of the buffers that hold the bytes of an array's strings."""
        start = self.first(layout) + 2
        if layout.form == "views":
            return range(start, start + self.header.view_buffers[layout.views_before])
        return range(start, start + (layout.form == "bytes"))

    def spans(self, column: BufferLayout) -> list[tuple[int, int]]:
        """Where a column's buffers lie in the file."""
        *_, last = column.arrays()
        count = {"null": 0, "struct": 1}.get(last.form, 2) + len(self.of_strings(last))
        spans = map(self._span, range(self.first(column), self.first(last) + count))
        return [(start, start + size) for start, size in spans if size]

    def size(self, number: int) -> int:
        """Of a buffer once it is decompressed."""
        start, size = self._span(number)
        if not (self.header.codec and size):
            return size
        stated = self._stated(start, size)
        return size - 8 if stated < 0 else stated

    def read(self, number: int, start: int, stop: int) -> Bytes:
        """It may be a view. Copy what is to be kept."""
        if start == stop:
            return _NOTHING
        if number not in self._open:
            offset, size = self._span(number)
            stated = -1
            if self.header.codec:
                stated, offset, size = self._stated(offset, size), offset + 8, size - 8
            if stated < 0:
                _check_range(start, stop, size)
                return self.ranges.read(offset + start, stop - start)
            self._open[number] = _Decompressed(self.ranges, offset, size, stated, self.header.codec)
        return self._open[number].read(start, stop)

    def release(self, numbers: set[int]) -> None:
        for number in numbers.intersection(self._open):
            del self._open[number]

    def _span(self, number: int) -> tuple[int, int]:
        header = self.header
        offset, size = header.buffers[2 * number : 2 * number + 2]
        if size and header.body + offset + size > header.end:
            raise ValueError("a buffer lies outside its batch")
        return header.body + offset, size

    def _stated(self, start: int, size: int) -> int:
        """The size that a buffer of a compressed batch starts with. -1 says that this one was left as it is."""
        _check_range(0, 8, size)
        if (stated := int.from_bytes(self.ranges.read(start, 8).data, "little", signed=True)) < -1:
            raise ValueError("a buffer has a negative size")
        return stated


class _Decompressed:
    """One compressed buffer. It holds the bytes that were last asked for, or all if they are few."""

    def __init__(self, ranges: FileRanges, offset: int, packed_size: int, size: int, codec: str | None) -> None:
        self._place, self._size, self._codec = (ranges, offset, packed_size), size, codec
        self._stream: Any = None
        self._start, self._data = 0, _NOTHING
        if max(size, packed_size) <= _WHOLE:
            self._data = np.frombuffer(pa.decompress(ranges.read(offset, packed_size), size, codec), np.uint8)

    def read(self, start: int, stop: int) -> Bytes:
        _check_range(start, stop, self._size)
        if start < self._start:
            self._stream, self._start, self._data = None, 0, _NOTHING
        if stop > (reached := self._start + len(self._data)):
            if self._stream is None:
                self._stream = pa.CompressedInputStream(_Packed(*self._place), self._codec)
            # What is held stays if these bytes begin well inside it, as those of strings that are out of order do.
            first = self._start if start < reached - _OVERLAP else start
            kept, data = self._data[first - self._start :], np.empty(stop - first, np.uint8)
            data[: len(kept)] = kept
            for at in range(reached, first, _STEP):
                self._fill(np.empty(min(_STEP, first - at), np.uint8))
            self._fill(data[len(kept) :])
            self._start, self._data = first, data
            # Only the end of a stream shows whether its checksum, if it has one, is right.
            if stop == self._size and self._stream.read(1):
                raise ValueError("a compressed buffer is longer than it says")
        return self._data[start - self._start : stop - self._start]

    def _fill(self, data: Bytes) -> None:
        if self._stream.readinto(data) < len(data):
            raise ValueError("a compressed buffer is shorter than it says")


class _Packed(Readable):
    """A range of the file for pyarrow, which asks for less at a time than is worth a request."""

    def __init__(self, ranges: FileRanges, offset: int, size: int) -> None:
        self._ranges, self._at, self._end, self._ready = ranges, offset, offset + size, _NOTHING

    def read(self, size: int = -1) -> bytes:
        if not len(self._ready):
            self._ready = self._ranges.read(self._at, min(_STEP, self._end - self._at))
            self._at += len(self._ready)
        data, self._ready = self._ready[:size], self._ready[size:]
        return data.tobytes()


def _check_range(start: int, stop: int, size: int) -> None:
    if not 0 <= start <= stop <= size:
        raise ValueError("a buffer is too short for its values")
