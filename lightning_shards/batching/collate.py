"""The default collate: torch's results, sooner for plain values, with errors that name the field."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Integral, Real
from operator import itemgetter
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch.utils.data import default_collate

from ..base.errors import ShardsError
from ..contract import Columns, Rows

_DTYPES = {int: np.dtype(np.int64), float: np.dtype(np.float64), bool: np.dtype(np.bool_), np.float32: np.dtype("f4")}
# No tensor holds these, so they stay a list.
LISTED = (str, bytes, date, time, timedelta, Decimal, UUID, np.datetime64, np.timedelta64)


class CollateError(ShardsError):
    """Samples that the default collate cannot put into one batch."""

    rows: tuple[int, ...] = ()
    """Two samples that differ, if that is the cause."""


class Unfinished(ABC):
    """Stands in a sample for a tensor that is made later, for the whole batch and on its device."""

    @staticmethod
    @abstractmethod
    def collated(samples: Sequence[Any]) -> "UnfinishedBatch":
        """Some of them may be finished arrays."""


class UnfinishedBatch(ABC):
    @abstractmethod
    def finished(self, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """For a bad record it raises `BadValuesError`, by the record's id."""


def collate_rows(rows: Rows, field: str = "sample") -> Any:
    """What `collate` gives for the records. Arrays and tensors become the batch as they are."""
    stacked = rows.stacked()
    if stacked is None:
        if isinstance(rows, Columns):
            return {name: collate_rows(column, f"{field}[{name!r}]") for name, column in rows.fields.items()}
        return collate(rows.records(), field)
    if not isinstance(stacked, np.ndarray):
        return stacked
    # A hook may return a view, or an array that is read-only.
    return torch.from_numpy(stacked if stacked.flags.carray else stacked.copy())


def collate(samples: Sequence[Any], field: str = "sample") -> Any:
    first = samples[0]
    kind = type(first)
    if isinstance(first, LISTED) or (first is None and _is_text_with_nulls(samples, field)):
        return _without_numbers(samples, field)
    if kind in _DTYPES and set(map(type, samples)) == {kind}:
        with suppress(OverflowError):
            return torch.from_numpy(np.fromiter(samples, _DTYPES[kind], len(samples)))
    if field == "sample" and type(None) in map(type, samples):
        raise CollateError("A sample is None. Does `transform` lack a return? To leave records out, override `keep`.")
    if isinstance(first, np.ndarray | Unfinished):
        for its_kind in set(map(type, samples)):
            if issubclass(its_kind, Unfinished):
                return its_kind.collated(samples)
    try:
        if kind is dict:
            return _collate_dicts(samples, field)
        if kind is tuple or kind is list:
            if len(lengths := set(map(len, samples))) > 1:
                raise ValueError(f"its length varies from {min(lengths)} to {max(lengths)}")
            return [collate(column, f"{field}[{place}]") for place, column in enumerate(zip(*samples, strict=True))]
        if kind is np.ndarray:
            if first.dtype.kind in "mMO" and any(isinstance(value, LISTED) for one in samples for value in one.flat):
                return list(samples)
            if all(type(other) is kind and other.dtype == first.dtype for other in samples):
                if first.dtype.kind in "biuf":
                    return torch.from_numpy(np.stack(samples))
            elif {other.dtype.kind for other in map(np.asarray, samples)} in ({"f", "i"}, {"f", "u"}):
                # torch would make float32 of int64 and float32.
                return torch.from_numpy(np.stack(samples))
        elif kind is torch.Tensor and first.layout is torch.strided and not first.is_nested:
            # torch's own version would put even the smallest result in shared memory.
            return torch.stack(list(samples))
        elif (first is None or isinstance(first, Real)) and _are_mixed_numbers(samples):
            return _as_float64(samples)
        return default_collate(list(samples))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        kinds = " and ".join(sorted({type(sample).__name__ for sample in samples}))
        other = next((row for row, sample in enumerate(samples) if _form(sample) != _form(first)), None)
        raise _failure(f"{field} ({kinds}): {error}", other) from error


def _without_numbers(samples: Sequence[Any], field: str) -> Sequence[Any]:
    """Such a batch fails if the number comes first, so it must if the text does. pandas' null for text is NaN."""
    if len(set(map(type, samples))) > 1:
        for row, sample in enumerate(samples):
            if isinstance(sample, Real) and not isinstance(sample, LISTED) and sample == sample:
                raise _failure(f"{field}: it is the number {sample} in one sample, and no number in another", row)
    return samples


def _form(sample: Any) -> object:
    return type(sample), len(sample) if type(sample) in (list, tuple) else getattr(sample, "shape", None)


def _are_mixed_numbers(samples: Sequence[Any]) -> bool:
    """Floats among other numbers or nulls. torch would let the first sample choose the type."""
    kinds = set(map(type, samples))
    has_floats = any(issubclass(kind, float | np.floating) for kind in kinds)
    return len(kinds) > 1 and has_floats and all(issubclass(kind, Real | None) for kind in kinds)


def _as_float64(numbers: Sequence[Any]) -> torch.Tensor:
    """A null becomes NaN."""
    array = np.array(numbers, np.float64)
    for row in np.flatnonzero(np.abs(array) >= 2**53).tolist():
        if isinstance(number := numbers[row], Integral) and int(array[row]) != int(number):
            raise ValueError(f"it has floats, and float64 cannot hold {number}")
    return torch.from_numpy(array)


def _is_text_with_nulls(samples: Sequence[Any], field: str) -> bool:
    """Text stays a list whatever else it holds, so a null must not fail for coming first."""
    first = next((sample for sample in samples if sample is not None), None)
    return field != "sample" if first is None else isinstance(first, LISTED)


def _collate_dicts(samples: Sequence[Any], field: str) -> dict[Any, Any]:
    first = samples[0]
    try:
        if sum(map(len, samples)) == len(first) * len(samples):
            return {key: collate(list(map(itemgetter(key), samples)), f"{field}[{key!r}]") for key in first}
    except KeyError:
        pass
    check_keys(samples, field)
    return default_collate(list(samples))


def check_keys(samples: Sequence[Any], field: str) -> None:
    for row, sample in enumerate(samples):
        for key in sample.keys() ^ samples[0].keys():
            raise _failure(f"{field}[{key!r}]: only some samples have this key", row)


def _failure(cause: str, other: int | None) -> CollateError:
    """`other` is a sample that differs from the first."""
    error = CollateError(
        f"The default collate cannot batch {cause}. Override the `collate` hook, or make the samples alike "
        "in `transform`."
    )
    error.rows = () if other is None else (0, other)
    return error
