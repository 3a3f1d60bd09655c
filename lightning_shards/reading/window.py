"""The records that a reader holds, and how a step's rows are taken from them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..contract import ArrayRows, ColumnMap, Columns, NarrowRows, Rows, concat
from ..plan import Ints

# Like `map`, but perhaps in threads.
Map = Callable[..., Iterator[Any]]


class Window:
    """The i-th record has `ids[i]`, and is row `order[i]` of the rows."""

    def __init__(self, rows: Rows, order: Ints, ids: Ints) -> None:
        self._rows, self._order, self.ids = rows, order, ids

    def rows(self, start: int, stop: int) -> Rows:
        """The result may be a view, which keeps the window in memory. No conversion of it does."""
        return self._rows.take(self._order[start:stop])


def window_of(parts: list[Rows], order: Ints, ids: Ints, in_threads: Map = map) -> Window:
    tables = [part for part in parts if isinstance(part, Columns) and part.kind() == parts[0].kind()]
    if len(tables) == len(parts):
        return _TableWindow(tables, order, ids, in_threads)
    return Window(concat(parts), order, ids)


class WindowMemory:
    """Gives each window the memory of the last one, if no row of that is in use. New memory must first be zeroed."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._in_use: Callable[[], object] = lambda: None

    def empty(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = shape[0] * shape[1] * dtype.itemsize
        if self._in_use() is not None or len(self._bytes) < size:
            self._bytes = np.empty(size + size // 16, np.uint8)  # Windows differ a little in size.
        # An array over a memoryview is the base of all its views, so it lives exactly as long as one of them does.
        array = np.frombuffer(self._bytes[:size].data, dtype)
        self._in_use = weakref.ref(array)
        return array.reshape(shape)


def _in_order(parts: Iterable[NarrowRows], order: Ints, memory: WindowMemory) -> NarrowRows:
    """Row `i` is row `order[i]` of the parts, which names each once. Each is copied while still in the CPU's cache."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    rows, at = np.empty((0, 0), np.uint8), 0
    for part in parts:
        if not at:
            rows = memory.empty((len(order), part.array.shape[1]), part.array.dtype.newbyteorder("="))
        elif not np.can_cast(part.array.dtype, rows.dtype):
            rows = rows.astype(np.int64)
        array = part.array if part.array.dtype == rows.dtype else part.array.astype(rows.dtype, order="C")
        _as_items(rows)[places[at : (at := at + len(part))]] = _as_items(array)
    return NarrowRows(rows)


def _as_items(rows: NDArray[Any]) -> NDArray[np.void]:
    """A view with one item for each row, which NumPy indexes faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


class NarrowWindow(Window):
    """It is put in order as it is read, so a number is copied once here and once into its batch."""

    def __init__(self, parts: Iterable[NarrowRows], order: Ints, ids: Ints, memory: WindowMemory) -> None:
        self._narrow, self.ids = _in_order(parts, order, memory), ids

    def rows(self, start: int, stop: int) -> Rows:
        return self._narrow.slice(start, stop)


class _TableWindow(Window):
    """Taking a step's rows from each of many columns would miss the CPU's cache for every number.

    So each column of single numbers is put in order at once, while it is in the cache, and a step only slices it. Those
    of one type share a matrix: a step copies them in one call, and the allocation is large enough for huge pages.
    """

    def __init__(self, tables: list[Columns], order: Ints, ids: Ints, in_threads: Map) -> None:
        self._order, self.ids = order, ids
        by_type = defaultdict(list)
        for name, field in tables[0].fields.items():
            if isinstance(field, ArrayRows) and field.array.ndim == 1 and field.array.dtype.kind in "biuf":
                by_type[field.array.dtype].append(name)
        self._matrices = [(names, np.empty((len(names), len(order)), dtype)) for dtype, names in by_type.items()]
        targets = {name: row for names, matrix in self._matrices for name, row in zip(names, matrix, strict=True)}
        self._in_order: dict[Any, ArrayRows] = {}
        joiners = type(tables[0]).joiners(tables)

        def prepare(name: Any) -> Rows:
            field, target = joiners[name](), targets.get(name)
            if target is not None and isinstance(field, ArrayRows):
                field = self._in_order[name] = field.take(order, target)
            return field

        # The other columns are the larger ones, so they go first.
        names = sorted(joiners, key=targets.__contains__)
        prepared = dict(zip(names, in_threads(prepare, names), strict=True))
        self._fields = {name: prepared[name] for name in joiners}
        self._not_plain = [
            name for name in targets if name not in self._in_order or not self._in_order[name].is_plain()
        ]

    def rows(self, start: int, stop: int) -> Rows:
        return _TableSlice(self, start, stop)

    def names(self) -> list[Any]:
        return list(self._fields)

    def field(self, name: Any, start: int, stop: int) -> Rows:
        if name in self._in_order:
            return self._in_order[name].view(start, stop)
        return self._fields[name].take(self._order[start:stop])

    def plain_columns(self, start: int, stop: int) -> dict[Any, NDArray[Any]]:
        """Copies of the columns that need no conversion."""
        columns: dict[Any, NDArray[Any]] = {}
        for names, matrix in self._matrices:
            columns.update(zip(names, matrix[:, start:stop].copy()))  # noqa: B905 - strict is slower
        for name in self._not_plain:
            del columns[name]
        return columns


class _TableSlice(Columns):
    def __init__(self, window: _TableWindow, start: int, stop: int) -> None:
        self._window, self._start, self._stop, self._length = window, start, stop, stop - start

    @cached_property
    def fields(self) -> Mapping[Any, Rows]:  # type: ignore[override]
        return {name: self.field(name) for name in self.names()}

    def names(self) -> list[Any]:
        return self._window.names()

    def field(self, name: Any) -> Rows:
        return self._window.field(name, self._start, self._stop)

    def column_of(self, name: Any) -> Any:
        field = self.field(name)
        if isinstance(field, ArrayRows) and field.is_plain() and field.array.flags.owndata:
            return field.array  # It was copied out of the window just now.
        return field.column()

    def columns(self) -> ColumnMap:
        return ColumnMap(self, self._window.plain_columns(self._start, self._stop))
