"""The grammar of CSV: where rows end, and what their cells are.

A quote opens a cell only if a quote that is followed by a delimiter or a line end closes it. Any other is a
character. The `csv` module cannot read that way, breaks rows at a lone CR, and limits cells process-wide.

Possessive repeats keep no backtracking state, so memory does not grow with a cell. Each repeated group is
atomic too, because before Python 3.11.5 a failed pass of a plain one lost its place.
"""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from ...plan import Ints
from ..text.blanks import WHITESPACE

ALIGNED = "whitespace"
"""As a delimiter: any run of spaces and tabs."""
_LONG_LINE = 1 << 20


class Span(NamedTuple):
    """Lines that one row's quotes or escapes hold together."""

    start: int
    end: int
    closed: bool
    """False if the data ends inside the quotes."""
    ended: bool
    """False if the data ends before a line break ends the row."""


def inside_quotes(quote: str, escape: str | None, without: str = "") -> str:
    """The pattern of what is between a cell's quotes. `without` is a line break that it may not hold."""
    q, e = re.escape(quote), re.escape(escape or "")
    escaped = "" if not escape else f"|{e}[^{without}]" if without else rf"|{e}[\s\S]"
    return f"[^{q}{e}{without}]*+(?>(?:{q}{q}{escaped})[^{q}{e}{without}]*+)*+"


