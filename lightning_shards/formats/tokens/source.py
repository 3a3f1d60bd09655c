"""Flat files of tokens, cut into records of one length."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from ...base.checks import check_count
from ...base.errors import DataError, OptionError
from ...contract import HEADER_FACT, Block, FileLayout, FileSource, Index, NarrowRows, Paths
from ...finding import advice_on_chunks, file_beside
from ...plan import narrowed, offsets_of
from ...storage.compression.codecs import detect_codec
from ...storage.datafile import DataFile
from ...storage.names import format_suffix, without_compression
from ...storage.stored import StoredFile
from ..numpy import npy
from .cut import CutFiles
from .layouts import PACKED_MAGIC, layout_of, likelier_type

_SMALLEST_BLOCK, _USUAL_BLOCK, _LARGEST_BLOCK = 4 << 10, 256 << 10, 4 << 20
# Small data is cut into so many blocks. Huge data gets larger blocks, to have at most so many.
_FEWEST_BLOCKS, _MOST_BLOCKS = 1 << 10, 1 << 19


class Tokens(FileSource):
    """Reads flat files of token ids. A record is `length` consecutive tokens, as an int64 array.

    It reads raw files as `array.tofile` writes them, one-dimensional .npy files, the .bin of llm.c and lit-gpt, and
    that of Megatron and fairseq with its .idx beside it. A record never spans two files, so each file's last few tokens
    are unused. `plan` counts them. If joining the files would give over 5% more records, a folder or glob is refused,
    except with `sharding="files"`.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        length: The number of tokens in a record.
        dtype: The integer type that a raw file was written with, such as "uint16". The other kinds of file state their
            own. Tokens that look like those of another type are an error, unless the type has a byte order, as "<u2"
            has. A wrong type is not always noticed.
        overlap: How many tokens a record shares with the next. For next-token prediction pass 1, and take `batch[:,
            :-1]` as inputs and `batch[:, 1:]` as targets.
        **options: The options that all file formats share. See `FileSource`.

    Example:
        >>> np.arange(8, dtype="uint16").tofile("train.bin")
        >>> source = Tokens("train.bin", 4, dtype="uint16", overlap=1)
        >>> list(ShardedDataModule(source, shuffle=False).loader("train"))
        [tensor([[0, 1, 2, 3],
                [3, 4, 5, 6]])]
    """

    suffixes = (".bin", ".npy")
    scan_version = 2
    _blocks_vary = True
    _insists_on_type = False
    _takes_header_for_tokens = False
    """lit-gpt's. It is for a checkpoint of a run that did so."""

    def __init__(
        self, paths: Paths, length: int, *, dtype: str | None = None, overlap: int = 0, **options: Any
    ) -> None:
        super().__init__(paths, **options)
        check_count("Tokens' length", length, 1)
        check_count("overlap", overlap, 0)
        if overlap >= length:
            raise OptionError(f"overlap={overlap} must be less than the length, which is {length}.")
        if 8 * length > self.max_record_bytes:
            raise OptionError(f"A record of {length:,} tokens is larger than max_record_bytes. Raise that.")
        self.length, self.overlap = int(length), int(overlap)
        self.dtype = None if dtype is None else _integer_type(dtype)
        self._given_paths = self.paths  # `splits_from` puts the files that it finds in their place.
        self._insists_on_type = isinstance(dtype, str) and dtype.startswith(("<", ">", "|"))

    @classmethod
    def _in_plain_values(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        dtype = arguments.get("dtype")
        return arguments if dtype is None else arguments | {"dtype": _integer_type(dtype)}

    def index(self, cache_dir: Path) -> Index:
        index = super().index(cache_dir)
        layout: CutFiles = index.details
        are_named = self.paths == self._given_paths and not any(file.origin for file in layout.stored_files())
        if not are_named and self._only_files is None and (waste := layout.waste()):
            raise DataError(f"{waste} To accept that, give the files as a list.")
        return index

    def scan_options(self) -> dict[str, Any]:
        return {**super().scan_options(), "header as tokens": self._takes_header_for_tokens}

    def scan(self, file: DataFile) -> Iterator[Block]:
        if advice := advice_on_chunks(file.name):
            raise DataError(f"{file.name} is no flat file of tokens. {advice}")
        with file.open(0, None if file.codec else 4096) as stream:
            head, size = stream.read(4096), file.stored.size
            if file.codec:
                size = len(head) + sum(map(len, iter(lambda: stream.read(npy.CHUNK), b"")))
        if self._takes_header_for_tokens:
            head = head.replace(PACKED_MAGIC, bytes(len(PACKED_MAGIC)), 1)
        try:
            layout = layout_of(head, size, np.dtype(self.dtype) if self.dtype else None, lambda: self._idx_of(file))
        except ValueError as error:
            raise DataError(f"{file.name}: {error}.") from None
        file.notes.update(dtype=layout.dtype.str, tokens=layout.tokens)
        if head.startswith(PACKED_MAGIC):
            file.findings[HEADER_FACT] = True
        elif layout.told_by is None and not self._takes_header_for_tokens:
            file.findings["likelier"] = likelier_type(head, layout.dtype)
        records, width = max((layout.tokens - self.overlap) // self._stride, 0), layout.dtype.itemsize
        # A plain file is one block in the cache, and `_finished` cuts it.
        step = max(_USUAL_BLOCK // (self.length * width) if file.codec else records, 1)
        for row in range(0, records, step):
            count = min(step, records - row)
            yield Block(count, layout.start + row * self._stride * width, count * self.length * width, row)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[NarrowRows]:
        dtype = np.dtype(file.notes["dtype"])
        stride, shared = self._stride * dtype.itemsize, self.overlap * dtype.itemsize
        with file.open(blocks[0].offset, sum(block.records for block in blocks) * stride + shared) as stream:
            data = np.frombuffer(stream.read(shared), np.uint8)
            for block in blocks:
                last, data = data, np.empty(shared + block.records * stride, np.uint8)
                data[: min(shared, len(last))] = last[max(len(last) - shared, 0) :]
                if stream.readinto(data[shared:].data) < len(data) - shared:  # type: ignore[attr-defined]
                    raise file.stored.changed()
                yield NarrowRows(np.ndarray((block.records, self.length), dtype, data, 0, (stride, dtype.itemsize)))

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        first = (block.line + row) * self._stride
        return f"row {block.line + row}, tokens {first} to {first + self.length - 1}"

    def _first_record(self, file: DataFile, block: Block) -> object:
        return super()._first_record(file, block._replace(records=1))

    def _overlapping(self) -> int:
        """One shared token does not count: it is a target in one row, and only an input in the next."""
        return -(-self.overlap // self._stride) if self.overlap > 1 else 0

    @property
    def _stride(self) -> int:
        return self.length - self.overlap

    def _idx_of(self, file: DataFile) -> StoredFile | None:
        if format_suffix(file.name) != ".bin":
            return None
        try:
            return file_beside(file.stored, ".idx", self._storage_options, self._retry_for)
        except DataError:
            # A store may refuse to say whether a file exists.
            if self.dtype is None:
                raise
            return None

    def _after_listing(self, files: list[StoredFile]) -> list[StoredFile]:
        others = [file for file in files if format_suffix(file.name) != ".idx"]
        if files and not others:
            raise DataError(f"{files[0].name} is only an index. Give Tokens the .bin file beside it.")
        return others

    def _codec_of(self, file: StoredFile, sample: bytes) -> str | None:
        """gzip's first two bytes are also a token."""
        codec = detect_codec(sample)
        if codec != "gzip" or without_compression(file.name) != file.name:
            return codec
        with suppress(isal_zlib.error):  # type: ignore[arg-type]  # isal types it as an instance
            return codec if isal_zlib.decompressobj(31).decompress(sample[:4096], 4096) else None
        return None

    @staticmethod
    def _is_quick_to_scan(file: StoredFile) -> bool:
        return without_compression(file.name) == file.name

    def _finished(self, index: Index) -> Index:
        """Blocks are arithmetic, so their size can follow that of all the data."""
        layout: FileLayout = index.details
        self._check_type(layout.files)
        facts = {HEADER_FACT: "lit-gpt's"} if any(HEADER_FACT in file.findings for file in layout.files) else {}
        records, blocks = layout.table[:, 0], np.diff(layout.first_blocks)
        widths = np.array([np.dtype(file.notes["dtype"]).itemsize for file in layout.files], np.int64)
        widths = np.repeat(widths, blocks)
        row_bytes = widths * self.length
        total = int(records @ row_bytes)
        target = min(max(total // _FEWEST_BLOCKS, _SMALLEST_BLOCK), _USUAL_BLOCK)
        target = min(max(total // _MOST_BLOCKS, target), _LARGEST_BLOCK)
        is_plain = np.repeat([not file.codec for file in layout.files], blocks).astype(bool)
        steps = np.where(is_plain, np.maximum(target // row_bytes, 1), records)
        first_cuts = offsets_of(-(-records // steps))
        files = layout.files, first_cuts[layout.first_blocks].tolist(), layout.table, layout.samples, layout.digests
        cut = CutFiles(
            *files, self, length=self.length, overlap=self.overlap, steps=steps, widths=widths, first_cuts=first_cuts
        )
        table = cut.rows_at(np.arange(first_cuts[-1]))
        return replace(
            index,
            counts=narrowed(table[:, 0]),
            sizes=narrowed(table[:, 2]),
            joined=table[:, 4] != 0,
            fingerprint={**index.fingerprint, "length": self.length, "overlap": self.overlap, **facts},
            details=cut,
        )

    def _check_type(self, files: list[DataFile]) -> None:
        for file in () if self._insists_on_type else files:
            if likelier := file.findings.get("likelier"):
                raise DataError(
                    f"{file.name} is read with dtype={np.dtype(self.dtype).name!r}, but its first tokens look like "
                    f"those of {likelier}. Pass the type that it was written with. If it is this one, give it with its "
                    f"byte order: dtype={self.dtype!r}."
                )


def _integer_type(dtype: Any) -> str:
    with suppress(TypeError):
        if np.dtype(dtype).kind in "iu":
            return np.dtype(dtype).str
    raise OptionError(f'dtype={dtype!r} is no type of integers. Give one such as "uint16" or "uint32".')
