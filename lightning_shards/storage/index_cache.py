"""Keeps each file's index, and its seek table, between runs.

A large file's entry is a file of its own: a magic line, a CRC-32 and a MessagePack body. It is renamed into place, so a
reader sees a whole entry or none. The bodies of small files are kept together, in packs. An entry that fails its
checksum or names another version of the file is built again.
"""

import hashlib
import os
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec

from .cache_folder import Draft, default_cache_dir, prepare_for_drafts, warn_unsaved
from .packs import Packs
from .stored import StoredFile

FORMAT_VERSION = 1
_MAGIC = b"lightning-shards index %d\n" % FORMAT_VERSION
# Below this size, a cache file for each data file takes too much room, and too long to open.
_OWN_ENTRY_FROM = 1 << 20
# Below this size, indexing twice is cheaper than a lock.
_LOCK_FROM = 16 << 20
# In seconds. A job that is killed loses about so much of its work on small files.
_SAVE_EVERY = 2.0


class FileIndex(msgspec.Struct, gc=False, omit_defaults=True):
    name: str
    size: int
    version: str
    codec: str | None
    notes: dict[str, Any]
    digest: str
    """Of the content and not the name, so that a copy has the same."""
    blocks: bytes
    """Little-endian int64 rows, with the fields of `Block`."""
    findings: dict[str, Any] = {}
    sample: str = ""
    """As `digest`, but of the bytes alone, whatever the source's options. Entries of the first release have none."""


_decode = msgspec.msgpack.Decoder(FileIndex).decode


def write_atomically(path: str | Path, data: bytes) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        # As readable as the folder, so that a cache can be shared, or kept private, by its folder's mode.
        os.chmod(temporary, os.stat(folder).st_mode & 0o666)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