class Dialect:
    """With `spaced`, one space after a delimiter belongs to the delimiter."""

    def __init__(
        self,
        delimiter: str,
        quoting: bool,
        newline: bytes,
        spaced: bool = False,
        quote: str = '"',
        escape: str | None = None,
    ) -> None:
        self.delimiter, self.quoting, self.newline, self.spaced = delimiter, quoting, newline, spaced
        self.quote, self.escape, self.aligned = quote, escape, delimiter == ALIGNED
        # The characters of a longer delimiter are text where they stand apart.
        self.blank = WHITESPACE + (delimiter.encode() if len(delimiter) == 1 else b"")
        self.is_blank = re.compile(b"[%s]*+" % re.escape(self.blank)).fullmatch
        self._is_simple = len(delimiter) == 1 and not escape
        self._borders = np.isin(np.arange(256), [ord(delimiter[0]), ord(newline), ord(quote)])
        q, e, end = re.escape(quote), re.escape(escape or ""), re.escape(newline.decode())
        self._between = between = r"[ \t]++" if self.aligned else re.escape(delimiter)
        ending = r"(?:\r*+\n|\r*+\Z)" if newline == b"\n" else r"(?:\r|\n?\Z)"
        gap = f"{between} ?+" if spaced else between
        opens, inside = q if quoting else "(?!)", inside_quotes(quote, escape)
        on_one_line = f"{opens}{inside_quotes(quote, escape, end)}{q}(?={between}|{ending})"
        if self._is_simple:
            inside_a_cell = f"(?<=[^{between}{end}])" + (f"(?<!{between} )" if spaced else "") + q
            skipped = f"[^{q}]*+(?>(?:{inside_a_cell}|{on_one_line})[^{q}]*+)*+"
        else:
            # What comes just before a quote does not tell whether it opens a cell, so rows are matched whole.
            cell = f"(?>{on_one_line}|(?!{opens}){self._unquoted(end, escapes_it=False)})"
            skipped = f"(?>[^{q}{e}{end}]*+{end}|(?>{cell}{gap})*+{cell}{ending})*+"
        self._skip_plain = re.compile(skipped.encode()).match
        cell = f"(?>{opens}{inside}{q}|(?!{opens}){self._unquoted(end)})"
        self._row = re.compile(rf"(?>{cell}{gap})*+(?:{cell}({ending})|{opens}{inside}\Z)".encode()).match
        gap += r"(?![\r\n]*+\Z)" if self.aligned else ""
        self._cells = re.compile(rf"{gap}(?:{opens}({inside}){q}(?={between}|\Z)|({self._unquoted()}))").findall
        self._cell_and_gap = rf"(?>(?>{opens}{inside}{q}(?={between}|[\r\n]*+\Z)|{self._unquoted()}){gap})"
        self._unescape_quoted, self._unescape = re.compile(f"(?s)[{q}{e}](.)").sub, re.compile(f"(?s){e}(.)").sub

    def without_ending(self, row: str) -> str:
        text = row.rstrip("\r\n")
        if self.escape and (len(text) - len(text.rstrip(self.escape))) % 2:
            return row[: len(text) + 1]
        return text

    def cells(self, row: str) -> list[str]:
        """The cells of a row that is given without its ending."""
        quote, delimiter = self.quote, " " if self.aligned else self.delimiter
        if self.escape and self.escape in row:
            return [
                self._unescape(r"\1", plain) if plain else self._unescape_quoted(r"\1", quoted)
                for quoted, plain in self._cells(delimiter + row)
            ]
        if quote not in row or not self.quoting:
            if self.aligned:
                # With no argument, `split` would also cut at a no-break space.
                return list(filter(None, row.replace("\t", " ").split(" ")))
            return (row.replace(delimiter + " ", delimiter) if self.spaced else row).split(delimiter)
        if row[0] == row[-1] == quote:
            cells = row[1:-1].split(f"{quote}{delimiter}{quote}")
            if row.count(quote) == 2 * len(cells):
                return cells
        doubled = 2 * quote
        return [plain or quoted.replace(doubled, quote) for quoted, plain in self._cells(delimiter + row)]

    def has_more_cells(self, most: int, data: bytes, start: int, end: int) -> bool:
        """Whether the row has more than so many. It makes no cell, each of which takes some 60 bytes."""
        indent = r"[ \t]*+" if self.aligned else ""
        if end - start < most:
            return False
        return bool(re.compile(f"{indent}{self._cell_and_gap}{{{most}}}+".encode()).match(data, start, end))

    def is_plain(self, data: bytes, stop: int | None = None) -> bool:
        """Whether the data has no quote and no escape, so that each line is a row and each delimiter ends a cell."""
        has_quote = self.quoting and data.find(self.quote.encode(), 0, stop) >= 0
        return not (has_quote or (self.escape and data.find(self.escape.encode(), 0, stop) >= 0))

    def regular_quotes(self, data: bytes, stop: int) -> Ints | None:
        """Where the quotes are, if they open and close cells by turns, as a CSV writer's do. Else None.

        Then a line ends a row just if an even number of quotes comes before, which is quicker than `next_span`.
        """
        if self.is_plain(data, stop):
            return np.zeros(0, np.int64)
        if len(self.delimiter) > 1 or (self.escape and data.find(self.escape.encode(), 0, stop) >= 0):
            return None
        array = np.frombuffer(data, np.uint8, stop)
        quotes = np.flatnonzero(array == ord(self.quote))
        # Clipping makes a quote at either end of the data its own neighbour, which passes.
        before, after = array.take(quotes[0::2] - 1, mode="clip"), array.take(quotes[1::2] + 1, mode="clip")
        crlf = (after == ord("\r")) & (array.take(quotes[1::2] + 2, mode="clip") == ord("\n"))
        return quotes if self._borders.take(before).all() and (self._borders.take(after) | crlf).all() else None

    def next_span(self, data: bytes, at: int, stop: int) -> Span | None:
        """The first well-formed row of several lines, from the row at `at` on. `stop` is the end of a line."""
        while (self.quoting or self.escape) and at < stop:
            first = data.find(self.quote.encode(), at, stop) if self._is_simple else at
            if first < 0:
                break
            until = stop if stop - first <= _LONG_LINE else data.rfind(self.newline, first, first + _LONG_LINE) + 1
            if not until and self._leaves_nothing_open(data, first, until := self.line_end(data, first, stop)):
                at = until
                continue
            plain = self._skip_plain(data, first, until)
            if plain is None or plain.end() == until:
                at = until
                continue
            start = max(data.rfind(self.newline, at, plain.end()) + 1, at)
            if row := self._row(data, start, stop):
                return Span(start, row.end(), closed=row[1] is not None, ended=bool(row[1]))
            at = self.line_end(data, start, stop)
        return None

    def line_end(self, data: bytes, at: int, stop: int) -> int:
        return data.find(self.newline, at, stop) + 1 or stop

    def _leaves_nothing_open(self, data: bytes, start: int, end: int) -> bool:
        """True only if the line surely ends its row. The patterns take seconds over millions of cells."""
        if self.escape and data.find(self.escape.encode(), start, end) >= 0:
            return False
        quote = self.quote.encode()
        last = data.rfind(quote, start, end)
        # An open cell starts with a quote just after a delimiter, and any later quotes are in pairs.
        if last > start and chr(data[last - 1]) not in f"{self.quote} \t{'' if self.aligned else self.delimiter}":
            return True
        return data.count(quote, start, end) == 2 * data.count(2 * quote, start, end)

    def _unquoted(self, end: str = "", escapes_it: bool = True) -> str:
        """The pattern of a cell without quotes. It stops at the line break `end`, unless an escape may take that."""
        first, e = r" \t" if self.aligned else re.escape(self.delimiter[0]), re.escape(self.escape or "")
        if self._is_simple:
            return f"[^{first}{end}]*+"
        escaped = "" if not e else rf"|{e}[\s\S]?" if escapes_it else rf"|{e}(?:[^{end}]|\Z)"
        return f"(?>[^{first}{e}{end}]++|(?!{self._between})[{first}]{escaped})*+"


dialect_of = cache(Dialect)
