"""The store of all that is kept between runs.

An entry is written as a draft and renamed into place, so a reader sees all of it or none, and needs no lock. One that
is damaged counts as absent. If `cache_dir` is read-only, its entries are used and new ones go to the user's cache
folder. If an entry cannot be saved, there is a warning and the run goes on. A kind that a run cannot do without is as
large as the data, so it stays in `cache_dir`, and a failure to save it raises `OSError`.
"""

import hashlib
import os
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock

from ..base.cancelling import LOOK_EVERY, stop_if_unwanted
from .checksums import Checksums, EntryReader
from .folder import CachedFile, Kind, default_cache_dir, files_under
from .modes import read_bits

# In seconds, for a lock.
_PATIENCE = 30.0


class EntryKey(NamedTuple):
    name: str
    """There is one entry for each name. Only a hash of it is stored."""
    stamp: str = ""
    """The version of the data. An entry with another stamp counts as absent, and is replaced."""


class Store:
    """The entries of one kind. It holds nothing open, so it can be shared, forked and pickled."""

    def __init__(self, cache_dir: Path, kind: Kind) -> None:
        self._cache_dir, self.kind = Path(cache_dir).absolute(), kind
        self._has_swept = False

    @property
    def folder(self) -> str:
        """Where new entries go."""
        return self._folders[0]

    def get(self, key: EntryKey, touch: bool = False) -> bytes | None:
        """`touch` sets the entry's time to now."""
        with suppress(OSError), closing(self.open(key)) as entry:
            content = entry.read(0, entry.size)
            if touch:
                _touch(entry.path)
            return content
        return None

    def open(self, key: EntryKey) -> EntryReader:
        """For an entry that is read in parts. Raises `OSError` if there is none."""
        for folder in self._folders:
            for path in _paths(folder, key):
                with suppress(OSError):
                    return EntryReader(path, _identity(key))
        raise FileNotFoundError

    def put(self, key: EntryKey, content: bytes, sources: Iterable[str]) -> bool:
        with closing(self.draft(key)) as draft:
            draft.write(content)
            return draft.publish(sources)

    def draft(self, key: EntryKey) -> "Draft":
        """For an entry that is written in parts. Close it, whether it was published or not."""
        if not self._has_swept:
            self._has_swept = True
            _remove(draft.path for draft in self._drafts() if not draft.may_be_in_work)
        return Draft(self, key)

    def remove(self, key: EntryKey) -> None:
        _remove(_paths(self.folder, key))

    def remove_drafts(self, key: EntryKey) -> None:
        """For the holder of a lock that every writer of this entry takes. Then any draft is that of a killed job."""
        _remove(draft.path for draft in self._drafts() if os.path.basename(draft.path).startswith(_hash(key)))

    @contextmanager
    def lock(self, key: EntryKey, subject: str | None = None, waits: bool = True) -> Iterator[bool]:
        """Keeps jobs from doing the same work at once, and gives whether it is held. Some folders have no locks.

        With a `subject`, which names long work in a message, it waits until that is done. Without, it soon gives up.
        If it never `waits`, it gives False only where another has the lock.
        """
        lock, is_taken = None, False
        with suppress(OSError, NotImplementedError):
            locks = _subfolder(self.folder, "locks")
            lock = filelock.FileLock(f"{locks}/{_hash(key)}.lock", mode=os.stat(locks).st_mode & 0o666)
            try:
                _acquire(lock, subject) if waits else lock.acquire(blocking=False)
            except filelock.Timeout:
                is_taken = True
        try:
            yield lock is not None and lock.is_locked if waits else not is_taken
        finally:
            if lock is not None:
                lock.release()

    def entries(self) -> Iterator[CachedFile]:
        return (file for file in files_under(self.folder) if not file.is_draft)

    def report(self, error: OSError) -> None:
        """Deals with a failure to save."""
        if self.kind.cost is None:
            raise error
        warnings.warn(
            f"No {self.kind.name.replace('_', ' ')} can be saved in {self.folder} ({error.strerror or error}), so "
            f"{self.kind.cost}. Set cache_dir to a folder that can be written and has room.",
            stacklevel=1,
        )

    @cached_property
    def _folders(self) -> list[str]:
        name = f"{self.kind.folder}-v{self.kind.version}"
        given, users = str(self._cache_dir / name), str(default_cache_dir() / name)
        return [given] if self.kind.cost is None or given == users or _can_write(given) else [users, given]

    def _drafts(self) -> Iterator[CachedFile]:
        """They have a folder of their own, which is quick to list however many entries there are."""
        return files_under(f"{self.folder}/drafts")


