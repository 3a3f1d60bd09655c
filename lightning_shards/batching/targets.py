"""How many things a batch's loss is a mean over."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from ..base.errors import OptionError
from .fields import IGNORED_LABEL, MAPPINGS, is_target

_INTEGERS = torch.int64, torch.int32, torch.int16
# While the hook runs, for its call of `super()`.
_DEFAULTS: ContextVar[tuple[int, bool]] = ContextVar("counting")


def token_labels(batch: Any) -> torch.Tensor | None:
    """The batch's "labels", or else its only field of targets, or the last of a tuple, if that has rows of integers."""
    found: list[Any] = []
    if isinstance(batch, MAPPINGS):
        found = [batch["labels"]] if "labels" in batch else [batch[key] for key in batch if is_target(key)]
    elif isinstance(batch, list | tuple) and len(batch) > 1:
        found = [batch[-1]]
    found = list(filter(_are_rows_of_integers, found))
    return found[0] if len(found) == 1 else None


def _are_rows_of_integers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _INTEGERS and value.ndim == 2 and not value.is_nested


def count_targets(batch: Any, records: int, is_causal: bool, hook: Callable[[Any], Any] | None = None) -> float:
    if hook is None:
        if (labels := token_labels(batch)) is None:
            return records
        return int(np.count_nonzero(labels.cpu().numpy()[:, is_causal:] != IGNORED_LABEL))
    outer = _DEFAULTS.set((records, is_causal))
    try:
        count = hook(batch)
    finally:
        _DEFAULTS.reset(outer)
    try:
        if 0 <= float(count) < np.inf:
            return float(count)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise OptionError(f"`count_targets` returned {count!r:.100}. Have it return one number, 0 or more.")


def default_count(batch: Any, records_in: Callable[[Any], int]) -> float:
    return count_targets(batch, *(_DEFAULTS.get(None) or (records_in(batch), False)))
