"""`Packing(style="hf")`: packs as the arguments of a causal model of Hugging Face's transformers."""

from typing import Any

import numpy as np
import torch

from .collate import CollateError
from .fields import IGNORED_LABEL


def for_transformers(batch: dict[str, Any]) -> dict[str, Any]:
    """From the default batch.

    transformers starts a new sequence wherever `position_ids` do not count on, but only if it has neither an
    `attention_mask` nor a cache. Flash attention looks at them only in a batch of one row, so it gets the bounds too.
    """
    is_padding, mask = batch.pop("segment_ids") == 0, batch.pop("attention_mask", None)
    if isinstance(mask, torch.Tensor) and not (mask.bool() | is_padding).all():
        raise CollateError(
            "A sample's attention_mask has zeros, so it is padded, and a pack has no mask. Tokenize without padding."
        )
    labels = batch.get("labels", batch["input_ids"])
    if not isinstance(labels, torch.Tensor) or labels.shape != batch["input_ids"].shape:
        raise CollateError(
            'With style="hf", a sample\'s "labels" must have one value for each of its "input_ids". The model shifts '
            "them itself. Leave them out to train on every token."
        )
    # A row's padding is one more sequence.
    positions = torch.where(is_padding, is_padding.cumsum(1) - 1, batch["position_ids"])
    labels = labels.masked_fill((positions == 0) | is_padding, IGNORED_LABEL)
    return batch | {"labels": labels, "position_ids": positions, "use_cache": False} | bounds_of(positions)


def bounds_of(positions: torch.Tensor) -> dict[str, Any]:
    """Of the documents, through all rows."""
    bounds = np.append(np.flatnonzero(positions.numpy() == 0), positions.numel()).astype(np.int32)
    longest = int(np.diff(bounds).max())
    return {
        "cu_seq_lens_q": torch.from_numpy(bounds),
        "cu_seq_lens_k": torch.from_numpy(bounds),
        "max_length_q": longest,
        "max_length_k": longest,
    }
