"""From what `predict_step` returns to plain values, one for each record."""

from collections.abc import Mapping
from datetime import date, time, timedelta
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from ..base.errors import OptionError
from ..batching.collate import LISTED

RECORD_ID, SET, _PREDICTION = "record_id", "set", "prediction"

# Arrays of numbers stay arrays, so that Parquet can keep their type.
Column = list[Any] | NDArray[Any]


def columns_of(outputs: Any, ours: Mapping[str, list[Any]], count: int, packed: bool) -> dict[str, Column]:
    """Our own columns, and then the model's."""
    columns: dict[str, Column] = dict(ours)
    for key, value in outputs.items() if isinstance(outputs, Mapping) else [(_PREDICTION, outputs)]:
        if key in ours:
            raise OptionError(f"predict_step returned the key {key!r}, which PredictionWriter fills itself. Rename it.")
        where = f"predict_step's result[{key!r}]" if isinstance(outputs, Mapping) else "predict_step's result"
        columns[_name(key, where)] = _column(value, count, where, packed)
    if not columns:
        raise OptionError("predict_step returned an empty dict, so with record_id=False there is nothing to write.")
    return columns


def records_of(columns: Mapping[str, Column]) -> list[dict[str, Any]]:
    lists = [column if isinstance(column, list) else column.tolist() for column in columns.values()]
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def _column(value: Any, count: int, where: str, packed: bool) -> Column:
    if isinstance(value, Mapping) and value:
        return records_of(
            {_name(key, where): _column(part, count, f"{where}[{key!r}]", packed) for key, part in value.items()}
        )
    if isinstance(value, tuple) and all(entry is None or isinstance(entry, LISTED) for entry in value):
        value = list(value)  # As the default collate gives the texts of tuple samples.
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    # A tuple may hold a value for each record or a tensor for each output, and some batch sizes would fit both.
    if not (value.ndim if is_array else isinstance(value, list)):
        raise OptionError(
            f"{where} is {'a single number' if is_array else f'of type {type(value).__name__}'}. PredictionWriter "
            "needs a tensor, array or list with one entry for each record, or a dict of those."
        )
    if len(value) != count:
        cure = "for each sample, pack after pack (see `segment_ids`)" if packed else "for each record, in order"
        raise OptionError(f"{where} has {len(value)} entries for a batch of {count} records. Return one {cure}.")
    if isinstance(value, torch.Tensor):
        # NumPy lacks some of torch's narrow floats.
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.astype(np.float32) if value.dtype == np.float16 else value
    return [_plain(entry, where) for entry in value]


def _plain(value: Any, where: str) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if not isinstance(value, torch.Tensor) and value.dtype.kind in "mM":
            # `tolist` would give nanoseconds as a bare number.
            return [_plain(entry, where) for entry in np.asarray(value)] if value.ndim else str(value)
        value = value.tolist()
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, date | time | timedelta):
        return value.isoformat() if hasattr(value, "isoformat") else msgspec.to_builtins(value)
    if isinstance(value, LISTED):
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(entry, where) for entry in value]
    if isinstance(value, Mapping):
        return {_name(key, where): _plain(entry, where) for key, entry in value.items()}
    raise OptionError(f"{where} holds a {type(value).__name__}. Turn it into numbers, strings, lists or dicts.")


def _name(key: Any, where: str) -> str:
    if not isinstance(key, str):
        raise OptionError(f"{where} has the key {key!r}. Keys name columns, so make them strings.")
    return key
