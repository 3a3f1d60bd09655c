"""Samples of uneven length: measuring them, cutting them, and the default collates that pad and pack them."""

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..base.errors import OptionError
from ..contract import Columns, Ragged, Rows
from ..plan import offsets_of
from .collate import CollateError, check_keys, collate
from .fields import (
    BESIDE_TOKENS,
    IGNORED_LABEL,
    LOSS_MASKS,
    MAPPINGS,
    FieldKinds,
    filler_of,
    is_target,
    length_of,
    may_be_tokens,
    shape_of,
    token_fields,
    with_masked_labels,
)

_FOR_PAIRS = "For pairs, use batching=TokenBudget(...) or Pad(), which pad each field on its own."
_ONE_KEY_EACH = "If it holds several texts, such as hard negatives, have `transform` give each a key of its own."


class Padding(NamedTuple):
    pad_id: int | None
    of_models: tuple[int, ...]
    """The pad ids to use if the user has given none."""
    values: Mapping[str, float]

    def of(self, key: str, values: torch.Tensor, is_tokens: bool) -> float:
        if not is_tokens or key in self.values:
            return filler_of(key, values, self.values)
        if self.pad_id is not None or not _are_tokens(values):
            return self.pad_id or 0
        if len(self.of_models) > 1:
            raise OptionError(f"The models have the pad ids {self.of_models}. Say which, with pad_id=.")
        return self.of_models[0] if self.of_models else 0


def default_sample_length(sample: Any) -> int:
    tokens = sample.get("input_ids") if isinstance(sample, MAPPINGS) else sample
    if isinstance(tokens, list) or getattr(tokens, "ndim", 0) > 0:
        return len(tokens)  # type: ignore[arg-type]
    raise OptionError(
        f"To batch or mix by length, samples need one, and it is unknown for this {type(sample).__name__}. Have "
        '`transform` return a list, array or tensor, or a dict with "input_ids", or override the `sample_length` hook. '
        + _FOR_PAIRS
    )


def cut(sample: Any, length: float, start: int, stop: int, kinds: FieldKinds | None) -> Any:
    """A part of a sequence, or a dict with that part of each field that has a value per token. The rest stays."""
    if not isinstance(sample, MAPPINGS):
        return sample[start:stop] if length_of(sample) == length else sample
    kinds = kinds if length_of(sample.get("input_ids")) == length else None
    return {
        key: value
        if kinds and length_of(value) == length and not kinds.is_per_token(key, True)
        else cut(value, length, start, stop, None)
        for key, value in sample.items()
    }


def can_be_cut(sample: Any, length: float) -> bool:
    if isinstance(sample, MAPPINGS):
        return any(can_be_cut(value, length) for value in sample.values())
    return length_of(sample) == length


def with_separator(sample: Any, separator: int, kinds: FieldKinds) -> Any:
    """It is one of the "labels", unless the last is ignored, and no other target. Other fields repeat their last."""
    is_dict = isinstance(sample, MAPPINGS)
    length = length_of(sample.get("input_ids") if is_dict else sample)
    if length < 0:
        raise OptionError(
            f"Packing cannot put a separator after this {type(sample).__name__}. Have `transform` return a list, array "
            f'or tensor, or a dict with "input_ids". {_FOR_PAIRS}'
        )
    if not is_dict:
        return _appended(sample, separator)
    result = dict(sample)
    for key, values in result.items():
        if key == "input_ids":
            result[key] = _appended(values, separator)
        elif (own := length_of(values)) >= 0 and kinds.is_per_token(key, own == length):
            last = values[-1] if length else int(key == "attention_mask")
            if is_target(key) and length_of(last) < 0:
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


