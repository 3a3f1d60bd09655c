"""Keeps each file's index between runs. A large file has an entry of its own, and a folder's small files share one."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import msgspec

from ..cache import INDEXES, SEEK_TABLES, EntryKey, Store, tables
from .stored import StoredFile

# Below this size, a cache file for each data file takes too much room, and too long to open.
_OWN_ENTRY_FROM = 1 << 20
# Below this size, indexing twice is cheaper than a lock.
_LOCK_FROM = 16 << 20


class FileIndex(msgspec.Struct, gc=False, array_like=True):
    size: int
    version: str
    codec: str | None
    notes: dict[str, Any]
    digest: str
    """Of the content and not the name, so that a copy has the same."""
    blocks: bytes
    """Little-endian int64 rows, with the fields of `Block`."""
    findings: dict[str, Any]
    sample: str
    """As `digest`, but of the bytes alone, whatever the source's options."""
    touched: int = 0
    original: str = ""
    """These two are of the user's file, also if its unpacked copy was scanned: its `touched`, and its `sample`."""


ScanFile = Callable[[StoredFile], FileIndex]
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(FileIndex).decode


class IndexCache:
    """The indexes and seek tables of one format with one set of options."""

    def __init__(self, folder: Path, format_key: str, is_quick: Callable[[StoredFile], bool] | None = None) -> None:
        """`is_quick` tells the files whose indexes are small and soon made, however large they are."""
        self.is_quick = is_quick
        self.seek_tables = Store(folder, SEEK_TABLES)
        self._indexes = Store(folder, INDEXES)
        self._format_key = format_key

    def load(self, files: Sequence[StoredFile]) -> list[FileIndex | None]:
        """Each file's index, if there is one for this version of it."""
        small: dict[str, list[str]] = defaultdict(list)
        for file in filter(self._is_small, files):
            small[os.path.dirname(file.name)].append(file.name)
        found = {
            name: _decode(body)
            for folder, names in small.items()
            for name, body in tables.look_up(self._indexes, self._table_key(folder), names)
        }
        return [_if_current(found.get(file.name), file) if self._is_small(file) else self._own(file) for file in files]

    @contextmanager
    def building(self, scan: ScanFile) -> Iterator[ScanFile]:
        """Gives a function that scans a file and saves its index. Several threads may call it."""

        def build(file: StoredFile) -> FileIndex:
            if not self._is_small(file):
                return self._build_own(file, scan)
            index = scan(file)
            tables.add(self._indexes, self._table_key(os.path.dirname(file.name)), file.name, _encode(index))
            return index

        try:
            yield build
        finally:
            tables.save_due()

    def key(self, file: StoredFile) -> EntryKey:
        return EntryKey(f"{self._format_key}\0file {file.name}", f"{file.size} {file.version}")

    def lock(self, store: Store, file: StoredFile) -> AbstractContextManager[object]:
        return store.lock(self.key(file), f"indexing {file.name}") if file.size >= _LOCK_FROM else nullcontext()

    def _table_key(self, folder: str) -> EntryKey:
        return EntryKey(f"{self._format_key}\0folder {folder}")

    def _is_small(self, file: StoredFile) -> bool:
        return file.size < _OWN_ENTRY_FROM or (self.is_quick is not None and self.is_quick(file))

    def _own(self, file: StoredFile) -> FileIndex | None:
        body = self._indexes.get(self.key(file))
        return _decode(body) if body else None

    def _build_own(self, file: StoredFile, scan: ScanFile) -> FileIndex:
        """Scans the file, unless another job does so meanwhile."""
        with self.lock(self._indexes, file):
            index = self._own(file)
            if index is None:
                index = scan(file)
                self._indexes.put(self.key(file), _encode(index), [file.name])
            return index


def _if_current(index: FileIndex | None, file: StoredFile) -> FileIndex | None:
    return index if index and (index.size, index.version) == (file.size, file.version) else None
