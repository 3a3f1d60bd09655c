"""`Packing(style="hf")`: packs as the arguments of a causal model of Hugging Face's transformers."""

import sys
import warnings
from typing import Any

import numpy as np
import torch
from packaging.version import Version

from .collate import CollateError
from .sequences import IGNORED_LABEL

# The first that keeps packed documents apart in both Llama and GPT-2.
_FIRST_VERSION = Version("4.54.1")


def for_transformers(batch: dict[str, Any]) -> dict[str, Any]:
    """From the default batch.

    transformers starts a new sequence wherever `position_ids` do not count on, but only if it has neither an
    `attention_mask` nor a cache. Flash attention looks at them only in a batch of one row, so it gets the bounds too.
    """
    if (version := getattr(sys.modules.get("transformers"), "__version__", None)) and Version(version) < _FIRST_VERSION:
        warnings.warn(
            f"In transformers {version}, the documents of a pack attend to each other in most models. Upgrade it.",
            stacklevel=1,
        )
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
    opens = positions == 0
    bounds = np.append(np.flatnonzero(opens.numpy()), opens.numel()).astype(np.int32)
    longest = int(np.diff(bounds).max())
    return batch | {
        "labels": labels.masked_fill(opens | is_padding, IGNORED_LABEL),
        "position_ids": positions,
        "use_cache": False,
        "cu_seq_lens_q": torch.from_numpy(bounds),
        "cu_seq_lens_k": torch.from_numpy(bounds),
        "max_length_q": longest,
        "max_length_k": longest,
    }
