"""What all file formats share: finding the files, and building and caching an index for each."""

import hashlib
import os
import sys
from abc import abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from tqdm import tqdm

from ..errors import DataError, OptionError
from ..plan.hashing import Ints
from ..plan.ranges import offsets_of
from ..storage.compression import detect_codec
from ..storage.datafile import DataFile
from ..storage.discovery import find_files
from ..storage.index_cache import FileIndex, IndexCache
from ..storage.remote import RemoteFile
from ..storage.remote_cache import RemoteCache
from ..storage.sizes import format_bytes, parse_bytes
from ..storage.stored import StoredFile
from ..storage.urls import redact
from .index_key import IndexKey, index_name, keyed_options
from .source import Index, Source

# LightningCLI reads anything as an os.PathLike and prints anything as a Path, even a list. So Path comes last.
Paths = str | Sequence[str | Path] | Path

_SAMPLE = 4096
_MERGED_BLOCK = 1 << 20
_CHECKED_BYTES = 256 << 10
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Block(NamedTuple):
    """Some consecutive records of one file. `read_blocks` gets back what `scan` gave.

    In a compressed file, neighbours may come back merged into one block that spans their bytes.
    """

    records: int
    offset: int
    """Where the block starts in the stream that `DataFile.open` gives."""
    size: int
    """Its length in bytes. `shuffle_buffer` counts these."""
    line: int = 0
    """The number of its first line or row, for error messages."""
    joined: bool = False
    """True if it is cheap to read only just after the block before it. Compression is seen to for you."""


@dataclass(frozen=True)
class _Layout:
    files: list[DataFile]
    first_blocks: list[int]
    table: Ints

    def file_of(self, block: int) -> int:
        return bisect_right(self.first_blocks, block) - 1

    def blocks(self, start: int, stop: int) -> list[Block]:
        return [Block(a, b, c, d, bool(e)) for a, b, c, d, e in self.table[start:stop].tolist()]