def collate_padded(
    samples: list[Any], padding: Padding, side: str | None, generates: bool, kinds: FieldKinds, within: str = ""
) -> dict[str, Any]:
    """Pads each field to its own longest, and gives each `*input_ids` its `*attention_mask`.

    A field of one length comes out the same whether or not that is the tokens' length, so its kind does not matter.
    """
    fields = _fields(samples, needs_tokens=False)[0]
    lengths = {key: own for key, column in fields.items() if min(own := list(map(length_of, column))) >= 0}
    names = token_fields([key for key in lengths if isinstance(key, str)])
    tokens = {key: _joined(fields[key], key, within) for key in names}
    is_left = side == "left" or (side is None and generates and any(map(_are_tokens, tokens.values())))
    batch, masks = dict[str, Any](), dict[str, Any]()
    for key, column in fields.items():
        name, own = str(key), lengths.get(key, [])
        if not own and isinstance(column[0], MAPPINGS) and _is_padded(column, f"{within}{key}.", kinds):
            batch[key] = collate_padded(column, padding, side, generates, kinds, f"{within}{key}.")
            continue
        if own and (name.endswith("input_ids") or min(own) < max(own)):
            follows = key not in tokens and any(own == lengths[one] for one in tokens)
            if follows and (may_be_tokens(name) or (is_left and name.endswith("labels"))):
                # A few rows may be as long as their tokens by chance.
                follows = kinds.habit_of(within + name) != (None, None)
            is_tokens = name.endswith("input_ids") or (may_be_tokens(name) and not follows)
            # A decoder starts at the left edge, wherever the encoder's padding is.
            is_decoded = name.startswith("decoder_") or (name == "labels" and not follows)
            real = np.arange(max(own))[:: -1 if is_left and not is_decoded else 1] < np.array(own)[:, None]
            flat = tokens[key] if key in tokens else _joined(column, key, within)
            batch[key] = _spread(flat, real, padding.of(key, flat, is_tokens))
            if name.endswith("input_ids"):
                prefix = name.removesuffix("input_ids")
                masks[f"{prefix}attention_mask"] = torch.from_numpy(real.astype(np.int64))
                _check_beside(prefix, lengths)
            continue
        if own:
            with suppress(CollateError):
                flat = _joined(column, key)
                batch[key] = flat.view(len(own), own[0], *flat.shape[1:])
                continue
        try:
            batch[key] = collate(column, f"sample[{within + name!r}]")
        except CollateError as error:
            if isinstance(column[0], list | tuple) and any(isinstance(one, MAPPINGS) for one in column[0]):
                error.args = (f"{error} {_ONE_KEY_EACH}",)
            raise
    return with_masked_labels(batch | {key: mask for key, mask in masks.items() if key not in batch})


def _is_padded(column: list[Any], within: str, kinds: FieldKinds) -> bool:
    """A nested dict without a ragged field is collated as it is without `batching`."""
    if not all(isinstance(one, MAPPINGS) for one in column):
        return False
    first, *others = (shape_of(one, within) for one in column)
    if any(name.endswith("input_ids") for name in first) or any(other != first for other in others):
        return True
    return any(habit and habit.always is None for habit in map(kinds.habit_of, first))


def _check_beside(prefix: str, lengths: dict[str, list[int]]) -> None:
    # A mask may belong to other tokens, as "completion_mask" does to "completion_ids".
    of_tokens = [own for name, own in lengths.items() if may_be_tokens(str(name))]
    for name in lengths.keys() & {prefix + end for end in BESIDE_TOKENS}:
        if lengths[name] not in of_tokens and (name.endswith(LOSS_MASKS) or len(set(lengths[name])) > 1):
            raise CollateError(f"sample[{name!r}] must have a value for each token. Mend it in `transform`.")


def token_runs(rows: Rows) -> dict[str, Ragged] | None:
    """The fields of samples that are only tokens, or "input_ids" and integers beside each, if they lie in arrays."""
    fields = rows.fields if isinstance(rows, Columns) else {"input_ids": rows}
    if not isinstance(tokens := fields.get("input_ids"), Ragged):
        return None
    runs = {key: one for key, one in fields.items() if isinstance(one, Ragged) and one.dtype.kind in "iu"}
    are_alike = all(one is tokens or np.array_equal(one.lengths, tokens.lengths) for one in runs.values())
    return runs if are_alike and len(runs) == len(fields) else None


def with_runs(rows: Rows, change: Callable[[Ragged], Ragged]) -> Rows:
    """For rows that have `token_runs`."""
    if isinstance(rows, Columns):
        return Columns({key: with_runs(field, change) for key, field in rows.fields.items()}, len(rows))
    assert isinstance(rows, Ragged)
    return change(rows)


