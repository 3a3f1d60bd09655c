"""The layout of files that hold many records each."""

import copy
import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...cache import HOLDOUT_FIELDS, EntryKey, Store
from ...plan import FileShapes, Ints, Keys, offsets_of
from ...storage.datafile import DataFile
from ...storage.stored import StoredFile
from ...storage.unpacked import UnpackedFile
from ..indexed import IndexedSource
from ..layout import KEY_BYTES, KEY_CONTENT, LARGE_BLOCKS, UNPACK_FACT, Layout
from .agreement import Groups, refuse_unlike_records
from .content import content_hash
from .headings import by_heading, fit_files
from .shuffling import check_room, needs_copies

if TYPE_CHECKING:
    from .source import FileSource

_READERS = 16


class Block(NamedTuple):
    """A run of consecutive records in one file. `FileSource.scan` yields blocks, and `read_blocks` gets them back.

    In a compressed file, neighbouring blocks may come back merged into one that spans their bytes. So in `read_blocks`,
    go by each block's fields, and do not assume the size that `scan` chose.

    Args:
        records: The number of records in the block.
        offset: Where the block starts, in the bytes that `DataFile.open` gives. If the file is not compressed, it may
            be any number that your `read_blocks` understands, such as that of a row group.
        size: The block's size in bytes once read, which is what `shuffle_buffer` counts.
        line: A number for your own use, such as the block's first line or row, for `locate_in`.
        joined: True if the block is cheap to read only directly after the one before it. You need not set it for a
            compressed file.

    Example:
        >>> rows = np.zeros((250, 4), np.float32)  # 16 bytes each
        >>> for first in range(0, len(rows), 200):
        ...     some = rows[first : first + 200]
        ...     print(Block(records=len(some), offset=16 * first, size=some.nbytes, line=first))
        Block(records=200, offset=0, size=3200, line=0, joined=False)
        Block(records=50, offset=3200, size=800, line=200, joined=False)
    """

    records: int
    offset: int
    size: int
    line: int = 0
    joined: bool = False


