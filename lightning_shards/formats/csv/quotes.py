"""Signs that a file does not quote as the standard says: a TSV file with no quoting, and quotes after a backslash."""

import re
from collections.abc import Sequence
from functools import cache

from ...base.errors import DataError
from ...storage.datafile import DataFile
from ..text.lines import newline_of
from .dialect import Dialect, inside_quotes


def note_quotes(file: DataFile, data: bytes, stop: int, line: int) -> None:
    """Notes the lines of a TSV file's first cell in quotes, and of its first quote that encloses no cell, or else 0.

    `data` starts with a row on line `line`, and `stop` ends a row.
    """
    if data.find(b'"', 0, stop) < 0:
        return
    lines, newline = file.findings.setdefault("quote_lines", [0, 0]), newline_of(file)
    quoted, up_to_bare = _patterns(newline.decode(), file.notes["spaced"])
    if not lines[0] and (cell := quoted.search(data, 0, stop)):
        lines[0] = line + data.count(newline, 0, cell.start())
    if not lines[1] and (before := up_to_bare.match(data, 0, stop)) and before.end() < stop:
        lines[1] = line + data.count(newline, 0, before.end())


def lacks_quoting(file: DataFile) -> bool:
    """A writer that quotes leaves no quote bare. So in such a file, a cell that looks quoted is as it was written."""
    return all(file.findings.get("quote_lines", [0]))


def refuse_unlike_quoting(files: Sequence[DataFile]) -> None:
    lines = [(file.name, *file.findings["quote_lines"]) for file in files if "quote_lines" in file.findings]
    with_bare = next((f"{name}, line {bare}" for name, _, bare in lines if bare), None)
    with_quoted = next((f"{name}, line {quoted}" for name, quoted, bare in lines if quoted and not bare), None)
    if with_bare and with_quoted:
        raise DataError(
            f"{with_quoted}: a cell is in quotes, but {with_bare} has a quote that is plain text. If the files have no "
            "quoting, use Csv(..., quoting=False); if quotes enclose cells, quoting=True."
        )


def refuse_backslashes(name: str, dialect: Dialect, data: bytes, stop: int, line: int) -> None:
    """Raises at a row that is well-formed only if a backslash escapes a quote. The arguments are as above."""
    # The search for one byte is many times quicker.
    if b"\\" not in data or data.find(b"\\" + dialect.quote.encode(), 0, stop) < 0:
        return
    standard, escaped = _row_patterns(dialect)
    at = 0
    while (rows := standard.match(data, at, stop)) and (at := rows.end()) < stop:
        if (row := escaped.match(data, at, stop)) and b"\\" + dialect.quote.encode() in row[0]:
            raise DataError(
                f"{name}, line {line + data.count(dialect.newline, 0, at)}: a quoted cell has a backslash before a "
                'quote, as Spark writes. If that stands for a quote, use Csv(..., escapechar="\\\\"); if backslashes '
                "are plain text, quoting=True, or for a file with no quoting, quoting=False."
            )
        at = dialect.line_end(data, at, stop)


@cache
def _row_patterns(dialect: Dialect) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """For any number of rows with doubled quotes, and for one with escaped quotes. Neither has a bare quote."""
    quote, end = re.escape(dialect.quote), dialect.newline.decode()
    between = r"[ \t]++" if dialect.aligned else re.escape(dialect.delimiter) + " ?+" * dialect.spaced

    def row(escape: str | None) -> str:
        plain = f"(?>(?!{between})[^{quote}{end}])*+"
        cell = f"(?>{quote}{inside_quotes(dialect.quote, escape)}{quote}|{plain})"
        return rf"(?>[^{quote}{end}]*+{end}|(?>{cell}{between})*+{cell}(?:\r*{end}|\r*\Z))"

    return re.compile(f"{row(None)}*+".encode()), re.compile(row("\\").encode())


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
