"""Which rows are records. Blank lines are not, nor is the header where it comes again, nor empty rows at the end."""

import codecs
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from ...plan import Ints
from ...storage.datafile import DataFile
from ..text.blanks import are_filled
from .first_row import is_number
from .schema import Schema


class RowKinds:
    """Of one file. A row is *empty* if it has a cell for each column, and nothing in them, as in `,,`."""

    def __init__(self, file: DataFile, schema: Schema) -> None:
        self._file, self._schema, self._dialect = file, schema, schema.dialect
        stated = [schema.names] if schema.options.has_header or schema.options.names else []
        replaced = [file.findings["header"]] if "header" in file.findings else []
        # One word, or a row of numbers, may well be data too.
        self._headers = [names for names in stated + replaced if len(names) > 1 and not all(map(is_number, names))]
        # 0.1.0 took a second header for a record, and an empty row for none.
        self._has_empty_rows = "as released" not in file.findings
        self._headers *= self._has_empty_rows

    def count(self, data: bytes, starts: Ints) -> Ints:
        """While indexing: 1 for each record between two of the `starts`, and for each empty row."""
        filled = are_filled(data, starts, self._dialect.blank)
        filled[self._header_rows(data, starts)] = False
        counts = filled.astype(np.int64)
        findings = self._file.findings
        if filled.any():
            findings.pop("empty_at_end", None)
        if not filled.all():
            rows = np.flatnonzero(~filled & (np.diff(starts) >= len(self._schema.names)))
            empty = rows[self._are_empty(data, starts, rows)]
            counts[empty] = 1
            if len(empty):
                findings["empty rows"] = True
            if at_end := int((empty > np.flatnonzero(filled).max(initial=-1)).sum()):
                findings["empty_at_end"] = findings.get("empty_at_end", 0) + at_end
        return counts

    def places(self, rows: list[bytes], records: int) -> list[int] | None:
        """Where a block's records are among its rows. None if it has another number of them."""
        is_blank, has_headers = self._dialect.is_blank, "headers" in self._file.notes
        places = [
            place
            for place, row in enumerate(rows)
            if (self._is_empty(row) if is_blank(row) else not (has_headers and self._is_header(row)))
        ]
        fits = len(places) >= records and all(is_blank(rows[place]) for place in places[records:])
        return places[:records] if fits else None

    def _are_empty(self, data: bytes, starts: Ints, rows: Ints) -> NDArray[np.bool_]:
        if self._dialect.delimiter.encode() not in data:
            # In a table of one column a blank line is an empty row, since that is how Polars writes a null.
            return np.full(len(rows), self._is_empty(b"\n"))
        pieces = (data[start:end] for start, end in zip(starts[rows].tolist(), starts[rows + 1].tolist(), strict=True))
        return np.array([self._dialect.is_blank(piece) and self._is_empty(piece) for piece in pieces], bool)

    def _is_empty(self, blank: bytes) -> bool:
        schema, delimiter = self._schema, self._dialect.delimiter
        if not self._has_empty_rows:
            return False
        if len(delimiter) > 1 or delimiter == " " or len(schema.names) < min(schema.width, 2):
            return False
        return len(schema.names) <= blank.count(delimiter.encode()) + 1 <= schema.width

    def _header_rows(self, data: bytes, starts: Ints) -> list[int]:
        found: list[int] = []
        for names in self._headers:
            found += [
                row
                for row in self._like(names, data, starts).tolist()
                if self._is_header(data[starts[row] : starts[row + 1]])
            ]
        if found:
            # In the fingerprint, which so differs from that of a checkpoint that counts such rows.
            self._file.notes["headers"] = True
        return found

    def _like(self, names: list[str], data: bytes, starts: Ints) -> Ints:
        """The rows that have about the size of this header, and its longest name."""
        encoding, quote = self._schema.encoding, self._dialect.quote
        first = (names[0] or self._dialect.delimiter).encode(encoding, "replace")
        # Most rows differ in their first byte, or in the one after their first quote.
        array, marks = np.frombuffer(data, np.uint8), first[:1] + b" \t" + codecs.BOM_UTF8[:1]
        leads = array.take(starts[:-1])
        if quote.encode() in data:
            leads = array.take(starts[:-1] + (leads == ord(quote)), mode="clip")
            marks += quote.encode()
        rows = np.flatnonzero(reduce(np.logical_or, (leads == mark for mark in marks)))
        # A header has little but its names, so long rows of text are not searched.
        least, sizes = sum(map(len, names)) + len(names) - 1, starts[rows + 1] - starts[rows]
        rows = rows[(least <= sizes) & (sizes <= 4 * least + 32 * self._schema.width)]
        word = max(max(names, key=len).split(quote), key=len).encode(encoding, "replace")
        if not len(rows) or word not in data:
            return rows[:0]
        bounds = zip(starts[rows].tolist(), starts[rows + 1].tolist(), strict=True)
        return rows[[data.find(word, start, end) >= 0 for start, end in bounds]]

    def _is_header(self, row: bytes) -> bool:
        """Files that are joined with `cat` bring their byte order marks along."""
        text = row.removeprefix(codecs.BOM_UTF8).decode(self._schema.encoding, "replace")
        cells = [cell.strip() for cell in self._dialect.cells(self._dialect.without_ending(text))]
        return any(cells[: len(names)] == names and not any(cells[len(names) :]) for names in self._headers)
