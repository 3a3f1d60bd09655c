"""Two likely misreadings: a first row taken for the header, and quotes taken off the cells of a TSV file."""

import re
from collections.abc import Iterator
from functools import cache

from ...contract import Doubt
from ...storage.datafile import DataFile
from ..text.lines import newline_of
from .dialect import inside_quotes

_is_number = re.compile(r"[+-]?(?:\d++(?:[.,]\d*+)?|\.\d++)(?:[eE][+-]?\d++)?").fullmatch


def header_doubts(file: DataFile) -> Iterator[Doubt]:
    if number := next(filter(_is_number, file.notes.get("names", ())), None):
        yield Doubt(
            "csv header",
            f"{file.name}: the column name {number!r:.40} is a number, so the first row may be data, which is lost as "
            "the header. If it is data, use Csv(..., names=[...]) or header=False; if it is the header, header=True.",
        )


def quoting_doubts(file: DataFile) -> Iterator[Doubt]:
    quoted, bare = file.findings.get("quote_lines", (0, 0))
    if quoted and bare:
        yield Doubt(
            "csv quoting",
            f"{file.name}: a cell on line {quoted} loses the quotes around it, but line {bare} has a quote that is "
            "plain text, so the file may have no quoting. If so, use Csv(..., quoting=False); if quotes enclose "
            "cells, quoting=True.",
        )


def note_quotes(file: DataFile, data: bytes, stop: int, line: int) -> None:
    """Notes the lines of a TSV file's first cell in quotes, and of its first quote that encloses no cell, or else 0.

    `data` starts with a row on line `line`, and `stop` ends a row.
    """
    lines = file.findings.setdefault("quote_lines", [0, 0])
    if data.find(b'"', 0, stop) < 0:
        return
    newline = newline_of(file)
    quoted, up_to_bare = _patterns(newline.decode(), file.notes["spaced"])
    if not lines[0] and (cell := quoted.search(data, 0, stop)):
        lines[0] = line + data.count(newline, 0, cell.start())
    if not lines[1] and (before := up_to_bare.match(data, 0, stop)) and before.end() < stop:
        lines[1] = line + data.count(newline, 0, before.end())


@cache
def _patterns(end: str, spaced: bool) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    # The quote comes first, so that a search can skip to it.
    opening = f'"(?:(?<![^\t{end}]")' + ('|(?<=\t "))' if spaced else ")")
    closing = r'"(?=\t|\r*+(?:\n|\Z)' + (r"|\r)" if end == "\r" else ")")
    whole, within_tabs = inside_quotes('"', None), inside_quotes('"', None, f"\t{end}")
    return (
        re.compile(f"{opening}{within_tabs}{closing}".encode()),
        re.compile(f'[^"]*+(?>{opening}{whole}{closing}[^"]*+)*+'.encode()),
    )
