"""Formats whose records end where lines do. Only LF ends a line, or CR in a file that has no LF at all."""

import io
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
from isal import isal_zlib

from ...contract import Block
from ...finding import Partitions, partitions_among
from ...plan import Ints
from ...storage.datafile import DataFile, skip
from ...storage.stored import StoredFile
from .blanks import are_filled, count_filled_lines, count_lines, is_mostly_blank, split_at_gaps, without_long_gaps
from .encoding import TextSource, not_decodable

_CHUNK = 1 << 20
_PIECE = 120 << 10
# In a compressed file, a block may span any amount of blank lines between its records.
_MAY_BE_SPARSE = 4 << 20

ChunkBlocks = Generator[Block, None, tuple[int, int]]
"""Yields the blocks of the whole records in some bytes. It returns how many bytes these took, and the next line."""


class LineSource(TextSource):
    scan_version = 1
    _folder_values: Partitions | None = None

    def scan(self, file: DataFile) -> Iterator[Block]:
        offset = self._sniff(file)
        if self._ends_lines_with_cr(file, offset):
            file.notes["cr"] = True
        return self._scan_lines(file, offset)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        blank = self._blank_bytes(file)
        for block, parts in zip(blocks, self._parts_of(file, blocks), strict=True):
            records = self._split(file, parts[0][1])
            for _, data in parts[1:]:
                records += self._split(file, data)
            if len(records) != block.records and blank:
                records = [record for record in records if record.lstrip(blank)]
            if len(records) != block.records:
                raise file.stored.changed()
            yield self._raw(file, records)

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        if not (blank := self._blank_bytes(file)):
            return f"line {block.line + row}"
        (parts,) = self._parts_of(file, [block])
        for line, data in parts:
            pieces = self._split(file, data)
            places = [place for place, piece in enumerate(pieces) if piece.lstrip(blank)]
            if row < len(places):
                return f"line {line + data.count(newline_of(file), 0, sum(map(len, pieces[: places[row]])))}"
            row -= len(places)
        raise file.stored.changed()

    def _after_listing(self, files: list[StoredFile]) -> list[StoredFile]:
        self._folder_values = partitions_among(files) if self._notes_columns else None
        return files

    def _blank_bytes(self, file: DataFile) -> bytes:
        """A line made of only these bytes is not a record."""
        return b""

    def _skips_gaps(self, file: DataFile) -> bool:
        """Whether a line of whitespace is neither a record nor part of one."""
        return False

    def _parts_of(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[list[tuple[int, bytes]]]:
        """Each block's bytes with their first line: in one part, or in several around long runs of blank lines."""
        if not self._skips_gaps(file) or max(block.size for block in blocks) < _MAY_BE_SPARSE:
            yield from ([(block.line, data)] for block, data in zip(blocks, self._bytes_of(file, blocks), strict=True))
            return
        at = blocks[0].offset
        with self._open_text(file, at, blocks[-1].offset + blocks[-1].size - at) as stream:
            for block in blocks:
                skip(stream, block.offset - at)
                yield list(without_long_gaps(stream, block, newline_of(file)))
                at = block.offset + block.size

    def _split(self, file: DataFile, data: bytes) -> list[bytes]:
        """Cuts a block into its records and blank lines, each with its ending."""
        newline = newline_of(file)
        if not (self._skips_gaps(file) and is_mostly_blank(data)):
            return split_lines(data, newline)
        runs = split_at_gaps(data, newline)
        return [piece for run in runs for piece in ([run] if run.isspace() else split_lines(run, newline))]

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

    @property
    def _longest_line(self) -> int:
        """A record of just the limit still has room for CRLF."""
        return self.max_record_bytes + 2

    def _scan_lines(self, file: DataFile, offset: int, line: int = 1) -> Iterator[Block]:
        checksum, data, final = 0, b"", False
        with self._open_text(file, offset) as stream:
            while not final:
                # Doubling keeps a long record from being searched over and over.
                fresh = stream.read(max(_CHUNK, min(len(data), self._longest_line + 1 - len(data))))
                checksum, data, final = isal_zlib.crc32(fresh, checksum), data + fresh, not fresh
                del fresh
                if data:
                    used, line = yield from self._cut_chunk(file, offset, data, line, final)
                    offset, data = offset + used, data[used:]
        file.notes["checksum"] = checksum

    def _cut_chunk(self, file: DataFile, offset: int, data: bytes, line: int, final: bool) -> ChunkBlocks:
        """`data` starts with a record, at `offset` and on `line`. `final` says that the file ends with it."""
        limit, newline = self._longest_line, newline_of(file)
        if len(data) <= limit and self._skips_gaps(file) and is_mostly_blank(data):
            used = len(data) if final else data.rfind(newline) + 1
            yield from self._cut_sparse(file, offset, data[:used], line)
            return used, line + count_lines(data, newline)
        starts = line_starts(data, newline, final)
        numbers = np.arange(line, line + len(starts))
        if len(data) > limit and len(too_long := np.flatnonzero(np.diff(starts, append=len(data)) > limit)):
            raise self._too_large(file, f"line {numbers[too_long[0]]}")
        yield from self._cut(file, offset, starts, numbers, self._are_records(file, data, starts))
        return int(starts[-1]), int(numbers[-1])

    def _cut_sparse(self, file: DataFile, offset: int, data: bytes, line: int) -> Iterator[Block]:
        """The blocks that `_cut` makes of these lines, with no work for each line."""
        if data.isspace():
            yield Block(0, offset, len(data))
            return
        newline, width, start = newline_of(file), self._block_width(file, len(data)), 0
        while start < len(data):
            end = data.find(newline, start - start % width + width - 1) + 1 or len(data)
            piece = data[start:end]
            yield Block(count_filled_lines(piece, newline), offset + start, len(piece), line, "recode" in file.notes)
            start, line = end, line + count_lines(piece, newline)

    def _are_records(self, file: DataFile, data: bytes, starts: Ints) -> Ints:
        """1 for each record between two of the `starts`, and 0 for each blank line."""
        return are_filled(data, starts, self._blank_bytes(file)).astype(np.int64)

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


def _to_utf8(line: bytes, encoding: str) -> bytes | UnicodeDecodeError:
    try:
        return line.decode(encoding).encode()
    except UnicodeDecodeError as error:
        return error
