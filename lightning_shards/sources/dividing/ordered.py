"""Numbers and times of any type, or as text, in two words each that keep their order.

The first word is the nearest float. The second has what that lacks of a large integer, and the kind of the value.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from ...base.errors import DataError
from ...plan import Ints, Keys

UNREADABLE = object()
"""For the value of a record that cannot be decoded."""

_KINDS = "unreadable", "a number", "a time with no zone", "a time with a zone"
_NONE, _NUMBER, _LOCAL, _ZONED = range(len(_KINDS))
# Enough for the nanoseconds of any date. Larger numbers may count as equal, but never change places.
_MOST_LACKING = 1 << 16
_NUMBER_TEXT, _MONTH_TEXT = re.compile(r"[-+]?[0-9]*(\.[0-9]*)?([eE][-+]?[0-9]+)?"), re.compile(r"[0-9]{4}-[0-9]{2}")
_EPOCH, _ZONED_EPOCH, _MICROSECOND = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


@dataclass(frozen=True)
class Ordered:
    """A field that is read for the order of its values."""

    name: str | int

    def words(self, values: Sequence[Any], first: int, locate: Callable[[int], str]) -> Keys:
        """Two rows, for the records from the id `first` on."""
        nearest, rests = [-np.inf] * len(values), [_NONE] * len(values)
        for row, value in enumerate(values):
            if value is UNREADABLE:
                continue  # As the earliest, it stays in training. There, `on_error` deals with it.
            try:
                number, kind = _as_number(value)
                nearest[row] = near = float(number)
                rests[row] = max(min(int(number) - int(near), _MOST_LACKING), -_MOST_LACKING) * len(_KINDS) + kind
            except (ValueError, TypeError, OverflowError, RuntimeError):
                raise DataError(
                    f"{locate(first + row)}: Holdout takes the latest by {self.name!r}, and cannot tell how late "
                    f"{value!r:.100} is. Every record needs a number, a date, a time, or ISO text such as 2024-01-31 "
                    "or 2024-01-31T09:30. Correct the data, or convert the field in a subclass's `decode`."
                ) from None
        return np.stack([np.array(nearest).view(np.uint64), np.array(rests, np.int64).view(np.uint64)])

    def ranks(self, words: Keys, locate: Callable[[int], str]) -> Ints:
        """For each record, how many distinct values are lower than its own."""
        lacking, kinds = np.divmod(words[1].view(np.int64), len(_KINDS))
        if len(found := np.flatnonzero(np.bincount(kinds)[1:]) + 1) > 1:
            one, other = (f"{_KINDS[kind]} in {locate(int((kinds == kind).argmax()))}" for kind in found[:2])
            raise DataError(
                f"Holdout takes the latest by {self.name!r}, which is {one}, and {other}. Those cannot be compared. "
                "Write all in one way, or convert the field in a subclass's `decode`."
            )
        ranks = np.unique(words[0].view(np.float64), return_inverse=True)[1]
        return np.unique(ranks * 4 * _MOST_LACKING + lacking, return_inverse=True)[1] if lacking.any() else ranks


def _as_number(value: Any) -> tuple[Any, int]:
    """With its kind. Times are in nanoseconds."""
    if isinstance(value, int | float | Decimal):
        return value, _NUMBER
    if isinstance(value, str | bytes):
        text = (value if isinstance(value, str) else value.decode()).strip()
        if _NUMBER_TEXT.fullmatch(text):
            return int(text) if text.lstrip("+-").isdigit() else float(text), _NUMBER
        value = datetime.fromisoformat(f"{text}-01" if _MONTH_TEXT.fullmatch(text) else text)
    if isinstance(value, datetime):
        epoch, kind = (_EPOCH, _LOCAL) if value.utcoffset() is None else (_ZONED_EPOCH, _ZONED)
        return (value - epoch) // _MICROSECOND * 1000 + getattr(value, "nanosecond", 0), kind
    if isinstance(value, date):
        return (value - _EPOCH.date()) // _MICROSECOND * 1000, _LOCAL
    if isinstance(value, timedelta):
        return value // _MICROSECOND * 1000 + getattr(value, "nanoseconds", 0), _NUMBER
    if not hasattr(value, "item") or isinstance(item := value.item(), np.generic):
        raise TypeError
    # NumPy gives a time in nanoseconds as an integer.
    return (item, _LOCAL) if str(getattr(value, "dtype", "")) == "datetime64[ns]" else _as_number(item)
