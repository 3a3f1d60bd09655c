"""Cuts a file's arrays into blocks of whole chunks, reads those, and makes the copy that `unpack` asks for."""

import atexit
import io
import math
import os
import zipfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import DataError
from ...contract import ArrayRows, Block, Columns, Written, note_columns
from ...storage.datafile import DataFile
from ...storage.unpacked import Content
from .array import NamedArray
from .axes import findings_of
from .opening import LibraryFile

# A block is held whole. Where the chunks of some rows are larger, they are decompressed once for each such part.
_LARGEST_BLOCK = 256 << 20
_AT_ONCE = 4 << 20
# Of the bytes that are decompressed for a block, to those that it holds.
_MOST_WASTE = 1.25
_SAMPLED_ROWS = 64


class _Measured(NamedTuple):
    array: NamedArray
    dtype: np.dtype[Any]
    row: tuple[int, ...]
    row_size: int


class ArrayTable:
    """The chosen arrays of one file, as their rows come out."""

    def __init__(self, file: LibraryFile, columns: Sequence[str] | None) -> None:
        self._file, self._columns = file, dict[str, _Measured]()
        self._opened = file.open()
        for name, array in file.arrays(self._opened, columns).items():
            with file.explained(f", array {name!r}"):
                self._columns[name], self._count = _measured(array), array.shape[0]
        self.row_size = sum(column.row_size for column in self._columns.values())
        self.is_copyable = any(column.array.chunk_rows for column in self._columns.values()) and all(
            column.dtype.kind in "biufcSUmM" for column in self._columns.values()
        )

    def blocks(self, file: DataFile, target: int) -> Iterator[Block]:
        if self._count and not self.row_size:
            raise DataError(f"{file.name}: its rows are empty. Leave the file out.")
        file.notes["format"] = self._file.format
        file.notes["arrays"] = [[name, one.dtype.str, *one.row] for name, one in self._columns.items()]
        file.findings["copyable"] = self.is_copyable
        file.findings |= findings_of(self._opened, {name: one.array for name, one in self._columns.items()})
        types = [one.dtype.name if one.dtype.kind in "iuf" else "" for one in self._columns.values()]
        note_columns(file, self._columns, types, self._columns[""].row if "" in self._columns else None)
        step = _block_rows(list(self._columns.values()), self._count, target)
        for first in range(0, self._count, step):
            rows = min(step, self._count - first)
            yield Block(rows, first * self.row_size, rows * self.row_size, first)

    def as_numpy(self) -> Content:
        """As `numpy.savez` would write them, or `numpy.save` an array with no name."""
        if "" in self._columns:
            yield from self._as_npy("")
            return
        with zipfile.ZipFile(written := Written(), "w") as copy:
            for name in self._columns:
                with copy.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    for data in self._as_npy(name):
                        member.write(data)
                        yield written.take()
        yield written.take()

    def _as_npy(self, name: str) -> Iterator[bytes]:
        column, header = self._columns[name], io.BytesIO()
        fields = {"descr": column.dtype.str, "fortran_order": False, "shape": (self._count, *column.row)}
        np.lib.format.write_array_header_1_0(header, fields)
        yield header.getvalue()
        step = _block_rows([column], self._count, _AT_ONCE)
        for first in range(0, self._count, step):
            with self._file.explained(f", array {name!r}"):
                rows = column.array.rows(first, min(first + step, self._count))
                data = np.ascontiguousarray(rows, column.dtype).reshape(-1).view(np.uint8)
            yield from (data[at : at + _AT_ONCE].tobytes() for at in range(0, len(data), _AT_ONCE))


def read_library_blocks(file: DataFile, blocks: Sequence[Block]) -> Iterator[Columns | ArrayRows]:
    """Neighbours are read in one call, since a call costs more than a small chunk does."""
    library = LibraryFile(file.stored, file.notes["format"])
    arrays = _opened(os.getpid(), id(file.stored), library, tuple(name for name, *_ in file.notes["arrays"]))
    step = max(_AT_ONCE // blocks[0].size, 1)
    for some in (blocks[at : at + step] for at in range(0, len(blocks), step)):
        first, stop, fields = some[0].line, some[-1].line + some[-1].records, {}
        for name, array in arrays.items():
            with library.explained(f", array {name!r}, rows {first:,} to {stop - 1:,}"):
                fields[name] = array.rows(first, stop)
        for block in some:
            rows = {name: ArrayRows(values[block.line - first :][: block.records]) for name, values in fields.items()}
            yield rows[""] if "" in rows else Columns(rows, block.records)


@lru_cache(32)
def _opened(process: int, listing: int, file: LibraryFile, names: tuple[str, ...]) -> dict[str, NamedArray]:
    """A fork opens its own. So does another listing of the same file, which may have other credentials."""
    return file.arrays(file.open(), names)


# HDF5 would close what is left after Python has ended, and call into it.
atexit.register(_opened.cache_clear)


def _measured(array: NamedArray) -> _Measured:
    empty = array.rows(0, 0)
    size = empty.dtype.itemsize * math.prod(empty.shape[1:])
    if empty.dtype.kind == "O" and len(some := array.rows(0, min(array.shape[0], _SAMPLED_ROWS))):
        lengths = (len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes for value in some.flat)
        size += sum(lengths) // len(some)
    return _Measured(array, empty.dtype, empty.shape[1:], size)


def _block_rows(columns: list[_Measured], count: int, target: int) -> int:
    """The fewest that fill the target and waste little. The arrays' chunks may end at different rows."""
    chunks = [(max(min(one.array.chunk_rows, count), 1), one.row_size) for one in columns]
    row_size = max(sum(size for _, size in chunks), 1)

    def is_thrifty(rows: int) -> bool:
        touched = sum((rows + chunk - math.gcd(rows, chunk)) * size for chunk, size in chunks)
        return touched <= _MOST_WASTE * rows * row_size

    # Four of the longest chunks always are.
    choices = {chunk * max(target // (chunk * row_size), 1) << power for chunk, _ in chunks for power in range(32)}
    return min(next(filter(is_thrifty, sorted(choices))), max(_LARGEST_BLOCK // row_size, 1))
