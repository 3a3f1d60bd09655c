"""Samples of uneven length: measuring them, cutting them, and the default collates that pad and pack them."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..base.errors import OptionError
from ..plan import offsets_of
from .collate import CollateError, check_keys, collate
from .fields import IGNORED_LABEL, FieldKinds, filler_of, is_target

# The check for a dict is much quicker than that for the abstract class.
_MAPPINGS = (dict, Mapping)


class Padding(NamedTuple):
    pad_id: int | None
    of_models: tuple[int, ...]
    """The pad ids to use if the user has given none."""
    values: Mapping[str, float]

    def of(self, key: str, values: torch.Tensor) -> float:
        if key != "input_ids" or key in self.values:
            return filler_of(key, values, self.values)
        if self.pad_id is not None or not _are_tokens(values):
            return self.pad_id or 0
        if len(self.of_models) > 1:
            raise OptionError(f"The models have the pad ids {self.of_models}. Say which: TokenBudget(..., pad_id=...).")
        return self.of_models[0] if self.of_models else 0


def default_sample_length(sample: Any) -> int:
    tokens = sample.get("input_ids") if isinstance(sample, _MAPPINGS) else sample
    if isinstance(tokens, list) or getattr(tokens, "ndim", 0) > 0:
        return len(tokens)  # type: ignore[arg-type]
    raise OptionError(
        f"To batch or mix by length, samples need one, and it is unknown for this {type(sample).__name__}. Have "
        '`transform` return a list, array or tensor, or a dict with "input_ids", or override the `sample_length` hook.'
    )


def fields_of_other_lengths(sample: Any) -> list[str]:
    length = _length(sample.get("input_ids")) if isinstance(sample, _MAPPINGS) else -1
    return [key for key, value in sample.items() if _length(value) != length] if length >= 0 else []


def cut(sample: Any, length: float, start: int, stop: int, kinds: FieldKinds | None) -> Any:
    """A part of a sequence, or a dict with that part of each field that has a value per token. The rest stays."""
    if not isinstance(sample, _MAPPINGS):
        return sample[start:stop] if _length(sample) == length else sample
    kinds = kinds if _length(sample.get("input_ids")) == length else None
    return {
        key: value
        if kinds and _length(value) == length and not kinds.is_per_token(key, True)
        else cut(value, length, start, stop, None)
        for key, value in sample.items()
    }


def can_be_cut(sample: Any, length: float) -> bool:
    if isinstance(sample, _MAPPINGS):
        return any(can_be_cut(value, length) for value in sample.values())
    return _length(sample) == length


def with_separator(sample: Any, separator: int, kinds: FieldKinds) -> Any:
    """It is one of the "labels", unless the last is ignored, and no other target. Other fields repeat their last."""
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
        elif (own := _length(values)) >= 0 and kinds.is_per_token(key, own == length):
            last = values[-1] if length else int(key == "attention_mask")
            if is_target(key) and _length(last) < 0:
                values = values if isinstance(values, list) else values * 1  # Booleans become numbers.
                last = separator if key == "labels" and last != IGNORED_LABEL else IGNORED_LABEL
            result[key] = _appended(values, last)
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


def collate_padded(samples: list[Any], padding: Padding, side: str | None, generates: bool) -> dict[str, Any]:
    """Pads each field that has a value per token, and adds `attention_mask`.

    A field of one length comes out the same whether or not that is the tokens' length, so its kind does not matter.
    """
    fields, lengths = _fields(samples)
    tokens = _joined(fields["input_ids"], "input_ids")
    is_left = side == "left" or (side is None and generates and _are_tokens(tokens))
    real = np.arange(max(lengths))[:: -1 if is_left else 1] < np.array(lengths)[:, None]
    batch = {}
    for key, column in fields.items():
        own = list(map(_length, column))
        if key == "input_ids" or (own == lengths and not real.all()):
            batch[key] = _spread(tokens if key == "input_ids" else _joined(column, key), real, key, padding)
            continue
        if min(own) == max(own) >= 0:
            with suppress(CollateError):
                flat = _joined(column, key)
                batch[key] = flat.view(len(own), own[0], *flat.shape[1:])
                continue
        batch[key] = collate(column, f"sample[{key!r}]")
    return batch if "attention_mask" in batch else {**batch, "attention_mask": torch.from_numpy(real.astype(np.int64))}


def collate_packs(packs: list[list[Any]], length: int, padding: Padding, kinds: FieldKinds) -> dict[str, Any]:
    """Lays each pack's samples end to end. A field without a value per token becomes a list for each pack."""
    fields, lengths = _fields(list(chain.from_iterable(packs)))
    counts = np.array(list(map(len, packs)))
    firsts, starts = offsets_of(counts), offsets_of(np.array(lengths))
    real = np.arange(length) < np.diff(starts[firsts])[:, None]
    batch = {
        key: _spread(_joined(column, key), real, key, padding)
        if _per_token(column, key, lengths, kinds)
        else [column[begin:end] for begin, end in pairwise(firsts.tolist())]
        for key, column in fields.items()
    }
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    segments = np.repeat(np.arange(1, len(lengths) + 1) - np.repeat(firsts[:-1], counts), lengths)
    for key, values in ("position_ids", positions), ("segment_ids", segments):
        batch[key] = _spread(torch.from_numpy(values), real, key, padding)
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


def _per_token(column: Sequence[Any], key: str, lengths: list[int], kinds: FieldKinds) -> bool:
    own = list(map(_length, column))
    return max(own) >= 0 and kinds.is_per_token(key, own == lengths, is_proof=min(lengths) < max(lengths))


def _are_tokens(values: torch.Tensor) -> bool:
    """And not sound or features, to which a language model's ways of padding do not apply."""
    return values.dtype is torch.int64 and values.ndim == 1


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
    if is_target(key) and not flat.is_floating_point():
        return flat.long()
    # Such as a picture's bytes.
    return flat if flat.ndim > 1 and flat.dtype is torch.uint8 and key != "input_ids" else _widened(flat)


def _widened(values: torch.Tensor) -> torch.Tensor:
    """Embeddings and losses want int64, and an unsigned type could not hold the ignored label."""
    return values if values.is_floating_point() or values.dtype is torch.bool else values.long()


def _spread(flat: torch.Tensor, real: NDArray[np.bool_], key: str, padding: Padding) -> torch.Tensor:
    """The values in the places where `real` is true, and padding elsewhere."""
    spread = flat.new_full((*real.shape, *flat.shape[1:]), padding.of(key, flat))
    if flat.dtype is torch.int64 and flat.is_cpu:
        # NumPy copies each stretch of the mask at once, where torch first lists every index.
        spread.numpy()[real] = flat.numpy()
    else:
        spread[torch.from_numpy(real)] = flat
    return spread
