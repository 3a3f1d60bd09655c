"""What all file formats share: finding the files, and reading them only while they are unchanged."""

import copy
import os
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Self

from ..base.errors import DataError, OptionError
from ..base.sizes import format_bytes, parse_bytes
from ..finding import (
    WholeZips,
    accounted_for,
    by_path,
    find_files,
    identity_of,
    paths_below,
    refuse_empty_shards,
    refuse_unknown,
    remembered,
    several_splits,
)
from ..storage.compression.codecs import detect_codec
from ..storage.datafile import DataFile
from ..storage.index_cache import IndexCache
from ..storage.names import without_compression
from ..storage.remote.cache import RemoteCache
from ..storage.remote.urls import redact
from ..storage.stored import Origin, StoredFile
from ..storage.unpacked import Content
from .agreement import Groups, refuse_other_tables
from .conversion import as_block, rows_of
from .file_layout import Block, FileLayout
from .headings import heading_of
from .indexing import index_of, sample_of
from .layout import LARGE_BLOCKS, UNPACK_FACT
from .source import Index, Paths, RawBlock, Source, is_built_in
from .unpacking import decompressed, unpack_files

_CHECKED_BYTES = 256 << 10
# A few pictures beside some tables only illustrate them.
_MEDIA_TO_A_FILE = 10


class PathSource(Source):
    """What `FileSource` and `Files` share: paths, and how to get at them."""

    _short_name: ClassVar[str | None] = None
    """For the command's `--format`. None means the class's name in lower case."""
    _evaluation_files: frozenset[str] = frozenset()
    """The names of files that its paths give, and that it leaves to `val` or `test`."""

    def __init__(
        self,
        paths: Paths,
        max_record_bytes: int | str,
        storage_options: dict[str, Any] | None,
        remote_cache: int | str | None,
        retry_for: float | None,
    ) -> None:
        self.paths = paths_of(paths, type(self).__name__)
        self.max_record_bytes = parse_bytes(max_record_bytes, "max_record_bytes")
        if not isinstance(storage_options, Mapping | None):
            raise OptionError(f"storage_options takes a dict, not {type(storage_options).__name__}.")
        # Private, which keeps them out of `scan_options`: they say how to get at the bytes, not what these mean.
        self._storage_options = dict(storage_options or {})
        self._remote_cache = None if remote_cache is None else parse_bytes(remote_cache, "remote_cache")
        is_number = isinstance(retry_for, Real) and not isinstance(retry_for, bool)
        if retry_for is not None and not (is_number and retry_for >= 0):
            raise OptionError(f"retry_for takes a number of seconds, 0 or more, not {retry_for!r}.")
        self._retry_for = None if retry_for is None else float(retry_for)

    def __repr__(self) -> str:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return f"{type(self).__name__}({redact(self.paths[0])!r}{more})"

    @abstractmethod
    def _file_names(self, cache_dir: Path) -> Iterable[str]:
        """Of the files that it would read now. It indexes none."""

    @abstractmethod
    def _shared_with(self, other: Source, cache_dir: Path) -> dict[str, str]:
        """The files of which both would make the same records: the other's name for each, by this one's."""

    @abstractmethod
    def _named_outright(self, cache_dir: Path) -> tuple[set[str], int]:
        """The files that no folder or glob gave, and the number of all."""

    @abstractmethod
    def _several_splits(self, cache_dir: Path) -> Iterator[tuple[str, dict[str, str]]]:
        """Each folder or glob for which `several_splits` finds any, with those."""

    def _without(self, names: Iterable[str], split: str, cache_dir: Path) -> Self:
        """A copy for training that leaves these files to an evaluation split."""
        rest = copy.copy(self)
        rest._evaluation_files = taken = self._evaluation_files.union(names)
        named, count = self._named_outright(cache_dir)
        if stuck := named & taken or (taken if len(taken) >= count else None):
            raise DataError(
                f"The train and {split} data share {min(stuck)}, so the model would be scored on records that it "
                f"trains on. Give each files of its own, or hold a share of train out with {split}=0.1. To score on "
                "the training data on purpose, give both the same paths."
            )
        return rest


