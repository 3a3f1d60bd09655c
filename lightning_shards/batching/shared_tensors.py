"""Tensors that go from a worker process to its rank through shared memory."""

import math
from collections.abc import Sequence

import torch
from torch.utils.data import get_worker_info

from ..torch_internals import new_shared_storage

# About where a pipe and a shared-memory file cost the same.
SHARE_FROM = 1 << 20


def empty_shared(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    """None if shared memory is full."""
    try:
        storage = new_shared_storage(math.prod(shape) * dtype.itemsize)
    except (RuntimeError, OSError):
        return None
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(*shape)


def is_worth_sharing(size: int) -> bool:
    """Whether a batch of so many bytes is best made in shared memory, which saves a copy."""
    return size >= SHARE_FROM and get_worker_info() is not None