class FileSource(Source):
    """A file format. Subclass it with `scan` and `read_blocks`, and if need be `decode`.

    Args:
        paths: A path, glob, folder or URL, or a list of those. Files are taken in natural sorted order, and
            a list keeps its own order.
        max_record_bytes: A larger record is refused, before it can exhaust memory.
        storage_options: For URLs: the arguments of their fsspec file system, such as credentials or an endpoint.
        remote_cache: For URLs: keep up to this much of what is downloaded, such as "20GB", in the cache folder.
            All sources and processes that use that folder share the space, so give them the same limit.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The extensions to take from a folder, compression aside. Empty means all."""
    _index_key = IndexKey("lightning_shards.sources.files", ("max_record_bytes",))

    def __init__(
        self,
        paths: Paths,
        *,
        max_record_bytes: int | str = "256MB",
        storage_options: dict[str, Any] | None = None,
        remote_cache: int | str | None = None,
    ) -> None:
        listed = [paths] if isinstance(paths, str | os.PathLike) else paths
        if not isinstance(listed, Sequence) or not all(isinstance(path, str | os.PathLike) for path in listed):
            raise OptionError(f"{type(self).__name__} takes a path or a list of paths, not {redact(repr(paths)):.100}.")
        if not listed:
            raise OptionError(f"{type(self).__name__} was given an empty list of paths. Did a glob match nothing?")
        self.paths = [os.fspath(path) for path in listed]
        self.max_record_bytes = parse_bytes(max_record_bytes, "max_record_bytes")
        if not isinstance(storage_options, Mapping | None):
            raise OptionError(f"storage_options takes a dict, not {type(storage_options).__name__}.")
        # Private, which keeps them out of `scan_options`: they say how to get at the bytes, not what these mean.
        self._storage_options = dict(storage_options or {})
        self._remote_cache = None if remote_cache is None else parse_bytes(remote_cache, "remote_cache")

    @abstractmethod
    def scan(self, file: DataFile) -> Iterable[Block]:
        """Goes through one file and yields its blocks in order. About 128 KB each mixes well."""

    @abstractmethod
    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        """Yields the raw records of each of these consecutive blocks. The caller may stop early."""

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        """Names a record within its file, such as "line 7"."""
        return f"record {row + 1} of the block at byte {block.offset}"

    def scan_options(self) -> dict[str, Any]:
        """What `scan` depends on besides the file. When it changes, files are indexed again."""
        return keyed_options(self)

    def index(self, cache_dir: Path) -> Index:
        return self._index_of(self._listed(cache_dir), cache_dir)

    def _index_of(self, stored: list[StoredFile], cache_dir: Path, quiet: bool = False) -> Index:
        cache = IndexCache(cache_dir, index_name(self))
        entries = self._entries(stored, cache, quiet)
        table = np.frombuffer(b"".join(entry.blocks for entry in entries), "<i8").reshape(-1, len(Block._fields))
        row_bytes = 8 * len(Block._fields)
        first_blocks = offsets_of(np.array([len(entry.blocks) // row_bytes for entry in entries], np.int64))
        files = [DataFile(file, entry.codec, cache, entry.notes) for file, entry in zip(stored, entries, strict=True)]
        return Index(
            counts=table[:, 0],
            sizes=table[:, 2],
            joined=table[:, 4] != 0,
            fingerprint={
                "files": len(files),
                "bytes": sum(file.size for file in stored),
                "content": _digest("".join(entry.digest for entry in entries).encode()),
            },
            concurrency=max((file.concurrency for file in stored), default=1),
            details=_Layout(files, first_blocks.tolist(), table),
        )

    def read(self, index: Index, start: int, stop: int) -> Iterator[Sequence[Any]]:
        layout: _Layout = index.details
        while start < stop:
            number = layout.file_of(start)
            file, end = layout.files[number], min(stop, layout.first_blocks[number + 1])
            try:
                blocks = layout.blocks(start, end)
                yield from _vouched(file.stored, blocks, self.read_blocks(file, blocks))
            except Exception:
                # A changed file explains any other failure.
                file.stored.check()
                raise
            start = end

    def locate(self, index: Index, block: int, row: int) -> str:
        layout: _Layout = index.details
        file = layout.files[layout.file_of(block)]
        return f"{file.name}, {self.locate_in(file, layout.blocks(block, block + 1)[0], row)}"

    def _file_of(self, index: Index, block: int) -> str:
        layout: _Layout = index.details
        return layout.files[layout.file_of(block)].name

    def __repr__(self) -> str:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return f"{type(self).__name__}({redact(self.paths[0])!r}{more})"

    def _find(self) -> list[StoredFile]:
        return find_files(self.paths, self.suffixes, self._storage_options)

    def _listed(self, cache_dir: Path) -> list[StoredFile]:
        files = [file for file in self._find() if file.size]
        if self._remote_cache is None:
            return files
        cache = RemoteCache.under(cache_dir, self._remote_cache)
        return [replace(file, cache=cache) if isinstance(file, RemoteFile) else file for file in files]

    def _block_bytes(self, file: DataFile) -> int:
        """The block size to aim at. A small file gets small blocks, so that it too is spread over readers."""
        return min(max(file.stored.size // 64, 4 << 10), 128 << 10)

    def _too_large(self, file: DataFile, place: str) -> DataError:
        return DataError(
            f"{file.name}, {place}: a record is larger than {format_bytes(self.max_record_bytes)}. If that is "
            f"right, raise the limit: {type(self).__name__}(..., max_record_bytes=...)."
        )

    def _entries(self, files: list[StoredFile], cache: IndexCache, quiet: bool) -> list[FileIndex]:
        cached = [cache.load(file) for file in files]
        missing = [file for file, entry in zip(files, cached, strict=True) if entry is None]
        built = iter(self._build(missing, cache, quiet) if missing else [])
        return [entry or next(built) for entry in cached]

    def _build(self, files: list[StoredFile], cache: IndexCache, quiet: bool) -> list[FileIndex]:
        threads = max(min(os.cpu_count() or 1, 8), *(file.concurrency for file in files))
        total = sum(file.size for file in files)
        with tqdm(
            total=total,
            desc="Indexing",
            unit="B",
            unit_scale=True,
            delay=1,
            leave=False,
            disable=quiet,
            mininterval=0.1 if sys.stderr.isatty() else 30,
        ) as bar:
            pool = ThreadPoolExecutor(threads)
            try:
                return list(pool.map(lambda file: cache.build(file, lambda f: self._scan(f, cache, bar)), files))
            finally:
                pool.shutdown(cancel_futures=True)

    def _scan(self, stored: StoredFile, cache: IndexCache, bar: tqdm) -> FileIndex:
        sample = sample_of(stored)
        if sample.startswith(_LFS_POINTER):
            raise DataError(f"{stored.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        file = DataFile(stored, detect_codec(sample), cache)
        blocks, shown = [], 0
        for block in self.scan(file):
            if block.records:
                blocks.append(block)
            # Compressed bytes are not in sight here, so guess how many a block took.
            step = min(block.size // (4 if file.codec else 1), stored.size - shown)
            shown += step
            bar.update(step)
        bar.update(stored.size - shown)
        stored.check()
        points = file.seek_points()
        blocks[:1] = [first._replace(joined=False) for first in blocks[:1]]
        table = np.array(blocks if points is None else _at_seek_points(blocks, points), "<i8")
        content = sample + msgspec.json.encode([stored.size, file.notes], order="sorted")
        return FileIndex(
            stored.name,
            stored.size,
            stored.version,
            file.codec,
            file.notes,
            _digest(content),
            table.tobytes(),
        )


def _vouched(file: StoredFile, blocks: list[Block], read: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    """Holds each block back until the file is seen to be unchanged. Small blocks share one look."""
    held, size = deque[Sequence[Any]](), 0
    for block, records in zip(blocks, read, strict=False):
        held.append(records)
        size += block.size
        if size >= _CHECKED_BYTES or block is blocks[-1]:
            file.check()
            size = 0
            while held:
                yield held.popleft()


def _at_seek_points(blocks: list[Block], points: Sequence[int]) -> list[Block]:
    """Merges the blocks between two seek points. A long stretch becomes several joined blocks."""
    merged: list[Block] = []
    reached = -1
    for block in blocks:
        point = bisect_right(points, block.offset)
        joined = block.joined or point == reached
        reached = point
        if joined and merged and merged[-1].size < _MERGED_BLOCK:
            last = merged[-1]
            size = block.offset + block.size - last.offset
            merged[-1] = last._replace(records=last.records + block.records, size=size)
        else:
            merged.append(block._replace(joined=joined))
    return merged


def sample_of(file: StoredFile) -> bytes:
    """The file's start, middle and end."""
    whole = file.size <= 3 * _SAMPLE
    parts = []
    for offset in [0] if whole else [0, file.size // 2, file.size - _SAMPLE]:
        size = file.size if whole else _SAMPLE
        with file.open(offset, size) as stream:
            parts.append(stream.read(size))
    return b"".join(parts)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
