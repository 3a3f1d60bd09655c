"""A data file as a format sees it: decompressed bytes, from any offset."""

import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ..errors import DataError
from .compression.codecs import DECODER_ERRORS
from .compression.seeking import CompressedFile
from .index_cache import IndexCache
from .stored import StoredFile

_SKIP_AT_ONCE = 1 << 20


@dataclass
class DataFile:
    """One file of a `FileSource`."""

    stored: StoredFile
    codec: str | None
    cache: IndexCache
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON values that `scan` leaves for `read_blocks`, such as a header. They are cached with the index."""
    findings: dict[str, Any] = field(default_factory=dict, repr=False)
    """Like `notes`, for warnings only. They are in no fingerprint, and an index of the first release has none."""
    _compressed: CompressedFile | None = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._compressed = None if self.codec is None else CompressedFile(self.stored, self.codec, self.cache)

    @property
    def name(self) -> str:
        return self.stored.name

    @contextmanager
    def open(self, offset: int = 0, size: int | None = None) -> Iterator[BinaryIO]:
        """The decompressed bytes from `offset` on. `size` is a hint: about how many will be read.

        The stream can seek only if the file is not compressed.
        """
        with self._naming_faults(), (self._compressed or self.stored).open(offset, size) as stream:
            yield stream

    def seek_points(self) -> Sequence[int] | None:
        """The decompressed offsets that `open` reaches without reading what lies before. None means all.

        It raises if a compressed file is truncated or corrupt anywhere, also past what `scan` has read.
        """
        if self._compressed is None:
            return None
        with self._naming_faults():
            return self._compressed.seek_points()

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except DECODER_ERRORS as error:
            self.stored.check()
            cause = f"its {self.codec} data is truncated or corrupt" if self.codec else "it cannot be read"
            raise DataError(f"{self.name}: {cause} ({error}). Copy or download it again.") from error


@dataclass
class LoadedFile(DataFile):
    """A tiny file with no compression that is being scanned, and whose bytes have been read already.

    `open` still gives the real file, since a user's format may need its descriptor.
    """

    content: bytes = field(default=b"", repr=False, compare=False)


def open_bytes(file: DataFile, offset: int, size: int | None) -> AbstractContextManager[BinaryIO]:
    """`DataFile.open`, for a caller that only reads from the stream."""
    if not isinstance(file, LoadedFile):
        return file.open(offset, size)
    stream = io.BytesIO(file.content)
    stream.seek(offset)
    return stream


def skip(stream: BinaryIO, size: int) -> None:
    """Reads past some bytes in bounded memory."""
    while size > 0 and (data := stream.read(min(size, _SKIP_AT_ONCE))):
        size -= len(data)
