"""Pickles values that hold tensors, for another process.

torch gives each tensor a shared-memory file and passes its descriptor, which costs far more than a small
batch is worth. So small tensors travel inside the message, and only large ones through shared memory.
"""

import copyreg
import io
import pickle
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from .shared_tensors import SHARE_FROM, empty_shared


@dataclass
class Message:
    """A pickled value, and the tensors that travel beside it."""

    body: bytes
    shared: list[torch.Tensor]
    shared_memory_full: bool = False
    seconds: float = 0.0
    """Spent on packing it."""
    _opened: Any = None

    def open(self) -> Any:
        if self._opened is None:
            self._opened = _Unpickler(self.body, self.shared).load()
        return self._opened

    def pin_memory(self) -> "Message":
        """`DataLoader` calls this in its pinning thread."""
        self._opened = self.open().pin_memory()
        return self


def pack(value: Any, share: bool) -> Message:
    message, began = Message(b"", []), perf_counter()

    def reduce(tensor: torch.Tensor) -> Any:
        plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not plain or not tensor.is_cpu or tensor.requires_grad:
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if share and tensor.nbytes >= SHARE_FROM and not message.shared_memory_full:
            if (shared := _shared(tensor)) is not None:
                message.shared.append(shared)
                return _shared_tensor, (len(message.shared) - 1,)
            message.shared_memory_full = True
        try:
            return _from_array, (tensor.numpy(),)
        except (TypeError, RuntimeError):
            # NumPy has no bfloat16 and the like. The copy leaves the rest of a view's storage behind.
            return tensor.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: reduce}
    pickler.dump(value)
    message.body, message.seconds = stream.getvalue(), perf_counter() - began
    return message


def _shared(tensor: torch.Tensor) -> torch.Tensor | None:
    # Sharing moves the whole storage, which for a view may be a whole dataset.
    if tensor.is_shared() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    room = empty_shared(tensor.shape, tensor.dtype)
    return None if room is None else room.copy_(tensor)


def _from_array(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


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
