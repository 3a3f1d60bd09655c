"""The fields of a sample beside its tokens: which of them have a value for each token, and what pads those."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import torch

from ..base.errors import OptionError
from .collate import CollateError

# What torch's losses and Hugging Face's models leave out.
IGNORED_LABEL = -100
_TARGETS = {"label", "labels", "tag", "tags", "target", "targets", "class", "classes", "y"}
_OFF_AT_ZERO = {"input", "mask", "masks", "weight", "weights"}
_INPUTS = {"id", "ids", "positions", "types", "segments"}
_ALWAYS_PER_TOKEN = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


class FieldKinds:
    """One sample cannot tell: three class labels beside three tokens look like a label for each token."""

    def __init__(self, find_others: Callable[[], Collection[str]] = tuple) -> None:
        """`find_others` names the fields that have a length of their own in a fixed sample of the data."""
        self._find_others = find_others
        self._others: Collection[str] | None = None
        self._per_token: dict[str, bool] = dict.fromkeys(_ALWAYS_PER_TOKEN, True)

    def is_per_token(self, key: str, fits: bool, is_proof: bool = False) -> bool:
        """`fits` says if the values in hand are as long as their tokens, and `is_proof` if at several lengths."""
        if key not in self._per_token:
            if fits and not is_proof and self._others is None:
                self._others = self._find_others()
            self._per_token[key] = fits and key not in (self._others or ())
        if self._per_token[key] and not fits:
            raise CollateError(
                f'sample[{key!r}] has a value for each of the "input_ids" in some samples, and not in others. Mend it '
                "in `transform`. If it belongs to the sample as a whole, return it as a tuple."
            )
        return self._per_token[key]


@lru_cache(256)
def is_target(key: str) -> bool:
    words = _words(key)
    return bool(words & _TARGETS) and not words & _OFF_AT_ZERO


def filler_of(key: str, values: torch.Tensor, given: Mapping[str, float]) -> float:
    """Whole numbers under a name that says nothing may be classes, and 0 would then be one of them."""
    if key in given:
        return given[key]
    if is_target(key):
        return IGNORED_LABEL
    if values.dtype is torch.int64 and values.ndim == 1 and len(values) and not _words(key) & (_OFF_AT_ZERO | _INPUTS):
        raise OptionError(
            f"sample[{key!r}] has a whole number for each token, and its name does not tell what to pad it with. Give "
            f"TokenBudget or Packing pad_values={{{key!r}: -100}} if they are targets, and else {{{key!r}: 0}}."
        )
    return 0


def _words(key: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", str(key))}


def has_no_label(batch: Any) -> bool:
    """The first of a row may be one, since a causal model shifts it out."""
    for value in batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ():
        if not isinstance(value, torch.Tensor):
            if isinstance(batch, list):
                return False  # A list of texts may be long.
        elif value.dtype is torch.int64 and value.is_cpu and value.layout is torch.strided and not value.is_nested:
            labels = value.numpy()
            labels = labels[..., 1:] if labels.ndim > 1 and labels.shape[-1] > 1 else labels
            if labels.size and labels.flat[0] == IGNORED_LABEL and (labels == IGNORED_LABEL).all():
                return True
    return False
