"""A file's bytes as they lie on a disk, at the version that was listed."""

import io
import os
from dataclasses import dataclass, field
from typing import BinaryIO, ClassVar, NamedTuple

from ..base.errors import DataError


class LeftOut(NamedTuple):
    """Files of a folder that are not read, for one reason."""

    reason: str
    files: int
    names: tuple[str, ...]
    """Of the first few."""


class Origin(NamedTuple):
    """The folder, glob or zip in which some files were found. It holds no secret."""

    written: str
    root: str
    """The start of the files' names that the user wrote out, with its last slash."""
    suffixes: frozenset[str]
    """The `format_suffix` of each file that was taken, so that a long listing need not be gone through again."""
    left_out: tuple[LeftOut, ...] = ()
    unknown: tuple[str, ...] = ()
    """Files that were left out, and are no known side files. It depends on the source which of them are errors."""
    only_zips: bool = False
    """True if the files are zips that nobody asked for, taken because no other data is there."""
    media: int = 0
    """How many images, sounds and videos were left out."""
    media_folders: frozenset[str] = frozenset()
    """Those that they lie in, as the start of a file's name."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    """The absolute path or the URL. It is shown in errors and kept in indexes, so it holds no secret."""
    size: int
    version: str
    """Differs whenever the content may differ."""
    origin: Origin | None = field(default=None, kw_only=True, repr=False, compare=False)
    """None if the user named this very file."""
    touched: int = field(default=0, kw_only=True, repr=False, compare=False)
    """On a disk, when its content or its status last changed. Unlike the version, a copy cannot keep it."""
    inode: int = field(default=0, kw_only=True, repr=False, compare=False)

    concurrency: ClassVar[int] = 1
    """How many reads are worth having in flight at once."""

    @classmethod
    def local(cls, path: str, stat: os.stat_result, origin: Origin | None = None) -> "StoredFile":
        return cls(
            path, stat.st_size, str(stat.st_mtime_ns), origin=origin, touched=stat.st_ctime_ns, inode=stat.st_ino
        )

    def open(self, offset: int = 0, size: int | None = None) -> BinaryIO:
        """A seekable file, placed at `offset`. `size` is a hint: about how much will be read from there."""
        try:
            file = open(self.name, "rb")  # noqa: SIM115 - the caller closes it
        except OSError as error:
            raise DataError(f"{self.name} cannot be opened: {error.strerror}.") from error
        file.seek(offset)
        return file

    def check(self) -> None:
        """Raises if the file is no longer the listed one. Called after a read, so that it vouches for it."""
        try:
            stat = os.stat(self.name)
        except OSError as error:
            raise DataError(f"{self.name} cannot be read any more: {error.strerror}.") from error
        if (stat.st_size, str(stat.st_mtime_ns)) != (self.size, self.version):
            raise self.changed()

    def verify(self) -> None:
        """Raises if the bytes fail a checksum that is kept with them. Called once, when the file is indexed."""

    def changed(self) -> DataError:
        return DataError(
            f"{self.name} has changed since this run indexed it. Leave the data alone while a run reads it; "
            "a new run indexes the file again."
        )


class Readable(io.RawIOBase):
    def readable(self) -> bool:
        return True


class Seekable(Readable):
    """A subclass reads from `_at` on, and advances it."""

    def __init__(self, size: int, offset: int = 0) -> None:
        self._size, self._at = size, offset

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError(f"cannot seek to byte {at}")
        self._at = at
        return at