@dataclass(frozen=True)
class FileLayout(Layout):
    files: list[DataFile]
    first_blocks: list[int]
    table: Ints
    samples: list[str]
    """A hash of some bytes of each file."""
    digests: list[str]
    """Of each file's content, as a resume compares it."""
    source: "FileSource | None" = None

    def number_of(self, block: int) -> int:
        """That of the block's file."""
        return bisect_right(self.first_blocks, block) - 1

    def blocks(self, start: int, stop: int) -> list[Block]:
        return [Block(a, b, c, d, bool(e)) for a, b, c, d, e in self.table[start:stop].tolist()]

    def format_of(self, data: IndexedSource) -> "FileSource | None":
        """None if a source of the user's own has borrowed this index, since that may read in any way."""
        return self.source if data.source is self.source else None

    def stored_files(self) -> list[StoredFile]:
        return [file.stored for file in self.files]

    def file_of(self, block: int) -> str:
        return self.files[self.number_of(block)].name

    def place(self, data: IndexedSource, number: int) -> tuple[str, str]:
        block, row = data.block_and_row(number)
        file = self.file_of(block)
        return file, data.source.locate(data.index, block, row).removeprefix(f"{file}, ")

    def steps_back(self) -> Iterator[tuple[int, str]]:
        timed = [
            (block, file)
            for block, file in zip(self.first_blocks, self.files, strict=False)
            if file.findings.get("times")
        ]
        for (_, before), (block, file) in pairwise(timed):
            (began, ended), (begins, _) = before.findings["times"], file.findings["times"]
            if began <= ended > begins:
                yield block, f"{file.name} starts at {begins}, and follows {before.name}, which ends at {ended}"

    def first_records(self, data: IndexedSource) -> Keys | None:
        if (source := self.format_of(data)) is None:
            return None
        store, key = Store(data.cache_dir, HOLDOUT_FIELDS), EntryKey(ascii([self.identity(data), "first records"]))
        if (hashes := store.get(key)) is None:

            def hash_of(number: int) -> bytes:
                start, stop = self.first_blocks[number : number + 2]
                # As it is written, since its fit depends on the other files.
                file = copy.copy(self.files[number])
                file.fit = None
                return content_hash(start < stop and source._first_record(file, *self.blocks(start, start + 1)))

            is_remote = any(file.stored.concurrency > 1 for file in self.files)
            with ThreadPoolExecutor(_READERS) as pool:
                hashes = b"".join((pool.map if is_remote else map)(hash_of, range(len(self.files))))
            store.put(key, hashes, self.file_names())
        return np.frombuffer(hashes, "<u8")

    def overlapping(self) -> int:
        return self.source._overlapping() if self.source else 0

    def units(self, data: IndexedSource) -> FileShapes | None:
        source = self.format_of(data)
        if source and source._unpack:
            # Were a holdout to go by the copies, `unpack=True` would move validation records into training.
            return IndexedSource(source._packed(), data.cache_dir).units()
        contents = np.array([int(sample, 16) for sample in self.samples], np.uint64)
        if source and source._blocks_vary:
            return FileShapes.in_equal_units(np.diff(self.file_bounds(data)), self._sizes(), contents)
        return FileShapes(
            data.unit_counts(), np.diff(offsets_of(~data.joined)[self.first_blocks]), self._sizes(), contents
        )

    def identity(self, data: IndexedSource) -> Any:
        files = [(file.name, file.stored.size, file.stored.version) for file in self.files]
        return (source._index_name(), files, data.fingerprint()) if (source := self.format_of(data)) else None

    def can_grow(self, data: IndexedSource) -> bool:
        return self.format_of(data) is not None

    def as_ranks_see_files(self) -> Iterable[tuple[str, object]]:
        return ((file.name, (_short_name(file), file.size)) for file in map(as_listed, self.stored_files()))

    def file_keys(self) -> list[bytes]:
        names = (_short_name(file).encode(errors="replace") for file in self.stored_files())
        hashes = (hashlib.blake2b(name, digest_size=KEY_BYTES - KEY_CONTENT).digest() for name in names)
        return [bytes.fromhex(digest) + name for digest, name in zip(self.digests, hashes, strict=True)]

    def file_bounds(self, data: IndexedSource) -> Ints:
        return data.offsets[self.first_blocks]

    def only(self, data: IndexedSource, files: list[int]) -> IndexedSource:
        assert self.source is not None
        return IndexedSource(self.source._only([as_listed(self.files[one].stored) for one in files]), data.cache_dir)

    def files_with(self, fingerprint: Mapping[str, Any]) -> list[int] | None:
        guesses = self._guesses(fingerprint["files"], fingerprint.get("bytes", 0))
        return next(
            (some for some in guesses if content_of(self.digests[n] for n in some) == fingerprint["content"]), None
        )

    def for_shuffle(self, data: IndexedSource, buffer: int) -> IndexedSource:
        source = self.format_of(data)
        if not (source and needs_copies(data, len(self.files), buffer) and source._may_unpack(self.files)):
            return data
        check_room(data)
        return self._again(data, _unpack=True, _has_large_blocks=True)

    def as_saved(self, data: IndexedSource, facts: Mapping[str, Any]) -> IndexedSource:
        source, had_copies = self.format_of(data), UNPACK_FACT in facts
        form = {"_unpack": had_copies, "_has_large_blocks": facts.get(UNPACK_FACT) == LARGE_BLOCKS}
        is_free = source and (source._chooses_unpack or source._unpack == had_copies)
        return (
            self._again(data, **form) if is_free and any(getattr(source, name) != form[name] for name in form) else data
        )

    def as_released(self, data: IndexedSource) -> IndexedSource:
        source = self.format_of(data)
        differs = source and not source._counts_as_released and any(map(source._counts_anew, self.files))
        return self._again(data, _counts_as_released=True) if differs else data

    @cached_property
    def headings(self) -> Groups:
        return by_heading(self.files)

    def columns(self) -> list[str]:
        return [name for heading, _ in self.headings[:1] if heading.row is None for name in heading.types]

    def order_columns(self, order: Sequence[str]) -> None:
        if self.source:
            fit_files(self.headings, order, self.source._has_chosen_columns())

    def check_columns(self, is_training: bool, as_they_are: bool) -> None:
        if self.source and is_training:
            self.source._check_training_columns(self.headings)
        if self.source and as_they_are:
            refuse_unlike_records(self.source, self.headings)

    def _again(self, data: IndexedSource, **attributes: bool) -> IndexedSource:
        """By a copy of the source with these attributes. The ranks have agreed on the files, so none is listed anew."""
        assert self.source is not None
        source = self.source._only(list(map(as_listed, self.stored_files())))
        vars(source).update(attributes)
        other = IndexedSource(source, data.cache_dir)
        source._only_files = self.source._only_files
        return other

    def _sizes(self) -> Ints:
        return np.array([file.stored.size for file in self.files], np.int64)

    def _guesses(self, files: int, size: int) -> Iterator[list[int]]:
        """All but one stretch of neighbours, or else the oldest."""
        count, before = len(self.files), offsets_of(self._sizes())
        if (added := count - files) >= 0:
            for first in np.flatnonzero(before[added:] - before[: files + 1] == before[-1] - size)[::-1].tolist():
                yield [*range(first), *range(first + added, count)]
            versions = [as_listed(file).version for file in self.stored_files()]
            # That of a local file is its time, in digits.
            yield sorted(sorted(range(count), key=lambda number: (len(versions[number]), versions[number]))[:files])


def content_of(digests: Iterable[str]) -> str:
    """The fingerprint of several files."""
    return hashlib.blake2b("".join(digests).encode(), digest_size=8).hexdigest()


def as_listed(file: StoredFile) -> StoredFile:
    return file.packed if isinstance(file, UnpackedFile) else file


def _short_name(file: StoredFile) -> str:
    """It stays the same when the folder moves."""
    return file.name.removeprefix(file.origin.root) if file.origin else os.path.basename(file.name)
