"""Keeps pages of remote objects on a local disk, up to a limit, for all processes of a node.

Readers need no lock. Writers take turns, and keep a running total that a kill can only leave too high.
"""

import errno
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from ...cache import REMOTE_PAGES, EntryKey, Store, size_on_disk
from ..stored import StoredFile

PAGE = 128 << 10

# Eviction lists every page, so it makes room for many at once.
_KEPT = 0.9

# A file lock is waited for by polling, so a process's threads queue here and only the first polls. By process id,
# since a child may inherit a lock that is held.
_TURNS: dict[int, threading.Lock] = {}


@dataclass(frozen=True)
class RemoteCache:
    store: Store
    limit: int

    @classmethod
    def under(cls, cache_dir: Path, limit: int) -> "RemoteCache":
        return cls(Store(cache_dir, REMOTE_PAGES), limit)

    def get(self, file: StoredFile, page: int) -> bytes | None:
        return self.store.get(_key(file, page), touch=True)

    def put(self, file: StoredFile, pages: Mapping[int, bytes]) -> None:
        """Keeps the pages if it can. A full disk slows a run down, and does not stop it."""
        with _TURNS.setdefault(os.getpid(), threading.Lock()), self.store.lock(EntryKey("total")) as is_alone:
            try:
                if not is_alone:
                    raise OSError(errno.ENOLCK, "it cannot be locked")
                for page, body in pages.items():
                    if self._reserve(size_on_disk(len(body))):
                        self.store.put(_key(file, page), body, [file.name])
            except OSError as error:
                self.store.report(error)

    def _reserve(self, size: int) -> bool:
        if size > self.limit:
            return False
        with open(os.open(f"{self.store.folder}/total", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as counter:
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
        pages = sorted(self.store.entries(), key=attrgetter("modified"))
        total = sum(page.size for page in pages)
        for page in pages:
            if total <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(page.path)
            total -= page.size
        return total


def _key(file: StoredFile, page: int) -> EntryKey:
    return EntryKey(f"{file.name}\0{page}", f"{file.size} {file.version}")
