"""Remembers what paths and URLs hold while data is being opened, so that each is listed once."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from ..storage.remote.client import Client, Denied, Missing
from ..storage.remote.file import RemoteFile
from ..storage.remote.replies import Entry
from ..storage.remote.urls import has_login, scheme_of, split_query
from ..storage.stored import Origin, StoredFile
from ..storage.zips.directory import ZipDirectory, read_directory
from .store import find_remote

_File = TypeVar("_File", bound=StoredFile)
_T = TypeVar("_T")
_Suffixes = frozenset[str]
_Version = tuple[str, int, str]
_IN_USE: ContextVar["Listings | None"] = ContextVar("listings", default=None)


class _SharedFile(NamedTuple):
    """A `RemoteFile` with no client. The entry's URL lacks what it has in common with the URL that was listed."""

    name: str
    size: int
    version: str
    entry: Entry
    common_start: int
    """So many characters, among them any login."""
    common_query: bool
    origin: Origin | None


SharedListings = dict[bytes | _Version, Any]
"""A URL's `_SharedFile`s, by a hash of it and its options and then by the suffixes. And the directories of zips."""


class Listings:
    """It does not see later changes in a store, so keep one only while the data of one run is being opened.

    Example:
        with listings.in_use():
            source = as_source(url)  # Lists the files.
            source.index(cache_dir)  # Does not list them again.
    """

    def __init__(self) -> None:
        self._local: dict[str, dict[_Suffixes, list[StoredFile]]] = {}
        self._remote: dict[bytes, tuple[str, dict[_Suffixes, list[RemoteFile]]]] = {}
        self._zips: dict[_Version, ZipDirectory | None] = {}
        self._adopted: SharedListings = {}
        self.on_disk: dict[Any, Any] = {}
        """For what else is worked out from a disk's folders."""
        self.left_out: set[str] = set()
        """The names of files that `find_files` is to pass over."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes `find_files` use these listings, in this thread. Those of URLs are kept for the next block."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)
            # Every other rank lists a disk for itself, later. This one must also see what is written until then.
            self._local.clear()
            self.on_disk.clear()

    def to_share(self) -> SharedListings:
        """What this rank has listed of URLs, for `adopt` on another. It holds no options, login or query."""
        shared: SharedListings = {
            key: directory for key, directory in self._zips.items() if scheme_of(key[0]) not in (None, "memory")
        }
        for key, (url, known) in self._remote.items():
            # Each process has a memory:// of its own.
            if scheme_of(url) == "memory":
                continue
            for suffixes, files in known.items():
                stripped = [one for file in files if (one := _without_secrets(file, url))]
                if len(stripped) == len(files):
                    shared.setdefault(key, {})[suffixes] = stripped
        return shared

    def adopt(self, shared: SharedListings) -> None:
        """Takes what another rank's `to_share` gave. It replaces what this rank knew about the same URLs."""
        self._adopted |= shared
        for key in shared:
            if isinstance(key, bytes):
                self._remote.pop(key, None)

    def directory(self, file: StoredFile) -> ZipDirectory | None:
        """What `read_directory` gives, once for each version of a zip."""
        key = file.name, file.size, file.version
        if key not in self._zips:
            self._zips[key] = self._adopted[key] if key in self._adopted else read_directory(file)
        return self._zips[key]

    def local(self, path: str, suffixes: Sequence[str], find: Callable[[], list[StoredFile]]) -> list[StoredFile]:
        """What `find` gives, unless that follows from an earlier answer."""
        return _known_or_found(self._local.setdefault(path, {}), suffixes, find)

    def remote(
        self, url: str, suffixes: Sequence[str], options: Mapping[str, Any], retry_for: float | None, missing_ok: bool
    ) -> list[RemoteFile]:
        """What `find_remote` gives, unless that follows from an earlier answer. With `missing_ok`, it may be empty."""

        def find() -> list[RemoteFile]:
            # To those who may not list it, a store denies what it does not have.
            with suppress(*[Missing, Denied] if missing_ok else []):
                return find_remote(url, suffixes, options, retry_for)
            return []

        # The login and the options count, since they may choose the server or the account's own folder.
        key = hashlib.blake2b(ascii([url, sorted(options.items()), retry_for]).encode(), digest_size=16).digest()
        if key not in self._remote:
            known = {}
            for asked, shared in self._adopted.get(key, {}).items():
                client = Client(url, options, *([] if retry_for is None else [retry_for]))
                known[asked] = [_with_secrets(file, url, client) for file in shared]
            self._remote[key] = url, known
        return _known_or_found(self._remote[key][1], suffixes, find) or ([] if missing_ok else find())


def current_listings() -> Listings | None:
    return _IN_USE.get()


def listing_once() -> AbstractContextManager[None]:
    """Uses new listings, unless some are in use already."""
    return nullcontext() if current_listings() else Listings().in_use()


def remembered(key: object, work: Callable[[], _T]) -> _T:
    """What follows from the listings in use is worked out once."""
    if (listings := current_listings()) is None:
        return work()
    if (full := ascii([key, len(listings.left_out)])) not in listings.on_disk:
        listings.on_disk[full] = work()
    result: _T = listings.on_disk[full]
    return result


def _known_or_found(
    known: dict[_Suffixes, list[_File]], suffixes: Sequence[str], find: Callable[[], list[_File]]
) -> list[_File]:
    """Detecting a format asks for all suffixes, and the format then for its own, which mostly are all that is there."""
    wanted = frozenset(suffixes)
    if wanted in known:
        return known[wanted]
    for asked, files in known.items():
        # Neither a missing path nor a file that is named depends on the suffixes.
        if not files or (origin := files[0].origin) is None:
            return files
        # Where there was no data of more kinds, there is none of fewer.
        if origin.only_zips and wanted and wanted <= asked:
            return files
        # No suffixes means all of them.
        if (not asked or wanted <= asked) and origin.suffixes <= wanted:
            return files
    known[wanted] = find()
    return known[wanted]


def _without_secrets(file: RemoteFile, url: str) -> _SharedFile | None:
    """None if the file has a login or a query that the other ranks cannot take from their own URL."""
    (address, query), (listed, listed_query) = split_query(file.entry.url), split_query(url)
    start = len(os.path.commonprefix([address, listed]))  # noqa: RUF071 - URLs
    if query not in ("", listed_query) or (has_login(address) and not has_login(address[:start])):
        return None
    entry = file.entry._replace(url=address[start:])
    return _SharedFile(file.name, file.size, file.version, entry, start, bool(query), file.origin)


def _with_secrets(file: _SharedFile, url: str, client: Client) -> RemoteFile:
    whole = url[: file.common_start] + file.entry.url + (split_query(url)[1] if file.common_query else "")
    return RemoteFile(file.name, file.size, file.version, file.entry._replace(url=whole), client, origin=file.origin)
