"""Where the cache is, and how a file is written into it so that a reader sees all of it or nothing."""

import os
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

# A draft that has not been written to for this many seconds belongs to a job that was killed.
ABANDONED_AFTER = 3600


def default_cache_dir() -> Path:
    return platformdirs.user_cache_path("lightning_shards")


class Draft:
    """An entry that is being written. The cache only saves work, so a failure shows only in `publish`."""

    def __init__(self, folder: str | None, name: str = "") -> None:
        """`folder` is None if there is none that can be written. `name` is the one that `publish` gives the entry."""
        self._folder, self._name = folder, name
        self._file: BinaryIO | None = None
        self._temporary: str | None = None
        if folder is not None:
            with suppress(OSError):
                descriptor, self._temporary = tempfile.mkstemp(dir=_drafts(folder), suffix=".tmp")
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
        if not (saved := self.rename(self._name)):
            warn_unsaved(self._folder)
        return saved

    def rename(self, name: str) -> bool:
        """Like `publish`, with no warning. The name may lead through subfolders, which are made."""
        if self._folder and self._file and self._temporary:
            with suppress(OSError):
                self._file.close()
                # As readable as the folder, so that a cache can be shared, or kept private, by its folder's mode.
                with suppress(OSError):
                    os.chmod(self._temporary, os.stat(self._folder).st_mode & 0o666)
                place = self._folder
                for part in name.split("/")[:-1]:
                    place = _subfolder(place, part)
                os.replace(self._temporary, os.path.join(self._folder, name))
                self._temporary = None
                return True
        return False

    def close(self) -> None:
        file, temporary, self._file, self._temporary = self._file, self._temporary, None, None
        if file is not None:
            with suppress(OSError):
                file.close()
        if temporary is not None:
            with suppress(OSError):
                os.unlink(temporary)


def warn_unsaved(folder: str | None) -> None:
    where = f"in {folder}" if folder else f"in cache_dir or in {default_cache_dir()}"
    warnings.warn(
        f"No index can be saved {where}, so every process reads the data once more at the start of each run, and "
        "compressed files are decoded from their start for each block. Set cache_dir to a folder that can be "
        "written and has room.",
        stacklevel=1,
    )


def prepare_for_drafts(folder: str) -> bool:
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


def _drafts(folder: str) -> str:
    """Drafts have a folder of their own, which is quick to list however many entries there are."""
    return _subfolder(folder, "drafts")


def _subfolder(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    if not os.path.isdir(path):
        os.makedirs(path, exist_ok=True)
        # Whoever may write in the folder must be able to write here.
        with suppress(OSError):
            os.chmod(path, os.stat(folder).st_mode)
    return path
