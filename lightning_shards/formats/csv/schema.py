"""From one row's bytes to the cells of its record."""

from collections.abc import Iterable
from typing import NamedTuple

from ...base.errors import DataError
from ...finding import Partitions
from ...storage.datafile import DataFile
from ..text.encoding import not_decodable
from ..text.lines import newline_of
from .dialect import Dialect, dialect_of
from .options import TableOptions

LONG_ROW = 1 << 20
"""The cells of a longer row are counted before they are made."""


class Schema(NamedTuple):
    """What it takes to read the rows of one file."""

    dialect: Dialect
    encoding: str
    names: list[str]
    width: int
    keys: list[str]
    """Those of a record."""
    places: list[int] | None
    """Where the keys are among the names, if they are others or in another order."""
    options: TableOptions
    doubts_quotes: bool
    """Many TSV writers quote nothing, so there even a well-formed pair of quotes may be text."""
    added: list[str]
    """Cells from the names of folders. Their places follow those of the names."""
    words: list[str]
    """The keys of those that are no numbers."""


def schema_of(file: DataFile, quoting: bool | None, options: TableOptions, folders: Partitions | None) -> Schema:
    notes, quote, escape = file.notes, options.quotechar, options.escapechar
    quoting = False if "unquoted" in file.findings else quoting
    dialect = dialect_of(notes["delimiter"], quoting is not False, newline_of(file), notes["spaced"], quote, escape)
    names, width, places = notes["names"], notes["width"], None
    keys = options.columns or (file.fit.names(names) if file.fit else names)
    texts = folders.texts(file.name) if folders else {}
    added = {key: texts.get(key) or "" for key in folders.found if key not in names} if folders else {}
    if keys is not names or added:
        keys, present = options.columns or [*keys, *added], [*names, *added]
        # The file may have been indexed as part of another folder.
        check_columns(file.name, "columns", keys, present)
        places = list(map({name: place for place, name in enumerate(present)}.__getitem__, keys))
    words = [key for key in added if folders and key not in folders.numbers]
    doubts_quotes = width > 1 and may_lack_quoting(dialect, quoting)
    return Schema(
        dialect, notes["encoding"], names, width, keys, places, options, doubts_quotes, [*added.values()], words
    )


def may_lack_quoting(dialect: Dialect, quoting: bool | None) -> bool:
    """True of a TSV file, unless an option says how it quotes."""
    return quoting is None and (dialect.delimiter, dialect.quote, dialect.escape) == ("\t", '"', None)


def check_columns(name: str, option: str, wanted: Iterable[str], present: list[str]) -> None:
    if missing := sorted(set(wanted).difference(present)):
        raise DataError(
            f"{name}: {option}= names {missing[0]!r}, but the columns are {present!r:.300}. Correct the name, or "
            "if the file is misread, set delimiter=, skip_lines=, header= or names= on Csv."
        )


def cells_of(schema: Schema, row: bytes) -> list[str]:
    """A cell for each key. Raises `ValueError` for a bad row."""
    dialect = schema.dialect
    if len(row) > LONG_ROW and dialect.has_more_cells(schema.width + LONG_ROW, row, 0, len(row)):
        raise _misfit(schema, row[:80].decode(schema.encoding, "replace"), schema.width + LONG_ROW, "more than ")
    try:
        text = row.decode(schema.encoding)
    except UnicodeDecodeError as error:
        raise ValueError(not_decodable(error, "Csv")) from None
    text = dialect.without_ending(text) if dialect.escape else text.rstrip("\r\n")
    cells = dialect.cells(text)
    if len(cells) != len(schema.names):
        cells = _fit(schema, text, cells)
    if schema.places is None:
        return cells
    cells = cells + schema.added if schema.added else cells
    return [cells[place] for place in schema.places]


def _fit(schema: Schema, text: str, cells: list[str]) -> list[str]:
    """The cells of the named columns, from a row that has another number of them."""
    named, delimiter, fill = len(schema.names), schema.dialect.delimiter, schema.options.fill
    if schema.doubts_quotes and len(cells) < named and "\n" not in text and text.count(delimiter) == schema.width - 1:
        cells = text.split(delimiter)
    if len(cells) < named and fill is not None:
        return cells + [fill] * (named - len(cells))
    if not named <= len(cells) <= schema.width:
        raise _misfit(schema, text, len(cells))
    if not schema.options.columns and (extra := next((cell for cell in cells[named:] if cell.strip()), None)):
        raise ValueError(
            f"the cell {extra[:80]!r} is in a column that has no name. Name it, or take only the others with "
            f"Csv(..., columns={schema.names!r:.200}). If the header is further down, use skip_lines=..."
        )
    return cells[:named]


def _misfit(schema: Schema, text: str, count: int, bound: str = "") -> ValueError:
    options = schema.options
    model = "the header" if options.has_header else "names=" if options.names else "the first row"
    too_many = count > len(schema.names)
    cure = "Quote a cell that holds the delimiter" if too_many else 'Add the missing cells, or give fill=""'
    return ValueError(
        f"the row has {bound}{count:,} {'cell' if count == 1 else 'cells'} where {model} has {schema.width:,}: "
        f"{text[:80]!r}. {cure}, or if the file is misread, set delimiter=, skip_lines=, quoting=, quotechar= or "
        "escapechar= on Csv"
    )
