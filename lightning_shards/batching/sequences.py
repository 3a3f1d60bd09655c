"""Samples of uneven length: measuring them, cutting them short, and the default collates that pad and pack them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..errors import OptionError
from .collate import CollateError, check_keys, collate

# What torch's losses and Hugging Face's models leave out.
_IGNORED_LABEL = -100


def default_sample_length(sample: Any) -> int:
    tokens = sample.get("input_ids") if isinstance(sample, Mapping) else sample
    if isinstance(tokens, list) or getattr(tokens, "ndim", 0) > 0:
        return len(tokens)  # type: ignore[arg-type]
    raise OptionError(
        f"Batching by length needs each sample's length, which is unknown for this {type(sample).__name__}. Have "
        '`transform` return a list, array or tensor, or a dict with "input_ids", or override the `sample_length` hook.'
    )


def truncate(sample: Any, length: int, longest: int) -> Any:
    """A sequence cut short, or a dict with each field of that length cut short. Anything else stays as it is."""
    if isinstance(sample, Mapping):
        return {key: truncate(value, length, longest) for key, value in sample.items()}
    return sample[:longest] if _length(sample) == length else sample


def collate_padded(samples: list[Any], pad_id: int) -> dict[str, Any]:
    """Pads each field that has a value per token, and adds `attention_mask`."""
    fields, lengths = _fields(samples)
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    batch = {
        key: _spread(column, real, key, pad_id) if _per_token(column, lengths) else collate(column, f"sample[{key!r}]")
        for key, column in fields.items()
    }
    return batch if "attention_mask" in batch else {**batch, "attention_mask": real.long()}


def collate_packs(packs: list[list[Any]], length: int, pad_id: int) -> dict[str, Any]:
    """Lays each pack's samples end to end. A field without a value per token becomes a list for each pack."""
    fields, lengths = _fields([sample for pack in packs for sample in pack])
    bounds = np.cumsum([0, *map(len, packs)]).tolist()
    spans = list(pairwise(bounds))
    real = torch.arange(length) < torch.tensor([sum(lengths[begin:end]) for begin, end in spans])[:, None]
    fields["position_ids"] = [np.arange(size) for size in lengths]
    fields["segment_ids"] = [np.full(lengths[i], i - begin + 1) for begin, end in spans for i in range(begin, end)]
    return {
        key: _spread(column, real, key, pad_id)
        if _per_token(column, lengths)
        else [column[begin:end] for begin, end in spans]
        for key, column in fields.items()
    }


def _fields(samples: list[Any]) -> tuple[dict[str, list[Any]], list[int]]:
    records = [sample if isinstance(sample, Mapping) else {"input_ids": sample} for sample in samples]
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


def _spread(column: Sequence[Any], real: torch.Tensor, key: str, pad_id: int) -> torch.Tensor:
    """The values one after another in the places where `real` is true, and padding elsewhere."""
    try:
        pieces = [
            torch.as_tensor(np.array(value) if isinstance(value, list) else value) for value in column if len(value)
        ]
        flat = torch.cat(pieces) if pieces else torch.zeros(0, dtype=torch.int64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CollateError(
            f"The default collate cannot pad sample[{key!r}]: {error}. Override the `collate` hook."
        ) from error
    # Embeddings and losses want int64, and an unsigned type could not hold the ignored label.
    flat = flat if flat.is_floating_point() or flat.dtype is torch.bool else flat.long()
    filler = {"input_ids": pad_id, "labels": _IGNORED_LABEL}.get(key, 0)
    spread = flat.new_full((*real.shape, *flat.shape[1:]), filler)
    spread[real] = flat
    return spread
