"""The entry in the cache that lists a compressed file's seek points.

It holds a compressed payload for each point, a row for each point and one for the end of the file, and the number of
rows. A reader bisects the rows on disk, so nothing is held in memory between reads, or shared between threads or forks.
"""

import struct
from bisect import bisect_right
from typing import NamedTuple

from ...cache import EntryReader
from .input import DecoderStart
from .zstd_frames import zstd

_ROW = struct.Struct("<QQQI")
_COUNT = struct.Struct("<Q")


class Point(NamedTuple):
    offset: int
    """In the decompressed bytes."""
    bit: int
    payload_at: int
    payload_size: int


class SeekTable:
    """Reads a table. The last of its points is the end of the file."""

    def __init__(self, entry: EntryReader) -> None:
        self._entry = entry
        end = entry.size - _COUNT.size
        (self._count,) = _COUNT.unpack(entry.read(end, _COUNT.size))
        self._rows_at = end - self._count * _ROW.size

    def around(self, offset: int) -> tuple[Point, Point]:
        """The last point at or before this offset (the end of the file aside), and the one after it."""
        number = bisect_right(range(self._count - 1), offset, lo=1, key=lambda number: self._point(number).offset)
        return self._point(number - 1), self._point(number)

    def offsets(self) -> list[int]:
        return [self._point(number).offset for number in range(self._count - 1)]

    def payload(self, point: Point) -> bytes:
        data = self._entry.read(point.payload_at, point.payload_size)
        return zstd.decompress(data) if data else b""

    def _point(self, number: int) -> Point:
        return Point(*_ROW.unpack(self._entry.read(self._rows_at + number * _ROW.size, _ROW.size)))


class TableEncoder:
    """Makes the bytes of a table, piece by piece."""

    def __init__(self) -> None:
        self._size = 0
        self._rows = bytearray()

    def add(self, offset: int, place: DecoderStart) -> bytes:
        payload = zstd.compress(place.state, 1) if place.state else b""
        self._rows += _ROW.pack(offset, place.bit, self._size, len(payload))
        self._size += len(payload)
        return payload

    def ending(self) -> bytes:
        return bytes(self._rows) + _COUNT.pack(len(self._rows) // _ROW.size)
