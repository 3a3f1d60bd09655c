"""Arrow tables as `Rows`. Plain numbers move to NumPy, whose calls start sooner; other columns stay in Arrow."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..base.errors import BadValuesError
from ..plan import Ints
from .columns import Columns, Numbers, with_float32
from .rows import Mixed, Records, Rows, concat

_NUMBERS = {
    pa.from_numpy_dtype(np.dtype(name)).id
    for name in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()  # noqa: SIM905
}
_WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def rows_of_table(table: Any) -> Rows:
    """Of a table or a record batch."""
    return concat(
        [ArrowTable(batch) for batch in ([table] if isinstance(table, pa.RecordBatch) else table.to_batches())]
    )


class ArrowTable(Columns):
    """A record batch. Its columns are looked at as late as possible, best once for a whole window of batches."""

    def __init__(self, batch: Any) -> None:
        self.batch, self._length = batch, batch.num_rows

    @cached_property
    def fields(self) -> Mapping[Any, Rows]:  # type: ignore[override]
        names = self.batch.schema.names
        return dict(zip(names, map(_rows_of, self.batch.columns, names), strict=True))

    def take(self, rows: Ints) -> Columns:
        try:
            return ArrowTable(pc.call_function("take", [self.batch, _indices(rows)]))
        except pa.ArrowNotImplementedError:
            return super().take(rows)

    @classmethod
    def pieces(cls, parts: list[Self]) -> dict[Any, Callable[[], list[Rows]]]:
        table = pa.Table.from_batches([part.batch for part in parts])
        return {
            name: partial(_pieces, column, name) for name, column in zip(table.column_names, table.columns, strict=True)
        }

    def kind(self) -> object:
        return ArrowTable, self.batch.schema


class ArrowColumn(Rows):
    """A record is what `to_pylist()` gives."""

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Ints) -> Rows:
        try:
            taken = pc.call_function("take", [self.array, _indices(rows)])
        except pa.ArrowNotImplementedError:
            # Some types, such as string_view, have no kernel for it.
            taken = pa.concat_arrays([self.array[:0], *(self.array.slice(row, 1) for row in rows.tolist())])
        return ArrowColumn(taken, self.name)

    def records(self) -> list[Any]:
        try:
            return self._values(self.array)
        except ValueError:
            causes: dict[int, Exception] = {}
            for row in range(len(self)):
                try:
                    self._values(self.array.slice(row, 1))
                except ValueError as cause:
                    causes[row] = cause
            if not causes:
                raise
            raise BadValuesError(causes) from None

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        try:
            return ArrowColumn(pa.concat_arrays([part.array for part in parts]), parts[0].name)
        except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError):
            # Offsets have 32 bits, and nested dictionaries may have too many values between them.
            half = len(parts) // 2
            return Mixed([concat(list(parts[:half])), concat(list(parts[half:]))])

    def kind(self) -> object:
        return ArrowColumn, self.array.type

    def column(self) -> Any:
        if any(test(self.array.type) for test in (pa.types.is_timestamp, pa.types.is_date, pa.types.is_duration)):
            return self.array.to_numpy(zero_copy_only=False, writable=True)
        found = _numbers_in(self.array)
        if found is None:
            return self.records()
        values, shape = found
        nulls = _nulls(values).reshape(shape).any(axis=tuple(range(1, len(shape))))
        kind = self.array.type
        if isinstance(kind, pa.FixedShapeTensorType) and sorted(axes := kind.permutation or []) == axes:
            shape = (len(self), *kind.shape)
        return Numbers(_filled(values).reshape(shape), self.name, nulls).column()

    def for_collate(self) -> Rows:
        kind, depth = self.array.type, 1
        while isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            kind, depth = kind.value_type, depth + 1
        return Records(with_float32(self.records(), depth) if kind == pa.float32() else self.records())

    def _values(self, array: Any) -> list[Any]:
        try:
            return array.to_pylist()
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise ValueError(
                f"column {self.name!r} has no Python value ({error}). Correct it, or leave it out with columns=[...]"
            ) from None


def _indices(rows: Ints) -> Any:
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))])


def _pieces(column: Any, name: str) -> list[Rows]:
    is_joined_here = column.type.id in _NUMBERS and column.num_chunks > 1
    return [_rows_of(chunk, name) for chunk in ([column.combine_chunks()] if is_joined_here else column.chunks)]


def _rows_of(array: Any, name: str) -> Rows:
    if pa.types.is_dictionary(array.type):
        # Each row group has a dictionary of its own, and their union may not fit the index type.
        values = array.dictionary
        # Polars writes views, from which pyarrow cannot take.
        array = values.cast(_WITHOUT_VIEWS.get(values.type.id, values.type)).take(array.indices)
    if found := _numbers_in(array):
        values, shape = found
        # What Python value a float16 or an extension type has is for pyarrow to say.
        is_plain = not (pa.types.is_float16(values.type) or isinstance(array.type, pa.BaseExtensionType))
        if is_plain and not (values.null_count and len(shape) > 1) and all(shape[1:]):
            return Numbers(_filled(values).reshape(shape), name, _nulls(values) if values.null_count else None)
    return ArrowColumn(array, name)


def _numbers_in(array: Any) -> tuple[Any, tuple[int, ...]] | None:
    """For numbers, and fixed-size lists of them: all the numbers in one flat array, and the shape that they make."""
    shape = [len(array)]
    if isinstance(array.type, pa.FixedShapeTensorType):
        array = array.storage
    while pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        values = array.values.slice(array.offset * size, len(array) * size)
        if array.null_count:
            values = values.take(pa.array(np.arange(len(values)), mask=np.repeat(_nulls(array), size)))
        array, shape = values, [*shape, size]
    return (array, tuple(shape)) if array.type.id in _NUMBERS else None


def _nulls(array: Any) -> Any:
    return array.is_null().to_numpy(zero_copy_only=False)


def _filled(values: Any) -> Any:
    """pyarrow turns a null into NaN, and for that, integers into floats."""
    if values.null_count and not pa.types.is_floating(values.type):
        values = values.fill_null(False if pa.types.is_boolean(values.type) else 0)
    return values.to_numpy(zero_copy_only=False)
