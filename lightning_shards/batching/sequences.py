"""Samples of uneven length: measuring them, cutting them, and the default collates that pad and pack them."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..base.errors import OptionError
from ..plan import offsets_of
from .collate import CollateError, check_keys, collate

# What torch's losses and Hugging Face's models leave out.
IGNORED_LABEL = -100
# The check for a dict is much quicker than that for the abstract class.
_MAPPINGS = (dict, Mapping)


def default_sample_length(sample: Any) -> int:
    tokens = sample.get("input_ids") if isinstance(sample, _MAPPINGS) else sample
    if isinstance(tokens, list) or getattr(tokens, "ndim", 0) > 0:
        return len(tokens)  # type: ignore[arg-type]
    raise OptionError(
        f"To batch or mix by length, samples need one, and it is unknown for this {type(sample).__name__}. Have "
        '`transform` return a list, array or tensor, or a dict with "input_ids", or override the `sample_length` hook.'
    )


def cut(sample: Any, length: float, start: int, stop: int) -> Any:
    """A part of a sequence, or a dict with that part of each field of that length. Anything else stays as it is."""
    if isinstance(sample, _MAPPINGS):
        return {key: cut(value, length, start, stop) for key, value in sample.items()}
    return sample[start:stop] if _length(sample) == length else sample


def can_be_cut(sample: Any, length: float) -> bool:
    if isinstance(sample, _MAPPINGS):
        return any(can_be_cut(value, length) for value in sample.values())
    return _length(sample) == length


def with_separator(sample: Any, separator: int) -> Any:
    """It is a label too, unless the last label is ignored. Other fields with a value per token repeat their last."""
    is_dict = isinstance(sample, _MAPPINGS)
    length = _length(sample.get("input_ids") if is_dict else sample)
    if length < 0:
        raise OptionError(
            f"Packing cannot put a separator after this {type(sample).__name__}. Have `transform` return a list, array "
            'or tensor, or a dict with "input_ids".'
        )
    if not is_dict:
        return _appended(sample, separator)
    result = dict(sample)
    for key, values in result.items():
        if key == "input_ids":
            result[key] = _appended(values, separator)
        elif _length(values) == length:
            last = values[-1] if length else int(key == "attention_mask")
            result[key] = _appended(values, separator if key == "labels" and last != IGNORED_LABEL else last)
    return result


def _appended(values: Any, last: Any) -> Any:
    if isinstance(values, list):
        return [*values, last]
    # A narrow type may not hold the separator.
    if isinstance(values, torch.Tensor):
        values = _widened(values) if len(values) else values.long()
        return torch.cat([values, torch.as_tensor(last, device=values.device).to(values.dtype)[None]])
    values = values.astype(np.int64) if values.dtype.kind in "iu" or not len(values) else values
    return np.concatenate([values, np.array([last], values.dtype)])


def collate_padded(samples: list[Any], pad_id: int, left: bool = False) -> dict[str, Any]:
    """Pads each field that has a value per token, and adds `attention_mask`."""
    fields, lengths = _fields(samples)
    real = np.arange(max(lengths))[:: -1 if left else 1] < np.array(lengths)[:, None]
    batch = {
        key: _spread(_joined(column, key), real, key, pad_id)
        if _per_token(column, lengths)
        else collate(column, f"sample[{key!r}]")
        for key, column in fields.items()
    }
    return batch if "attention_mask" in batch else {**batch, "attention_mask": torch.from_numpy(real.astype(np.int64))}


def collate_packs(packs: list[list[Any]], length: int, pad_id: int) -> dict[str, Any]:
    """Lays each pack's samples end to end. A field without a value per token becomes a list for each pack."""
    fields, lengths = _fields(list(chain.from_iterable(packs)))
    counts = np.array(list(map(len, packs)))
    firsts, starts = offsets_of(counts), offsets_of(np.array(lengths))
    real = np.arange(length) < np.diff(starts[firsts])[:, None]
    batch = {
        key: _spread(_joined(column, key), real, key, pad_id)
        if _per_token(column, lengths)
        else [column[begin:end] for begin, end in pairwise(firsts.tolist())]
        for key, column in fields.items()
    }
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    segments = np.repeat(np.arange(1, len(lengths) + 1) - np.repeat(firsts[:-1], counts), lengths)
    for key, values in ("position_ids", positions), ("segment_ids", segments):
        batch[key] = _spread(torch.from_numpy(values), real, key, pad_id)
    return batch


def _fields(samples: list[Any]) -> tuple[dict[str, list[Any]], list[int]]:
    records = [sample if isinstance(sample, _MAPPINGS) else {"input_ids": sample} for sample in samples]
    check_keys(records, "sample")
    lengths = [_length(record.get("input_ids")) for record in records]
    if -1 in lengths:
        raise CollateError(
            'The default collate pads and packs lists, arrays and tensors, and dicts with "input_ids". '
            f"For a {type(samples[lengths.index(-1)]).__name__} like this one, override the `collate` hook."
        )
    return {key: [record[key] for record in records] for key in records[0]}, lengths


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else -1


def _per_token(column: Sequence[Any], lengths: list[int]) -> bool:
    return list(map(_length, column)) == lengths


def _joined(column: Sequence[Any], key: str) -> torch.Tensor:
    """The samples' values one after another."""
    pieces = [value for value in column if len(value)]
    if set(map(type, pieces)) == {list} and type(pieces[0][0]) is int:
        # Several times faster than NumPy, which first looks for the type of each item.
        with suppress(struct.error, TypeError, ValueError, RuntimeError):
            packed = bytearray().join([struct.pack(f"{len(piece)}q", *piece) for piece in pieces])
            return torch.frombuffer(packed, dtype=torch.int64)
    try:
        tensors = [torch.as_tensor(np.array(value) if isinstance(value, list) else value) for value in pieces]
        flat = torch.cat(tensors) if tensors else torch.zeros(0, dtype=torch.int64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CollateError(
            f"The default collate cannot pad sample[{key!r}]: {error}. Override the `collate` hook."
        ) from error
    return _widened(flat)


def _widened(values: torch.Tensor) -> torch.Tensor:
    """Embeddings and losses want int64, and an unsigned type could not hold the ignored label."""
    return values if values.is_floating_point() or values.dtype is torch.bool else values.long()


def _spread(flat: torch.Tensor, real: NDArray[np.bool_], key: str, pad_id: int) -> torch.Tensor:
    """The values in the places where `real` is true, and padding elsewhere."""
    filler = {"input_ids": pad_id, "labels": IGNORED_LABEL}.get(key, 0)
    spread = flat.new_full((*real.shape, *flat.shape[1:]), filler)
    if flat.dtype is torch.int64 and flat.is_cpu:
        # NumPy copies each stretch of the mask at once, where torch first lists every index.
        spread.numpy()[real] = flat.numpy()
    else:
        spread[torch.from_numpy(real)] = flat
    return spread
