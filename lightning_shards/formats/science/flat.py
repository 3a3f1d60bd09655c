"""NetCDF 3 and safetensors, whose values lie in the file as they are.

Their libraries read only a local file, or all of one. So they are asked where the arrays lie, and the rows are then
read as ranges of the stored file.
"""

import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.errors import DataError
from ...storage.folder import read_range
from ...storage.stored import StoredFile
from .array import NamedArray, conventions_of, refusal

_AT_ONCE, _LARGEST_GAP = 2 << 20, 64 << 10
_LARGEST_HEADER = 100_000_000  # That of safetensors itself.
_TENSOR_TYPES = {"BOOL": "?", "BF16": "<u2", "C64": "<c8"} | {
    name: f"<{name[0].lower()}{int(name[1:]) // 8}"
    for name in ("F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")
}


@dataclass(frozen=True)
class FlatRows:
    stored: StoredFile
    offset: int
    dtype: np.dtype[Any]
    row: tuple[int, ...]
    stride: int = 0
    """From one row to the next, if those of other arrays lie between."""

    def __call__(self, start: int, stop: int) -> NDArray[Any]:
        size = self.dtype.itemsize * math.prod(self.row)
        stride, rows = max(self.stride, size, 1), np.empty((stop - start, size), np.uint8)
        step = 1 if stride - size > _LARGEST_GAP else max(_AT_ONCE // stride, 1)
        for at in range(0, len(rows), step):
            some, first = rows[at : at + step], self.offset + (start + at) * stride
            data = read_range(self.stored, first, first + (len(some) - 1) * stride + size)
            some[:] = np.ndarray(some.shape, np.uint8, data, strides=(stride, 1))
        return rows.reshape(-1).view(self.dtype).reshape(len(rows), *self.row)


class Netcdf3File:
    def __init__(self, stored: StoredFile) -> None:
        from scipy.io import netcdf_file

        with _stand_in(stored, b"") as path, open(path, "rb") as mapped, stored.open() as stream:
            if stream.read(4) == b"CDF\5":
                raise DataError(f"{stored.name} is in CDF-5, which SciPy cannot read. Convert it with `nccopy -k nc4`.")
            stream.seek(0)
            # The header comes from the stream. The mapping only gives each array an address, and is never read.
            calls = {name: getattr(stream, name) for name in ("read", "seek", "tell")}
            file = netcdf_file(SimpleNamespace(**calls, fileno=mapped.fileno, closed=True), mmap=True)
            self._arrays = {name: _variable(stored, variable) for name, variable in file.variables.items()}

    def names(self) -> list[str]:
        return list(self._arrays)

    def array(self, name: str) -> NamedArray | None:
        return self._arrays.get(name.lstrip("/"))


class SafetensorsFile:
    def __init__(self, stored: StoredFile) -> None:
        from safetensors import safe_open

        self._stored, self._start = stored, 8 + int.from_bytes(read_range(stored, 0, 8), "little")
        header = read_range(stored, 0, self._start if self._start <= min(stored.size, _LARGEST_HEADER) else 8)
        # It holds the header to the format, and to the size of the file.
        with _stand_in(stored, header) as path, safe_open(path, "numpy") as file:
            names = sorted(file.keys())
        entries = json.loads(header[8:])
        self._entries = {name: entries[name] for name in names}

    def names(self) -> list[str]:
        return list(self._entries)

    def array(self, name: str) -> NamedArray | None:
        if (entry := self._entries.get(name)) is None:
            return None
        kind, shape = entry["dtype"], tuple(entry["shape"])
        if kind not in _TENSOR_TYPES:
            raise refusal(self._stored, name, f"NumPy has no type for {kind}. Save it as float16")
        read = FlatRows(self._stored, self._start + entry["data_offsets"][0], np.dtype(_TENSOR_TYPES[kind]), shape[1:])
        if kind == "BF16":
            # NumPy lacks it, and it is the upper half of a float32.
            return NamedArray(shape, lambda start, stop: (read(start, stop).astype(np.uint32) << 16).view(np.float32))
        return NamedArray(shape, read)


def _variable(stored: StoredFile, variable: Any) -> NamedArray:
    data = whole = variable.data
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    stride = data.strides[0] if data.ndim else 0
    read = FlatRows(stored, data.ctypes.data - whole.ctypes.data, data.dtype, data.shape[1:], stride)
    return NamedArray(data.shape, read, 0, tuple(variable.dimensions), conventions_of(vars(variable)))


@contextmanager
def _stand_in(stored: StoredFile, header: bytes) -> Iterator[str]:
    """A local file with this header and the same size. The rest of it is a hole, which takes no room."""
    if type(stored) is StoredFile:
        yield stored.name
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with open(path := os.path.join(folder, "header"), "wb") as file:
            file.write(header)
            file.truncate(stored.size)
        yield path
