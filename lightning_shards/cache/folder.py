"""Where the cache is, which kinds of entries it has, and which of the files there are ours."""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ..base.errors import OptionError

# A draft that has not been written to for this many seconds belongs to a job that was killed.
_ABANDONED_AFTER = 3600
# Every version names its files by a hash, or has `tempfile` name them.
_OUR_NAME = re.compile(r"([0-9]+-[0-9]+-)?[0-9a-f]{30,32}(-[0-9a-f]+)?(\.\w+)*|tmp\w{8}\.tmp")
# A single letter is a drive on Windows. `Path` makes one slash of a URL's two.
_URL = re.compile(r"([A-Za-z][\w+.-]+):[:/]")


class Kind(NamedTuple):
    """A kind of entry. When the content changes its form, raise the version, and the old entries are ignored."""

    name: str
    folder: str
    version: int
    cost: str | None
    """What follows if an entry cannot be saved. None if a run cannot go on without it."""


INDEXES = Kind("indexes", "index", 2, "every process reads the data once more at the start of each run")
SEEK_TABLES = Kind("seek_tables", "seek", 2, "compressed files are decoded from their start for each block")
LISTINGS = Kind("listings", "listings", 3, "every process lists the files again")
HOLDOUT_FIELDS = Kind("holdout_fields", "fields", 2, "every process reads the data once more for a holdout")
UNPACKED_COPIES = Kind("unpacked_copies", "unpacked", 2, None)
REMOTE_PAGES = Kind("remote_pages", "remote", 2, "remote data will be downloaded again")
RESULTS = Kind("results", "results", 1, "the function of a Cached runs again each time that a record is read")
KINDS = (INDEXES, SEEK_TABLES, LISTINGS, HOLDOUT_FIELDS, UNPACKED_COPIES, REMOTE_PAGES, RESULTS)


class CachedFile(NamedTuple):
    path: str
    size: int
    modified: int
    """In nanoseconds."""

    @property
    def is_draft(self) -> bool:
        return self.path.endswith((".tmp", ".draft"))

    @property
    def may_be_in_work(self) -> bool:
        return self.is_draft and time.time() - self.modified / 1e9 < _ABANDONED_AFTER


def default_cache_dir() -> Path:
    return platformdirs.user_cache_path("lightning_shards")


def cache_path(cache_dir: str | os.PathLike[str] | None) -> Path:
    """The folder that the option `cache_dir` stands for."""
    if cache_dir is None:
        return default_cache_dir()
    if url := _URL.match(os.fspath(cache_dir)):
        raise OptionError(
            f"cache_dir is a URL ({url[1]}://...), and the cache needs a file system. Give it the path of a local or "
            "mounted folder, or leave it out. The data itself may stay where it is."
        )
    return Path(cache_dir).expanduser().absolute()


def files_of(kind: Kind, cache_dir: Path) -> Iterator[CachedFile]:
    """The entries and drafts of all versions of a kind."""
    for folder in cache_dir.glob(f"{kind.folder}-v*"):
        if folder.name.removeprefix(f"{kind.folder}-v").isdigit():
            yield from files_under(folder)


def files_under(folder: str | Path) -> Iterator[CachedFile]:
    """Leaves out locks, and whatever else someone has put there."""
    for parent, _, names in os.walk(folder):
        for name in names:
            if _OUR_NAME.fullmatch(name) and not name.endswith(".lock"):
                with suppress(OSError):
                    status = os.lstat(path := os.path.join(parent, name))
                    if stat.S_ISREG(status.st_mode):
                        yield CachedFile(path, status.st_size, status.st_mtime_ns)
