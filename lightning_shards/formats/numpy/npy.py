"""The .npy format as bytes: its header, and the values that follow it."""

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...base.errors import DataError

MAGIC = b"\x93NUMPY"
CHUNK = 1 << 20
TO_THE_END = 1 << 62
_MAX_HEADER = 1 << 20
_PLAIN_HEADER = re.compile(r"\{'descr': '([<>|]\w+)', 'fortran_order': (True|False), 'shape': \(([0-9, ]*)\), \}")
CORRUPT = "Copy or download the file again"


class NpyHeader(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool

    @property
    def size(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def row_size(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    def array(self, data: bytes | memoryview, rows: int | None = None) -> NDArray[Any]:
        """These bytes as the whole array or as some rows, in native byte order: torch takes no other."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        if len(data) != self.dtype.itemsize * math.prod(shape):
            raise ValueError(f"the array is truncated. {CORRUPT}")
        array: NDArray[Any] = np.ndarray(shape, self.dtype, data, order="F" if self.fortran else "C")
        return array.astype(self.dtype.newbyteorder("="), copy=False)


def read_header(read: Callable[[int], bytes]) -> tuple[str, int]:
    """The text of the header that comes next, and the bytes that it took."""
    start = read(8)
    if not start.startswith(MAGIC) or start[6:] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise ValueError("it is not in the format of numpy.save or numpy.savez. Save it with one of those")
    width = 2 if start[6] == 1 else 4
    size = int.from_bytes(read(width), "little")
    if size > _MAX_HEADER or len(text := read(size)) < size:
        raise ValueError(f"its header is truncated or corrupt. {CORRUPT}")
    return text.decode("utf-8" if start[6] == 3 else "latin-1", "replace").strip(), 8 + width + size


@lru_cache(maxsize=1024)
def parse_header(text: str) -> NpyHeader:
    try:
        # NumPy's parser compiles the text, which takes longer than reading a small array.
        if match := _PLAIN_HEADER.fullmatch(text):
            dtype, fortran = np.dtype(match[1]), match[2] == "True"
            shape = tuple(map(int, match[3].replace(",", " ").split()))
        else:
            # NumPy has no public reader for version 3, which only adds Unicode field names. Escapes keep those.
            data = text.encode("ascii", "backslashreplace")
            stream = io.BytesIO(len(data).to_bytes(4, "little") + data)
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream, max_header_size=_MAX_HEADER)
        if min(shape, default=0) < 0 or dtype.shape or len(shape) > 32:
            raise ValueError("no array has this shape")
    except Exception as error:  # From Python's parser, which has many ways to refuse a text.
        raise ValueError(f"its header is corrupt ({error!s:.100}). {CORRUPT}") from None
    if dtype.hasobject:
        raise ValueError(
            "it is an object array, which would have to be unpickled, and that can run code. Save numbers or "
            'fixed-width strings; for arrays of different lengths use numpy.savez and records="arrays"'
        )
    return NpyHeader(dtype, shape, fortran and sum(length > 1 for length in shape) > 1)


class ByteStream:
    """Reads any number of bytes at a time from a series of chunks."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._ready = iter(chunks), memoryview(b"")

    def chunks(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            if not self._ready:
                if (chunk := next(self._chunks, None)) is None:
                    return
                self._ready = memoryview(chunk)
            piece, self._ready = self._ready[:size], self._ready[size:]
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        return b"".join(self.chunks(size))

    def skip(self, size: int) -> int:
        return sum(map(len, self.chunks(size)))


@contextmanager
def explained(name: str, place: str = "") -> Iterator[None]:
    """Puts the file's name before the cause that a `ValueError` gives."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"{name}{place}: {error}.") from None