class IndexCache:
    """The entries of one format with one set of options. A read-only folder overflows into the user's."""

    def __init__(self, folder: Path, format_key: str, is_quick: Callable[[StoredFile], bool] | None = None) -> None:
        """`is_quick` tells the files whose entries are small and soon made, however large they are."""
        self.is_quick = is_quick
        roots = dict.fromkeys([Path(folder).absolute(), default_cache_dir()])
        self._folders = [str(root / f"index-v{FORMAT_VERSION}") for root in roots]
        self._format_key = format_key
        self._writable: dict[str, bool] = {}

    def load(self, files: Sequence[StoredFile]) -> list[FileIndex | None]:
        """Each file's entry, if there is one for this version of it."""
        found = self._load_packed({file.name: file for file in files if self._is_packed(file)})
        to_pack = {}
        for file in files:
            if file.name not in found and (index := self._load_own(file)):
                found[file.name] = index
                # The first release gave small files entries of their own too. They stay, since it may run again.
                if self._is_packed(file):
                    to_pack[file.name] = msgspec.msgpack.encode(index)
        if to_pack and (folder := self._folder_to_write()):
            self._packs(folder).add(to_pack)
        return [found.get(file.name) for file in files]

    @contextmanager
    def building(self, scan: Callable[[StoredFile], FileIndex]) -> Iterator[Callable[[StoredFile], FileIndex]]:
        """Gives a function that scans a file and saves its entry. Several threads may call it."""
        unsaved = _UnsavedEntries(self._save_packed)

        def build(file: StoredFile) -> FileIndex:
            if not self._is_packed(file):
                return self._build_own(file, scan)
            index = scan(file)
            unsaved.add(index)
            return index

        try:
            yield build
        finally:
            unsaved.save()

    def paths(self, file: StoredFile, kind: str) -> Iterator[str]:
        """Where to look for an entry that is a file of its own."""
        return (f"{folder}/{self._name(file, kind)}" for folder in self._folders_to_read())

    def draft(self, file: StoredFile, kind: str) -> AbstractContextManager[Draft]:
        return closing(Draft(self._folder_to_write(), self._name(file, kind)))

    def lock(self, file: StoredFile, kind: str) -> AbstractContextManager[object]:
        if file.size >= _LOCK_FROM and (folder := self._folder_to_write()):
            # The lock only saves work, so a folder that cannot give one is no reason to stop.
            with suppress(OSError, NotImplementedError), ExitStack() as stack:
                stack.enter_context(filelock.FileLock(f"{folder}/{self._name(file, kind)}.lock"))
                return stack.pop_all()
        return nullcontext()

    def _is_packed(self, file: StoredFile) -> bool:
        return file.size < _OWN_ENTRY_FROM or (self.is_quick is not None and self.is_quick(file))

    def _load_packed(self, files: dict[str, StoredFile]) -> dict[str, FileIndex]:
        found: dict[str, FileIndex] = {}

        def take(name: str, body: msgspec.Raw) -> bool:
            if index := _entry_for(files[name], body):
                found[name] = index
            return index is not None

        for folder in self._folders_to_read():
            self._packs(folder).find([name for name in files if name not in found], take)
            if len(found) == len(files):
                break
        return found

    def _load_own(self, file: StoredFile) -> FileIndex | None:
        for path in self.paths(file, "index"):
            with suppress(OSError), open(path, "rb", buffering=0) as entry:
                data = entry.read()
                body = data[len(_MAGIC) + 4 :]
                if data.startswith(_header(body)) and (index := _entry_for(file, body)):
                    return index
        return None

    def _build_own(self, file: StoredFile, scan: Callable[[StoredFile], FileIndex]) -> FileIndex:
        """Scans the file, unless another job does so meanwhile."""
        with self.lock(file, "index"):
            index = self._load_own(file)
            if index is None:
                index = scan(file)
                body = msgspec.msgpack.encode(index)
                with self.draft(file, "index") as draft:
                    draft.write(_header(body) + body)
                    draft.publish()
            return index

    def _save_packed(self, bodies: dict[str, bytes]) -> None:
        folder = self._folder_to_write()
        if folder is None or not self._packs(folder).add(bodies):
            warn_unsaved(folder)

    def _packs(self, folder: str) -> Packs:
        return Packs(folder, _hash(self._format_key))

    def _name(self, file: StoredFile, kind: str) -> str:
        return _hash(f"{self._format_key}\0{file.name}") + f".{kind}"

    def _folders_to_read(self) -> Iterator[str]:
        """A folder that can be written is the last, so that it gets all entries."""
        for folder in self._folders:
            yield folder
            if self._can_write(folder):
                return

    def _folder_to_write(self) -> str | None:
        return next(filter(self._can_write, self._folders), None)

    def _can_write(self, folder: str) -> bool:
        if folder not in self._writable:
            self._writable[folder] = prepare_for_drafts(folder)
        return self._writable[folder]


class _UnsavedEntries:
    """Collects the entries of small files, and saves them every so often."""

    def __init__(self, save: Callable[[dict[str, bytes]], None]) -> None:
        self._save = save
        self._bodies: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._saved_at = time.monotonic()

    def add(self, index: FileIndex) -> None:
        body = msgspec.msgpack.encode(index)
        with self._lock:
            self._bodies[index.name] = body
        if time.monotonic() - self._saved_at >= _SAVE_EVERY:
            self.save()

    def save(self) -> None:
        with self._lock:
            bodies, self._bodies, self._saved_at = self._bodies, {}, time.monotonic()
        if bodies:
            self._save(bodies)


def _entry_for(file: StoredFile, body: bytes | msgspec.Raw) -> FileIndex | None:
    try:
        index = _decode(body)
    except msgspec.DecodeError:
        return None
    return index if index.version == file.version and index.size == file.size and index.name == file.name else None


def _hash(key: str) -> str:
    return hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=16).hexdigest()


def _header(body: bytes) -> bytes:
    return _MAGIC + zlib.crc32(body).to_bytes(4, "little")
