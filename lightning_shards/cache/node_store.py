"""Files that live for as long as some process on this node holds them.

A holder keeps a lock, which the kernel drops however the process ends, so a file that can be locked exclusively
is nobody's. `<checksum>.items` is the data, and `<key>.name` says which checksum a job's source has.
"""

import hashlib
import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import BinaryIO

from .folder import CachedFile
from .jobs import Job

# Some network folders keep locks to the node that took them, so another node's files need an age as well.
_ABANDONED_AFTER = 7 * 24 * 3600


class Hold:
    """Keeps a file from being swept. The last holder to be closed, dropped or to exit removes it."""

    def __init__(self, path: Path, *, create: bool = False, exclusive: bool = False) -> None:
        import fcntl

        self.path, self.pid = path, os.getpid()
        while True:
            self.descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
                if _is_at(self.descriptor, path):
                    break
            except BaseException:
                os.close(self.descriptor)
                raise
            os.close(self.descriptor)
        # Unlike atexit, this also runs in ranks that multiprocessing started, and never in a forked worker.
        self.close = Finalize(self, _release, (self.descriptor, path), exitpriority=-1)


class NodeStore:
    """One source's data on this node."""

    def __init__(self, path: Path) -> None:
        self.items = Hold(path)
        self._names: dict[Path, Hold] = {}

    @classmethod
    def find_or_build(cls, cache_dir: Path, source: str, job: Job, write: Callable[[BinaryIO], str]) -> "NodeStore":
        """Takes what another rank of this job has built, or calls `write`, which returns a checksum."""
        folder = prepare_folder(cache_dir)
        names = [_name_path(folder, name, source) for name in (*job.names, job.parent) if name]
        turn = names[0] if names else folder / uuid.uuid4().hex
        with closing(Hold(turn.with_suffix(".lock"), create=True, exclusive=True)):
            for name in names:
                with suppress(FileNotFoundError):
                    store = cls(folder / f"{name.read_text()}.items")
                    break
            else:
                store = cls._build(folder, write)
            store.announce(source, job)
        return store

    def announce(self, source: str, job: Job) -> None:
        """Lets the job's other ranks find this. A job gains a name when its process group starts."""
        for name in job.names:
            path = _name_path(self.items.path.parent, name, source)
            if path not in self._names:
                self._names[path] = hold = Hold(path, create=True)
                os.pwrite(hold.descriptor, self.items.path.stem.encode(), 0)

    @classmethod
    def _build(cls, folder: Path, write: Callable[[BinaryIO], str]) -> "NodeStore":
        with closing(Hold(folder / f"{uuid.uuid4().hex}.draft", create=True)) as draft:
            with open(draft.descriptor, "wb", buffering=1 << 20, closefd=False) as file:
                path = folder / f"{write(file)}.items"
            while True:
                # Ranks that could not tell that they belong together still end up mapping one copy.
                with suppress(FileExistsError):
                    os.link(draft.path, path)
                with suppress(FileNotFoundError):
                    store = cls(path)
                    break
            # The store's lock is on the same file, so a sweep would take this second name for held.
            draft.path.unlink()
        return store


def _name_path(folder: Path, job: str, source: str) -> Path:
    return folder / f"{hashlib.sha256(ascii((job, source)).encode()).hexdigest()[:32]}.name"


def prepare_folder(cache_dir: Path) -> Path:
    """Sweeps away what killed runs left, and returns this node's folder."""
    host = boot = socket.gethostname()
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    root = Path(cache_dir).absolute() / f"shared-{os.getuid()}"
    folder = root / f"{host}@{boot}"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    for path in root.glob("*@*/*"):
        its_host, _, its_boot = path.parent.name.rpartition("@")
        with suppress(OSError):
            # A reboot keeps the host's name, and a new container keeps the boot's.
            if its_host == host or its_boot == boot or time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                _remove_if_unheld(path)
    return folder


def stored_items(cache_dir: Path) -> Iterator[CachedFile]:
    """The data and the drafts of all users and nodes."""
    for path in cache_dir.glob("shared-[0-9]*/*@*/*"):
        if re.fullmatch(r"[0-9a-f]+\.(items|draft)", path.name):
            with suppress(OSError):
                status = path.lstat()
                yield CachedFile(str(path), status.st_size, status.st_mtime_ns)


def _release(descriptor: int, path: Path) -> None:
    import fcntl

    # Closing alone would leave the lock with any forked worker.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
    _remove_if_unheld(path)


def _remove_if_unheld(path: Path) -> None:
    import fcntl

    with suppress(OSError), open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_at(file.fileno(), path):
            path.unlink()


def _is_at(descriptor: int, path: Path) -> bool:
    """False if the file was removed between opening and locking."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
