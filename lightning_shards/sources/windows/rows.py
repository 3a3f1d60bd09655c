"""Windows as `Rows`. A row is held once, and is copied for each of its windows only when those become a batch."""

from contextlib import suppress
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ...base.errors import BadValuesError
from ...contract import ArrayRows, Columns, Numbers, Records, Rows, concat
from ...plan import Ints, Ranges, offsets_of


class WindowRows(Rows):
    """Record i is the `length` rows from `starts[i]` on. The rows are as `in_arrays` gives them."""

    def __init__(self, rows: Rows, starts: Ints, length: int) -> None:
        self.rows, self.starts, self.length = rows, starts, length

    def __len__(self) -> int:
        return len(self.starts)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets only the rows of these windows."""
        return WindowRows, (*self._covered(self.starts), self.length)

    def take(self, rows: Ints) -> "WindowRows":
        return WindowRows(*self._covered(self.starts[rows]), self.length)

    def take_lazily(self, rows: Ints) -> Rows:
        return WindowRows(self.rows, self.starts[rows], self.length)

    def trimmed(self) -> "WindowRows":
        """With no more rows than a copy of each window would have."""
        return self.take(np.arange(len(self))) if len(self) * self.length < len(self.rows) else self

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        trimmed = [part.trimmed() for part in parts]
        firsts = offsets_of(np.array([len(part.rows) for part in trimmed]))
        starts = np.concatenate([part.starts + first for part, first in zip(trimmed, firsts, strict=False)])
        return WindowRows(concat([part.rows for part in trimmed]), starts, parts[0].length)

    def kind(self) -> object:
        return WindowRows, self.length, self.rows.kind(), [self.field(name).kind() for name in self.names()]

    def has_fields(self) -> bool:
        return self.rows.has_fields()

    def names(self) -> list[Any]:
        return self.rows.names()

    def field(self, name: Any) -> Rows:
        return WindowRows(self.rows.field(name), self.starts, self.length)

    def records(self) -> list[Any]:
        if self.has_fields():
            return self._by_field().records()
        return [_typed(window.copy()) for window in self._values()]

    def column(self) -> Any:
        return self.records() if self.has_fields() else _typed(self._values())

    def for_collate(self) -> Rows:
        return self._by_field().for_collate() if self.has_fields() else ArrayRows(self.column())

    def _by_field(self) -> Columns:
        return Columns({name: self.field(name) for name in self.names()}, len(self))

    def _values(self) -> NDArray[Any]:
        rows = self.rows
        assert isinstance(rows, ArrayRows)
        if isinstance(rows, Numbers) and rows.nulls is not None and not rows.is_plain():  # noqa: SIM102
            if bad := np.flatnonzero(self._windows_of(rows.nulls).any(axis=1)).tolist():
                cause = ValueError(
                    f"column {rows.name!r} holds a null, which an array of {rows.array.dtype} cannot. Store it as "
                    "floats, where a null is NaN, or leave the column out with columns=[...]"
                )
                raise BadValuesError(dict.fromkeys(bad, cause))
        return self._windows_of(rows.array)

    def _windows_of(self, array: NDArray[Any]) -> NDArray[Any]:
        shape = (max(len(array) - self.length + 1, 0), self.length, *array.shape[1:])
        return np.ascontiguousarray(as_strided(array, shape, (array.strides[0], *array.strides))[self.starts])

    def _covered(self, starts: Ints) -> tuple[Rows, Ints]:
        """Only the rows of the windows that start here, and where they start among those."""
        ascending, order = np.unique(starts, return_inverse=True)
        pieces = Ranges(ascending, np.minimum(np.diff(ascending, append=len(self.rows)), self.length))
        return self.rows.take(pieces.positions()), pieces.offsets[order]


def in_arrays(rows: Rows) -> Rows:
    """Decoded rows as one array, or as columns of those. What has no type of its own is held as Python objects."""
    if not rows.has_fields():
        return _in_one_array(rows)
    fields = {}
    for name in rows.names():
        try:
            field = rows.field(name)
        except KeyError:
            field = Records(rows.columns().get(name))
        fields[name] = in_arrays(field) if isinstance(field, Columns) else _in_one_array(field)
    return Columns(fields, len(rows))


def view_of(rows: Rows, start: int, stop: int) -> Rows:
    """Some of what `in_arrays` gave, with no copy."""
    if isinstance(rows, ArrayRows):
        return rows.view(start, stop)
    return Columns({name: view_of(rows.field(name), start, stop) for name in rows.names()}, stop - start)


def _in_one_array(rows: Rows) -> ArrayRows:
    if isinstance(rows, ArrayRows):
        return rows
    values = rows.column()
    if isinstance(values, list):
        # A series repeats its name in every row.
        known: dict[str, str] = {}
        shared = (known.setdefault(value, value) if type(value) is str else value for value in values)
        values = np.fromiter(shared, object, len(values))
    return ArrayRows(values)


def _typed(array: NDArray[Any]) -> NDArray[Any]:
    """Python's numbers, and equal lists of them, as NumPy's. A null among them is NaN."""
    if array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes):
        with suppress(ValueError):
            numbers = np.array(array.tolist())
            if numbers.dtype.kind in "biufc":
                return numbers
            if all(isinstance(value, Real | None) for value in numbers.flat):
                return numbers.astype(np.float64)
    return array
