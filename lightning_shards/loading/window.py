"""The records that a reader holds, and how a step's rows are taken from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats.tokens.rows import TokenRows
from ..formats.tokens.windows import WindowMemory, in_order
from ..plan.hashing import Ints
from ..sources.contract.columns import ArrayRows, Columns
from ..sources.contract.rows import ColumnMap, Rows, concat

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


class TokenWindow(Window):
    """It is put in order as it is read, so a token is copied once here and once into its batch."""

    def __init__(self, parts: Iterable[TokenRows], order: Ints, ids: Ints, memory: WindowMemory) -> None:
        self._tokens, self.ids = in_order(parts, order, memory), ids

    def rows(self, start: int, stop: int) -> Rows:
        return self._tokens.slice(start, stop)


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
