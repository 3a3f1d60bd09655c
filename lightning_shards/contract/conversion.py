"""From what sources and hooks return to `Rows`, and from a source's raw rows to its records."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base.errors import ShardsError
from ..plan import Ints
from .columns import ArrayRows, Columns, TensorRows
from .rows import Records, Rows, pick
from .source import RawBlock, Source, decoding_of


class BulkError(ShardsError):
    """A mistake in a source, and not in its data."""


def as_rows(value: Any) -> Rows:
    """A list, an array, a tensor, a pyarrow table, or a dict of those. Anything else is a `ValueError`."""
    rows = _known_rows(value)
    if rows is None:
        raise ValueError(f"{_described(value)}, and not a list, an array, a tensor or a dict of those")
    return rows


def as_block(block: RawBlock) -> Any:
    """Tables and arrays as `Rows`. Any other sequence stays as it is, since only some of its items may be wanted."""
    if _is_frame(block) or (_is_a(block, "numpy.ma", "MaskedArray") and np.ma.is_masked(block)):
        raise ValueError(_described(block) + ", and not a list, an array or a dict of those")
    rows = None if isinstance(block, list) or _is_a(block, "torch", "Tensor") else _known_rows(block)
    return block if rows is None else rows


def rows_of(block: Any, rows: Ints | None = None) -> Rows:
    """These rows of what `as_block` gave, or all."""
    if isinstance(block, Rows):
        return block if rows is None else block.take(rows)
    return Records(list(block) if rows is None else pick(block, rows))


def decode_rows(source: Source, raws: Rows) -> Rows:
    bulk = decoding_of(source).bulk
    if bulk is None:
        # Not `map`, which would take a StopIteration from `decode` for the end of the records.
        return Records([source.decode(raw) for raw in raws])
    result = bulk(source, raws.items if type(raws) is Records else raws)
    try:
        decoded = as_rows(result)
        if len(decoded) != len(raws):
            raise ValueError(f"{len(decoded):,} records for {len(raws):,}")
    except ValueError as error:
        raise BulkError(f"The `bulk` function of {source!r} returned {error}. Return one row for each.") from None
    return decoded


def _known_rows(value: Any) -> Rows | None:
    if isinstance(value, list):
        return Records(value)
    if isinstance(value, Rows):
        return value
    if type(value) in (np.ndarray, np.memmap):
        return ArrayRows(np.asarray(value)) if value.ndim else None
    if isinstance(value, Mapping):
        return _columns(value)
    if _is_a(value, "torch", "Tensor"):
        return TensorRows(value) if value.ndim else None
    if is_arrow_table(value):
        from .arrow_rows import rows_of_table

        return rows_of_table(value)
    return None


def _columns(columns: Mapping[Any, Any]) -> Columns:
    fields = {}
    for name, column in columns.items():
        if (field := _known_rows(column)) is None:
            raise ValueError(f"a dict whose {name!r} is {_described(column)}, and not a list, an array or a tensor")
        fields[name] = field
    examples = {len(field): name for name, field in fields.items()}
    if len(examples) > 1:
        lengths = ", ".join(f"{name!r} has {rows:,} rows" for rows, name in list(examples.items())[:5])
        raise ValueError(f"a dict of columns of different lengths: {lengths}")
    return Columns(fields, next(iter(examples), 0))


def is_arrow_table(value: Any) -> bool:
    return _is_a(value, "pyarrow", "Table") or _is_a(value, "pyarrow", "RecordBatch")


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "columns")


def _described(value: Any) -> str:
    if _is_frame(value):
        return 'a DataFrame, whose items are columns (use frame.to_dict("list") or pyarrow.table(frame))'
    if _is_a(value, "numpy.ma", "MaskedArray"):
        return "a MaskedArray, whose mask no batch can keep (use array.filled(value), such as with NaN)"
    return "None" if value is None else f"a value of type {type(value).__name__}"
