"""Pickles values that hold tensors, for another process. Large arrays stay outside the pickle, to be copied once."""

import copyreg
import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

Reducers = Mapping[type, Callable[[Any], Any]]

# A smaller array is copied out of its message, so that keeping the labels of a batch does not keep its pictures.
APART_FROM = 1 << 16
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def pickled_whole(value: Any) -> bytes:
    return _pickled(value, None, {})


def pickled_apart(value: Any, reducers: Reducers) -> list[memoryview]:
    """The pickle, and then the memory of the large arrays in it. `pickle.loads` takes those as `buffers`."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= APART_FROM:
            large.append(raw)
        return raw.nbytes < APART_FROM

    return [memoryview(_pickled(value, is_small, reducers)), *large]


def digest_of(value: Any) -> bytes:
    """Equal for equal values, wherever they lie in memory and whatever they share."""
    stream = io.BytesIO()
    pickler = _ByValue(stream, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return hashlib.sha1(stream.getbuffer(), usedforsecurity=False).digest()


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu()
            value = value.to_padded_tensor(0) if value.is_nested else value.to_dense()
            return tuple, ([str(value.dtype), *value.shape, _bytes_of(value)],)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content = hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
            return tuple, ([str(value.dtype), *value.shape, content],)
        return NotImplemented


def _pickled(value: Any, is_small: Callable[[pickle.PickleBuffer], bool] | None, reducers: Reducers) -> bytes:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=is_small)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor, **reducers}
    pickler.dump(value)
    return stream.getvalue()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own way is slow, and takes along all of a view's storage."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_plain or not tensor.is_cpu or tensor.requires_grad:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    memory_format = _CHANNELS_LAST.get(tensor.ndim)
    if memory_format and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=memory_format):
        return _channels_first, (tensor.movedim(1, -1),)
    try:
        return _from_array, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # NumPy has no bfloat16 and the like.
        return _from_bytes, (_bytes_of(tensor), tensor.dtype, tensor.shape)


def _bytes_of(tensor: torch.Tensor) -> Any:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return (
        (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8).numpy()
    )


def _from_array(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def _from_bytes(array: Any, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(array).view(dtype).view(shape) if array.size else torch.empty(shape, dtype=dtype)


def _channels_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(-1, 1)
