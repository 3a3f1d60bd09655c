"""Reads data once, for a hash of some fields of each record, or their order. Those of files are cached."""

import hashlib
from collections.abc import Sequence
from datetime import datetime, time
from itertools import islice
from numbers import Number
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..base.errors import DataError, ShardsError, cause_of
from ..base.generators import borrowed_generators
from ..cache import HOLDOUT_FIELDS, EntryKey, Store
from ..contract import IndexedSource, Rows, Source, decode_rows
from ..plan import Keys
from .dividing.ordered import UNREADABLE, Ordered

_HASH_VERSION = 2
_CHECKED_BLOCKS = 4

Field = str | int | Ordered
# For data that has no files to tell a change by. Each side of a holdout asks.
_IN_MEMORY: WeakKeyDictionary[Source, dict[Any, Keys]] = WeakKeyDictionary()


def field_hashes(data: IndexedSource, fields: Sequence[Field | None]) -> list[Keys | None]:
    """None for a field that is None, and two rows for one that is `Ordered`."""
    data, wanted = data.before_stored(), [field for field in fields if field is not None]
    listed = [_listed(data, field) for field in wanted]
    if all(hashes is not None for hashes in listed):
        table: Any = listed
    elif (identity := data.identity()) is None:
        known, key = _IN_MEMORY.setdefault(data.source, {}), (*wanted, data.records)
        table = known[key] = known[key] if key in known else _read(data, wanted)
    else:
        entry = EntryKey(ascii([identity, wanted, _HASH_VERSION]))
        table = _cached(data, wanted, Store(data.cache_dir, HOLDOUT_FIELDS), entry)
    found = {field: table[rows] for field, rows in zip(wanted, _rows_of(wanted)[0], strict=True)}
    return [None if field is None else found[field] for field in fields]


def _rows_of(fields: list[Field]) -> tuple[list[int | slice], int]:
    """Where each is in the table, and the table's height."""
    rows: list[int | slice] = []
    height = 0
    for field in fields:
        rows.append(slice(height, height + 2) if isinstance(field, Ordered) else height)
        height += 1 + isinstance(field, Ordered)
    return rows, height


def _listed(data: IndexedSource, field: Field) -> Keys | None:
    """With no file read, if the layout can tell."""
    if isinstance(field, Ordered) or not data.keeps_records():
        return None
    if field == "path" and data.layout.file_is_record:
        return data.layout.name_hashes()
    known = data.layout.listed_field(field)
    return None if known is None else np.array(list(map(hash_of, known[0])), np.uint64)[known[1]]


def _cached(data: IndexedSource, fields: list[Field], store: Store, key: EntryKey) -> Keys:
    content, height = store.get(key), _rows_of(fields)[1]
    if content and len(content) == 8 * height * data.records:
        table: Keys = np.frombuffer(content, "<u8").reshape(height, data.records)
        if _still_holds(table, data, fields):
            return table
    table = _read(data, fields)
    sources = data.layout.file_names()
    store.put(key, table.astype("<u8", copy=False).tobytes(), sources)
    return table


def _still_holds(table: Keys, data: IndexedSource, fields: list[Field]) -> bool:
    """The user may have edited a `decode` of their own, which no name in the cache tells."""
    if data.is_built_in():
        return True
    start = _read(data, fields, most_blocks=_CHECKED_BLOCKS)
    return np.array_equal(start, table[:, : start.shape[1]])


def _read(data: IndexedSource, fields: list[Field], most_blocks: int | None = None) -> Keys:
    places, height = _rows_of(fields)
    names = [field.name if isinstance(field, Ordered) else field for field in fields]
    table, at = np.zeros((height, data.records), np.uint64), 0
    with borrowed_generators():
        for _, raws in islice(data.raw_rows(), most_blocks):
            try:
                rows = decode_rows(data.source, raws)
                columns: list[Any] = [rows.field(name).records() for name in names]
            except Exception:
                columns = list(zip(*(_values(data, raws, row, at, names) for row in range(len(raws))), strict=True))
            for field, place, values in zip(fields, places, columns, strict=True):
                if isinstance(field, Ordered):
                    table[place, at : at + len(raws)] = field.words(values, data.first_id + at, data.locate)
                else:
                    table[place, at : at + len(raws)] = [hash_of(value) for value in values]
            at += len(raws)
    return table[:, :at]


def _values(data: IndexedSource, raws: Rows, row: int, first: int, fields: list[str | int]) -> list[Any]:
    """A record that cannot be decoded gets a side like any other. There, `on_error` deals with it."""
    try:
        record = decode_rows(data.source, raws.slice(row, row + 1))[0]
    except ShardsError:
        raise
    except Exception:
        return [UNREADABLE] * len(fields)
    try:
        return [record[field] for field in fields]
    except (LookupError, TypeError) as error:
        has = f"has the fields {list(record)!r:.300}" if isinstance(record, dict) else f"is a {type(record).__name__}"
        raise DataError(
            f"{data.locate(data.first_id + first + row)}: Holdout goes by {' and '.join(map(repr, fields))}, and the "
            f"record {has} ({cause_of(error)[:-1]}). Name a field that every record has before the hooks run."
        ) from None


def hash_of(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(_plain(value)).encode(), digest_size=8).digest(), "little")


def _plain(value: Any) -> Any:
    """Equal values give the same text in every process: 1 as 1.0 does, a tensor of it, and a CSV file's "1"."""
    if type(value) is str:
        # pandas writes all of a column's integers so in a file where one of them is missing.
        return value[:-2] if value.endswith(".0") and value[:-2].removeprefix("-").isdigit() else value
    if type(value) is bytes or value is None:
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, datetime) and not value.utcoffset() and value.time() == time():
        return str(value.date())  # As pandas writes such a column to CSV.
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Number):
        return str(int(value)) if value % 1 == 0 else value  # type: ignore[operator, call-overload]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return sorted(ascii([key, _plain(item)]) for key, item in value.items())
    if value is not UNREADABLE and str(value) == object.__repr__(value):
        raise DataError(
            f"Holdout cannot compare values of type {type(value).__name__}. Use a field of text or numbers."
        )
    return None if value is UNREADABLE else str(value)
