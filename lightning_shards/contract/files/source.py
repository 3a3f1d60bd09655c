"""What all file formats share: indexing the files, and reading them only while they are unchanged."""

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from ...base.errors import DataError, OptionError
from ...base.sizes import format_bytes
from ...finding import (
    WholeZips,
    identity_of,
)
from ...storage.compression.codecs import detect_codec
from ...storage.datafile import DataFile
from ...storage.index_cache import IndexCache
from ...storage.names import without_compression
from ...storage.stored import StoredFile
from ...storage.unpacked import Content
from ..conversion import as_block, rows_of
from ..layout import LARGE_BLOCKS, UNPACK_FACT
from ..source import Index, Paths, RawBlock, Source, is_built_in
from .agreement import Groups, refuse_other_tables
from .file_layout import Block, FileLayout
from .indexing import index_of
from .listed import ListedSource
from .unpacking import decompressed, unpack_files

_CHECKED_BYTES = 256 << 10


class FileSource(ListedSource):
    """The base class of the file formats, with the options that they share. Subclass it for a format of your own.

    Define `scan` and `read_blocks`, and if you need it, `decode`. Finding files, decompression, URLs and caching are
    done for you. The result of `scan` is cached, so after you change its code, raise `scan_version`.

    Args:
        paths: A path, glob, folder or URL, or a list of those. Files are read in natural order, so part-2 comes before
            part-10. A list keeps its own order.
        max_record_bytes: The size of the largest record to accept, such as "256MB". The built-in formats refuse a file
            with a larger one, so that it cannot use up the memory.
        storage_options: For URLs: the arguments of their fsspec file system, such as credentials or an endpoint.
        remote_cache: For URLs: how much of what is downloaded to keep in the cache folder, such as "20GB". None keeps
            nothing. All sources and processes that use the folder share that space, so give them the same limit.
        retry_for: For URLs: for how many seconds to retry a request while the server is down or throttling. None means
            600, or 30 if it has never answered, and 0 means no retry. Keep it below the process group's timeout.
        unpack: Whether to read compressed files and Parquet from uncompressed copies in the cache folder. Copies
            shuffle better, but take as much disk as the uncompressed data. None makes them for training data of a few
            files that would shuffle poorly, such as one large row group, and on a resume does as the checkpoint did.
            Automatic copies have larger blocks, so they mix a little less than with True, and are faster to read.

    Example:
        >>> class Bytes(FileSource):
        ...     def scan(self, file):
        ...         with file.open() as stream:
        ...             size = len(stream.read())
        ...         yield Block(records=size, offset=0, size=size)  # a large file needs many blocks
        ...     def read_blocks(self, file, blocks):
        ...         with file.open(blocks[0].offset) as stream:
        ...             yield from (list(stream.read(block.size)) for block in blocks)
        >>> _ = Path("data.raw").write_bytes(bytes([7, 8, 9]))
        >>> list(ShardedDataModule(Bytes("data.raw"), shuffle=False).loader("train"))
        [tensor([7, 8, 9])]
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The extensions to take from a folder, such as ".csv", which also takes ".csv.gz". Empty means all."""
    releases_gil: ClassVar[bool] = False
    """True if this class's own `read_blocks` spends its time in native code, and can run in several threads at once."""
    scan_version: ClassVar[int] = 1
    """Raise it when this class's `scan` gives other blocks or notes than before, so that files are scanned again."""
    _blocks_vary: ClassVar[bool] = False
    """True if blocks depend on the chosen columns or on the other files. A holdout must then not go by them."""
    _notes_columns: ClassVar[bool] = False
    """True if `scan` calls `note_columns`, and `read_blocks` follows each file's `fit`."""
    _has_fixed_columns: ClassVar[bool] = False
    """True if all records of a file have the same columns, among which `columns=` chooses."""
    _if_columns_differ: ClassVar[str] = ""
    """A sentence for the errors about files that do not agree."""
    _has_large_blocks = False
    """True for copies that were not asked for. Those of `unpack=True` mix a little better, and are slower to read."""
    _counts_as_released = False
    """True to give the records that 0.1.0 gave. See `_counts_anew`."""

    def __init__(
        self,
        paths: Paths,
        *,
        max_record_bytes: int | str = "256MB",
        storage_options: dict[str, Any] | None = None,
        remote_cache: int | str | None = None,
        retry_for: float | None = None,
        unpack: bool | None = None,
    ) -> None:
        super().__init__(paths, max_record_bytes, storage_options, remote_cache, retry_for)
        if not isinstance(unpack, bool | None):
            raise OptionError(f"unpack is True, False or None, not {unpack!r:.100}. Copies go to cache_dir.")
        self._unpack, self._chooses_unpack = bool(unpack), unpack is None

    @abstractmethod
    def scan(self, file: DataFile) -> Iterable[Block]:
        """Goes through one file and yields a `Block` for each run of records, in order. The result is cached.

        Blocks of about 128 KB shuffle well.

        Args:
            file: The file. Put anything else that `read_blocks` needs, such as a header, in `file.notes`.
        """

    @abstractmethod
    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[RawBlock]:
        """Yields the raw records of each block, as a list, an array, a dict of columns or a pyarrow table.

        Arrays and tables are the fastest. Do not write to one after you yield it. The caller may stop early.

        Args:
            file: The file, with the `notes` that `scan` left.
            blocks: Consecutive blocks from `scan`. In a compressed file, neighbours may have been merged into one.
        """

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        """Says where a record is within its file, such as "line 7", for errors and `ShardedDataModule.locate`.

        Args:
            file: The record's file.
            block: The record's block.
            row: The record's position in that block, from 0.
        """
        return f"record {row + 1} of the block at byte {block.offset}"

    def scan_options(self) -> dict[str, Any]:
        """Returns the settings that `scan` depends on. When they change, the files are scanned again.

        The default is the source's public attributes that are numbers, strings, bytes, None, or lists or tuples of
        those. If `scan` depends on anything else, such as a dict, override this method to add it.
        """
        return {
            name: value for name, value in vars(self).items() if name[0] != "_" and name != "paths" and _is_plain(value)
        }

    def index(self, cache_dir: Path) -> Index:
        return self._index_of(self._list_files(cache_dir), cache_dir)

    def read(self, index: Index, start: int, stop: int) -> Iterator[RawBlock]:
        layout: FileLayout = index.details
        while start < stop:
            number = layout.number_of(start)
            file, end = layout.files[number], min(stop, layout.first_blocks[number + 1])
            try:
                blocks = layout.blocks(start, end)
                yield from _if_unchanged(file.stored, blocks, self.read_blocks(file, blocks))
            except Exception:
                # A changed file explains any other failure.
                file.stored.check()
                raise
            start = end

    def locate(self, index: Index, block: int, row: int) -> str:
        layout: FileLayout = index.details
        file = layout.files[layout.number_of(block)]
        return f"{file.name}, {self.locate_in(file, layout.blocks(block, block + 1)[0], row)}"

    def _first_record(self, file: DataFile, block: Block) -> object:
        """For `content_hash`, given the first block. No option that leaves the rows as they are may change it."""
        return rows_of(as_block(next(iter(self.read_blocks(file, [block])))))[0]

    def _overlapping(self) -> int:
        return 0

    def _chosen_part(self) -> object:
        """The columns or the field that are read, or None for all of each file."""
        return None

    def _has_chosen_columns(self) -> bool:
        return self._has_fixed_columns and self._chosen_part() is not None

    def _check_training_columns(self, groups: Groups) -> None:
        """Raises if an option names a column that no file has. Evaluation data may lack its labels."""

    def _codec_of(self, file: StoredFile, sample: bytes) -> str | None:
        return detect_codec(sample)

    @staticmethod
    def _is_quick_to_scan(file: StoredFile) -> bool:
        """True if `scan` reads only a header, and yields a block or so."""
        return False

    def _finished(self, index: Index) -> Index:
        """The index to use, given the one that the files' own entries make."""
        return index

    def _block_bytes(self, file: DataFile) -> int:
        """The block size to aim at. A small file gets small blocks, so that it too is spread over readers."""
        return self._block_bytes_for(file.stored.size)

    def _block_bytes_for(self, size: int) -> int:
        parts, largest = (4096, 32 << 10) if self._unpack else (64, 128 << 10)
        fine = min(max(size // parts, 4 << 10), largest)
        return max(fine, min(size // 1024, 256 << 10)) if self._has_large_blocks else fine

    def _unpacked_content(self, file: DataFile) -> Content | None:
        """With `unpack=True`, what `scan` and `read_blocks` are to get in place of this file. None means the file."""
        return decompressed(file) if file.codec else None

    def _counts_anew(self, file: DataFile) -> bool:
        """Whether 0.1.0 may have found other records in this scanned file."""
        return False

    def _may_unpack(self, files: Sequence[DataFile]) -> bool:
        """Unasked. Code of the user's can read decompressed bytes, but may not know a table's copy."""
        is_ours = all(is_built_in(_owner_of(type(self), method)) for method in ("scan", "read_blocks"))
        return self._chooses_unpack and (is_ours or all(file.codec for file in files))

    def _unpacked_by(self, file: StoredFile) -> str:
        """What that content depends on besides the file. Sources that give the same text share their copies."""
        return ""

    def _too_large(self, file: DataFile, place: str) -> DataError:
        return DataError(
            f"{file.name}, {place}: a record is larger than {format_bytes(self.max_record_bytes)}. If that is "
            f"right, raise the limit: {type(self).__name__}(..., max_record_bytes=...)."
        )

    def _whole_zips(self) -> WholeZips:
        """A `scan` of the user's own may read zips itself, and a zip of .npy files is a .npz file."""
        if not is_built_in(_owner_of(type(self), "scan")):
            return "all"
        return "of arrays" if ".npz" in self.suffixes and not self._is_detected else "none"

    def _index_of(self, files: list[StoredFile], cache_dir: Path, quiet: bool = False) -> Index:
        name, facts, codec_of = self._index_name(), {}, self._codec_of
        if self._unpack:
            content_of, way_of = self._unpacked_content, self._unpacked_by
            files = unpack_files(files, codec_of, content_of, way_of, cache_dir, IndexCache(cache_dir, name), quiet)
            name, facts = f"{name} unpacked", {UNPACK_FACT: LARGE_BLOCKS if self._has_large_blocks else "True"}
            name += f" {LARGE_BLOCKS}" * self._has_large_blocks
        index = index_of(files, self.scan, codec_of, IndexCache(cache_dir, name, self._is_quick_to_scan), quiet)
        index = self._finished(replace(index, details=replace(index.details, source=self)))
        refuse_other_tables(self, index.details.headings)
        index.details.order_columns(())
        # A copy has nothing left to decompress, and threads would only wait for each other.
        releases_gil = vars(_owner_of(type(self), "read_blocks")).get("releases_gil") is True and not self._unpack
        return replace(index, fingerprint={**index.fingerprint, **facts}, releases_gil=releases_gil)

    def _index_name(self) -> str:
        """What cached indexes go by. A subclass's `scan` may call its base's, so the versions of all count."""
        kind = type(self)
        versions = [vars(base)["scan_version"] for base in kind.__mro__ if "scan_version" in vars(base)]
        name = f"{kind.scan.__module__} {kind.__qualname__} {versions} {sorted(self.scan_options().items())}"
        return name + " as released" * self._counts_as_released

    def _shared_with(self, other: Source, cache_dir: Path) -> dict[str, str]:
        if not isinstance(other, FileSource) or not self._reads_like(other):
            return {}
        theirs = {identity_of(file): file for file in other._found_files(cache_dir) if file.size}
        inodes = {file.inode for file in theirs.values()}
        likely = (file for file in self._found_files(cache_dir) if file.inode in inodes)
        shared = {file.name: same.name for file in likely if (same := theirs.get(identity_of(file)))}
        # With their compressed copies.
        plain = {without_compression(name): its for name, its in shared.items()}
        files = self._found_files(cache_dir) if shared else []
        return {file.name: its for file in files if (its := plain.get(without_compression(file.name)))}

    def _reads_like(self, other: "FileSource") -> bool:
        """Other columns or another field are other data. Any option of a user's own format may choose such a part."""
        if not is_built_in(type(self)) or not is_built_in(type(other)):
            return self._index_name() == other._index_name()
        ours, theirs = self._chosen_part(), other._chosen_part()
        if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
            return not set(ours).isdisjoint(theirs)
        return ours is None or theirs is None or ours == theirs

    def _packed(self) -> "FileSource":
        packed = copy.copy(self)
        packed._unpack = packed._has_large_blocks = False
        return packed


def _owner_of(kind: type, method: str) -> type:
    return next(base for base in kind.__mro__ if method in vars(base))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | bytes | int | float)


def _if_unchanged(file: StoredFile, blocks: list[Block], read: Iterable[RawBlock]) -> Iterator[RawBlock]:
    """Holds each block back until the file is seen to be unchanged. Small blocks share one look."""
    held, size = deque[RawBlock](), 0
    for block, records in zip(blocks, read, strict=False):
        held.append(records)
        size += block.size
        if size >= _CHECKED_BYTES or block is blocks[-1]:
            file.check()
            size = 0
            while held:
                yield held.popleft()
