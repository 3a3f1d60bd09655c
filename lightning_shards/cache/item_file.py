"""A file of Python items that can each be read alone, with no pickle.

An item is the raw bytes of its arrays, then a MessagePack tree in which every list starts with a one-letter tag. An
item whose tree equals the one before has none of its own. The file ends with each item's start and its tree's span,
and the number of items.
"""

import ast
import hashlib
import math
import mmap
import struct
import sys
from array import array
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

_SPAN, _COUNT = struct.Struct("<qqq"), struct.Struct("<q")
_PLAIN = (type(None), bool, float, bytes)
_CONTAINERS: dict[type, str] = {list: "l", tuple: "t"}


class UnstorableError(TypeError):
    """Part of an item would not come back as it went in."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.place = ""


class ItemWriter:
    def __init__(self, write: Callable[[Any], object]) -> None:
        self._append, self._size = write, 0
        self._spans = array("q")
        self._digest = hashlib.sha256()
        self._item_start, self._last_tree, self._tree_span = 0, b"", (0, 0)

    def add(self, item: Any) -> None:
        self._item_start = self._size
        tree = msgspec.msgpack.encode(self._tree(item))
        if tree != self._last_tree:
            self._last_tree, self._tree_span = tree, (self._write(tree), self._size)
        self._spans.extend((self._item_start, *self._tree_span))

    def finish(self) -> str:
        """Returns the checksum of the whole file."""
        self._write(np.array(self._spans, "<i8").view(np.uint8))
        self._write(_COUNT.pack(len(self._spans) // 3))
        return self._digest.hexdigest()

    def _write(self, data: Any) -> int:
        start = self._size
        self._append(data)
        self._size += len(data)
        self._digest.update(data)
        return start

    def _tree(self, value: Any) -> Any:
        # Exact types, since a subclass such as a named tuple would come back as its base.
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else ["i", hex(value)]
        if kind is str:
            return value if value.isascii() else ["s", value.encode(errors="surrogatepass")]
        if kind is complex:
            return ["c", value.real, value.imag]
        if kind is dict:
            return ["d", self._trees(enumerate(value)), self._trees(value.items())]
        if kind in _CONTAINERS:
            return [_CONTAINERS[kind], self._trees(enumerate(value))]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return ["n" if isinstance(value, np.generic) else "a", *self._array(np.asarray(value))]
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            return ["T", *self._tensor(value)]
        raise UnstorableError(f"a value of type {kind.__name__}")

    def _trees(self, parts: Any) -> list[Any]:
        trees = []
        for key, part in parts:
            try:
                trees.append(self._tree(part))
            except UnstorableError as error:
                error.place = f"[{key!r}]{error.place}"
                raise
        return trees

    def _array(self, value: Any) -> tuple[str, tuple[int, ...], int]:
        if value.dtype.hasobject or value.dtype.isbuiltin == 2:
            raise UnstorableError(f"an array of dtype {value.dtype}")
        if value.dtype.names:
            # Copied field by field onto zeros, or the gaps between fields would put noise into the checksum.
            fields, value = value, np.zeros(value.shape, value.dtype)
            value[...] = fields
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8) if value.nbytes else b""
        return _text_of(value.dtype), value.shape, self._write(data) - self._item_start

    def _tensor(self, value: Any) -> tuple[str, tuple[int, ...], int]:
        import torch

        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            raise UnstorableError("a sparse, quantized, nested or meta tensor")
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        start = self._write(_bytes_of(dense)) - self._item_start
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), start


class ItemReader:
    """Every item is a fresh copy, so its user may change it."""

    def __init__(self, read: Callable[[int, int], Any], size: int) -> None:
        """`read` takes an offset and a number of bytes."""
        self._read = read
        self.count: int = _COUNT.unpack(read(size - _COUNT.size, _COUNT.size))[0]
        self._spans = size - _COUNT.size - self.count * _SPAN.size

    @classmethod
    def mapped(cls, path: Path) -> "ItemReader":
        with open(path, "rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return cls(lambda offset, size: content[offset : offset + size], len(content))

    def read(self, number: int) -> Any:
        if not 0 <= number < self.count:
            raise IndexError(f"There is no item {number} among {self.count}.")
        base, start, stop = _SPAN.unpack(self._read(self._spans + number * _SPAN.size, _SPAN.size))
        return self._value(msgspec.msgpack.decode(self._read(start, stop - start)), base)

    def _array(self, dtype: np.dtype[Any], shape: list[int], offset: int) -> Any:
        return np.ndarray(shape, dtype, self._read(offset, math.prod(shape) * dtype.itemsize))

    def _value(self, tree: Any, base: int) -> Any:
        if type(tree) is not list:
            return tree
        match tree:
            case ["d", keys, values]:
                return dict(
                    zip(map(self._value, keys, repeat(base)), map(self._value, values, repeat(base)), strict=True)
                )
            case ["a", dtype, shape, start]:
                return self._array(_dtype(dtype), shape, base + start).copy()
            case ["n", dtype, shape, start]:
                return self._array(_dtype(dtype), shape, base + start).copy()[()]
            case ["T", dtype, shape, start]:
                import torch

                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                _bytes_of(tensor)[:] = self._array(_dtype("u1"), [tensor.nbytes], base + start)
                return tensor
            case ["l", parts]:
                return list(map(self._value, parts, repeat(base)))
            case ["t", parts]:
                return tuple(map(self._value, parts, repeat(base)))
            case ["s", data]:
                return data.decode(errors="surrogatepass")
            case ["i", digits]:
                return int(digits, 16)
            case ["c", real, imaginary]:
                return complex(real, imaginary)
        raise ValueError("the stored item is damaged. Run again, and let nothing else write to cache_dir")


@lru_cache(256)
def _text_of(dtype: np.dtype[Any]) -> str:
    return str(np.lib.format.dtype_to_descr(dtype))


@lru_cache(256)
def _dtype(text: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(ast.literal_eval(text)) if text.startswith("[") else np.dtype(text)


def _bytes_of(tensor: Any) -> Any:
    """A view of a contiguous tensor that also works for dtypes which NumPy lacks."""
    return tensor.view(-1).view(sys.modules["torch"].uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
