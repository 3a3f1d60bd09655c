"""Builds an index of some files, from the cache where it can, and by a format's `scan` where it cannot."""

import hashlib
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

import msgspec
import numpy as np
from tqdm import tqdm

from ...base.cancelling import stop_if_unwanted
from ...base.errors import DataError
from ...plan import offsets_of
from ...storage.datafile import DataFile, LoadedFile
from ...storage.index_cache import FileIndex, IndexCache
from ...storage.many_files import TINY, gc_paused, map_files
from ...storage.stored import StoredFile
from ...storage.unpacked import UnpackedFile
from ..source import Index
from .file_layout import Block, FileLayout, content_of

_SAMPLE = 4096
_MERGED_BLOCK = 1 << 20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


Scan = Callable[[DataFile], Iterable[Block]]
# Given a file and its sample.
CodecOf = Callable[[StoredFile, bytes], str | None]


def index_of(stored: list[StoredFile], scan: Scan, codec_of: CodecOf, cache: IndexCache, quiet: bool) -> Index:
    with gc_paused():
        cached = cache.load(stored)
    _refuse_rewritten(stored, cached)
    missing = [file for file, entry in zip(stored, cached, strict=True) if entry is None]
    built = iter(_build(missing, scan, codec_of, cache, quiet) if missing else [])
    entries = [entry or next(built) for entry in cached]
    table = np.frombuffer(b"".join(entry.blocks for entry in entries), "<i8").reshape(-1, len(Block._fields))
    row_bytes = 8 * len(Block._fields)
    first_blocks = offsets_of(np.array([len(entry.blocks) // row_bytes for entry in entries], np.int64))
    with gc_paused():
        files = [
            DataFile(file, entry.codec, cache, entry.notes, entry.findings)
            for file, entry in zip(stored, entries, strict=True)
        ]
    digests = [entry.digest for entry in entries]
    return Index(
        counts=table[:, 0],
        sizes=table[:, 2],
        joined=table[:, 4] != 0,
        fingerprint={
            "files": len(files),
            "bytes": sum(file.size for file in stored),
            "content": content_of(digests),
        },
        concurrency=max((file.concurrency for file in stored), default=1),
        details=FileLayout(files, first_blocks.tolist(), table, [entry.sample for entry in entries], digests),
    )


def progress_bar(label: str, total: int | None, quiet: bool, unit: str = "B") -> tqdm:
    """A log file gets a line now and then, and quick work none at all."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        total=total, desc=label, unit=unit, unit_scale=True, delay=1, leave=False, disable=quiet, mininterval=interval
    )


def _build(files: list[StoredFile], scan: Scan, codec_of: CodecOf, cache: IndexCache, quiet: bool) -> list[FileIndex]:
    with (
        progress_bar("Indexing", sum(file.size for file in files), quiet) as bar,
        cache.building(lambda file: _scan(file, scan, codec_of, cache, bar)) as build,
    ):
        return map_files(build, files, cache.is_quick)


def _scan(stored: StoredFile, scan: Scan, codec_of: CodecOf, cache: IndexCache, bar: tqdm) -> FileIndex:
    whole = _read(stored, 0, stored.size) if stored.size < TINY else None
    sample = sample_of(stored) if whole is None else b"".join(whole[at : at + size] for at, size in _sampled(stored))
    if sample.startswith(_LFS_POINTER):
        raise DataError(f"{stored.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    codec = codec_of(stored, sample)
    file = DataFile(stored, codec, cache) if whole is None or codec else LoadedFile(stored, None, cache, content=whole)
    blocks, shown = [], 0
    for block in scan(file):
        stop_if_unwanted()
        if block.records:
            blocks.append(block)
        # Compressed bytes are not in sight here, so guess how many a block took.
        step = min(block.size // (4 if file.codec else 1), stored.size - shown)
        shown += step
        bar.update(step)
    bar.update(stored.size - shown)
    stored.verify()
    stored.check()
    points = file.seek_points()
    blocks[:1] = [first._replace(joined=False) for first in blocks[:1]]
    table = np.array(blocks if points is None else _at_seek_points(blocks, points), "<i8")
    content = sample + msgspec.json.encode([stored.size, file.notes], order="sorted")
    return FileIndex(
        stored.size,
        stored.version,
        file.codec,
        file.notes,
        _digest(content),
        table.tobytes(),
        file.findings,
        _digest(sample),
        (original := _original(stored)).touched,
        _digest(sample_of(original) if original is not stored and original.touched else sample),
    )


def _refuse_rewritten(files: list[StoredFile], cached: list[FileIndex | None]) -> None:
    """Some tools keep a file's time. Indexing each touched file again would also do so for every copy of the data."""
    for file, entry in zip(files, cached, strict=True):
        original = _original(file)
        if entry and entry.touched not in (0, original.touched) and _digest(sample_of(original)) != entry.original:
            raise DataError(
                f"{file.name} has been rewritten, but has the size and modification time with which it was indexed, "
                "so the cache does not fit it. Run `touch` on it, or `lightning-shards cache clear`."
            )


def _original(file: StoredFile) -> StoredFile:
    return file.packed if isinstance(file, UnpackedFile) else file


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
    return b"".join(_read(file, offset, size) for offset, size in _sampled(file))


def _sampled(file: StoredFile) -> list[tuple[int, int]]:
    """The offset and size of each part of the sample."""
    if file.size <= 3 * _SAMPLE:
        return [(0, file.size)]
    return [(offset, _SAMPLE) for offset in (0, file.size // 2, file.size - _SAMPLE)]


def _read(file: StoredFile, offset: int, size: int) -> bytes:
    with file.open(offset, size) as stream:
        return stream.read(size)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
