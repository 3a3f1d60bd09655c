"""Reports as text for a terminal, and as HTML for a notebook."""

from collections.abc import Sequence
from html import escape

from ..base.errors import printable

# Its first row is the heading.
Table = Sequence[Sequence[str]]
Facts = Sequence[tuple[str, str]]

_LEFT = ' style="text-align:left"'


def as_text(facts: Facts, *tables: Table) -> str:
    blocks = ["\n".join(f"{name:<18} {printable(value)}" for name, value in facts)]
    for table in filter(None, tables):
        rows = [list(map(printable, row)) for row in table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        blocks.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    return "\n\n".join(blocks)


def as_html(facts: Facts, *tables: Table) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}{_LEFT}>{escape(text)}</{tag}>" for text in texts)

    blocks = [[cells("th", [name]) + cells("td", [value]) for name, value in facts]]
    blocks += [[cells("th", table[0]), *(cells("td", row) for row in table[1:])] for table in tables if table]
    return "".join(f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>" for rows in blocks)
