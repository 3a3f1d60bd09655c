"""`Arrays`: NumPy's .npy and .npz files, read piece by piece, and the formats of `science` through the same source."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from ..base.checks import check_names
from ..base.errors import DataError, OptionError
from ..contract import ArrayRows, Block, Columns, FileSource, Fit, Index, Paths, as_listed, note_columns, sample_of
from ..finding import by_path, folder_of
from ..storage.datafile import DataFile
from ..storage.folder import StoredFolder, suffix_of
from ..storage.names import SCIENCE_SUFFIXES, format_suffix
from ..storage.stored import StoredFile
from ..storage.unpacked import Content
from .numpy import fortran, npy
from .numpy.npz import (
    MemberReader,
    NpzMember,
    WholeArrays,
    list_members,
    name_of,
    read_npz_arrays,
    read_npz_rows,
    without_deflate,
)
from .science.axes import check_axes
from .science.blocks import ArrayTable, read_library_blocks
from .science.opening import LibraryFile, format_of

_DEFLATED_BLOCK = 256 << 10
_ADVICE = (
    "A compressed array in a .npz file can only be read from its start. Pass unpack=True, or save it with "
    "numpy.savez in place of savez_compressed, or as many smaller files."
)
_FORTRAN_ADVICE = (
    "Any row of a compressed array in Fortran order needs all of the array to be decompressed. Save "
    "numpy.ascontiguousarray(array), or leave the file uncompressed."
)
_CHUNK_ADVICE = (
    "A chunk is decompressed whole, with those beside it. Pass unpack=True, or save the arrays with chunks that are "
    "shorter along the first axis."
)


class Arrays(FileSource):
    """Reads NumPy, HDF5, NetCDF, Zarr and safetensors. A record is a dict with one row of each array, or a bare row.

    Rows lie along the first axis, and are bare if the array has no name, as in a .npy file. NetCDF's scale, offset and
    fill values are applied. The formats other than NumPy's need the extra `hdf5`, `netcdf`, `zarr` or `safetensors`.

    A .npz file must be given through this class, and not as a plain path, since it can be read in two ways. Arrays of
    Python objects are refused, because nothing is ever unpickled.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        records: With "rows", the arrays of a file must have equal lengths. With "arrays", each whole array of a NumPy
            file is one record, which suits sequences of different lengths.
        columns: The arrays to read from each file, in this order, such as ["x", "labels/y"]. None means all, but for
            coordinates and, outside NumPy files, single values.
        **options: The options that all file formats share. See `FileSource`.

    Example:
        >>> np.savez("data.npz", x=[1, 2, 3], y=[4, 5, 6])
        >>> list(ShardedDataModule(Arrays("data.npz"), shuffle=False).loader("train"))
        [{'x': tensor([1, 2, 3]), 'y': tensor([4, 5, 6])}]
        >>> list(ShardedDataModule(Arrays("data.npz", records="arrays"), shuffle=False).loader("train"))
        [tensor([[1, 2, 3],
                [4, 5, 6]])]
    """

    suffixes = (".npy", ".npz", *SCIENCE_SUFFIXES)
    scan_version = 3
    _notes_columns = _has_fixed_columns = True
    _blocks_vary = True

    def __init__(
        self,
        paths: Paths,
        records: Literal["rows", "arrays"] = "rows",
        *,
        columns: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(paths, **options)
        if records not in ("rows", "arrays"):
            raise OptionError(f'records={records!r} is unknown. Give "rows" or "arrays".')
        self.records = records
        self.columns = check_names("columns", columns, '["x_train", "y_train"]')

    def index(self, cache_dir: Path) -> Index:
        index = super().index(cache_dir)
        self._look_at_originals(index.details.files, cache_dir)
        check_axes(index.details.files)
        if self.records == "rows" and any(map(_is_compressed_fortran, index.details.files)):
            return replace(index, advice=_FORTRAN_ADVICE)
        if any("format" in file.notes for file in index.details.files):
            return replace(index, advice=_CHUNK_ADVICE)
        members = (NpzMember(*member) for file in index.details.files for member in file.notes.get("members", ()))
        return replace(index, advice=_ADVICE) if any(member.deflated for member in members) else index

    def scan(self, file: DataFile) -> Iterator[Block]:
        start = _start_of(file)
        if (table := self._table(file, start)) is not None:
            yield from table.blocks(file, self._block_bytes(file))
            return
        with npy.explained(file.name):
            is_zip = start.startswith(b"PK")
            if not is_zip and self.columns:
                raise ValueError("columns= names the arrays of a .npz file, and this is not one. Leave the option out")
            if not is_zip:
                yield from self._scan_npy(file)
            elif file.codec:
                raise ValueError(f"a .npz file is read from its end, but this one is in {file.codec}. Decompress it")
            elif self.records == "rows":
                yield from self._scan_npz_rows(file)
            else:
                yield from self._scan_npz_arrays(file)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        read = read_library_blocks(file, blocks) if "format" in file.notes else self._read_blocks(file, blocks)
        return read if file.fit is None else (_fitted(rows, file.fit) for rows in read)

    def _read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        with npy.explained(file.name):
            if "members" in file.notes:
                yield from read_npz_rows(file, blocks)
            elif "spans" in file.notes:
                yield from (read_npz_arrays(file, block) for block in blocks)
            elif (header := npy.parse_header(file.notes["header"])).fortran and self.records == "rows":
                yield from map(ArrayRows, _fortran_npy_rows(file, header, blocks))
            else:
                first = blocks[0].offset
                with file.open(first, blocks[-1].offset + blocks[-1].size - first) as stream:
                    for block in blocks:
                        if self.records == "rows":
                            yield ArrayRows(header.array(stream.read(block.size), block.records))
                        else:
                            npy.read_header(stream.read)
                            yield WholeArrays([header.array(stream.read(header.size))])

    def _look_at_originals(self, files: list[DataFile], cache_dir: Path) -> None:
        """A copy in NumPy's format has no dimensions and no coordinates."""
        copies = [
            one for one in files if "format" not in one.notes and suffix_of(as_listed(one.stored)) in SCIENCE_SUFFIXES
        ]
        if self._unpack and copies:
            index = self._packed()._index_of([as_listed(one.stored) for one in copies], cache_dir, quiet=True)  # noqa: SLF001
            for copy, original in zip(copies, index.details.files, strict=True):
                copy.findings = original.findings | copy.findings

    def _first_record(self, file: DataFile, block: Block) -> object:
        """A .npz file is known by the checksums of its arrays, whichever of them are read. Others by their bytes."""
        listed = as_listed(file.stored)
        if "format" in file.notes or (listed is not file.stored and format_of(listed, sample_of(listed))):
            return sample_of(listed).hex()
        if "header" in file.notes:
            return super()._first_record(file, block)
        return [member.CRC for member in list_members(listed, None)]

    def _chosen_part(self) -> object:
        return self.columns

    def _after_listing(self, files: list[StoredFile]) -> list[StoredFile]:
        for origin, some in by_path(files):
            if not origin.suffixes.isdisjoint(SCIENCE_SUFFIXES):
                _refuse_several_kinds(origin.written, some)
        return files

    def _codec_of(self, file: StoredFile, sample: bytes) -> str | None:
        """A store may start with a compressed chunk."""
        return None if isinstance(file, StoredFolder) else super()._codec_of(file, sample)

    def _table(self, file: DataFile, start: bytes) -> ArrayTable | None:
        """None for NumPy's own files."""
        if (kind := format_of(file.stored, start)) is None:
            return None
        if file.codec:
            raise DataError(
                f"{file.name} is compressed with {file.codec}, and {kind} cannot be read from front to back. Pass "
                "unpack=True to the source, or decompress the file."
            )
        if self.records != "rows":
            raise DataError(f'{file.name} is {kind}, and records="arrays" is for NumPy files. Leave the option out.')
        table = ArrayTable(LibraryFile(file.stored, kind), self.columns)
        if table.row_size > self.max_record_bytes:
            raise self._too_large(file, "row 0")
        return table

    def _may_unpack(self, files: Sequence[DataFile]) -> bool:
        return super()._may_unpack(files) and all(file.findings.get("copyable", True) for file in files)

    def _unpacked_content(self, file: DataFile) -> Content | None:
        start = b"" if file.codec else _start_of(file)
        if start and (table := self._table(file, start)) is not None:
            return table.as_numpy() if table.is_copyable else None
        with npy.explained(file.name):
            is_zip = start.startswith(b"PK")
            members = list_members(file.stored, self.columns) if is_zip else []
        if any(member.compress_type for member in members):
            return without_deflate(file.stored, members)
        return super()._unpacked_content(file)

    def _unpacked_by(self, file: StoredFile) -> str:
        return repr(self.columns) if self.columns else ""

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        if self.records == "rows":
            return f"row {block.line + row}"
        if "spans" not in file.notes:
            return "the whole array"
        return f"array {name_of(list_members(file.stored, self.columns)[block.line + row])!r}"

    def _scan_npy(self, file: DataFile) -> Iterator[Block]:
        with file.open(0, None if file.codec else 4096) as stream:
            text, start = npy.read_header(stream.read)
            header = npy.parse_header(text)
            self._check_size(file, header, "the array")
            size = sum(map(len, iter(lambda: stream.read(npy.CHUNK), b""))) if file.codec else file.stored.size - start
        _check_length(header, size)
        file.notes["header"] = text
        if self.records == "arrays":
            yield Block(1, 0, start + size)
            return
        note_columns(file, [""], [_type_name(header)], header.shape[1:])
        joined = header.fortran and file.codec is not None
        for row, rows in self._cut(file, [header], self._block_bytes(file)):
            yield Block(rows, start + row * header.row_size, rows * header.row_size, row, joined)

    def _scan_npz_rows(self, file: DataFile) -> Iterator[Block]:
        members = list(self._checked_members(file))
        headers = [npy.parse_header(member.header) for member in members]
        file.notes["members"] = [list(member) for member in members]
        if len({member.name for member in members}) < len(members):
            raise ValueError("two of its arrays have the same name. Save it again with numpy.savez")
        if len({header.shape[0] for header in headers}) > 1:
            examples = {header.shape[0]: member.name for member, header in zip(members, headers, strict=True)}
            lengths = ", ".join(f"{name!r} has {rows:,}" for rows, name in list(examples.items())[:5])
            raise ValueError(
                f"its arrays must have as many rows each, but {lengths}. Choose those that belong together with "
                'Arrays(..., columns=[...]), or for each array as a record, use Arrays(..., records="arrays")'
            )
        note_columns(file, [member.name for member in members], map(_type_name, headers))
        deflated, row_size = any(member.deflated for member in members), sum(header.row_size for header in headers)
        target = _DEFLATED_BLOCK if deflated else self._block_bytes(file)
        for row, rows in self._cut(file, headers, target) if members else ():
            yield Block(rows, row * row_size, rows * row_size, row, joined=deflated)

    def _scan_npz_arrays(self, file: DataFile) -> Iterator[Block]:
        target, spans = self._block_bytes(file), bytearray()
        block, reached = Block(0, 0, 0), 0
        for number, member in enumerate(self._checked_members(file)):
            size = member.header_size + npy.parse_header(member.header).size
            # A block is fetched as one range, so its members must follow each other closely.
            if block.size + size > target or not 0 <= member.offset - reached < 4096:
                yield block
                block = Block(0, member.offset, 0, number)
            block = block._replace(records=block.records + 1, size=block.size + size)
            reached = member.offset + member.packed_size
            spans += np.array([member.offset, member.packed_size, member.deflated], "<i8").tobytes()
        yield block
        # As text, a member takes a fifth of the memory that a list would.
        file.notes["spans"] = spans.hex()

    def _checked_members(self, file: DataFile) -> Iterator[NpzMember]:
        """Reads each member through, since its CRC covers the whole and readers see only parts."""
        reader, checksum = MemberReader(file.stored), 0
        for info in list_members(file.stored, self.columns):
            name, deflated = name_of(info), info.compress_type == zipfile.ZIP_DEFLATED
            with npy.explained(file.name, f", array {name!r}"):
                offset, content = reader.open(info)
                text, header_size = npy.read_header(content.read)
                header = npy.parse_header(text)
                self._check_size(file, header, f"array {name!r}")
                _check_length(header, content.skip(npy.TO_THE_END))
            checksum = isal_zlib.crc32(info.CRC.to_bytes(4), checksum)
            yield NpzMember(name, text, header_size, offset, info.compress_size, deflated)
        file.notes["checksum"] = checksum

    def _check_size(self, file: DataFile, header: npy.NpyHeader, place: str) -> None:
        if self.records == "rows" and not header.shape:
            raise ValueError(
                "it is a single value, which has no rows. Leave it out, from a .npz file with columns=[...], or use "
                'records="arrays"'
            )
        if (header.row_size if self.records == "rows" else header.size) > self.max_record_bytes:
            raise self._too_large(file, place)

    def _cut(self, file: DataFile, headers: list[npy.NpyHeader], target: int) -> Iterator[tuple[int, int]]:
        """The first row and the number of rows of each block."""
        count, row_size = headers[0].shape[0], sum(header.row_size for header in headers)
        if row_size > self.max_record_bytes:
            raise self._too_large(file, "row 0")
        if count and not row_size:
            raise ValueError(f"its rows are empty: the shape is {headers[0].shape}. Leave the file out")
        step = max(fortran.block_bytes(headers, target) // max(row_size, 1), 1)
        return ((row, min(step, count - row)) for row in range(0, count, step))


def refuse_bare_npz(files: Iterable[StoredFile]) -> None:
    """For paths given with no source, where nobody has said what a .npz file's records are."""
    for file in files:
        if file.size and format_suffix(file.name) == ".npz":
            raise DataError(
                f'{file.name} can be read in two ways. Choose Arrays(path, records="rows") for a dict with '
                'the i-th row of each array, or Arrays(path, records="arrays") for each array as a record.'
            )


def _refuse_several_kinds(written: str, files: list[StoredFile]) -> None:
    """Beside the data, such a file is often a model's weights, or the same data in another format."""
    names = {suffix_of(file): file.name for file in reversed(files)}
    if len(names) > 1 and names.keys() != {".h5", ".hdf5"}:
        globs = " or ".join(repr(f"{folder_of(written)}/**/*{suffix}") for suffix in sorted(names))
        raise DataError(
            f"{written} holds arrays in several formats: {', '.join(sorted(names.values()))}. Choose with a glob: "
            f"{globs}. To read them all, give a list of those."
        )


def _start_of(file: DataFile) -> bytes:
    with file.open(0, 4096) as stream:
        return stream.read(9)


def _type_name(header: npy.NpyHeader) -> str:
    return header.dtype.name if header.dtype.kind in "iuf" else ""


def _fitted(rows: Any, fit: Fit, name: str = "") -> Any:
    if isinstance(rows, Columns):
        return Columns({key: _fitted(rows.fields[key], fit, key) for key in fit.names(rows.fields)}, len(rows))
    if name not in fit.types:
        return rows
    wide = rows.array.astype(fit.types[name])
    # Whole numbers that a float cannot hold stay as they are.
    is_exact = rows.array.dtype.kind == "f" or wide.dtype.kind != "f" or np.abs(wide).max(initial=0) < 2**53
    return ArrayRows(wide) if is_exact else rows


def _check_length(header: npy.NpyHeader, size: int) -> None:
    if size < header.size:
        raise ValueError(
            f"it is truncated: shape {header.shape} needs {header.size:,} bytes, not {size:,}. {npy.CORRUPT}"
        )
    if size > header.size:
        raise ValueError(
            "there is more data after the array, as when numpy.save is called twice on one file. Save each array "
            "to a file of its own"
        )


def _is_compressed_fortran(file: DataFile) -> bool:
    members = (NpzMember(*member) for member in file.notes.get("members", ()))
    headers = [file.notes["header"]] if file.codec else [member.header for member in members if member.deflated]
    return any(npy.parse_header(text).fortran for text in headers)


def _fortran_npy_rows(file: DataFile, header: npy.NpyHeader, blocks: Sequence[Block]) -> Iterator[NDArray[Any]]:
    """A block's `offset` is where its rows would lie in C order."""
    start = blocks[0].offset - blocks[0].line * header.row_size
    if not file.codec:
        return fortran.scattered_rows(file.stored, start, header, blocks)

    def chunks() -> Iterator[bytes]:
        with file.open(start, header.size) as stream:
            yield from iter(partial(stream.read, npy.CHUNK), b"")

    return fortran.streamed_rows(lambda: npy.ByteStream(chunks()), header, blocks)
