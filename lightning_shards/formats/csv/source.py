"""Tables of text with a header: CSV and TSV."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, OptionError
from ...plan.hashing import Ints
from ...sources.contract.files import Paths
from ...sources.contract.index_key import IndexKey
from ...sources.contract.indexing import Block
from ...sources.contract.source import decoder
from ...storage.datafile import DataFile
from ..text.encoding import not_decodable
from ..text.lines import LineSource, line_starts, newline_of, split_lines
from .dialect import Dialect, Span, dialect_of
from .header import CsvHeader, HeaderFinder, newline_in

_HEAD = 1 << 16


class _Schema(NamedTuple):
    """What `decode` needs to know of a row's file."""

    dialect: Dialect
    encoding: str
    names: list[str]
    width: int
    doubts_quotes: bool
    """Many TSV writers quote nothing, so there even a well-formed pair of quotes may be text."""


class Csv(LineSource):
    """A record is a dict of `str` by column name. Blank rows and rows of only delimiters are not records.

    Args:
        paths: A path, glob or folder, or a list of those.
        delimiter: The character between cells. By default each file's `sep=` line or header decides among
            comma, semicolon, tab and `|`.
        skip_lines: The number of lines above the header. By default a title is skipped where it is plainly
            one, and is an error where it may be.
        quoting: False makes every `"` a plain character. True honours all well-formed quoting. The default
            is as True, except where that would merge whole rows or cells of a tab-separated file.
        **options: `encoding`, and those of `FileSource`.
    """

    suffixes = (".csv", ".tsv")
    _index_key = IndexKey("lightning_shards.sources.csv", ("delimiter", "skip_lines", "quoting"))

    def __init__(
        self,
        paths: Paths,
        *,
        delimiter: str | None = None,
        skip_lines: int | None = None,
        quoting: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(paths, **options)
        if delimiter is not None and not _is_delimiter(delimiter):
            raise OptionError(f'delimiter={delimiter!r} must be one ASCII character, such as ";" or a tab.')
        if skip_lines is not None and (type(skip_lines) is not int or skip_lines < 0):
            raise OptionError(f"skip_lines={skip_lines!r} must be the number of lines above the header.")
        if quoting is not None and not isinstance(quoting, bool):
            raise OptionError(f"quoting={quoting!r} must be True, False or None. For csv.QUOTE_NONE, give False.")
        self.delimiter, self.skip_lines, self.quoting = delimiter, skip_lines, quoting

    def scan(self, file: DataFile) -> Iterator[Block]:
        offset = self._sniff(file)
        header, head = self._find_header(file, offset)
        if header is None:
            if self.skip_lines and head.strip():
                raise DataError(f"{file.name} has no header after its first {self.skip_lines} lines. Lower skip_lines.")
            return iter(())
        # The notes are part of the fingerprint, and `quoting` changes what the same bytes mean.
        file.notes.update(header._asdict(), quoting=self.quoting)
        return self._scan_lines(file, offset + header.end, head.count(newline_of(file), 0, header.end) + 1)

    @decoder(random=False)
    def decode(self, raw: Any) -> dict[str, str]:
        schema, row = raw
        try:
            text = row.decode(schema.encoding).rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise ValueError(not_decodable(error, type(self).__name__)) from None
        cells = schema.dialect.cells(text)
        if len(cells) != len(schema.names):
            cells = _fit(schema, text, cells)
        return dict(zip(schema.names, cells))  # noqa: B905 - the lengths are equal, and a keyword slows the call

    def _find_header(self, file: DataFile, offset: int) -> tuple[CsvHeader | None, bytes]:
        head = b""
        with self._open_text(file, offset, _HEAD) as stream:
            while True:
                wanted = max(_HEAD, min(len(head), self.max_record_bytes + 1 - len(head)))
                size = len(head)
                head += stream.read(wanted)
                final, full = len(head) < size + wanted, len(head) > self.max_record_bytes
                newline = newline_in(head if final else head.rstrip(b"\r"))
                lines = head if final else head[: head.rfind(newline) + 1]
                finder = HeaderFinder(file.name, lines, newline, file.notes["encoding"], self.quoting is not False)
                header = finder.find(self.delimiter, self.skip_lines)
                # A title shows only against the rows below it.
                if final or (header and (full or lines.count(newline, header.end) > 3)):
                    break
                if full:
                    raise self._too_large(file, f"line {lines.count(newline) + 1}")
        if newline == b"\r":
            file.notes["cr"] = True
        return header, head

    def _schema(self, file: DataFile) -> _Schema:
        notes = file.notes
        dialect = dialect_of(notes["delimiter"], self.quoting is not False, newline_of(file), notes["spaced"])
        doubts_quotes = self.quoting is None and dialect.delimiter == "\t" and notes["width"] > 1
        return _Schema(dialect, notes["encoding"], notes["names"], notes["width"], doubts_quotes)

    def _blank_bytes(self, file: DataFile) -> bytes:
        return self._schema(file).dialect.blank

    def _raw(self, file: DataFile, records: list[bytes]) -> Sequence[Any]:
        return list(zip(repeat(self._schema(file)), records))

    def _split(self, file: DataFile, data: bytes) -> list[bytes]:
        schema, newline = self._schema(file), newline_of(file)
        if not schema.dialect.quoting or b'"' not in data:
            return split_lines(data, newline)
        starts = line_starts(data, newline, final=True)
        firsts = self._regular_first_lines(schema, data, starts)
        if firsts is not None and firsts[-1] == len(starts) - 1:
            return [data[start:end] for start, end in pairwise(starts[firsts].tolist())]
        rows, at = [], 0
        for span, is_row in self._spans(schema, data, len(data)):
            if is_row:
                rows += split_lines(data[at : span.start], newline)
                rows.append(data[span.start : span.end])
                at = span.end
        return rows + split_lines(data[at:], newline)

    def _first_lines(self, file: DataFile, data: bytes, starts: Ints, line: int, final: bool) -> Ints:
        schema, stop = self._schema(file), int(starts[-1])
        firsts = self._regular_first_lines(schema, data, starts)
        if firsts is not None and (not final or firsts[-1] == len(starts) - 1):
            return firsts
        bounds = []
        for span, is_row in self._spans(schema, data, stop):
            start, end, closed = span
            if is_row and not (schema.doubts_quotes and _lines_are_rows(schema, data, span)):
                bounds += [start, end]
                continue
            place = f"line {line + np.searchsorted(starts, start)}"
            if is_row:
                raise DataError(
                    f"{file.name}, {place}: a quote here is closed on a later line, but each of these lines is "
                    "also a whole row. If quotes are plain text in this file, use Csv(..., quoting=False); if "
                    "they enclose cells, quoting=True."
                )
            if not closed and not final and len(data) - start <= self.max_record_bytes + 2:
                stop = start
                break
            too_long = (end if closed else len(data)) - start > self.max_record_bytes + 2
            if too_long and not _lines_are_rows(schema, data, span):
                error = self._too_large(file, place)
                raise DataError(f"{error} If the quote that opens here is plain text, use quoting=False.")
        inside = np.zeros(len(starts) + 1, np.int64)
        rows = np.searchsorted(starts, bounds)
        inside[rows[0::2] + 1] += 1
        inside[rows[1::2]] -= 1
        return np.flatnonzero((np.cumsum(inside[:-1]) == 0) & (starts <= stop))

    def _regular_first_lines(self, schema: _Schema, data: bytes, starts: Ints) -> Ints | None:
        """The lines that start outside quotes, or None if there is anything for `_spans` to weigh."""
        quotes = schema.dialect.regular_quotes(data, int(starts[-1]))
        if quotes is None:
            return None
        firsts = np.flatnonzero(np.searchsorted(quotes, starts) % 2 == 0)
        longest = np.diff(starts[firsts], append=len(data)).max()
        if len(firsts) < len(starts) and (schema.doubts_quotes or longest > self.max_record_bytes + 2):
            return None
        return firsts

    def _spans(self, schema: _Schema, data: bytes, stop: int) -> Iterator[tuple[Span, bool]]:
        """Each span, and whether it is one row. If not, its first line is a row and its quote a character.

        Being one row depends only on the span's own bytes, so a block read alone splits as it did in `scan`.
        """
        dialect, at = schema.dialect, 0
        while span := dialect.next_span(data, at, stop):
            is_row = span.closed and span.end - span.start <= self.max_record_bytes + 2
            if is_row and schema.doubts_quotes and _lines_are_rows(schema, data, span):
                text = data[span.start : span.end].rstrip(b"\r\n").decode("latin-1")
                is_row = len(dialect.cells(text)) == schema.width
            yield span, is_row
            at = span.end if is_row else dialect.line_end(data, span.start, stop)


def _is_delimiter(text: object) -> bool:
    return isinstance(text, str) and len(text) == 1 and text.isascii() and text not in '"\r\n'


def _lines_are_rows(schema: _Schema, data: bytes, span: Span) -> bool:
    """Whether each line of the span, its quotes aside, has as many cells as the header."""
    dialect, at = schema.dialect, span.start
    delimiter = dialect.delimiter.encode()
    while at < span.end:
        end = dialect.line_end(data, at, span.end)
        if data.count(delimiter, at, end) != schema.width - 1 and data[at:end].lstrip(dialect.blank):
            return False
        at = end
    return schema.width > 1


def _fit(schema: _Schema, text: str, cells: list[str]) -> list[str]:
    """The cells of the named columns, from a row that has another number of them."""
    named, delimiter = len(schema.names), schema.dialect.delimiter
    if schema.doubts_quotes and len(cells) < named and "\n" not in text and text.count(delimiter) == schema.width - 1:
        cells = text.split(delimiter)
    if not named <= len(cells) <= schema.width:
        cure = "Quote a cell that holds the delimiter" if len(cells) > named else "Add the missing cells"
        raise ValueError(
            f"the row has {len(cells)} {'cell' if len(cells) == 1 else 'cells'} where the header has {schema.width}: "
            f"{text[:80]!r}. {cure}, or if the file is misread, set delimiter=, skip_lines= or quoting= on Csv"
        )
    if extra := next((cell for cell in cells[named:] if cell.strip()), None):
        raise ValueError(
            f"the cell {extra[:80]!r} is in a column that has no name. Name it in the header, or if the header is "
            "further down, use Csv(..., skip_lines=...)"
        )
    return cells[:named]
