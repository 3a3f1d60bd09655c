"""What all text formats share: byte order marks and encodings."""

import codecs
import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, BinaryIO, cast

import numpy as np

from ...base.errors import DataError, OptionError
from ...contract import Block, FileSource, Paths
from ...plan import Ints
from ...storage.datafile import DataFile, open_bytes, skip
from ...storage.stored import Readable

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class TextSource(FileSource):
    """A format that is text. Its subclasses see bytes in which ASCII characters stand for themselves.

    Args:
        paths: A path, glob or folder, or a list of those.
        encoding: The encoding of files that have no byte order mark.
        **options: Those of `FileSource`.
    """

    def __init__(self, paths: Paths, *, encoding: str = "utf-8", **options: Any) -> None:
        super().__init__(paths, **options)
        try:
            # Unlike codecs.lookup, this also refuses codecs that are not for text, such as "hex".
            "".encode(encoding)
            self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except (LookupError, TypeError):
            raise OptionError(f'encoding={encoding!r} is unknown. Examples: "utf-8", "cp1252".') from None

    def _sniff(self, file: DataFile) -> int:
        """Notes the file's encoding, and returns the offset at which its text starts. `scan` calls it first.

        `notes["encoding"]` is that of the bytes which `_open_text` gives. An encoding that cannot be cut
        at ASCII bytes is recoded to UTF-8 on the way, and then no block can be reached by seeking.
        """
        with open_bytes(file, 0, 4096) as stream:
            head = stream.read(4096)
        _refuse_archive(file.name, head)
        if head.startswith(codecs.BOM_UTF8):
            file.notes["encoding"] = "utf-8"
            return len(codecs.BOM_UTF8)
        encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), self.encoding)
        if not _can_be_cut(encoding):
            file.notes.update(encoding="utf-8", recode=encoding)
        elif head.count(0) > len(head) // 4:
            raise DataError(
                f"{file.name}, line 1: it is full of zero bytes, so it is not {encoding} text. If it is UTF-16 "
                f'without a byte order mark, use {type(self).__name__}(..., encoding="utf-16-le").'
            )
        else:
            file.notes["encoding"] = encoding
        return 0

    def _open_text(self, file: DataFile, offset: int, size: int | None = None) -> AbstractContextManager[BinaryIO]:
        return self._open_recoded(file, offset) if "recode" in file.notes else open_bytes(file, offset, size)

    @contextmanager
    def _open_recoded(self, file: DataFile, offset: int) -> Iterator[BinaryIO]:
        with file.open() as stream:
            recoded = cast(BinaryIO, io.BufferedReader(_Recoder(stream, file, type(self).__name__)))
            skip(recoded, offset)
            yield recoded

    def _cut(self, file: DataFile, offset: int, starts: Ints, lines: Ints, counts: Ints) -> Iterator[Block]:
        """Groups the pieces between `starts`, which begin on `lines` and hold `counts` records, into blocks."""
        size = int(starts[-1] - starts[0])
        width = self._block_width(file, size)
        if width == size and len(starts) > 1 and starts[-2] < starts[-1]:
            # The same as below. For a tiny file, those calls cost more than the rest of its scan.
            yield Block(int(counts.sum()), offset + int(starts[0]), size, int(lines[0]), "recode" in file.notes)
            return
        firsts = np.flatnonzero(np.diff((starts[:-1] - starts[0]) // max(width, 1), prepend=-1))
        bounds = pairwise(np.append(starts[firsts], starts[-1]).tolist())
        records = np.add.reduceat(counts, firsts).tolist()
        for (begin, end), count, line in zip(bounds, records, lines[firsts].tolist(), strict=True):
            yield Block(count, offset + begin, end - begin, line, joined="recode" in file.notes)

    def _block_width(self, file: DataFile, size: int) -> int:
        """In `size` bytes, a block starts at the first record from each multiple of this on."""
        return -(-size // max(round(size / self._block_bytes(file)), 1))

    def _bytes_of(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[bytes]:
        """The bytes of each of these consecutive blocks."""
        at = blocks[0].offset
        with self._open_text(file, at, blocks[-1].offset + blocks[-1].size - at) as stream:
            for block in blocks:
                skip(stream, block.offset - at)
                yield stream.read(block.size)
                at = block.offset + block.size


def _refuse_archive(name: str, head: bytes) -> None:
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        raise DataError(
            f"{name} is a zip archive, not text. If it holds data files, unpack it, or give it a name that ends in "
            ".zip. If it is a spreadsheet, save it as CSV."
        )
    if head.startswith((b"ustar\x0000", b"ustar  \0"), 257):
        raise DataError(
            f"{name} is a tar archive, not text. Unpack it, or if each of its files is a sample, use Tar(path)."
        )


def not_decodable(error: UnicodeDecodeError, source: str) -> str:
    """The cause and the cure for bytes in another encoding."""
    return (
        f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}. Name the file's encoding, "
        f'as in {source}(..., encoding="cp1252")'
    )


@cache
def _can_be_cut(encoding: str) -> bool:
    """Whether a byte below 128 is always that ASCII character: true of UTF-8 and of one-byte encodings."""
    if encoding == "utf-8":
        return True
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    try:
        letters = [decoder.decode(bytes([byte])) for byte in range(256)]
    except UnicodeError:
        return False
    return all(letters) and letters[:128] == list(map(chr, range(128)))


class _Recoder(Readable):
    def __init__(self, stream: BinaryIO, file: DataFile, source: str) -> None:
        self._stream, self._name, self._source = stream, file.name, source
        self._encoding = file.notes["recode"]
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        self._ready = memoryview(b"")
        self._line = 1

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            data = self._stream.read(1 << 18)
            try:
                text = self._decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line = self._line + error.object[: error.start].decode(error.encoding, "replace").count("\n")
                raise DataError(f"{self._name}, line {line}: {not_decodable(error, self._source)}.") from None
            except UnicodeError as error:
                raise DataError(f'{self._name}: {error}. Name the byte order, as in "utf-16-le".') from None
            self._line += text.count("\n")
            self._ready = memoryview(text.encode())
            if not data:
                break
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size
