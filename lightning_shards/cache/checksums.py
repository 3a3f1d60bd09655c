"""The form of an entry on disk, in which any part can be read and checked without the rest.

The content comes first, as it is. Then follow a CRC-32 for each page of it, its size, and a seal. The seal is a hash of
the size and of what the entry stands for, so an entry that is cut, or is for other data, is refused when it is opened.
"""

import hashlib
import os
from typing import BinaryIO

from isal import isal_zlib

_PAGE = 16 << 10
_CRC, _SIZE, _SEAL = 4, 8, 16


class DamagedEntryError(OSError):
    """The entry is cut, fails a checksum, or stands for other data."""


class Checksums:
    """Follows the content as it is written, and gives the bytes that end the entry."""

    def __init__(self, identity: bytes) -> None:
        self._identity = identity
        self._of_full_pages, self._crc = bytearray(), 0
        self.size = 0

    def add(self, data: bytes) -> None:
        rest = memoryview(data)
        while piece := rest[: _PAGE - self.size % _PAGE]:
            self._crc = isal_zlib.crc32(piece, self._crc)
            self.size += len(piece)
            rest = rest[len(piece) :]
            if self.size % _PAGE == 0:
                self._of_full_pages += self._crc.to_bytes(_CRC, "little")
                self._crc = 0

    def ending(self) -> bytes:
        of_last_page = self._crc.to_bytes(_CRC, "little") if self.size % _PAGE else b""
        return bytes(self._of_full_pages) + of_last_page + _footer(self._identity, self.size)


class EntryReader:
    """An open entry. It gives only bytes that have passed their checksums. Use it from one thread at a time."""

    def __init__(self, path: str, identity: bytes) -> None:
        self.path = path
        self._file: BinaryIO = open(path, "rb", buffering=0)  # noqa: SIM115 - see close()
        try:
            length = self._file.seek(0, os.SEEK_END)
            footer = self._unchecked(max(length - _SIZE - _SEAL, 0), _SIZE + _SEAL)
            self.size = int.from_bytes(footer[:_SIZE], "little")
            if footer != _footer(identity, self.size) or length != size_on_disk(self.size):
                raise DamagedEntryError
        except BaseException:
            self._file.close()
            raise
        # The pages of the last read, since the next one often starts in them.
        self._held_at, self._held = 0, b""

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only at the end of the content. Raises `DamagedEntryError`."""
        end = min(offset + size, self.size)
        if end <= offset:
            return b""
        if offset < self._held_at or end > self._held_at + len(self._held):
            first = offset // _PAGE
            self._held_at, self._held = first * _PAGE, self._pages(first, _pages_in(end))
        return self._held[offset - self._held_at : end - self._held_at]

    def close(self) -> None:
        self._file.close()

    def _pages(self, first: int, stop: int) -> bytes:
        size = min(stop * _PAGE, self.size) - first * _PAGE
        data = self._unchecked(first * _PAGE, size)
        view = memoryview(data)
        found = [isal_zlib.crc32(view[at : at + _PAGE]).to_bytes(_CRC, "little") for at in range(0, size, _PAGE)]
        if b"".join(found) != self._unchecked(self.size + first * _CRC, len(found) * _CRC):
            raise DamagedEntryError
        return data

    def _unchecked(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        data = self._file.read(size)
        # One call gives at most 2 GB.
        while len(data) < size and (more := self._file.read(size - len(data))):
            data += more
        return data


def size_on_disk(size: int) -> int:
    """Of an entry with so much content."""
    return size + _pages_in(size) * _CRC + _SIZE + _SEAL


def _pages_in(size: int) -> int:
    return -(-size // _PAGE)


def _footer(identity: bytes, size: int) -> bytes:
    stated = size.to_bytes(_SIZE, "little")
    return stated + hashlib.blake2b(stated + identity, digest_size=_SEAL).digest()
