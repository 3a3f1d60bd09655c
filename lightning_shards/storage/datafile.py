"""A data file as a format sees it: decompressed bytes, from any offset."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ..base.errors import DataError
from .compression.codecs import DECODER_ERRORS
from .compression.seeking import CompressedFile
from .index_cache import IndexCache
from .stored import StoredFile

_SKIP_AT_ONCE = 1 << 20
# What Python says of a seek in a stream that has none, and what h5py makes of that.
_CANNOT_SEEK = re.compile(r"File or stream is not seekable\.?|seek( of closed file)?")


@dataclass
class DataFile:
    """One file, as the `scan` and `read_blocks` of a `FileSource` get it. You never construct one yourself.

    Read it with `open`, and not by its `name`, so that your format also works on compressed files, zips and URLs.

    Args:
        stored: For this package's own use: the file as it is stored.
        codec: The file's compression, such as "gzip", or None.
        cache: For this package's own use: where the file's index is cached.
        notes: A dict in which `scan` can leave JSON values for `read_blocks`, such as a header. It is cached too.
        findings: For this package's own use: like `notes`, but not compared on a resume.

    Example:
        >>> import gzip
        >>> class Shown(TextLines):
        ...     def scan(self, file):
        ...         with file.open(offset=6) as stream:
        ...             print(Path(file.name).name, file.codec, stream.read())
        ...         return super().scan(file)
        >>> _ = Path("words.txt.gz").write_bytes(gzip.compress(b"hello world"))
        >>> _ = ShardedDataModule(Shown("words.txt.gz")).plan()
        words.txt.gz gzip b'world'
    """

    stored: StoredFile
    codec: str | None
    cache: IndexCache
    notes: dict[str, Any] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict, repr=False)
    fit: Any = field(default=None, init=False, repr=False, compare=False)
    """For this package's own use: how its columns are made to agree with those of the other files."""
    _compressed: CompressedFile | None = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._compressed = None if self.codec is None else CompressedFile(self.stored, self.codec, self.cache)

    @property
    def name(self) -> str:
        """The file's path or URL, for messages. A URL's credentials are left out."""
        return self.stored.name

    @contextmanager
    def open(self, offset: int = 0, size: int | None = None) -> Iterator[BinaryIO]:
        """Opens a stream of the decompressed bytes, for use in a `with` statement.

        The stream can seek only if the file is not compressed. Use it from one thread at a time.

        Args:
            offset: The byte to start at, counted after decompression.
            size: About how many bytes you will read. It is a hint for fetching, and not a limit.
        """
        with self._naming_faults(), (self._compressed or self.stored).open(offset, size) as stream:
            yield stream

    def seek_points(self) -> Sequence[int] | None:
        """Returns the offsets at which `open` can start without decompressing what lies before. None means any offset.

        It raises if a compressed file is truncated or corrupt anywhere, even beyond what `scan` has read.
        """
        if self._compressed is None:
            return None
        with self._naming_faults():
            return self._compressed.seek_points()

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.codec and _CANNOT_SEEK.fullmatch(str(error)):
                raise DataError(
                    f"{self.name} is compressed with {self.codec}, so it can be read only front to back, and its "
                    "format seeks in it. Pass unpack=True to the source, or decompress the file."
                ) from error
            if not isinstance(error, DECODER_ERRORS):
                raise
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
