"""From the first bytes of a CSV file to its header: its place, its delimiter and its names."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import DataError
from ...storage.names import format_suffix
from ..text.encoding import not_decodable
from .dialect import dialect_of

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100
_TITLE_ROWS = 20
_FIRST_ENDING = re.compile(rb'(?>[^"\r\n]++|"[^"]*+"(?![^,;\t|"\r\n])|")*+(\r*+\n|\r)')
_SEP_LINE = re.compile(rb'("?)sep=([^"\r\n])\1[,;\t]*(?:\r*\n|\r|\Z)', re.IGNORECASE)
_QUOTED = re.compile(rb'(?<![^,;\t| ])"[^"]*+(?>""[^"]*+)*+"(?![^,;\t|\r\n])')
_BLANK = re.compile(rb"[\s,;|]*")


class CsvHeader(NamedTuple):
    delimiter: str
    spaced: bool
    """True if a space follows each delimiter, as people type it."""
    names: list[str]
    width: int
    """Its number of cells. Those beyond the names are the empty columns that spreadsheets leave."""
    end: int
    """The offset of the first row."""


class _Row(NamedTuple):
    start: int
    end: int
    cells: list[str]
    after_blank: bool

    @property
    def named(self) -> int:
        """The number of cells up to the last one that is filled."""
        return next((size for size in range(len(self.cells), 0, -1) if self.cells[size - 1].strip()), 0)

    def share_that_fits(self, rows: list["_Row"]) -> float:
        widths = range(self.named, len(self.cells) + 1)
        return sum(len(row.cells) in widths for row in rows) / len(rows) if rows else 1.0


def newline_in(head: bytes) -> bytes:
    """The first line decides, since an old Mac file may have LF inside its cells."""
    match = _FIRST_ENDING.match(head) if b"\r" in head else None
    return b"\r" if match and match[1] == b"\r" else b"\n"


@dataclass
class HeaderFinder:
    name: str
    head: bytes
    """Whole lines."""
    newline: bytes
    encoding: str
    quoting: bool

    def find(self, delimiter: str | None, skip_lines: int | None) -> CsvHeader | None:
        """None if the head has no header."""
        at = 0
        for _ in range(skip_lines or 0):
            at = self.head.find(self.newline, at) + 1 or len(self.head)
        if (declared := _SEP_LINE.match(self.head)) and declared[2].isascii():
            delimiter, at = delimiter or declared[2].decode(), max(at, declared.end())
        blank = _BLANK.match(self.head, at)
        assert blank is not None
        if blank.end() == len(self.head):
            return None
        at = max(self.head.rfind(self.newline, at, blank.end()) + 1, at)
        tables = {candidate: self._rows(at, candidate) for candidate in delimiter or _DELIMITERS}
        chosen = delimiter or self._choose_delimiter(tables)
        if not tables[chosen]:
            return None
        header, *rows = tables[chosen]
        misfit = not header.share_that_fits(rows[:1]) and header.share_that_fits(rows) < 0.5
        if skip_lines is None and (header.named < 2 or misfit):
            if chosen == "\t":
                # Commas are plain text in a TSV file of one column.
                tables = {chosen: tables[chosen]}
            chosen, header = self._below_title(tables) or (chosen, header)
        bare = self._outside_quotes(header).rstrip(b"\r\n" + chosen.encode())
        if spaced := bare.count(chosen.encode()) == bare.count(chosen.encode() + b" ") > 0:
            header = self._rows(header.start, chosen, spaced)[0]
        return CsvHeader(chosen, spaced, self._names(header), len(header.cells), header.end)

    def _rows(self, at: int, delimiter: str, spaced: bool = False) -> list[_Row]:
        """The first rows that are not blank. Latin-1 stands in for the encoding, since it takes any byte."""
        dialect, head = dialect_of(delimiter, self.quoting, self.newline, spaced), self.head
        rows: list[_Row] = []
        span, after_blank = dialect.next_span(head, at, len(head)), False
        while at < len(head) and len(rows) < _SAMPLE_ROWS:
            end = dialect.line_end(head, at, len(head))
            if span and span.start == at:
                if rows and not span.closed:
                    # The head may end inside a long cell, whose lines must not pass for rows.
                    break
                end = span.end if span.closed else end
                span = dialect.next_span(head, end, len(head))
            if filled := head[at:end].lstrip(dialect.blank):
                rows.append(_Row(at, end, dialect.cells(head[at:end].rstrip(b"\r\n").decode("latin-1")), after_blank))
            at, after_blank = end, not filled
        return rows

    def _choose_delimiter(self, tables: dict[str, list[_Row]]) -> str:
        """The one in the header. If the header has several, the one that more rows agree with."""
        fits = {}
        for delimiter, (header, *rows) in tables.items():
            if len(header.cells) > 1 and delimiter.encode() in self._outside_quotes(header):
                fits[delimiter] = header.share_that_fits(rows)
        best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
        usual = "\t" if format_suffix(self.name) == ".tsv" else ","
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
        name, times = Counter(names).most_common(1)[0]
        if times > 1:
            raise DataError(
                f"{self._place(header)}: the column name {name!r:.80} is repeated. Give each column its own name, "
                "or if the header is further down, use Csv(..., skip_lines=...)."
            )
        return names

    def _outside_quotes(self, row: _Row) -> bytes:
        text = self.head[row.start : row.end]
        return _QUOTED.sub(b"_", text) if self.quoting else text

    def _line(self, row: _Row) -> int:
        return self.head.count(self.newline, 0, row.start) + 1

    def _place(self, row: _Row) -> str:
        return f"{self.name}, line {self._line(row)}"
