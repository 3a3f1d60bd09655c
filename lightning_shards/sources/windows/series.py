"""Finds the stretches of rows in which a field keeps its value. That takes a read of the data, so it is cached."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import DataError, ShardsError, cause_of
from ...base.generators import borrowed_generators
from ...cache import HOLDOUT_FIELDS, EntryKey, Store
from ...contract import ArrayRows, IndexedSource, Rows, decode_rows
from ...plan import Ints, Keys
from ..field_hashes import hash_of

_VERSION = 1
_CHECKED_BLOCKS = 4


class Stretches(NamedTuple):
    starts: Ints
    """The first row of each."""
    keys: Keys
    """A hash of each one's value."""


def stretches_of(data: IndexedSource, field: str | int, may_come_back: bool = False) -> Stretches:
    if (identity := data.identity()) is None:
        return _read(data, field, may_come_back)[0]
    store, key = Store(data.cache_dir, HOLDOUT_FIELDS), EntryKey(ascii([identity, field, may_come_back, _VERSION]))
    if content := store.get(key):
        starts, keys = np.frombuffer(content, "<u8").reshape(2, -1)
        if _still_holds(known := Stretches(starts.astype(np.int64), keys), data, field):
            return known
    found = _read(data, field, may_come_back)[0]
    store.put(key, b"".join(array.astype("<u8").tobytes() for array in found), data.layout.file_names())
    return found


def decoded(data: IndexedSource, first: int, raws: Rows) -> Rows:
    """Of the rows from `first` on. A bad one cannot be left out, since its neighbours would close the gap."""
    try:
        return decode_rows(data.source, raws).parsed()
    except Exception:
        for row in range(len(raws)):
            try:
                decode_rows(data.source, raws.slice(row, row + 1)).records()
            except Exception as error:
                cause = error if isinstance(error, ShardsError) else cause_of(error)
                raise DataError(
                    f"{data.locate(first + row)}: {cause} Windows cannot pass over a row of a series. Mend it."
                ) from error
        raise


def _still_holds(known: Stretches, data: IndexedSource, field: str | int) -> bool:
    """The user may have edited a `decode` of their own, which no name in the cache tells."""
    if data.is_built_in():
        return True
    found, rows = _read(data, field, True, _CHECKED_BLOCKS)
    return all(np.array_equal(new, old[known.starts < rows]) for new, old in zip(found, known, strict=True))


def _read(
    data: IndexedSource, field: str | int, may_come_back: bool, most_blocks: int | None = None
) -> tuple[Stretches, int]:
    """With the number of rows that were read."""
    starts, keys, seen, rows = list[int](), list[int](), set[int](), 0
    with borrowed_generators():
        for first, raws in islice(data.raw_rows(), most_blocks):
            rows = first + len(raws)
            for row, value in _changes(_field_of(data, first, raws, field)):
                if keys[-1:] == [key := hash_of(value)]:
                    continue
                if key in seen and not may_come_back:
                    raise DataError(
                        f"{data.locate(first + row)}: {field!r} is {value!s:.100} again, after other values. It first "
                        f"was so in {data.locate(starts[keys.index(key)])}. Windows needs the rows of a series "
                        f"together, so sort the data by {field!r}, and then by time."
                    )
                starts.append(first + row)
                keys.append(key)
                seen.add(key)
    return Stretches(np.array(starts, np.int64), np.array(keys, np.uint64)), rows


def _field_of(data: IndexedSource, first: int, raws: Rows, field: str | int) -> Rows:
    rows = decoded(data, first, raws)
    try:
        return rows.field(field)
    except (LookupError, TypeError):
        row, record = next((row, one) for row, one in enumerate(rows) if not isinstance(one, dict) or field not in one)
        has = f"has the fields {list(record)!r:.300}" if isinstance(record, dict) else "has no fields"
        raise DataError(
            f"{data.locate(first + row)}: Windows goes by {field!r}, and the row {has}. Name a field that every row "
            "has, and that columns= does not leave out."
        ) from None


def _changes(field: Rows) -> Iterator[tuple[int, Any]]:
    """The first row, and each whose value may differ from the one before, with that value."""
    values = field.array if isinstance(field, ArrayRows) and field.is_plain() else np.fromiter(field, object)
    rows = np.flatnonzero(np.append(True, (values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))))
    return zip(rows.tolist(), values[rows], strict=True)
