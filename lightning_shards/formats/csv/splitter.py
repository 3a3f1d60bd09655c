"""Finds the rows in a file's bytes, the same way while indexing and while reading a block."""

import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...base.errors import DataError
from ...plan import Ints
from ..text.lines import line_starts, split_lines
from .dialect import Span
from .schema import Schema

LARGE = 4 << 20
"""For more bytes than this, no array has an entry for each line or quote: it could take eight times the bytes."""


@dataclass
class RowSplitter:
    """While indexing, `data` starts with a row on line `line`, and `final` says that the file ends with it."""

    name: str
    schema: Schema
    limit: int
    """Of a row with its ending."""
    too_large: Callable[[str], DataError]

    def split(self, data: bytes) -> list[bytes]:
        """Cuts a block into its rows and blank lines, each with its ending."""
        newline = self.schema.dialect.newline
        if self.schema.dialect.is_plain(data):
            return split_lines(data, newline)
        if len(data) <= LARGE:
            starts = line_starts(data, newline, final=True)
            firsts = self._regular_first_lines(data, starts)
            if firsts is not None and firsts[-1] == len(starts) - 1:
                return [data[start:end] for start, end in pairwise(starts[firsts].tolist())]
        rows, at = [], 0
        for span, is_row in self._spans(data, len(data)):
            if is_row:
                rows += split_lines(data[at : span.start], newline)
                rows.append(data[span.start : span.end])
                at = span.end
        return rows + split_lines(data[at:], newline)

    def rows(self, data: bytes, line: int, final: bool) -> tuple[Ints, Ints]:
        """Where each whole row starts and the last one ends, and the numbers of those lines."""
        starts = line_starts(data, self.schema.dialect.newline, final)
        firsts = self._regular_first_lines(data, starts)
        if firsts is None or (final and firsts[-1] < len(starts) - 1):
            spans, stop = self._rows_of_several_lines(data, int(starts[-1]), line, final)
            firsts = np.flatnonzero((_to_row_starts(starts, spans) == starts) & (starts <= stop))
        starts, lines = starts[firsts], firsts + line
        if len(data) > self.limit and len(too_long := np.flatnonzero(np.diff(starts, append=len(data)) > self.limit)):
            raise self.too_large(f"line {lines[too_long[0]]}")
        return starts, lines

    def rows_by_block(self, data: bytes, line: int, final: bool, block_bytes: int) -> Iterator[tuple[Ints, int]]:
        """For large data: the starts that `rows` gives, for each block that `_cut` would make, and its first line."""
        dialect = self.schema.dialect
        stop = len(data) if final else data.rfind(dialect.newline) + 1
        spans, stop = self._rows_of_several_lines(data, stop, line, final)
        if len(data) - stop > self.limit:
            raise self.too_large(self._place(data, line, stop))
        width, begin, first_line = -(-stop // max(round(stop / block_bytes), 1)), 0, line
        while begin < stop:
            last = min((begin // width + 1) * width, stop) - 1
            starts = line_starts(data[begin:last], dialect.newline, final=False) + begin
            starts = _to_row_starts(np.append(starts, dialect.line_end(data, last, stop)), spans)
            starts = starts[np.diff(starts, prepend=-1) > 0]
            if len(too_long := np.flatnonzero(np.diff(starts) > self.limit)):
                raise self.too_large(self._place(data, line, int(starts[too_long[0]])))
            yield starts, first_line
            first_line, begin = first_line + data.count(dialect.newline, begin, starts[-1]), int(starts[-1])

    def _rows_of_several_lines(self, data: bytes, stop: int, line: int, final: bool) -> tuple[Ints, int]:
        """Their starts and their ends, after an empty one, and where the rows that are known to be whole end."""
        bounds, doubts_quotes = array("q", [-1, 0]), self.schema.doubts_quotes
        for span, is_row in self._spans(data, stop):
            if not (span.ended or final) and len(data) - span.start <= self.limit:
                stop = span.start
                break
            if is_row and doubts_quotes and self._lines_are_rows(data, span):
                raise DataError(
                    f"{self.name}, {self._place(data, line, span.start)}: a quote here is closed on a later line, but "
                    "each of these lines is also a whole row. If quotes are plain text in this file, use "
                    "Csv(..., quoting=False); if they enclose cells, quoting=True."
                )
            too_long = (span.end if span.ended else len(data)) - span.start > self.limit
            if too_long and not (doubts_quotes and self._lines_are_rows(data, span)):
                error = self.too_large(self._place(data, line, span.start))
                cure = "If the quote that opens here is plain text, use quoting=False."
                raise DataError(f"{error} {cure}") if self.schema.dialect.quoting else error
            if is_row:
                bounds.extend(span[:2])
        return np.array(bounds, np.int64).reshape(-1, 2).T.copy(), stop

    def _regular_first_lines(self, data: bytes, starts: Ints) -> Ints | None:
        """The lines that start outside quotes, or None if there is anything for `_spans` to weigh."""
        quotes = self.schema.dialect.regular_quotes(data, int(starts[-1]))
        if quotes is None:
            return None
        firsts = np.flatnonzero(np.searchsorted(quotes, starts) % 2 == 0)
        longest = np.diff(starts[firsts], append=len(data)).max()
        if len(firsts) < len(starts) and (self.schema.doubts_quotes or longest > self.limit):
            return None
        return firsts

    def _spans(self, data: bytes, stop: int) -> Iterator[tuple[Span, bool]]:
        """Each span, and whether it is one row. If not, its first line is a row and its quote a character.

        Being one row depends only on the span's own bytes, so a block read alone splits as it did in `scan`.
        """
        schema, dialect, at = self.schema, self.schema.dialect, 0
        while span := dialect.next_span(data, at, stop):
            is_row = span.closed and span.end - span.start <= self.limit
            if is_row and schema.doubts_quotes and self._lines_are_rows(data, span):
                text = data[span.start : span.end].rstrip(b"\r\n").decode("latin-1")
                is_row = len(dialect.cells(text)) == schema.width
            yield span, is_row
            at = span.end if is_row else dialect.line_end(data, span.start, stop)

    def _lines_are_rows(self, data: bytes, span: Span) -> bool:
        """Whether each line of a TSV file's span, its quotes aside, is blank or has as many cells as the header."""
        end = self.schema.dialect.newline
        cell, blank = b"[^\t%s]*+" % end, self.schema.dialect.blank.replace(end, b"")
        lines = rb"(?>(?:(?>%s\t){%d}%s|[%s]*+)(?:%s|\Z))*+" % (cell, self.schema.width - 1, cell, blank, end)
        return bool(re.compile(lines).fullmatch(data, span.start, span.end))

    def _place(self, data: bytes, line: int, at: int) -> str:
        return f"line {line + data.count(self.schema.dialect.newline, 0, at)}"


def _to_row_starts(starts: Ints, spans: Ints) -> Ints:
    """Moves the start of each line that is inside a row to that row's end."""
    return np.maximum(starts, spans[1][np.searchsorted(spans[0], starts) - 1])
