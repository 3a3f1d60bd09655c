"""Some records, held in whatever form is cheapest: a list, arrays, an Arrow table, or JSON that is not parsed yet."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from itertools import chain
from operator import itemgetter, methodcaller
from typing import Any, Self

import numpy as np

from ..base.errors import BadValuesError, DataError
from ..plan import Ints, find, offsets_of


class Rows(Sequence[Any]):
    """A subclass needs `__len__`, `take`, `records` and `join`. It overrides the rest to spare the work per record.

    A conversion that fails for some records only raises `BadValuesError`.
    """

    @abstractmethod
    def take(self, rows: Ints) -> "Rows":
        """These rows, in this order. The result keeps no other row in memory."""

    @abstractmethod
    def records(self) -> list[Any]: ...

    @classmethod
    @abstractmethod
    def join(cls, parts: list[Self]) -> "Rows":
        """Parts of one `kind`, laid end to end."""

    def slice(self, start: int, stop: int) -> "Rows":
        """As `take`, for neighbouring rows."""
        return self.take(np.arange(start, stop))

    def take_lazily(self, rows: Ints) -> "Rows":
        """As `take`, but the result may keep other rows in memory. No conversion or pickle of it does."""
        return self.take(rows)

    def kind(self) -> object:
        """Equal for rows that can be joined with no change to any value."""
        return type(self)

    def columns(self) -> Any:
        """What `transform_batch` gets: a mapping from name to column for dict records, and else the one column."""
        return ColumnMap(self) if self.has_fields() else self.column()

    def column(self) -> Any:
        """All records as one array or list."""
        return self.records()

    def has_fields(self) -> bool:
        return False

    def names(self) -> list[Any]:
        """Of the fields."""
        return []

    def field(self, name: Any) -> "Rows":
        raise KeyError(name)

    def column_of(self, name: Any) -> Any:
        return self.field(name).column()

    def parsed(self) -> "Rows":
        """The same records, with any parsing that was put off done now."""
        return self

    def for_collate(self) -> "Rows":
        """The same records, fully converted, in the form that the default collate is quickest on."""
        return Records(self.records())

    def stacked(self) -> Any | None:
        """The array or tensor that the default collate would stack these records into, if it is at hand."""
        return None

    def __getitem__(self, item: Any) -> Any:
        rows = range(len(self))[item]
        records = self.take(np.array(rows, np.int64, ndmin=1)).records()
        return records if isinstance(rows, range) else records[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.records())


class Records(Rows):
    """A list of Python objects."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def take(self, rows: Ints) -> Self:
        return type(self)(pick(self.items, rows))

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.items[start:stop])

    def records(self) -> list[Any]:
        return self.items

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        items: list[Any] = []
        for part in parts:
            items += part.items
        return cls(items)

    def column(self) -> list[Any]:
        return list(self.records())

    def has_fields(self) -> bool:
        found = {issubclass(kind, Mapping) for kind in set(map(type, self.items))}
        if len(found) > 1:
            cause = ValueError("it is not a dict, but other records are, so they do not make columns. Mend it")
            raise BadValuesError({row: cause for row, item in enumerate(self.items) if not isinstance(item, Mapping)})
        return True in found

    def names(self) -> list[Any]:
        return list(dict.fromkeys(chain.from_iterable(self.items)))

    def field(self, name: Any) -> Rows:
        return Records(list(map(itemgetter(name), self.items)))


class _TypesDifferError(DataError):
    pass


