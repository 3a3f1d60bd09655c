"""Predictions as CSV: one value to a cell, and no cell that a spreadsheet would run."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from ..base.errors import OptionError
from .predictions_rows import RECORD_ID, Column, records_of

# A number is no formula, even as text, and nor is a sign alone.
_FORMULA = re.compile(r"(?!\s*[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*\Z)\s*[=+@-].", re.DOTALL)


class CsvLines:
    def __init__(self, has_ids: bool) -> None:
        self.schema: Any = None
        self._if_empty = [RECORD_ID] * has_ids

    def encode(self, columns: Mapping[str, Column], ids: list[int]) -> list[bytes]:
        lines = []
        for record_id, record in zip(ids, records_of({n: _shortest(one) for n, one in columns.items()}), strict=True):
            cells = [cell for name, value in record.items() for cell in _cells(name, value)]
            names, where = [name for name, _ in cells], f"predict_step's result for record {record_id}"
            if self.schema is None and len(set(names)) < len(names):
                raise OptionError(f"{where} gives two columns of one name, in {names!r:.300}. Rename a key.")
            self.schema = names if self.schema is None else _same(self.schema, names, where)
            lines.append(_line([value for _, value in cells], where))
        return lines

    def write(self, rows: Iterable[bytes], schemas: list[Any], file: BinaryIO) -> None:
        first, *others = [names for names in schemas if names is not None] or [self._if_empty]
        for names in others:
            _same(first, names, "predict_step's result on one of the ranks")
        file.write(_line(first, "A key of predict_step's result") if first else b"")
        file.writelines(rows)

    def dump_schema(self) -> bytes:
        return json.dumps(self.schema).encode()

    def load_schema(self, kept: bytes) -> None:
        if names := json.loads(kept):
            self.schema = _same(self.schema or names, names, "A row that an earlier run has kept")


def _shortest(column: Column) -> Column:
    """So that a float32 of 0.1 is not written as 0.10000000149011612."""
    return column.astype(str).astype(float) if isinstance(column, np.ndarray) and column.dtype == np.float32 else column


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _cells(f"{name}.{key}", item)
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _cells(name if len(value) == 1 else f"{name}_{place}", item)
    elif isinstance(value, bytes):
        raise OptionError(f"predict_step's result holds bytes in {name!r}. Decode them, or write a .parquet file.")
    else:
        yield name, value


def _same(known: list[str], names: list[str], where: str) -> list[str]:
    if names != known:
        raise OptionError(
            f"{where} has the columns {names!r:.300}, and others have {known!r:.300}. A CSV needs the same keys, and "
            "lists of one length, in every row. Join a list into one text, or write .jsonl or .parquet."
        )
    return known


def _line(cells: list[Any], where: str) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells]
    )
    try:
        return text.getvalue().encode()
    except UnicodeEncodeError as error:
        raise OptionError(
            f"{where} holds the lone surrogate {error.object[error.start]!r}, which UTF-8 lacks. Replace it, with "
            'text.encode(errors="replace").decode(), or write .jsonl, which keeps it.'
        ) from None
