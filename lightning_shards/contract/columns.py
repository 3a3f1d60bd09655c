"""Rows that are held column by column."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..base.errors import BadValuesError
from ..plan import Ints
from .rows import Records, Rows, concat

_TORCH_TYPES = {np.dtype(name) for name in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()}  # noqa: SIM905
# What the default collate makes of Python's numbers.
_COLLATED_AS = {"b": np.dtype(np.bool_), "i": np.dtype(np.int64), "u": np.dtype(np.int64), "f": np.dtype(np.float64)}


class Columns(Rows):
    """A record is a dict with one row of each field."""

    def __init__(self, fields: Mapping[Any, Rows], length: int) -> None:
        self.fields, self._length = fields, length

    def __len__(self) -> int:
        return self._length

    def take(self, rows: Ints) -> "Columns":
        return Columns({name: field.take(rows) for name, field in self.fields.items()}, len(rows))

    def slice(self, start: int, stop: int) -> "Columns":
        return Columns({name: field.slice(start, stop) for name, field in self.fields.items()}, stop - start)

    def records(self) -> list[Any]:
        names = list(self.fields)
        values = zip(*(field.records() for field in self.fields.values())) if names else [()] * self._length  # noqa: B905
        return [dict(zip(names, row)) for row in values]  # noqa: B905 - strict doubles the time

    @classmethod
    def join(cls, parts: list[Self]) -> "Columns":
        return Columns({name: concat(pieces()) for name, pieces in cls.pieces(parts).items()}, sum(map(len, parts)))

    @classmethod
    def pieces(cls, parts: list[Self]) -> dict[Any, Callable[[], list[Rows]]]:
        """For each field, a function that gives its rows in all parts, in order."""
        return {name: [part.fields[name] for part in parts].copy for name in parts[0].fields}

    def kind(self) -> object:
        return Columns, *self.fields

    def has_fields(self) -> bool:
        return True

    def names(self) -> list[Any]:
        return list(self.fields)

    def field(self, name: Any) -> Rows:
        return self.fields[name]

    def for_collate(self) -> "Columns":
        return Columns({name: field.for_collate() for name, field in self.fields.items()}, self._length)


class ArrayRows(Rows):
    """A record is a row of a NumPy array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> "ArrayRows":
        # In its default mode, `take` writes to a buffer first.
        return ArrayRows(self.array.take(rows, 0, out, "wrap"))

    def slice(self, start: int, stop: int) -> Rows:
        rows = self.view(start, stop)
        rows.array = rows.array.copy()
        return rows

    def view(self, start: int, stop: int) -> "ArrayRows":
        """These rows, with no copy. No conversion of them shares their memory."""
        return ArrayRows(self.array[start:stop])

    def is_plain(self) -> bool:
        """Whether the array is the column as it is."""
        return self.array.dtype.kind in "biufc"

    def records(self) -> list[Any]:
        # A structured scalar is a view, like a row and unlike other scalars.
        if self.array.ndim == 1 and self.array.dtype.kind != "V":
            return list(self.array)
        return [row.copy() for row in self.array]

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        # Left to itself, concatenate would drop a structured type's padding.
        return ArrayRows(np.concatenate([part.array for part in parts], dtype=parts[0].array.dtype))

    def kind(self) -> object:
        return type(self), self.array.dtype, self.array.shape[1:]

    def column(self) -> Any:
        # A copy, since a hook may write to it, and is called again on the same rows after a failure.
        return self.array.copy() if self.is_plain() else self.records()

    def for_collate(self) -> Rows:
        return self if self.array.flags.owndata else ArrayRows(self.array.copy())

    def stacked(self) -> Any | None:
        return self.array if self.array.dtype in _TORCH_TYPES else None