def collate_packs(samples: Rows, sizes: list[int], length: int, padding: Padding, kinds: FieldKinds) -> dict[str, Any]:
    """Lays each pack's samples end to end. A field without a value per token becomes a list for each pack."""
    runs, counts = token_runs(samples), np.array(sizes)
    fields: Mapping[str, Sequence[Any]]
    fields, lengths = (runs, runs["input_ids"].lengths.tolist()) if runs else _fields(samples.records())
    firsts, starts = offsets_of(counts), offsets_of(np.array(lengths))
    filled = np.diff(starts[firsts])
    real = np.broadcast_to(True, (len(sizes), length)) if min(filled) == length else np.arange(length) < filled[:, None]
    batch = {
        key: _spread(flat := _joined(column, key), real, padding.of(key, flat, key == "input_ids"))
        if _per_token(column, key, lengths, kinds)
        else [column[begin:end] for begin, end in pairwise(firsts.tolist())]
        for key, column in fields.items()
    }
    positions, repeats = np.arange(starts[-1]), np.diff(starts)
    positions -= np.repeat(starts[:-1], repeats)
    segments = np.repeat(np.arange(1, len(lengths) + 1) - np.repeat(firsts[:-1], counts), repeats)
    for key, values in ("position_ids", positions), ("segment_ids", segments):
        batch[key] = _spread(torch.from_numpy(values), real, padding.values.get(key, 0))
    return with_masked_labels(batch)


def _fields(samples: list[Any], needs_tokens: bool = True) -> tuple[dict[str, list[Any]], list[int]]:
    records = [sample if isinstance(sample, MAPPINGS) else {"input_ids": sample} for sample in samples]
    check_keys(records, "sample")
    lengths = [length_of(record.get("input_ids")) for record in records]
    if -1 in lengths and (needs_tokens or "input_ids" in records[0]):
        raise CollateError(
            'The default collate pads and packs lists, arrays and tensors, and dicts with "input_ids". '
            f"For a {type(samples[lengths.index(-1)]).__name__} like this one, override the `collate` hook."
        )
    return {key: [record[key] for record in records] for key in records[0]}, lengths


def _per_token(column: Sequence[Any], key: str, lengths: list[int], kinds: FieldKinds) -> bool:
    own = column.lengths.tolist() if isinstance(column, Ragged) else list(map(length_of, column))
    return max(own) >= 0 and kinds.is_per_token(key, own == lengths, is_proof=min(lengths) < max(lengths))


def _are_tokens(values: torch.Tensor) -> bool:
    """And not sound or features, to which a language model's ways of padding do not apply."""
    return values.dtype is torch.int64 and values.ndim == 1


def _joined(column: Sequence[Any], key: str, within: str = "") -> torch.Tensor:
    """The samples' values one after another."""
    if isinstance(column, Ragged):
        return torch.from_numpy(column.flat().astype(np.int64))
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
            f"The default collate cannot pad sample[{within + str(key)!r}]: {str(error).rstrip('.')}. {_ONE_KEY_EACH} "
            "Otherwise, override the `collate` hook."
        ) from error
    if is_target(key) and not flat.is_floating_point():
        return flat.long()
    # Such as a picture's bytes.
    return (
        flat if flat.ndim > 1 and flat.dtype is torch.uint8 and not str(key).endswith("input_ids") else _widened(flat)
    )


def _widened(values: torch.Tensor) -> torch.Tensor:
    """Embeddings and losses want int64, and an unsigned type could not hold the ignored label."""
    return values if values.is_floating_point() or values.dtype is torch.bool else values.long()


def _spread(flat: torch.Tensor, real: NDArray[np.bool_], filler: float) -> torch.Tensor:
    """The values in the places where `real` is true, and padding elsewhere."""
    if len(flat) == real.size:
        return flat.view(*real.shape, *flat.shape[1:])
    spread = flat.new_full((*real.shape, *flat.shape[1:]), filler)
    if flat.dtype is torch.int64 and flat.is_cpu:
        # NumPy copies each stretch of the mask at once, where torch first lists every index.
        spread.numpy()[real] = flat.numpy()
    else:
        spread[torch.from_numpy(real)] = flat
    return spread
