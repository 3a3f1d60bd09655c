"""Formats whose records end where lines do. Only LF ends a line, or CR in a file that has no LF at all."""

import io
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from ...plan.hashing import Ints
from ...sources.contract.index_key import IndexKey
from ...sources.contract.indexing import Block
from ...storage.datafile import DataFile
from .encoding import TextSource, not_decodable

WHITESPACE = b" \t\n\r\v\f"
_CHUNK = 1 << 20
_PIECE = 120 << 10


class LineSource(TextSource):
    _index_key = IndexKey("lightning_shards.sources.lines")

    def scan(self, file: DataFile) -> Iterator[Block]:
        offset = self._sniff(file)
        if self._ends_lines_with_cr(file, offset):
            file.notes["cr"] = True
        return self._scan_lines(file, offset)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        blank = self._blank_bytes(file)
        for block, data in zip(blocks, self._bytes_of(file, blocks), strict=True):
            records = self._split(file, data)
            if len(records) != block.records and blank:
                records = [record for record in records if record.lstrip(blank)]
            if len(records) != block.records:
                raise file.stored.changed()
            yield self._raw(file, records)

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        if blank := self._blank_bytes(file):
            (data,) = self._bytes_of(file, [block])
            pieces = self._split(file, data)
            place = [place for place, piece in enumerate(pieces) if piece.lstrip(blank)][row]
            row = data.count(newline_of(file), 0, sum(map(len, pieces[:place])))
        return f"line {block.line + row}"

    def _blank_bytes(self, file: DataFile) -> bytes:
        """A line made of only these bytes is not a record."""
        return b""

    def _split(self, file: DataFile, data: bytes) -> list[bytes]:
        """Cuts a block into its records and blank lines, each with its ending."""
        return split_lines(data, newline_of(file))

    def _first_lines(self, file: DataFile, data: bytes, starts: Ints, line: int, final: bool) -> Ints:
        """Which of the lines at `starts` begin a record, for `scan`. The last one given is left for later."""
        return np.arange(len(starts))

    def _raw(self, file: DataFile, records: list[bytes]) -> Sequence[Any]:
        """What `decode` gets for these records."""
        encoding = file.notes["encoding"]
        return records if encoding == "utf-8" else [_to_utf8(record, encoding) for record in records]

    def _text(self, raw: bytes | UnicodeDecodeError) -> str:
        try:
            if isinstance(raw, UnicodeDecodeError):
                raise raw
            return raw.decode()
        except UnicodeDecodeError as error:
            raise ValueError(not_decodable(error, type(self).__name__)) from None

    def _scan_lines(self, file: DataFile, offset: int, line: int = 1) -> Iterator[Block]:
        # A record of just the limit still has room for CRLF.
        limit = self.max_record_bytes + 2
        checksum, data, final = 0, b"", False
        with self._open_text(file, offset) as stream:
            while not final:
                # Doubling keeps a long record from being searched over and over.
                fresh = stream.read(max(_CHUNK, min(len(data), limit + 1 - len(data))))
                checksum, data, final = isal_zlib.crc32(fresh, checksum), data + fresh, not fresh
                del fresh
                if not data:
                    break
                starts = line_starts(data, newline_of(file), final)
                rows = self._first_lines(file, data, starts, line, final)
                starts, numbers = starts[rows], rows + line
                if len(data) > limit and len(too_long := np.flatnonzero(np.diff(starts, append=len(data)) > limit)):
                    raise self._too_large(file, f"line {numbers[too_long[0]]}")
                yield from self._cut(file, offset, starts, numbers, self._are_records(file, data, starts))
                used = int(starts[-1])
                offset, line, data = offset + used, int(numbers[-1]), data[used:]
        file.notes["checksum"] = checksum

    def _are_records(self, file: DataFile, data: bytes, starts: Ints) -> Ints:
        """1 for each record between two of the `starts`, and 0 for each blank line."""
        blank, array = self._blank_bytes(file), np.frombuffer(data, np.uint8)
        flags = np.ones(len(starts) - 1, np.int64)
        for row in _byte_mask(blank)[array[starts[:-1]]].nonzero()[0].tolist():
            flags[row] = bool(data[starts[row] : starts[row + 1]].lstrip(blank))
        return flags

    def _ends_lines_with_cr(self, file: DataFile, offset: int) -> bool:
        """True if there is a CR but no LF, as far as one record may reach."""
        seen, size = False, 0
        with self._open_text(file, offset) as stream:
            while size <= self.max_record_bytes and (data := stream.read(1 << 16)):
                if b"\n" in data:
                    return False
                seen, size = seen or b"\r" in data, size + len(data)
        return seen


def newline_of(file: DataFile) -> bytes:
    return b"\r" if "cr" in file.notes else b"\n"


def line_starts(data: bytes, newline: bytes, final: bool) -> Ints:
    """Where each whole line starts, and where the last one ends. With `final`, it needs no ending."""
    array = np.frombuffer(data, np.uint8)
    # In pieces, because a mask as large as the data would come from fresh pages each time.
    ends = [(array[at : at + _PIECE] == ord(newline)).nonzero()[0] + (at + 1) for at in range(0, len(data), _PIECE)]
    starts = np.concatenate([[0], *ends])
    return np.append(starts, len(data)) if final and starts[-1] < len(data) else starts


def split_lines(data: bytes, newline: bytes) -> list[bytes]:
    """Each line with its ending."""
    if newline == b"\n":
        # readlines finds the ends with memchr, which is several times faster than bytes.split.
        return io.BytesIO(data).readlines()
    *lines, last = data.split(newline)
    return [line + b"\n" for line in lines] + ([last] if last else [])


@cache
def _byte_mask(chosen: bytes) -> NDArray[np.bool_]:
    return np.isin(np.arange(256), list(chosen))


def _to_utf8(line: bytes, encoding: str) -> bytes | UnicodeDecodeError:
    try:
        return line.decode(encoding).encode()
    except UnicodeDecodeError as error:
        return error
