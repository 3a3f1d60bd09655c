"""NumPy's file formats as bytes: the header of a .npy file, and the members of a .npz file."""

import io
import math
import re
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from ...storage.stored import StoredFile

MAGIC = b"\x93NUMPY"
CHUNK = 1 << 20
_MAX_HEADER = 1 << 20
_PLAIN_HEADER = re.compile(r"\{'descr': '([<>|]\w+)', 'fortran_order': (True|False), 'shape': \(([0-9, ]*)\), \}")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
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


def name_of(info: zipfile.ZipInfo) -> str:
    return info.filename.removesuffix(".npy")


def list_members(stored: StoredFile, names: list[str] | None) -> list[zipfile.ZipInfo]:
    """These arrays of a .npz file, or all in the order of `numpy.load(...).files`."""
    try:
        with stored.open(max(stored.size - (64 << 10), 0), 64 << 10) as stream, zipfile.ZipFile(stream) as archive:
            files = [info for info in archive.infolist() if not info.filename.rpartition("/")[2].startswith("._")]
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise ValueError(f"its zip directory is missing or corrupt ({error}). {CORRUPT}") from None
    arrays = [info for info in files if info.filename.endswith(".npy")]
    if files and not arrays:
        raise ValueError("it is a zip archive with no .npy member. Save the arrays with numpy.savez")
    if names is not None:
        arrays = _chosen(arrays, names)
    for info in arrays:
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{info.filename!r} is encrypted, or packed by another method than numpy.savez uses")
        if not 0 <= info.header_offset <= stored.size - info.compress_size:
            raise ValueError(f"{info.filename!r} lies outside the file. {CORRUPT}")
    return arrays


def _chosen(arrays: list[zipfile.ZipInfo], names: list[str]) -> list[zipfile.ZipInfo]:
    places, known = {name: place for place, name in enumerate(names)}, dict.fromkeys(map(name_of, arrays))
    if missing := [name for name in names if name not in known]:
        raise ValueError(
            f"it has no array {missing[0]!r}. Its arrays are {list(known)!s:.500}. Name in columns= only those that "
            "every file has"
        )
    return sorted((info for info in arrays if name_of(info) in places), key=lambda info: places[name_of(info)])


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


def fetch(stored: StoredFile, offset: int, size: int, step: int = 4 * CHUNK) -> Iterator[bytes]:
    """A range of the file, in chunks. No file stays open in between, since a .npz may have thousands of members."""
    end = min(offset + size, stored.size)
    for start in range(offset, end, step):
        with stored.open(start, min(step, end - start)) as stream:
            chunk = stream.read(min(step, end - start))
        yield chunk


def skip_zip_header(reader: ByteStream) -> int:
    """Moves from the start of a member to its data, and returns how far that was."""
    fixed = reader.read(_LOCAL_HEADER.size)
    if len(fixed) < _LOCAL_HEADER.size or not fixed.startswith(b"PK\3\4"):
        raise ValueError(f"its zip header is corrupt. {CORRUPT}")
    _, name, extra = _LOCAL_HEADER.unpack(fixed)
    return len(fixed) + reader.skip(name + extra)


def inflate(chunks: Iterable[Any], step: int = CHUNK) -> Iterator[bytes]:
    inflater = isal_zlib.decompressobj(-15)
    try:
        for chunk in chunks:
            # Output can be pending when all input is used, so only an empty result means that more is needed.
            while not inflater.eof and (data := inflater.decompress(chunk, step)):
                yield data
                chunk = inflater.unconsumed_tail
    except isal_zlib.error as error:  # type: ignore[misc]  # isal types it as an instance
        raise ValueError(f"its compressed data is corrupt ({error}). {CORRUPT}") from None