class FileSource(PathSource):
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
    _only_files: list[StoredFile] | None = None
    """In place of those that the paths name."""
    _is_detected = False
    """True if the user gave only paths, and the extensions chose the format."""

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

    def _after_listing(self, files: list[StoredFile]) -> list[StoredFile]:
        """The files to read, given all that the paths name. Every process calls it before it indexes or reads any."""
        return files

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

    def _list_files(self, cache_dir: Path) -> list[StoredFile]:
        """Those that are not empty."""
        if self._only_files is not None:
            return self._only_files
        found = self._found_files(cache_dir)
        refuse_empty_shards(found)
        for origin, some in by_path(found):
            self._refuse_other_data(origin, some)
        return accounted_for(found, self._evaluation_files, self._after_listing, cache_dir)

    def _found_files(self, cache_dir: Path) -> list[StoredFile]:
        kept = None if self._remote_cache is None else RemoteCache.under(cache_dir, self._remote_cache)
        asked, zips = (self.paths, self.suffixes, self._storage_options, self._retry_for), self._whole_zips()
        return remembered(
            (asked, zips, cache_dir, self._remote_cache),
            lambda: find_files(*asked, cache_dir=cache_dir, remote_cache=kept, whole_zips=zips),
        )

    def _refuse_other_data(self, origin: Origin, files: list[StoredFile]) -> None:
        name, written = type(self).__name__, origin.written
        refuse_unknown(origin, files[0].name, self.suffixes, name, is_named=not self._is_detected)
        if self._is_detected and origin.media > _MEDIA_TO_A_FILE * len(files):
            raise DataError(
                f"{written} holds {files[0].name} and {origin.media:,} media files, and either may be the records. "
                f"Name the source: Files({written!r}) for the media, or {name}({written!r})."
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

    def _file_names(self, cache_dir: Path) -> Iterable[str]:
        return (file.name for file in self._list_files(cache_dir))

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

    def _named_outright(self, cache_dir: Path) -> tuple[set[str], int]:
        files = self._found_files(cache_dir)
        return {file.name for file in files if file.origin is None}, len(files)

    def _several_splits(self, cache_dir: Path) -> Iterator[tuple[str, dict[str, str]]]:
        files, taken = self._found_files(cache_dir), self._evaluation_files
        for origin, some in by_path([file for file in files if file.name not in taken] if taken else files):
            if found := several_splits(paths_below(origin.root, some)):
                yield origin.written, found

    def _only(self, files: list[StoredFile]) -> "FileSource":
        some = copy.copy(self)
        some._only_files = files
        return some

    def _packed(self) -> "FileSource":
        packed = copy.copy(self)
        packed._unpack = packed._has_large_blocks = False
        return packed


def paths_of(paths: Paths, taker: str) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(listed, Sequence) or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise OptionError(f"{taker} takes a path or a list of paths, not {redact(repr(paths)):.100}.")
    if not listed:
        raise OptionError(f"{taker} was given an empty list of paths. Did a glob match nothing?")
    return [os.fspath(path) for path in listed]


def file_names_of(source: Source, cache_dir: Path) -> Iterable[str]:
    """Listed anew, by a copy, since listing may leave something in a source."""
    return copy.copy(source)._file_names(cache_dir) if isinstance(source, PathSource) else ()


def first_columns_of(source: Source, cache_dir: Path, files: list[StoredFile] | None = None) -> list[str]:
    """Those of a table's first file: from its cached index, or else by scanning it up to its first block."""
    if not isinstance(source, FileSource) or not source._notes_columns:
        return []
    source, cache = copy.copy(source), IndexCache(cache_dir, source._index_name(), source._is_quick_to_scan)
    for stored in (files or source._list_files(cache_dir))[:1]:
        if entry := cache.load([stored])[0]:
            findings = entry.findings
        else:
            file = DataFile(stored, source._codec_of(stored, sample_of(stored)), cache)
            blocks, findings = iter(source.scan(file)), file.findings
            if "columns" not in findings:
                next((block for block in blocks if block.records), None)
        if "columns" in findings and (heading := heading_of(findings["columns"])).row is None:
            return list(heading.types)
    return []


def mixes_finely(source: Source) -> bool:
    return isinstance(source, FileSource) and source._unpack and not source._has_large_blocks


def unpacks(source: Source) -> bool:
    return isinstance(source, FileSource) and source._unpack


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
