"""Rows to columns in one call to pyarrow, for the bytes that it is sure to split as `Dialect` does."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from .dialect import Dialect
from .first_row import MISSING
from .schema import Schema

_MOST_BYTES = 4 << 20
_SEPARATOR = b"\x1f"


def read_columns(schema: Schema, data: bytes, count: int, types: tuple[str, ...]) -> Any | None:
    """A record batch of `count` rows. None if a row is bad, or if pyarrow's grammar may differ from ours here."""
    dialect, delimiter = schema.dialect, schema.dialect.delimiter.encode()
    if not _splits_alike(schema, data) or _may_wrap(data, types):
        return None
    if dialect.spaced or len(delimiter) > 1:
        if _SEPARATOR in data or not dialect.is_plain(data):
            return None
        data, delimiter = _with_separator(dialect, data), _SEPARATOR
    read, convert = _options(schema.width, tuple(schema.places or range(len(schema.keys))), types)
    quote = dialect.quoting and dialect.quote
    parse = pyarrow.csv.ParseOptions(delimiter=delimiter.decode(), quote_char=quote, newlines_in_values=True)
    parse.ignore_empty_lines = schema.width > 1
    # pyarrow's reading thread may be the last to hold its input, and cannot free a Python object during exit.
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    try:
        # Unlike read_csv, this leaves the handlers of SIGTERM and SIGINT alone.
        batch = pyarrow.csv.open_csv(pa.BufferReader(buffer), read, parse, convert).read_next_batch()
    except (pa.ArrowInvalid, StopIteration):
        return None
    # To pyarrow, any row of only delimiters is a record.
    if batch.num_rows != count:
        return None
    columns = batch.columns
    for place, column in enumerate(columns):
        if column.null_count:
            if not pa.types.is_floating(column.type):
                return None
            columns[place] = column.fill_null(np.nan)
    return pa.RecordBatch.from_arrays(columns, schema.keys)


def _may_wrap(data: bytes, types: tuple[str, ...]) -> bool:
    """pyarrow reads 0xFF as the int8 -1. The search for one byte is the quick one."""
    has_signed = any(kind.startswith("int") for kind in types)
    return has_signed and any(letter in data and b"0" + letter in data for letter in (b"x", b"X"))


def _splits_alike(schema: Schema, data: bytes) -> bool:
    """pyarrow drops a byte order mark, ends a row at any CR, and takes any quote that starts a cell for quoting."""
    dialect = schema.dialect
    checks_unnamed = not schema.options.columns and schema.width > len(schema.names)
    if len(data) > _MOST_BYTES or checks_unnamed or b"\0" in data:
        return False
    if not data.isascii() and (schema.encoding != "utf-8" or data.startswith("\ufeff".encode()) or not _is_utf8(data)):
        return False
    if dialect.newline == b"\r" or (b"\r" in data and _has_lone_cr(data)):
        return False
    quotes = dialect.regular_quotes(data, len(data))
    return quotes is not None and len(quotes) % 2 == 0


def _with_separator(dialect: Dialect, data: bytes) -> bytes:
    """pyarrow takes one character between cells. The data has no quote and no escape."""
    if not dialect.aligned:
        delimiter = dialect.delimiter.encode()
        return (data.replace(delimiter + b" ", _SEPARATOR) if dialect.spaced else data).replace(delimiter, _SEPARATOR)
    array = np.frombuffer(data.replace(b"\t", b" ").replace(b"\r", b""), np.uint8)
    is_space = array == ord(" ")
    follows_cell = np.append(False, ~is_space & (array != ord("\n")))[:-1]
    return array[follows_cell | ~is_space].tobytes().replace(b" \n", b"\n").rstrip(b" ").replace(b" ", _SEPARATOR)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _has_lone_cr(data: bytes) -> bool:
    array = np.frombuffer(data, np.uint8)
    return bool((array.take(np.flatnonzero(array == ord("\r")) + 1, mode="clip") != ord("\n")).any())


@lru_cache(16)
def _options(width: int, places: Sequence[int], types: Sequence[str]) -> tuple[Any, Any]:
    """Columns go by their places, since those that are left out may share a name."""
    names, chosen = list(map(str, range(width))), list(map(str, places))
    kinds = dict(zip(chosen, map(pa.type_for_alias, types), strict=True))
    return (
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_MOST_BYTES + 1, column_names=names),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=kinds, null_values=MISSING, include_columns=chosen),
    )
