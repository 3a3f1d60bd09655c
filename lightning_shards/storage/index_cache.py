"""Keeps each file's index, and its seek table, between runs.

An entry is a magic line, a CRC-32 and a MessagePack body. It is renamed into place, so a reader sees a
whole entry or none; one that fails its checksum or names another version of the file is built again.
"""

import hashlib
import os
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import msgspec
import platformdirs

from .stored import StoredFile

FORMAT_VERSION = 1
_MAGIC = b"lightning-shards index %d\n" % FORMAT_VERSION
# Below this size, indexing twice is cheaper than a lock.
_LOCK_FROM = 16 << 20
# A draft that has not been written to for this many seconds belongs to a job that was killed.
ABANDONED_AFTER = 3600


class FileIndex(msgspec.Struct):
    name: str
    size: int
    version: str
    codec: str | None
    notes: dict[str, Any]
    digest: str
    """Of the content and not the name, so that a copy has the same."""
    blocks: bytes
    """Little-endian int64 rows, with the fields of `Block`."""


def default_cache_dir() -> Path:
    return platformdirs.user_cache_path("lightning_shards")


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


class Draft:
    """An entry that is being written. The cache only saves work, so a failure shows only in `publish`."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._temporary: str | None = None
        if path is not None:
            with suppress(OSError):
                descriptor, self._temporary = tempfile.mkstemp(dir=_drafts(os.path.dirname(path)), suffix=".tmp")
                # With no buffer, a forked child has nothing to write a second time.
                self._file = open(descriptor, "wb", buffering=0)  # noqa: SIM115 - see close()

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest and self._file is not None:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self.close()

    def publish(self) -> bool:
        """Renames the entry into place. If that cannot be done, it warns and returns false."""
        if self._path and self._file and self._temporary:
            with suppress(OSError):
                self._file.close()
                # As readable as the folder, so that a cache can be shared, or kept private, by its folder's mode.
                with suppress(OSError):
                    os.chmod(self._temporary, os.stat(os.path.dirname(self._path)).st_mode & 0o666)
                os.replace(self._temporary, self._path)
                self._temporary = None
                return True
        where = f"in {os.path.dirname(self._path)}" if self._path else f"in cache_dir or in {default_cache_dir()}"
        warnings.warn(
            f"No index can be saved {where}, so every process reads the data once more at the start of each run, and "
            "compressed files are decoded from their start for each block. Set cache_dir to a folder that can be "
            "written and has room.",
            stacklevel=1,
        )
        return False

    def close(self) -> None:
        file, temporary, self._file, self._temporary = self._file, self._temporary, None, None
        if file is not None:
            with suppress(OSError):
                file.close()
        if temporary is not None:
            with suppress(OSError):
                os.unlink(temporary)


class IndexCache:
    """The entries of one format with one set of options. A read-only folder overflows into the user's."""

    def __init__(self, folder: Path, format_key: str) -> None:
        roots = dict.fromkeys([Path(folder).absolute(), default_cache_dir()])
        self._folders = [str(root / f"index-v{FORMAT_VERSION}") for root in roots]
        self._format_key = format_key
        self._writable: dict[str, bool] = {}

    def load(self, file: StoredFile) -> FileIndex | None:
        for path in self.paths(file, "index"):
            with suppress(OSError, msgspec.DecodeError), open(path, "rb", buffering=0) as entry:
                data = entry.read()
                body = data[len(_MAGIC) + 4 :]
                if data.startswith(_header(body)):
                    index = msgspec.msgpack.decode(body, type=FileIndex)
                    if (index.name, index.size, index.version) == (file.name, file.size, file.version):
                        return index
        return None

    def build(self, file: StoredFile, scan: Callable[[StoredFile], FileIndex]) -> FileIndex:
        """Scans the file, unless another job does so meanwhile."""
        with self.lock(file, "index"):
            index = self.load(file)
            if index is None:
                index = scan(file)
                body = msgspec.msgpack.encode(index)
                with self.draft(file, "index") as draft:
                    draft.write(_header(body) + body)
                    draft.publish()
            return index

    def paths(self, file: StoredFile, kind: str) -> Iterator[str]:
        """Where to look for an entry. A folder that can be written is the last, so that it gets all entries."""
        for folder in self._folders:
            yield self._path(folder, file, kind)
            if self._can_write(folder):
                return

    def draft(self, file: StoredFile, kind: str) -> AbstractContextManager[Draft]:
        return closing(Draft(self._path_to_write(file, kind)))

    def lock(self, file: StoredFile, kind: str) -> AbstractContextManager[object]:
        if file.size >= _LOCK_FROM and (path := self._path_to_write(file, kind)):
            # The lock only saves work, so a folder that cannot give one is no reason to stop.
            with suppress(OSError, NotImplementedError), ExitStack() as stack:
                stack.enter_context(filelock.FileLock(path + ".lock"))
                return stack.pop_all()
        return nullcontext()

    def _path(self, folder: str, file: StoredFile, kind: str) -> str:
        key = f"{self._format_key}\0{file.name}".encode(errors="surrogateescape")
        return f"{folder}/{hashlib.blake2b(key, digest_size=16).hexdigest()}.{kind}"

    def _path_to_write(self, file: StoredFile, kind: str) -> str | None:
        return next((self._path(folder, file, kind) for folder in self._folders if self._can_write(folder)), None)

    def _can_write(self, folder: str) -> bool:
        if folder not in self._writable:
            self._writable[folder] = _prepare(folder)
        return self._writable[folder]


def _drafts(folder: str) -> str:
    """Drafts have a folder of their own, which is quick to list however many entries there are."""
    drafts = os.path.join(folder, "drafts")
    if not os.path.isdir(drafts):
        os.makedirs(drafts, exist_ok=True)
        # Whoever may write entries must be able to write drafts.
        with suppress(OSError):
            os.chmod(drafts, os.stat(folder).st_mode)
    return drafts


def _prepare(folder: str) -> bool:
    """Clears away abandoned drafts. True if the folder can be written, which only an attempt can tell."""
    try:
        drafts = _drafts(folder)
        for name in os.listdir(drafts):
            with suppress(OSError):
                if time.time() - os.stat(path := os.path.join(drafts, name)).st_mtime > ABANDONED_AFTER:
                    os.unlink(path)
        descriptor, probe = tempfile.mkstemp(dir=drafts, suffix=".tmp")
        try:
            os.write(descriptor, b"\0")
        finally:
            os.close(descriptor)
            os.unlink(probe)
    except OSError:
        return False
    return True


def _header(body: bytes) -> bytes:
    return _MAGIC + zlib.crc32(body).to_bytes(4, "little")
