"""From the first bytes of a CSV file to its header: its place, its delimiter and its names."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ...base.errors import DataError
from ...storage.names import format_suffix
from ..text.encoding import not_decodable
from .dialect import ALIGNED, Dialect, dialect_of, inside_quotes
from .first_row import sign_of_data
from .options import TableOptions
from .schema import LONG_ROW

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_TITLE_ROWS = 20
_FIRST_ENDING = re.compile(rb'(?>[^"\r\n]++|"[^"]*+"(?![^,;\t|"\r\n])|")*+(\r*+\n|\r)')
_SEP_LINE = re.compile(rb'("?)sep=([^"\r\n])\1[,;\t]*(?:\r*\n|\r|\Z)', re.IGNORECASE)
_BLANK = re.compile(rb"[\s,;|]*")
_WHITESPACE = re.compile(rb"\s*")
# What Python takes for a short cell and its place in a list.
_CELL_BYTES = 64


class CsvHeader(NamedTuple):
    delimiter: str
    spaced: bool
    """True if a space follows each delimiter, as people type it."""
    names: list[str]
    width: int
    """Its number of cells. Those beyond the names are the empty columns that spreadsheets leave."""
    end: int
    """The offset of the first row."""
    replaced: list[str] | None = None
    """The names that it has in the file, if `names` gives others."""


class _Row(NamedTuple):
    start: int
    end: int
    cells: list[str]
    """Those of a long row tell only whether they are filled."""
    after_blank: bool

    @property
    def named(self) -> int:
        """The number of cells up to the last one that is filled."""
        return next((size for size in range(len(self.cells), 0, -1) if self.cells[size - 1].strip()), 0)

    def share_that_fits(self, rows: list["_Row"], may_be_short: bool = False) -> float:
        widths = range(0 if may_be_short else self.named, len(self.cells) + 1)
        return sum(len(row.cells) in widths for row in rows) / len(rows) if rows else 1.0


def newline_in(head: bytes, delimiter: str | None, quoting: bool, options: TableOptions) -> bytes:
    """The first row decides, since an old Mac file may have LF inside its cells."""
    if b"\r" not in head:
        return b"\n"
    pattern = _FIRST_ENDING
    if not _is_usual(delimiter, options):
        marks = re.escape(options.quotechar + (options.escapechar or ""))
        enclosed = _enclosed(_borders(delimiter), quoting, options.quotechar, options.escapechar).pattern.decode()
        pattern = re.compile(rf"(?>[^{marks}\r\n]++|{enclosed}|[{marks}])*+(\r*+\n|\r)".encode())
    match = pattern.match(head)
    return b"\r" if match and match[1] == b"\r" else b"\n"


def _is_usual(delimiter: str | None, options: TableOptions) -> bool:
    """True with a header, `"` and one character between cells. Checkpoints depend on how such a file is looked at."""
    return options.has_header and (options.quotechar, options.escapechar, len(delimiter or ",")) == ('"', None, 1)


def _borders(delimiter: str | None) -> str:
    return _DELIMITERS + (" " if delimiter == ALIGNED else delimiter or "")


@cache
def _enclosed(borders: str, quoting: bool, quote: str, escape: str | None) -> re.Pattern[bytes]:
    """Matches a quoted cell between any of these characters, or an escaped character."""
    around, q = re.escape(borders), re.escape(quote)
    quoted = rf"(?<![^{around} ]){q}{inside_quotes(quote, escape)}{q}(?![^{around}\r\n])" if quoting else "(?!)"
    return re.compile((quoted + (rf"|{re.escape(escape)}[\s\S]" if escape else "")).encode())


@dataclass
class HeaderFinder:
    name: str
    head: bytes
    """Whole lines."""
    newline: bytes
    encoding: str
    delimiter: str | None
    quoting: bool
    options: TableOptions
    max_record_bytes: int
    may_grow: bool
    """True if a longer head can be had."""

    def find(self, skip_lines: int | None) -> CsvHeader | None:
        """None if the head has no header. A file that is said to have none gets one that ends where it starts."""
        at, delimiter, has_header = 0, self.delimiter, self.options.has_header
        for _ in range(skip_lines or 0):
            at = self.head.find(self.newline, at) + 1 or len(self.head)
        if (declared := _SEP_LINE.match(self.head)) and declared[2].isascii():
            delimiter, at = delimiter or declared[2].decode(), max(at, declared.end())
        blank = (_BLANK if has_header else _WHITESPACE).match(self.head, at)
        assert blank is not None
        if blank.end() == len(self.head):
            return None
        at = max(self.head.rfind(self.newline, at, blank.end()) + 1, at)
        tables = {candidate: self._rows(at, candidate) for candidate in ([delimiter] if delimiter else _DELIMITERS)}
        if not all(tables.values()) and self.may_grow:
            return None
        for table in filter(None, tables.values()):
            self._check_size(table[0])
        chosen = delimiter or self._choose_delimiter(tables)
        if not tables[chosen]:
            return None
        if not has_header:
            return self._made_up(chosen, tables[chosen])
        header, *rows = tables[chosen]
        fills = self.options.fill is not None
        misfit = not header.share_that_fits(rows[:1], fills) and header.share_that_fits(rows, fills) < 0.5
        if skip_lines is None and (header.named < 2 or misfit):
            if chosen == "\t":
                # Commas are plain text in a TSV file of one column.
                tables = {chosen: tables[chosen]}
            chosen, header = self._below_title(tables) or (chosen, header)
            self._check_size(header)
        spaced = self._are_spaced(chosen, [header])
        header = header._replace(cells=self._cells(self._dialect(chosen, spaced), header.start, header.end))
        if self.options.names is not None:
            own = [cell.encode("latin-1").decode(self.encoding, "replace").strip() for cell in header.cells]
            names = self._renamed(header, self.options.names)
            return CsvHeader(chosen, spaced, names, len(header.cells), header.end, own[: header.named])
        if self.options.header is None:
            self._check_is_header(header, [row for row in tables[chosen] if row.start >= header.end])
        return CsvHeader(chosen, spaced, self._names(header), len(header.cells), header.end)

    def _check_is_header(self, header: _Row, rows: list[_Row]) -> None:
        whole = [row.cells for row in rows if row.end - row.start <= LONG_ROW]
        if sign := sign_of_data(header.cells, whole):
            raise DataError(
                f"{self._place(header)}: the first row looks like data and not like a header, since "
                f"{sign.encode('latin-1', 'replace').decode(self.encoding, 'replace')}. If it is data, use "
                "Csv(..., names=[...]) or header=False; if it is the header, header=True."
            )

    def _made_up(self, delimiter: str, rows: list[_Row]) -> CsvHeader:
        # A stated delimiter is taken as it is, since it can hold the space itself.
        if spaced := self.delimiter is None and self._are_spaced(delimiter, rows):
            rows = self._rows(rows[0].start, delimiter, spaced) or rows
        first = rows[0]
        if len(first.cells) == 1 and self.options.names == [first.cells[0].strip()]:
            # `RowKinds` leaves out wider headers, wherever they are. One word further down may be data.
            return CsvHeader(delimiter, spaced, self.options.names, 1, first.end)
        names = self.options.names or list(map(str, range(len(first.cells))))
        # Rows may end in a delimiter, as a header may.
        width = max(len(names), len(first.cells) if first.named <= len(names) else 0)
        return CsvHeader(delimiter, spaced, names, width, first.start)

    def _are_spaced(self, delimiter: str, rows: list[_Row]) -> bool:
        if len(delimiter) > 1:
            return False
        mark = delimiter.encode()
        # A long row of data is not worth its copies.
        rows = [row for row in rows if self.options.has_header or row.end - row.start <= LONG_ROW]
        bare = b"\n".join(self._outside_quotes(row).rstrip(b"\r\n" + mark) for row in rows)
        return bare.count(mark) == bare.count(mark + b" ") > 0

    def _dialect(self, delimiter: str, spaced: bool) -> Dialect:
        return dialect_of(
            delimiter, self.quoting, self.newline, spaced, self.options.quotechar, self.options.escapechar
        )

    def _rows(self, at: int, delimiter: str, spaced: bool = False) -> list[_Row]:
        """The first rows that are not blank."""
        dialect, head = self._dialect(delimiter, spaced), self.head
        waits = self.may_grow and not _is_usual(self.delimiter, self.options)
        rows: list[_Row] = []
        span, after_blank = dialect.next_span(head, at, len(head)), False
        while at < len(head) and len(rows) < _SAMPLE_ROWS:
            end = dialect.line_end(head, at, len(head))
            if span and span.start == at:
                if (rows and not span.closed) or (waits and not span.ended):
                    # The head may end inside a long cell, whose lines must not pass for rows.
                    break
                end = span.end if span.closed else end
                span = dialect.next_span(head, end, len(head))
            if filled := not dialect.is_blank(head, at, end):
                cells = self._cells(dialect, at, end) if end - at <= LONG_ROW else self._outline(dialect, at, end)
                rows.append(_Row(at, end, cells, after_blank))
            at, after_blank = end, not filled
        return rows

    def _cells(self, dialect: Dialect, start: int, end: int) -> list[str]:
        """Latin-1 stands in for the encoding, since it takes any byte."""
        return dialect.cells(dialect.without_ending(str(memoryview(self.head)[start:end], "latin-1")))

    def _outline(self, dialect: Dialect, start: int, end: int) -> list[str]:
        if dialect.has_more_cells(self._most_cells, self.head, start, end):
            return ["_"] * (self._most_cells + 1)
        return ["_" if cell and not cell.isspace() else "" for cell in self._cells(dialect, start, end)]

    @property
    def _most_cells(self) -> int:
        return max(self.max_record_bytes // _CELL_BYTES, LONG_ROW)

    def _check_size(self, row: _Row) -> None:
        """Of the row that sets the columns. A header is copied many times over, into the index too."""
        longest = 16 * self._most_cells
        if len(row.cells) > self._most_cells:
            excess = f"more than {self._most_cells:,} cells"
        elif self.options.has_header and row.end - row.start > longest:
            excess = f"more than {longest:,} bytes"
        else:
            return
        raise DataError(
            f"{self._place(row)}: the first row has {excess}, which would take too much memory. Has the file lost its "
            "line breaks? If it is right, raise the limit: Csv(..., max_record_bytes=...)."
        )

    def _choose_delimiter(self, tables: dict[str, list[_Row]]) -> str:
        """The one in the header. If the header has several, the one that more rows agree with."""
        usual = "\t" if format_suffix(self.name) == ".tsv" else ","
        tables = {delimiter: rows for delimiter, rows in tables.items() if rows}
        named = 0 if self.options.has_header else len(self.options.names or ())
        if named == 1:
            return usual
        # The names stand for the header that the file lacks.
        counts = {delimiter: sum(len(row.cells) == named for row in rows) for delimiter, rows in tables.items()}
        fits: dict[str, float] = {delimiter: count for delimiter, count in counts.items() if count}
        for delimiter, (header, *rows) in () if fits else tables.items():
            if len(header.cells) > 1 and delimiter.encode() in self._outside_quotes(header):
                fits[delimiter] = header.share_that_fits(rows)
        best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
        if len(best) > 1 and "\t" not in best and fits[best[0]]:
            raise DataError(
                f"{self._place(tables[best[0]][0])}: the delimiter could be {' or '.join(map(repr, best))}. "
                f"Name it, as in Csv(..., delimiter={best[-1]!r})."
            )
        return "\t" if "\t" in best else next(iter(best), usual)

    def _below_title(self, tables: dict[str, list[_Row]]) -> tuple[str, _Row] | None:
        """The header of a table that starts further down. Raises if what is above it may be data."""
        for place in range(1, _TITLE_ROWS):
            found = {
                delimiter: rows[place]
                for delimiter, rows in tables.items()
                if len(rows) > place + 1
                and sum(bool(cell.strip()) for cell in rows[place].cells) > 1
                and rows[place].share_that_fits(rows[place + 1 :]) >= 0.8
            }
            for delimiter, header in found.items():
                above = tables[delimiter][:place]
                set_apart = header.after_blank or all(len(row.cells) > 2 for row in above)
                if len(found) == 1 and set_apart and all(row.named == 1 for row in above):
                    return delimiter, header
                raise DataError(
                    f"{self._place(above[0])}: this looks like a title and not the header, since rows of "
                    f"{len(header.cells)} cells start on line {self._line(header)}. If it is, use "
                    f"Csv(..., skip_lines={self._line(header) - 1}); if it is the header, "
                    f"skip_lines={self._line(above[0]) - 1}."
                )
        return None

    def _names(self, header: _Row) -> list[str]:
        try:
            names = [cell.encode("latin-1").decode(self.encoding).strip() for cell in header.cells[: header.named or 1]]
        except UnicodeDecodeError as error:
            raise DataError(f"{self._place(header)}: {not_decodable(error, 'Csv')}.") from None
        counts = Counter(names)
        name = max(self.options.columns or names, key=counts.__getitem__)
        if counts[name] > 1:
            raise DataError(
                f"{self._place(header)}: the column name {name!r:.80} is repeated. If this row is data, use "
                "Csv(..., names=[...]) or header=False; if the header is further down, skip_lines=...; and to rename "
                "the columns, names=[...] with header=True."
            )
        return names

    def _renamed(self, header: _Row, names: list[str]) -> list[str]:
        if not header.named <= len(names) <= len(header.cells):
            raise DataError(
                f"{self._place(header)}: the header has {header.named} names, and names= has {len(names)}. Give a name "
                "for each column, and choose among them with Csv(..., columns=[...])."
            )
        return names

    def _outside_quotes(self, row: _Row) -> bytes:
        borders = _borders(None if _is_usual(self.delimiter, self.options) else self.delimiter)
        enclosed = _enclosed(borders, self.quoting, self.options.quotechar, self.options.escapechar)
        return enclosed.sub(b"_", self.head[row.start : row.end])

    def _line(self, row: _Row) -> int:
        return self.head.count(self.newline, 0, row.start) + 1

    def _place(self, row: _Row) -> str:
        return f"{self.name}, line {self._line(row)}"