class Mixed(Rows):
    """Rows of several kinds, as from files whose schemas differ. Each record keeps its own."""

    def __init__(self, parts: list[Rows], order: Ints | None = None) -> None:
        """Row `i` is row `order[i]` of the parts laid end to end."""
        self._parts = parts
        self._starts = offsets_of(np.array(list(map(len, parts)), np.int64))
        self._order = np.arange(self._starts[-1]) if order is None else order

    def __len__(self) -> int:
        return len(self._order)

    def take(self, rows: Ints) -> Rows:
        wanted = self._order[rows]
        owners = find(self._starts, wanted)
        numbers = np.unique(owners).tolist() or [0]
        parts = [self._parts[number].take(wanted[owners == number] - self._starts[number]) for number in numbers]
        return parts[0] if len(parts) == 1 else Mixed(parts, np.argsort(np.argsort(owners, kind="stable")))

    def records(self) -> list[Any]:
        return pick(list(chain.from_iterable(self._each(methodcaller("records")))), self._order)

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        starts = offsets_of(np.array(list(map(len, parts)), np.int64))
        order = np.concatenate([part._order + start for part, start in zip(parts, starts, strict=False)])
        return Mixed([inner for part in parts for inner in part._parts], order)

    def column(self) -> Any:
        columns = self._each(methodcaller("column"))
        kinds = sorted(set(map(_describe, columns)))
        if len(kinds) > 1:
            raise _TypesDifferError(
                f"The files disagree: some hold {kinds[0]} and others {kinds[1]}. Write them with one schema, or use "
                "`transform`, which takes each record as it is."
            )
        if isinstance(columns[0], list):
            return pick(list(chain.from_iterable(columns)), self._order)
        return np.concatenate(columns)[self._order]

    def has_fields(self) -> bool:
        return all(self._each(methodcaller("has_fields")))

    def names(self) -> list[Any]:
        return list(dict.fromkeys(name for part in self._parts for name in part.names()))

    def field(self, name: Any) -> Rows:
        return Mixed([part.field(name) for part in self._parts], self._order)

    def _each(self, convert: Callable[[Rows], Any]) -> list[Any]:
        results = []
        for part, start in zip(self._parts, self._starts.tolist(), strict=False):
            try:
                results.append(convert(part))
            except BadValuesError as error:
                rows = np.argsort(self._order).tolist()
                raise BadValuesError({rows[start + row]: cause for row, cause in error.causes.items()}) from None
        return results


class MissingFieldError(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class ColumnMap(MutableMapping[Any, Any]):
    """The columns of dict records, by name. Each is converted when it is first asked for."""

    def __init__(self, rows: Rows, ready: dict[Any, Any] | None = None) -> None:
        self._rows, self._columns = rows, ready or {}
        self._assigned: set[Any] = set()
        self._deleted: set[Any] = set()

    def __getitem__(self, name: Any) -> Any:
        if name not in self._columns:
            try:
                if name in self._deleted:
                    raise KeyError(name)
                self._columns[name] = self._rows.column_of(name)
            except KeyError:
                fault = "Only some records have" if name in self else f"The records have {list(self)!r:.300}, and not"
                raise MissingFieldError(
                    f"{fault} the field {name!r}. columns.get({name!r}) gives a list with None where it is missing."
                ) from None
            except _TypesDifferError as error:
                raise DataError(f"Column {name!r} cannot be one array. {error}") from None
        return self._columns[name]

    def get(self, name: Any, default: Any = None) -> list[Any]:
        """`record.get(name, default)` for each record: a list, whichever records have the field."""
        if name in self._assigned:
            return list(self._columns[name])
        if name in self._deleted:
            return [default] * len(self._rows)
        try:
            return list(self._rows.field(name).records())
        except KeyError:
            return [record.get(name, default) for record in self._rows.records()]

    def __setitem__(self, name: Any, column: Any) -> None:
        self._columns[name] = column
        self._assigned.add(name)

    def __delitem__(self, name: Any) -> None:
        if name not in self:
            raise KeyError(name)
        self._deleted.add(name)
        self._assigned.discard(name)
        self._columns.pop(name, None)

    def __or__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: None if name in other else self[name] for name in self} | dict(other)

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<columns {list(self)} of {len(self._rows)} records>"

    def _names(self) -> dict[Any, Any]:
        return {name: None for name in self._rows.names() if name not in self._deleted} | self._columns


def concat(parts: list[Rows]) -> Rows:
    """The parts laid end to end. Those of one kind are joined, so that a later `take` is one call for each kind."""
    if len(parts) <= 1:
        return parts[0] if parts else Records([])
    kinds: list[object] = []
    labels = []
    for part in parts:
        if (kind := part.kind()) not in kinds:
            kinds.append(kind)
        labels.append(kinds.index(kind))
    if len(kinds) == 1:
        return type(parts[0]).join(parts)
    alike = [[part for part, its in zip(parts, labels, strict=True) if its == label] for label in range(len(kinds))]
    by_kind = np.argsort(np.repeat(labels, list(map(len, parts))), kind="stable")
    return Mixed(list(map(concat, alike)), np.argsort(by_kind))


def pick(items: Sequence[Any], rows: Ints) -> list[Any]:
    return list(itemgetter(*rows.tolist())(items)) if len(rows) > 1 else [items[row] for row in rows.tolist()]


def _describe(column: Any) -> str:
    if isinstance(column, list):
        return "Python objects"
    # Times of any unit can be joined.
    name = column.dtype.type.__name__ if column.dtype.kind in "mM" else column.dtype
    return f"{name}{f' of shape {column.shape[1:]}' if column.ndim > 1 else ''}"
