"""Keeps pages of remote objects on a local disk, up to a limit, for all processes of a node.

A page is a file with a CRC-32 in front. It is renamed into place and read without a lock, so a reader gets a
whole page or none. Writers take turns, and keep a running total that a kill can only leave too high.
"""

import hashlib
import os
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
from isal import isal_zlib

from ..cache_folder import default_cache_dir
from ..index_cache import write_atomically
from ..stored import StoredFile

PAGE = 128 << 10

_CHECKSUM = 4
_FOLDER = "remote-v1"
# Eviction lists every page, so it makes room for many at once.
_KEPT = 0.9

# A file lock is waited for by polling, so a process's threads queue here and only the first polls. By process id,
# since a child may inherit a lock that is held.
_TURNS: dict[int, threading.Lock] = {}


@dataclass(frozen=True)
class RemoteCache:
    folder: Path
    limit: int

    @classmethod
    def under(cls, cache_dir: Path, limit: int) -> "RemoteCache":
        """A read-only `cache_dir` overflows into the user's."""
        with suppress(OSError):
            os.makedirs(cache_dir / _FOLDER, exist_ok=True)
        return cls((cache_dir if os.access(cache_dir / _FOLDER, os.W_OK) else default_cache_dir()) / _FOLDER, limit)

    def get(self, file: StoredFile, page: int) -> bytes | None:
        path = self._path(file, page)
        try:
            with open(path, "rb", buffering=0) as entry:
                data = entry.read()
        except OSError:
            return None
        body = data[_CHECKSUM:]
        if len(body) != min(PAGE, file.size - page * PAGE) or not data.startswith(_checksum(body)):
            return None
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(),) * 2)
        return body

    def put(self, file: StoredFile, pages: Mapping[int, bytes]) -> None:
        """Keeps the pages if it can. A full disk slows a run down, and does not stop it."""
        try:
            os.makedirs(self.folder, exist_ok=True)
            turn = _TURNS.setdefault(os.getpid(), threading.Lock())
            with turn, filelock.FileLock(self.folder / "lock").acquire(timeout=30, poll_interval=0.002):
                for page, body in pages.items():
                    if self._reserve(_CHECKSUM + len(body)):
                        path = self._path(file, page)
                        write_atomically(path, _checksum(body) + body)
                        os.utime(path, ns=(time.time_ns(),) * 2)
        except (OSError, NotImplementedError) as error:
            warnings.warn(
                f"Remote data cannot be kept in {self.folder} ({getattr(error, 'strerror', None) or error}), so it "
                "will be downloaded again. Lower remote_cache, or set cache_dir to a local disk with room.",
                stacklevel=1,
            )

    def _reserve(self, size: int) -> bool:
        if size > self.limit:
            return False
        with open(os.open(self.folder / "total", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as counter:
            stored = counter.read()
            total = int.from_bytes(stored, "little") if len(stored) == 8 else self.limit
            if total + size > self.limit:
                total = self._evict(min(int(self.limit * _KEPT), self.limit - size))
            counter.seek(0)
            counter.write((total + size).to_bytes(8, "little"))
            counter.truncate()
        return True

    def _evict(self, target: int) -> int:
        """Removes the least recently used pages until `target` bytes are left, and returns how many are."""
        pages = []
        for path in self.folder.glob("??/*"):
            with suppress(FileNotFoundError):
                if path.suffix == ".tmp":
                    # Whoever writes holds the lock, so this writer was killed.
                    path.unlink()
                else:
                    status = path.stat()
                    pages.append((status.st_mtime_ns, status.st_size, str(path)))
        total = sum(size for _, size, _ in pages)
        for _, size, name in sorted(pages):
            if total <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(name)
            total -= size
        return total

    def _path(self, file: StoredFile, page: int) -> str:
        key = f"{file.name}\0{file.size}\0{file.version}\0{page}".encode(errors="surrogateescape")
        name = hashlib.blake2b(key, digest_size=16).hexdigest()
        return f"{self.folder}/{name[:2]}/{name[2:]}"


def _checksum(body: bytes) -> bytes:
    return isal_zlib.crc32(body).to_bytes(_CHECKSUM, "little")
