"""The results of some neighbouring records as one item of an item file, and the way back to `Rows`.

Runs of numbers become one array with their lengths, so that reading them takes no Python for each.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...base.errors import BadRecord, BadValuesError
from ...contract import Columns, Mixed, Ragged, Records, Rows, concat


class Failure(NamedTuple):
    """In place of a bad record's result. It is never stored, since its cause may be mended."""

    cause: str


class _Failures(Records):
    """Whatever is asked of them names them as bad records."""

    def records(self) -> NoReturn:
        raise BadValuesError({row: BadRecord(failure.cause) for row, failure in enumerate(self.items)})

    def has_fields(self) -> NoReturn:
        self.records()


def as_item(results: Sequence[Any]) -> list[Any]:
    bad = [row for row, one in enumerate(results) if type(one) is Failure]
    good = [one for one in results if type(one) is not Failure] if bad else results
    if good and all(type(one) is dict and list(one) == list(good[0]) for one in good):
        return [bad, len(good), {name: _as_column([one[name] for one in good]) for name in good[0]}]
    return [bad, len(good), _as_column(good)]


def _as_column(values: Sequence[Any]) -> Any:
    """A list as it is, or a tuple for `Ragged`."""
    kinds = set(map(type, values))
    if kinds == {np.ndarray}:
        forms = {(one.ndim, one.dtype) for one in values}
        if forms == {(1, values[0].dtype)} and values[0].dtype.kind in "biuf" and values[0].dtype.isnative:
            return np.concatenate(values), np.fromiter(map(len, values), np.int64), False
    elif kinds == {list} and (numbers := _numbers_in(values)) is not None:
        return numbers, np.fromiter(map(len, values), np.int64), True
    return list(values)


def _numbers_in(lists: Sequence[list[Any]]) -> Any:
    """None unless they are all of Python's integers, or all of its floats."""
    kinds = set(map(type, chain.from_iterable(lists)))
    if kinds == {float}:
        return np.fromiter(chain.from_iterable(lists), np.float64)
    if not kinds <= {int}:
        return None
    try:
        numbers = np.frombuffer(b"".join([struct.pack(f"{len(one)}q", *one) for one in lists]), np.int64)
    except struct.error:
        return None
    low, high = numbers.min(initial=0), numbers.max(initial=0)
    fitting = (one for one in (np.uint8, np.uint16, np.int32) if np.iinfo(one).min <= low and high <= np.iinfo(one).max)
    return numbers.astype(next(fitting, np.int64))


def rows_of_item(item: list[Any], again: Callable[[int], Any]) -> Rows:
    """`again` gives the result of the record in a row, for those that were bad."""
    bad, count, stored = item
    rows = _rows_of(stored) if type(stored) is not dict else Columns({k: _rows_of(v) for k, v in stored.items()}, count)
    if not bad:
        return rows
    others = list(map(again, bad))
    rest = concat([(_Failures if type(one) is Failure else Records)([one]) for one in others])
    is_bad = np.isin(np.arange(count + len(bad)), bad)
    return Mixed([rows, rest], np.argsort(np.argsort(is_bad, kind="stable"))) if count else rest


def _rows_of(column: Any) -> Rows:
    return Records(column) if type(column) is list else Ragged(*column)
