"""A member of a zip as a `StoredFile`. Like the others it holds nothing open, so it can be pickled and forked."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO, cast

from isal import isal_zlib

from ...base.cancelling import stop_if_unwanted
from ...base.errors import DataError
from ..compression.codecs import DECODER_ERRORS
from ..compression.seeking import CompressedFile
from ..index_cache import IndexCache
from ..stored import StoredFile
from .directory import ZipEntry
from .streams import Framed, Reopening

READ_WHOLE = 64 << 10
"""A member up to this size is unpacked and checked whenever it is opened."""

_LOCAL_HEADER = struct.Struct("<26xHH")
HEADER_START = _LOCAL_HEADER.size
"""So many bytes of a member's header tell its length."""

# A header's length is known only once it is read. With so much room, one request mostly has the data too.
_HEADER_ROOM = 512
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
_CHUNK = 1 << 20


class CorruptMemberError(DataError):
    """The other members may be sound."""


def header_length(start: bytes) -> int | None:
    """How far a member's data lies from the start of its header. None if these bytes start no header."""
    if len(start) < HEADER_START or not start.startswith(b"PK\3\4"):
        return None
    name, extra = _LOCAL_HEADER.unpack(start)
    return HEADER_START + int(name + extra)


@dataclass(frozen=True)
class Archive:
    """What the members of one zip share."""

    file: StoredFile
    seek_tables: IndexCache
    _data_at: dict[int, int] = field(default_factory=dict)
    """For the large members that were opened, by where their headers are."""

    @contextmanager
    def packed(self, member: "_InZip", offset: int, size: int | None) -> Iterator[BinaryIO]:
        """The zip from this offset in a member's packed bytes on."""
        entry = member.entry
        size = None if size is None else max(min(size, entry.packed_size - offset), 0)
        if (start := self._data_at.get(entry.header_at)) is None:
            with self.file.open(entry.header_at, _HEADER_ROOM + (0 if offset else size or 0)) as stream:
                if (length := header_length(stream.read(HEADER_START))) is None:
                    raise member.corrupt("its header is missing")
                start = entry.header_at + length
                if entry.size > READ_WHOLE:
                    self._data_at[entry.header_at] = start
                if not offset:
                    stream.seek(start)
                    yield stream
                    return
        with self.file.open(start + offset, size) as stream:
            yield stream


@dataclass(frozen=True)
class _InZip(StoredFile):
    archive: Archive = field(repr=False, compare=False)
    entry: ZipEntry = field(repr=False, compare=False)

    @property
    def concurrency(self) -> int:  # type: ignore[override]
        return self.archive.file.concurrency

    def check(self) -> None:
        self.archive.file.check()

    def corrupt(self, cause: object) -> DataError:
        # A zip that has changed explains it better.
        self.check()
        return CorruptMemberError(f"{self.name}: this member is corrupt ({cause}). Copy or download the zip again.")


@dataclass(frozen=True)
class ZipMember(_InZip):
    """It gives the member's content, and can seek in it."""

    def open(self, offset: int = 0, size: int | None = None) -> BinaryIO:
        if self._is_small:
            whole = io.BytesIO(self.content())
            whole.seek(offset)
            return whole
        return cast(BinaryIO, io.BufferedReader(Reopening(self._open_at, self.size, offset, size)))

    def content(self) -> bytes:
        """All of it, checked."""
        with self.archive.packed(self, 0, self.entry.packed_size) as stream:
            data = stream.read(self.entry.packed_size)
        if self.entry.deflated:
            with self._naming_faults():
                data = isal_zlib.decompressobj(-15).decompress(data, self.size + 1)
        if len(data) != self.size or isal_zlib.crc32(data) != self.entry.crc:
            raise self.corrupt("it fails its checksum")
        return data

    def verify(self) -> None:
        if self._is_small:
            return
        if self.entry.deflated:
            with self._naming_faults():
                self._inflated().seek_points()
            return
        crc = 0
        with self.open(0, self.size) as stream:
            while data := stream.read(_CHUNK):
                stop_if_unwanted()
                crc = isal_zlib.crc32(data, crc)
        if crc != self.entry.crc:
            raise self.corrupt("it fails its checksum")

    def as_gzip(self) -> "GzipMember":
        size = len(_GZIP_HEADER) + self.entry.packed_size + 8
        return GzipMember(self.name, size, self.version, self.archive, self.entry, origin=self.origin)

    @property
    def _is_small(self) -> bool:
        return max(self.size, self.entry.packed_size) <= READ_WHOLE

    @contextmanager
    def _open_at(self, offset: int, size: int | None) -> Iterator[BinaryIO]:
        opened = self._inflated().open(offset, size) if self.entry.deflated else self.archive.packed(self, offset, size)
        with self._naming_faults(), opened as stream:
            yield stream

    def _inflated(self) -> CompressedFile:
        return CompressedFile(self.as_gzip(), "gzip", self.archive.seek_tables)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except DECODER_ERRORS as error:
            raise self.corrupt(error) from error


@dataclass(frozen=True)
class GzipMember(_InZip):
    """A deflated member between the header and the trailer that make it a gzip file, which has seek points."""

    def open(self, offset: int = 0, size: int | None = None) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(Reopening(self._open_at, self.size, offset, size)))

    @contextmanager
    def _open_at(self, offset: int, size: int | None) -> Iterator[BinaryIO]:
        entry, within = self.entry, max(offset - len(_GZIP_HEADER), 0)
        trailer = struct.pack("<II", entry.crc, entry.size & 0xFFFFFFFF)[max(within - entry.packed_size, 0) :]
        with self.archive.packed(self, within, size) as stream:
            yield cast(BinaryIO, Framed(_GZIP_HEADER[offset:], stream, entry.packed_size - within, trailer))
