"""The arrays of a .npz file.

They are read as ranges of the file, and not as `ZipMember`s: thousands of small arrays must share a request, and an
index says only where each one's data starts.
"""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from ...contract import ArrayRows, Block, Columns, Records, Written
from ...storage.datafile import DataFile
from ...storage.stored import StoredFile
from ...storage.unpacked import Content
from ...storage.zips.directory import fault_of, read_members
from ...storage.zips.member import HEADER_START, header_length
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


def name_of(info: zipfile.ZipInfo) -> str:
    return info.filename.removesuffix(".npy")


def list_members(stored: StoredFile, names: list[str] | None) -> list[zipfile.ZipInfo]:
    """These arrays of a .npz file, or all in the order of `numpy.load(...).files`."""
    files = [info for info in read_members(stored) or () if not info.filename.rpartition("/")[2].startswith("._")]
    arrays = [info for info in files if info.filename.endswith(".npy")]
    if files and not arrays:
        raise ValueError("it is a zip archive with no .npy member. Save the arrays with numpy.savez")
    if names is not None:
        arrays = _chosen(arrays, names)
    for info in arrays:
        if fault := fault_of(info, stored.size):
            raise ValueError(f"{info.filename!r} {fault}. {npy.CORRUPT}, or save the arrays with numpy.savez")
    return arrays


def _chosen(arrays: list[zipfile.ZipInfo], names: list[str]) -> list[zipfile.ZipInfo]:
    places, known = {name: place for place, name in enumerate(names)}, dict.fromkeys(map(name_of, arrays))
    if missing := [name for name in names if name not in known]:
        raise ValueError(
            f"it has no array {missing[0]!r}. Its arrays are {list(known)!s:.500}. Name in columns= only those that "
            "every file has"
        )
    return sorted((info for info in arrays if name_of(info) in places), key=lambda info: places[name_of(info)])


class MemberReader:
    """Reads whole members, each to its end before the next is opened. Neighbours share their requests."""

    def __init__(self, stored: StoredFile) -> None:
        self._stored, self._reader, self._at = stored, npy.ByteStream(()), npy.TO_THE_END

    def open(self, info: zipfile.ZipInfo) -> tuple[int, npy.ByteStream]:
        """Where a member's data starts in the file, and its content, which raises at its end if the CRC is wrong."""
        if 0 <= (gap := info.header_offset - self._at) < npy.CHUNK:
            self._reader.skip(gap)
        else:
            self._reader = npy.ByteStream(_fetch(self._stored, info.header_offset, npy.TO_THE_END))
        if (length := header_length(self._reader.read(HEADER_START))) is None:
            raise ValueError(f"its zip header is corrupt. {npy.CORRUPT}")
        self._reader.skip(length - HEADER_START)
        offset, packed = info.header_offset + length, self._reader.chunks(info.compress_size)
        self._at = offset + info.compress_size
        return offset, npy.ByteStream(_verified(_inflate(packed) if info.compress_type else packed, info.CRC))


def without_deflate(stored: StoredFile, members: list[zipfile.ZipInfo]) -> Content:
    """These members, as `numpy.savez` would have written them."""
    reader, written = MemberReader(stored), Written()
    with zipfile.ZipFile(written, "w") as copy:
        for info in members:
            # A new entry has a fixed date, so the copy is the same on every machine.
            entry, place = zipfile.ZipInfo(info.filename), f", array {name_of(info)!r}"
            with npy.explained(stored.name, place), copy.open(entry, "w", force_zip64=True) as target:
                _, content = reader.open(info)
                for chunk in content.chunks(npy.TO_THE_END):
                    target.write(chunk)
                    yield written.take()
    yield written.take()


def read_npz_rows(file: DataFile, blocks: Sequence[Block]) -> Iterator[Columns]:
    members = [NpzMember(*member) for member in file.notes["members"]]
    step = max(2 * npy.CHUNK // len(members), 16 << 10)
    columns = {member.name: _member_rows(file.stored, member, blocks, step) for member in members}
    for block in blocks:
        yield Columns({name: ArrayRows(next(arrays)) for name, arrays in columns.items()}, block.records)


def _member_rows(stored: StoredFile, member: NpzMember, blocks: Sequence[Block], step: int) -> Iterator[NDArray[Any]]:
    header, start = npy.parse_header(member.header), member.offset + member.header_size

    def inflated(offset: int = 0) -> npy.ByteStream:
        reader = npy.ByteStream(_inflate(_fetch(stored, member.offset, member.packed_size, step), step))
        reader.skip(member.header_size + offset)
        return reader

    if header.fortran and member.deflated:
        return fortran.streamed_rows(inflated, header, blocks)
    if header.fortran:
        return fortran.scattered_rows(stored, start, header, blocks)
    first, end = blocks[0].line * header.row_size, (blocks[-1].line + blocks[-1].records) * header.row_size
    reader = inflated(first) if member.deflated else npy.ByteStream(_fetch(stored, start + first, end - first, step))
    return (header.array(reader.read(block.records * header.row_size), block.records) for block in blocks)


def read_npz_arrays(file: DataFile, block: Block) -> Sequence[Any]:
    text = file.notes["spans"][48 * block.line : 48 * (block.line + block.records)]
    spans = np.frombuffer(bytes.fromhex(text), "<i8").reshape(-1, 3).tolist()
    at = spans[0][0]
    reader, arrays = npy.ByteStream(_fetch(file.stored, at, spans[-1][0] + spans[-1][1] - at)), []
    for offset, size, deflated in spans:
        reader.skip(offset - at)
        packed = reader.read(size)
        content = npy.ByteStream(_inflate([packed]) if deflated else [packed])
        header = npy.parse_header(npy.read_header(content.read)[0])
        arrays.append(header.array(content.read(header.size)))
        at = offset + size
    return WholeArrays(arrays)


def _fetch(stored: StoredFile, offset: int, size: int, step: int = 4 * npy.CHUNK) -> Iterator[bytes]:
    """A range of the file, in chunks. No file stays open in between, since a .npz may have thousands of members."""
    end = min(offset + size, stored.size)
    for start in range(offset, end, step):
        with stored.open(start, min(step, end - start)) as stream:
            chunk = stream.read(min(step, end - start))
        yield chunk


def _inflate(chunks: Iterable[Any], step: int = npy.CHUNK) -> Iterator[bytes]:
    inflater = isal_zlib.decompressobj(-15)
    try:
        for chunk in chunks:
            # Output can be pending when all input is used, so only an empty result means that more is needed.
            while not inflater.eof and (data := inflater.decompress(chunk, step)):
                yield data
                chunk = inflater.unconsumed_tail
    except isal_zlib.error as error:  # type: ignore[misc]  # isal types it as an instance
        raise ValueError(f"its compressed data is corrupt ({error}). {npy.CORRUPT}") from None


def _verified(chunks: Iterable[Any], expected: int) -> Iterator[Any]:
    crc = 0
    for chunk in chunks:
        crc = isal_zlib.crc32(chunk, crc)
        yield chunk
    if crc != expected:
        raise ValueError(f"it fails its checksum, so it is corrupt. {npy.CORRUPT}")
