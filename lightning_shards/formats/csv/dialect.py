"""The grammar of CSV: where rows end, and what their cells are.

A quote opens a cell only if a quote that is followed by a delimiter or a line end closes it. Any other is a
character. The `csv` module cannot read that way, breaks rows at a lone CR, and limits cells process-wide.
"""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from ...plan.hashing import Ints
from ..text.lines import WHITESPACE

# Possessive repeats keep no backtracking state, so memory does not grow with a cell. Each repeated group is
# atomic too, because before Python 3.11.5 a failed pass of a plain one lost its place.
_INSIDE_QUOTES = r'[^"]*+(?>""[^"]*+)*+'


class Span(NamedTuple):
    """Lines that one row's quotes hold together."""

    start: int
    end: int
    closed: bool
    """False if the data ends inside the quotes."""


class Dialect:
    """With `spaced`, one space after a delimiter belongs to the delimiter."""

    def __init__(self, delimiter: str, quoting: bool, newline: bytes, spaced: bool = False) -> None:
        self.delimiter, self.quoting, self.newline, self.spaced = delimiter, quoting, newline, spaced
        self.blank = WHITESPACE + delimiter.encode()
        self._borders = np.isin(np.arange(256), [ord(delimiter), ord(newline), ord('"')])
        between, end = re.escape(delimiter), re.escape(newline.decode())
        ending = r"(?:\r*+\n|\r*+\Z)" if newline == b"\n" else r"(?:\r|\n?\Z)"
        cell = rf'(?>"{_INSIDE_QUOTES}"|(?!")[^{between}{end}]*+)'
        on_one_line = rf'"[^"{end}]*+(?>""[^"{end}]*+)*+"(?={between}|{ending})'
        inside_a_cell = rf'(?<=[^{between}{end}])(?<!{between} )"' if spaced else rf'(?<=[^{between}{end}])"'
        gap = f"{between} ?+" if spaced else between
        self._skip_plain = re.compile(rf'[^"]*+(?>(?:{inside_a_cell}|{on_one_line})[^"]*+)*+'.encode()).match
        self._row = re.compile(rf'(?>{cell}{gap})*+(?:{cell}{ending}|("){_INSIDE_QUOTES}\Z)'.encode()).match
        self._cells = re.compile(rf'{gap}(?:"({_INSIDE_QUOTES})"(?={between}|\Z)|([^{between}]*+))').findall

    def cells(self, row: str) -> list[str]:
        """The cells of a row that is given without its ending."""
        if '"' not in row or not self.quoting:
            return (row.replace(self.delimiter + " ", self.delimiter) if self.spaced else row).split(self.delimiter)
        if row[0] == row[-1] == '"':
            cells = row[1:-1].split(f'"{self.delimiter}"')
            if row.count('"') == 2 * len(cells):
                return cells
        return [plain or quoted.replace('""', '"') for quoted, plain in self._cells(self.delimiter + row)]

    def regular_quotes(self, data: bytes, stop: int) -> Ints | None:
        """Where the quotes are, if they open and close cells by turns, as a CSV writer's do. Else None.

        Then a line ends a row just if an even number of quotes comes before, which is quicker than `next_span`.
        """
        if not self.quoting or data.find(b'"', 0, stop) < 0:
            return np.zeros(0, np.int64)
        array = np.frombuffer(data, np.uint8, stop)
        quotes = np.flatnonzero(array == ord('"'))
        # Clipping makes a quote at either end of the data its own neighbour, which passes.
        before, after = array.take(quotes[0::2] - 1, mode="clip"), array.take(quotes[1::2] + 1, mode="clip")
        crlf = (after == ord("\r")) & (array.take(quotes[1::2] + 2, mode="clip") == ord("\n"))
        return quotes if self._borders.take(before).all() and (self._borders.take(after) | crlf).all() else None

    def next_span(self, data: bytes, at: int, stop: int) -> Span | None:
        """The first well-formed row of several lines, from the row at `at` on. `stop` is the end of a line."""
        while self.quoting and (quote := data.find(b'"', at, stop)) >= 0:
            plain = self._skip_plain(data, quote, stop)
            assert plain is not None
            if plain.end() == stop:
                break
            start = max(data.rfind(self.newline, at, plain.end()) + 1, at)
            if row := self._row(data, start, stop):
                return Span(start, row.end(), closed=row[1] is None)
            at = self.line_end(data, start, stop)
        return None

    def line_end(self, data: bytes, at: int, stop: int) -> int:
        return data.find(self.newline, at, stop) + 1 or stop


dialect_of = cache(Dialect)
