"""Reads blocks of a .npz file that has been indexed."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...sources.contract.columns import ArrayRows, Columns
from ...sources.contract.file_layout import Block
from ...sources.contract.rows import Records
from ...storage.datafile import DataFile
from ...storage.stored import StoredFile
from . import fortran, npy


class NpzMember(NamedTuple):
    """An array in a .npz file."""

    name: str
    header: str
    header_size: int
    offset: int
    """Where its bytes start in the file, after the zip header."""
    packed_size: int
    deflated: bool


class WholeArrays(Records):
    """Its items are read-only views of the bytes that were read, so its records are copies."""

    def records(self) -> list[Any]:
        return [array.copy() for array in self.items]


def read_npz_rows(file: DataFile, blocks: Sequence[Block]) -> Iterator[Columns]:
    members = [NpzMember(*member) for member in file.notes["members"]]
    step = max(2 * npy.CHUNK // len(members), 16 << 10)
    columns = {member.name: _member_rows(file.stored, member, blocks, step) for member in members}
    for block in blocks:
        yield Columns({name: ArrayRows(next(arrays)) for name, arrays in columns.items()}, block.records)


def _member_rows(stored: StoredFile, member: NpzMember, blocks: Sequence[Block], step: int) -> Iterator[NDArray[Any]]:
    header, start = npy.parse_header(member.header), member.offset + member.header_size

    def inflated(offset: int = 0) -> npy.ByteStream:
        reader = npy.ByteStream(npy.inflate(npy.fetch(stored, member.offset, member.packed_size, step), step))
        reader.skip(member.header_size + offset)
        return reader

    if header.fortran and member.deflated:
        return fortran.streamed_rows(inflated, header, blocks)
    if header.fortran:
        return fortran.scattered_rows(stored, start, header, blocks)
    first, end = blocks[0].line * header.row_size, (blocks[-1].line + blocks[-1].records) * header.row_size
    reader = inflated(first) if member.deflated else npy.ByteStream(npy.fetch(stored, start + first, end - first, step))
    return (header.array(reader.read(block.records * header.row_size), block.records) for block in blocks)


def read_npz_arrays(file: DataFile, block: Block) -> Sequence[Any]:
    text = file.notes["spans"][48 * block.line : 48 * (block.line + block.records)]
    spans = np.frombuffer(bytes.fromhex(text), "<i8").reshape(-1, 3).tolist()
    at = spans[0][0]
    reader, arrays = npy.ByteStream(npy.fetch(file.stored, at, spans[-1][0] + spans[-1][1] - at)), []
    for offset, size, deflated in spans:
        reader.skip(offset - at)
        packed = reader.read(size)
        content = npy.ByteStream(npy.inflate([packed]) if deflated else [packed])
        header = npy.parse_header(npy.read_header(content.read)[0])
        arrays.append(header.array(content.read(header.size)))
        at = offset + size
    return WholeArrays(arrays)