class Draft:
    """An entry that is being written. If the run can do without it, a failure shows only in `publish`."""

    def __init__(self, store: Store, key: EntryKey) -> None:
        self._store, self._key = store, key
        self._checksums = Checksums(_identity(key))
        self._file: BinaryIO | None = None
        self._path: str | None = None
        self._failure: OSError | None = None
        with self._keeping_failure():
            descriptor, self._path = tempfile.mkstemp(".tmp", f"{_hash(key)}.", _subfolder(store.folder, "drafts"))
            # With no buffer, a forked child has nothing to write a second time.
            self._file = open(descriptor, "wb", buffering=0)  # noqa: SIM115 - see close()

    def write(self, data: bytes) -> None:
        self._checksums.add(data)
        self._append(data)

    def publish(self, sources: Iterable[str]) -> bool:
        """Puts the entry in place, readable by none who may not read `sources`. False if that cannot be done."""
        self._append(self._checksums.ending())
        if self._file and self._path:
            with self._keeping_failure():
                self._file.close()
                _touch(self._path)
                self._rename(self._path, sources)
                self._path = None
        if self._failure:
            self._store.report(self._failure)
        return not self._failure

    def close(self) -> None:
        file, path, self._file, self._path = self._file, self._path, None, None
        if file:
            with suppress(OSError):
                file.close()
        _remove([path] if path else [])

    def _append(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._keeping_failure():
            while rest and self._file:
                rest = rest[self._file.write(rest) :]

    def _rename(self, draft: str, sources: Iterable[str]) -> None:
        private, common = _paths(self._store.folder, self._key)
        folder = _subfolder(*os.path.split(os.path.dirname(common)))
        if bits := read_bits(sources, os.stat(draft).st_gid, os.stat(folder).st_mode):
            with suppress(OSError):
                os.chmod(draft, 0o600 | bits)
            # In a folder with the sticky bit, another user's entry cannot be replaced.
            with suppress(PermissionError):
                os.replace(draft, common)
                _remove([private])
                return
        os.replace(draft, private)

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = error
            self.close()
            if self._store.kind.cost is None:
                raise


def _acquire(lock: filelock.BaseFileLock, subject: str | None) -> None:
    def within(seconds: float) -> bool:
        until = time.monotonic() + seconds
        while not lock.is_locked and time.monotonic() < until:
            stop_if_unwanted()
            with suppress(filelock.Timeout):
                lock.acquire(timeout=min(seconds, LOOK_EVERY), poll_interval=0.05 if subject else 0.002)
        return lock.is_locked

    if not within(_PATIENCE) and subject:
        warnings.warn(
            f"Waiting for another process, which has been {subject} for over {_PATIENCE:.0f} seconds and holds "
            f"{lock.lock_file}. If that job is suspended or stuck, resume or end it, or use another cache_dir.",
            stacklevel=1,
        )
        within(float("inf"))


def _paths(folder: str, key: EntryKey) -> tuple[str, str]:
    """Of this user's private entry, and of the common one. So nobody replaces an entry that they may not read."""
    name = _hash(key)
    common = f"{folder}/{name[:2]}/{name[2:]}"
    return f"{common}-{os.getuid() if hasattr(os, 'getuid') else 0}", common


def _hash(key: EntryKey) -> str:
    return hashlib.blake2b(key.name.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _identity(key: EntryKey) -> bytes:
    return f"{key.name}\0{key.stamp}".encode(errors="surrogatepass")


def _can_write(folder: str) -> bool:
    try:
        return os.access(_subfolder(folder, "drafts"), os.W_OK)
    except OSError:
        return False


def _subfolder(folder: str, name: str) -> str:
    """Makes it, and a kind's folder, with the mode of `cache_dir`: whoever may write there must be able to here."""
    path = os.path.join(folder, name)
    if not os.path.isdir(path):
        cache_dir = os.path.dirname(folder)
        os.makedirs(cache_dir, exist_ok=True)
        for new in folder, path:
            with suppress(FileExistsError):
                os.mkdir(new)
                with suppress(OSError):
                    os.chmod(new, os.stat(cache_dir).st_mode)
    return path


def _touch(path: str) -> None:
    """The file system's own clock is too coarse to tell which of two entries was used last."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
