"""The file in the cache that lists a compressed file's seek points.

It holds a header, a compressed payload for each point, a row for each point and one for the end of the
file, and the number of rows. Each part has a checksum of its own, so a reader can bisect the rows on disk
and trust what it has read. Nothing is held in memory between reads, or shared between threads or forks.
"""

import hashlib
import io
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ..stored import StoredFile
from .input import DecoderStart
from .zstd_frames import zstd

_MAGIC = b"lightning-shards seek table 1\n"
_ROW = struct.Struct("<QQQII")
_COUNT = struct.Struct("<Q")
_CRC = 4
_STRIDE = _ROW.size + _CRC


class DamagedTableError(Exception):
    """The table fails a checksum, or is for another version of the file."""


class Point(NamedTuple):
    offset: int
    """In the decompressed bytes."""
    bit: int
    payload_at: int
    payload_size: int
    payload_crc: int


class SeekTable:
    """Reads a table. The last of its points is the end of the file."""

    def __init__(self, table: BinaryIO, file: StoredFile) -> None:
        self._table, self._header = table, _header(file)
        if table.read(len(self._header)) != self._header:
            raise DamagedTableError
        end = table.seek(0, io.SEEK_END) - _COUNT.size - _CRC
        (self._count,) = self._unpack(_COUNT, end)
        self._rows_at = end - self._count * _STRIDE

    def around(self, offset: int) -> tuple[Point, Point]:
        """The last point at or before this offset (the end of the file aside), and the one after it."""
        # The search reads unchecked. If damage leads it astray, it ends beside the damaged row, which is checked.
        number = bisect_right(range(self._count - 1), offset, lo=1, key=self._unchecked_offset)
        return self._point(number - 1), self._point(number)

    def offsets(self) -> list[int]:
        return [self._point(number).offset for number in range(self._count - 1)]

    def payload(self, point: Point) -> bytes:
        data = self._read(point.payload_at, point.payload_size)
        if zlib.crc32(data) != point.payload_crc:
            raise DamagedTableError
        return zstd.decompress(data) if data else b""

    def _point(self, number: int) -> Point:
        return Point(*self._unpack(_ROW, self._rows_at + number * _STRIDE))

    def _unchecked_offset(self, number: int) -> int:
        return int.from_bytes(self._read(self._rows_at + number * _STRIDE, 8), "little")

    def _unpack(self, layout: struct.Struct, at: int) -> tuple[int, ...]:
        data = self._read(at, layout.size + _CRC)
        if data != _sealed(data[: layout.size], at, self._header):
            raise DamagedTableError
        return layout.unpack_from(data)

    def _read(self, at: int, size: int) -> bytes:
        self._table.seek(at)
        return self._table.read(size)


class TableEncoder:
    """Makes the bytes of a table, piece by piece."""

    def __init__(self, file: StoredFile) -> None:
        self.header = _header(file)
        self._size = len(self.header)
        self._rows = bytearray()

    def add(self, offset: int, place: DecoderStart) -> bytes:
        payload = zstd.compress(place.state, 1) if place.state else b""
        self._rows += _ROW.pack(offset, place.bit, self._size, len(payload), zlib.crc32(payload))
        self._size += len(payload)
        return payload

    def ending(self) -> Iterator[bytes]:
        at = self._size
        for row in _ROW.iter_unpack(self._rows):
            yield _sealed(_ROW.pack(*row), at, self.header)
            at += _STRIDE
        yield _sealed(_COUNT.pack(len(self._rows) // _ROW.size), at, self.header)


def _header(file: StoredFile) -> bytes:
    identity = f"{file.name}\0{file.size}\0{file.version}".encode(errors="surrogateescape")
    return _MAGIC + hashlib.blake2b(identity, digest_size=16).digest()


def _sealed(data: bytes, at: int, header: bytes) -> bytes:
    """The data and a checksum that holds only at this position of this file's table."""
    return data + zlib.crc32(header + _COUNT.pack(at) + data).to_bytes(_CRC, "little")
