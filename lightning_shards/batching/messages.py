"""Pickles values that hold tensors, for another process.

torch gives each tensor a shared-memory file and passes its descriptor, which costs far more than a small
batch is worth. So small tensors travel inside the message, and only large ones through shared memory.

A shared tensor holds a descriptor for as long as it lives, and a process may have as few as 256. So only some
tensors of a message get a file each, and the receiver copies them out once it holds many.
"""

import copyreg
import io
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import get_worker_info

from ..base.torch_internals import new_shared_storage

# About where a pipe and a shared-memory file cost the same.
SHARE_FROM = 1 << 20
_FILES_PER_MESSAGE = 8
_MOST_FILES_HELD = 64
_ALIGNMENT = 64
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_HELD: WeakSet[torch.UntypedStorage] = WeakSet()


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


@dataclass
class Message:
    """A pickled value, and the tensors that travel beside it."""

    body: bytes
    shared: list[torch.Tensor]
    """Past the first few, they are views of one file."""
    shared_memory_full: bool = False
    seconds: float = 0.0
    """Spent on packing it."""

    def open(self) -> Any:
        tensors = []
        for number, tensor in enumerate(self.shared):
            if number < _FILES_PER_MESSAGE and len(_HELD) < _MOST_FILES_HELD:
                _HELD.add(tensor.untyped_storage())
                tensors.append(tensor)
            else:
                tensors.append(tensor.clone())
        return _Unpickler(self.body, tensors).load()


def pack(value: Any, share: bool) -> Message:
    began, large = perf_counter(), list[torch.Tensor]()

    def reduce(tensor: torch.Tensor) -> Any:
        plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not plain or not tensor.is_cpu or tensor.requires_grad:
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        memory_format = _CHANNELS_LAST.get(tensor.ndim)
        if memory_format and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=memory_format):
            return _channels_first, (tensor.movedim(1, -1),)
        if share and tensor.nbytes >= SHARE_FROM:
            large.append(tensor)
            return _shared_tensor, (len(large) - 1,)
        try:
            return _from_array, (tensor.numpy(),)
        except (TypeError, RuntimeError):
            # NumPy has no bfloat16 and the like. The copy leaves the rest of a view's storage behind.
            return tensor.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: reduce}
    pickler.dump(value)
    shared = _shared(large)
    if shared is None:
        return Message(pack(value, share=False).body, [], True, perf_counter() - began)
    return Message(stream.getvalue(), shared, False, perf_counter() - began)


def _shared(tensors: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """None if shared memory is full."""
    shared, rest = [], tensors[_FILES_PER_MESSAGE:]
    for tensor in tensors[:_FILES_PER_MESSAGE]:
        # Sharing moves the whole storage, which for a view may be a whole dataset.
        if not (tensor.is_shared() and tensor.untyped_storage().nbytes() == tensor.nbytes):
            if (room := empty_shared(tensor.shape, tensor.dtype)) is None:
                return None
            tensor = room.copy_(tensor)
        shared.append(tensor)
    if rest:
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in rest]
        if (room := empty_shared([sum(sizes)], torch.uint8)) is None:
            return None
        for tensor, part in zip(rest, room.split(sizes), strict=True):
            shared.append(part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor))
    return shared


def _from_array(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def _channels_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(-1, 1)


def _shared_tensor(number: int) -> torch.Tensor:
    raise NotImplementedError("Only a name in the pickle: _Unpickler looks the tensor up in its place.")


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytes, shared: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(body))
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _shared_tensor.__name__):
            return self._shared.__getitem__
        return super().find_class(module, name)
