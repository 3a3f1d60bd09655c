"""The records that a reader holds, and how a step's rows are taken from them."""

import copy
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batching.messages import APART_FROM
from ..contract import ArrayRows, ColumnMap, Columns, NarrowRows, Records, Rows, concat
from ..contract.columns import Numbers
from ..plan import Ints

_LEAST_KEPT = 1 << 20
_NO_ROWS = Records([])
# Like `map`, but perhaps in threads.
Map = Callable[..., Iterator[Any]]


class Window:
    """The i-th record has `ids[i]`, and is row `order[i]` of the rows."""

    def __init__(self, rows: Rows, order: Ints, ids: Ints) -> None:
        self._rows, self._order, self.ids = rows, order, ids

    def rows(self, start: int, stop: int) -> Rows:
        """The result may be a view, which keeps the window in memory. No conversion of it does."""
        return self._rows.take_lazily(self._order[start:stop])


def window_of(parts: list[Rows], order: Ints, ids: Ints, in_threads: Map, memory: "WindowMemory") -> Window:
    tables = [part for part in parts if isinstance(part, Columns) and part.kind() == parts[0].kind()]
    if len(tables) == len(parts):
        return _TableWindow(tables, order, ids, in_threads, memory)
    return Window(concat(parts), order, ids)


class WindowMemory:
    """Gives a window the memory of an earlier one, of which no row is in use. New memory must first be zeroed."""

    def __init__(self) -> None:
        self._by_use: dict[Any, list[tuple[Any, Callable[[], object]]]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], use: Any = None) -> NDArray[Any]:
        if (size := math.prod(shape) * dtype.itemsize) < _LEAST_KEPT:
            return np.empty(shape, dtype)
        known = self._by_use.get(use, [])
        free = [memory for memory, in_use in known if in_use() is None and len(memory) >= size]
        memory = free[0] if free else _mapped(size + size // 16)  # Windows differ a little in size.
        # An array over foreign memory is the base of all its views, so it lives exactly as long as one of them does.
        array = np.frombuffer(memory, dtype, size // dtype.itemsize)
        self._by_use[use] = [(memory, weakref.ref(array)), *[one for one in known if one[0] is not memory][:2]]
        return array.reshape(shape)


def _mapped(size: int) -> mmap.mmap:
    """Unlike the allocator's memory, of which each thread would keep its own, this goes back when it is dropped."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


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

    def __init__(self, tables: list[Columns], order: Ints, ids: Ints, in_threads: Map, memory: WindowMemory) -> None:
        self._order, self.ids = order, ids
        by_type = defaultdict(list)
        for name, field in tables[0].fields.items():
            if isinstance(field, ArrayRows) and field.array.ndim == 1 and field.array.dtype.kind in "biuf":
                by_type[field.array.dtype].append(name)
        self._matrices = [
            (names, memory.empty((len(names), len(order)), dtype, dtype)) for dtype, names in by_type.items()
        ]
        targets = {name: row for names, matrix in self._matrices for name, row in zip(names, matrix, strict=True)}
        pieces = type(tables[0]).pieces(tables)
        self._kinds: dict[Any, type[ArrayRows]] = {}
        """Of the columns that are in the matrices."""
        self._nulls: dict[Any, NDArray[np.bool_]] = {}

        def prepare(name: Any) -> Rows:
            field, target = _joined(pieces[name](), partial(memory.empty, use=(name,))), targets.get(name)
            if target is None or not isinstance(field, ArrayRows):
                return field
            self._kinds[name] = type(field := field.take(order, target))
            if isinstance(field, Numbers) and field.nulls is not None:
                self._nulls[name] = field.nulls
            return _NO_ROWS

        # The other columns are the larger ones, so they go first.
        names = sorted(pieces, key=targets.__contains__)
        prepared = dict(zip(names, in_threads(prepare, names), strict=True))
        self._names, self._others = list(pieces), {name: prepared[name] for name in pieces if name not in self._kinds}

    def rows(self, start: int, stop: int) -> Rows:
        matrices = [(names, matrix[:, start:stop]) for names, matrix in self._matrices]
        nulls = {name: mask[start:stop] for name, mask in self._nulls.items()}
        return _TableSlice(
            self._names, self._kinds, matrices, nulls, self._others, self._order[start:stop], stop - start
        )


def _joined(pieces: list[Rows], empty: Callable[..., NDArray[Any]]) -> Rows:
    """Rows of several numbers, such as embeddings, are large, so they get the window's memory."""
    first, arrays = pieces[0], [piece.array for piece in pieces if isinstance(piece, ArrayRows)]
    is_wide = isinstance(first, ArrayRows) and first.array.ndim > 1 and first.array.dtype.kind in "biuf"
    if not (is_wide and len(pieces) > 1 and all(piece.kind() == first.kind() for piece in pieces)):
        return concat(pieces)
    joined: Any = copy.copy(first)
    joined.array = np.concatenate(arrays, out=empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype))
    return joined


def _to_send(matrix: Any) -> Any:
    """Long rows are sent as they lie. Short ones are first copied into one array, which spares a call for each."""
    return list(matrix) if matrix[0].nbytes >= APART_FROM else np.ascontiguousarray(matrix)


class _TableSlice(Columns):
    """The matrices hold only its rows. The other fields have them at `order`, or if that is None, are just those."""

    def __init__(
        self,
        names: list[Any],
        kinds: dict[Any, type[ArrayRows]],
        matrices: list[tuple[list[Any], Any]],
        nulls: dict[Any, NDArray[np.bool_]],
        others: dict[Any, Rows],
        order: Ints | None,
        length: int,
    ) -> None:
        self._names, self._kinds, self._matrices, self._nulls = names, kinds, matrices, nulls
        self._others, self._order, self._length = others, order, length

    @cached_property
    def fields(self) -> Mapping[Any, Rows]:  # type: ignore[override]
        return {name: self.field(name) for name in self._names}

    @cached_property
    def _views(self) -> dict[Any, NDArray[Any]]:
        return {name: row for names, matrix in self._matrices for name, row in zip(names, matrix, strict=True)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets only these rows, in a few large arrays."""
        matrices = [(names, _to_send(matrix)) for names, matrix in self._matrices]
        others = {name: self.field(name) for name in self._others}
        return _TableSlice, (self._names, self._kinds, matrices, self._nulls, others, None, self._length)

    def names(self) -> list[Any]:
        return list(self._names)

    def field(self, name: Any) -> Rows:
        if name in self._kinds:
            view = self._views[name]
            return Numbers(view, name, self._nulls.get(name)) if self._kinds[name] is Numbers else ArrayRows(view)
        return self._others[name] if self._order is None else self._others[name].take(self._order)

    def column_of(self, name: Any) -> Any:
        field = self.field(name)
        if self._order is not None and isinstance(field, ArrayRows) and field.is_plain() and field.array.flags.owndata:
            return field.array  # It was copied out of the window just now.
        return field.column()

    def columns(self) -> ColumnMap:
        copies: dict[Any, NDArray[Any]] = {}
        for names, matrix in self._matrices:
            copies.update(zip(names, np.array(matrix)))  # noqa: B905 - strict is slower
        # Whole numbers have no value for a null, so asking for such a column has to look at them.
        for name in (*self._others, *(name for name in self._nulls if copies[name].dtype.kind != "f")):
            copies.pop(name, None)
        return ColumnMap(self, copies)