class Numbers(ArrayRows):
    """A column of a table. A record is a Python number or None, or with more than one dimension a list of numbers."""

    def __init__(self, array: NDArray[Any], name: str, nulls: NDArray[np.bool_] | None = None) -> None:
        """Where a float is null, the array holds NaN."""
        self.array, self.name, self.nulls = array, name, nulls

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> ArrayRows:
        return Numbers(
            self.array.take(rows, 0, out, "wrap"), self.name, None if self.nulls is None else self.nulls[rows]
        )

    def view(self, start: int, stop: int) -> ArrayRows:
        return Numbers(self.array[start:stop], self.name, None if self.nulls is None else self.nulls[start:stop])

    def is_plain(self) -> bool:
        return self.nulls is None or self.array.dtype.kind == "f"

    def records(self) -> list[Any]:
        records: list[Any] = self.array.tolist()
        for row in self._null_rows():
            records[row] = None
        return records

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        nulls = None
        if any(part.nulls is not None for part in parts):
            nulls = np.concatenate([np.zeros(len(part), bool) if part.nulls is None else part.nulls for part in parts])
        return Numbers(np.concatenate([part.array for part in parts]), parts[0].name, nulls)

    def column(self) -> Any:
        if not self.is_plain() and (rows := self._null_rows()):
            cause = ValueError(
                f"column {self.name!r} holds a null, which an array of {self.array.dtype} cannot. Leave such records "
                f"out with `keep`, or use columns.get({self.name!r}), which gives a list with None"
            )
            raise BadValuesError(dict.fromkeys(rows, cause))
        return self.array.copy()

    def for_collate(self) -> Rows:
        # uint64 may not fit, and the default collate turns a list into one tensor for each of its places.
        if self.array.ndim > 1 or self.array.dtype == np.uint64:
            is_float32 = self.array.dtype == np.float32
            return Records(with_float32(self.array, self.array.ndim) if is_float32 else self.records())
        if not self.is_plain() and (rows := self._null_rows()):
            cause = ValueError(
                f"column {self.name!r} holds a null, which a tensor of {self.array.dtype} cannot. Fill it in "
                "`transform`, or leave the column out with columns=[...]"
            )
            raise BadValuesError(dict.fromkeys(rows, cause))
        return Numbers(self.array.astype(self._batch_type()), self.name)

    def stacked(self) -> Any | None:
        are_numbers = self.nulls is None and self.array.ndim == 1
        return self.array if are_numbers and self.array.dtype == self._batch_type() else None

    def _batch_type(self) -> np.dtype[Any]:
        """float32 stays, since models take it. A loss takes only int64 as classes."""
        return self.array.dtype if self.array.dtype == np.float32 else _COLLATED_AS[self.array.dtype.kind]

    def _null_rows(self) -> list[int]:
        return [] if self.nulls is None else np.flatnonzero(self.nulls).tolist()


def with_float32(lists: Any, depth: int) -> Any:
    """Lists of lists, this deep, of NumPy's floats. The default collate would make float64 of Python's."""
    if depth == 1:
        return list(np.asarray(lists, np.float32))
    return [None if inner is None else with_float32(inner, depth - 1) for inner in lists]


class TensorRows(Rows):
    """A record is a row of a tensor."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def take(self, rows: Ints) -> Rows:
        return TensorRows(self.tensor[rows])

    def records(self) -> list[Any]:
        return list(self.tensor.unbind())

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        import torch

        return TensorRows(torch.cat([part.tensor for part in parts]))

    def kind(self) -> object:
        return TensorRows, self.tensor.dtype, self.tensor.shape[1:], self.tensor.device

    def stacked(self) -> Any:
        return self.tensor


class NarrowRows(Rows):
    def __init__(self, array: NDArray[Any]) -> None:
        """It is never written to, so rows may share memory."""
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Ints) -> Rows:
        # `take` would first copy all of an array whose rows overlap.
        return NarrowRows(self.array[rows])

    def slice(self, start: int, stop: int) -> Rows:
        """A view, since no conversion shares its memory."""
        return NarrowRows(self.array[start:stop])

    def records(self) -> list[Any]:
        return [row.astype(np.int64) for row in self.array]

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        return NarrowRows(np.concatenate([part.array for part in parts]))

    def kind(self) -> object:
        # NumPy would join uint64 and a signed type as floats.
        return NarrowRows, self.array.shape[1], self.array.dtype == np.uint64

    def column(self) -> Any:
        return self.array.astype(np.int64, order="C")

    def for_collate(self) -> Rows:
        return self

    def stacked(self) -> Any:
        return self.column()
