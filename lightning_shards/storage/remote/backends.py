"""One request to a store, through fsspec. Retries are the caller's business.

fsspec's own reads hide a response's headers, drop the bytes of a broken one and retry by their own rules. So the
subclasses make the request with the file system's client, which lets it both fetch a range and vouch for its version.
"""

import asyncio
import threading
import warnings
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

from ...base.cancelling import result_if_wanted
from .failures import Changed, Refused
from .replies import Entry, Part, first_version, in_time, version_of
from .urls import split_query

TIMEOUT = 30.0
"""Seconds in which a server must answer, and then make progress."""

_BLOCKING_CONNECTIONS = 8
# In order of preference. Each store has its own word for what changes with the content.
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "sha", "md5", "mtime", "last_modified", "modify", "created")

_T = TypeVar("_T")


class Page(NamedTuple):
    """Some of what a folder holds, each with its name. A file and a folder may have the same name."""

    items: list[tuple[str, Entry]]
    token: Any = None
    """Asks for the next page, if there is one."""


class Backend:
    """Any fsspec file system. A read is followed by a look at the object's version."""

    lists_trees: ClassVar[bool] = False
    """Whether it has `tree_page`, and rations requests so that one for each folder may be too many."""
    uses: ClassVar[tuple[str, ...]] = ()
    """The file system's attributes that it needs, and that fsspec does not promise."""

    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        own = {"skip_instance_cache": True, "use_listings_cache": False} | ({"loop": loop} if kind.async_impl else {})
        self._create = lambda: kind(**{**options, **own})
        self._fs = self._create()
        self._idle = [self._fs]
        self._slots = threading.Semaphore(_BLOCKING_CONNECTIONS)
        self._own_timeout: float | None = None
        """The one in the user's options, which may allow a slow server more than `TIMEOUT`."""

    def or_generic(self, options: Mapping[str, Any]) -> "Backend":
        """This one, unless the library has changed under it."""
        try:
            for name in self.uses:
                attrgetter(name)(self._fs)
        except AttributeError:
            warnings.warn(
                f"This version of {type(self._fs).__module__.partition('.')[0]} has no {name}, so each read takes two "
                "requests. A newer lightning_shards may be faster with it.",
                stacklevel=1,
            )
            return Backend(type(self._fs), options, self._loop)
        return self

    def stat(self, url: str) -> Entry:
        return _entry(url, self._call("info", url, TIMEOUT))

    def page(self, folder: Entry, token: Any) -> Page:
        address, query = split_query(folder.url)
        own_path = self._fs._strip_protocol(address).strip("/")
        items = []
        for info in self._call("ls", address, None, detail=True):
            # Consoles make a folder visible with an empty object of the folder's own name.
            if (path := info["name"].strip("/")) != own_path:
                name = path.rpartition("/")[2]
                items.append((name, _entry(f"{address.removesuffix('/')}/{name}{query}", info)))
        return Page(items)

    def tree_page(self, folder: Entry, token: Any) -> Page:
        """As `page`, with the files and folders at every depth."""
        raise NotImplementedError

    def read(self, entry: Entry, part: Part) -> None:
        data = self._call("cat_file", entry.url, 4 * TIMEOUT, start=part.start, end=part.stop)
        info = self._call("info", entry.url, TIMEOUT)
        key = entry.version.partition("=")[0]
        if info["size"] != entry.size or (key in info and version_of(key, info[key]) != entry.version):
            raise Changed
        if len(data) > part.stop - part.start:
            raise Refused("the store does not honour byte ranges")
        part.take(data)

    def _call(self, method: str, url: str, seconds: float | None, **arguments: Any) -> Any:
        path = self._fs._strip_protocol(url)
        if self._fs.async_impl:
            return self._run_within(seconds, getattr(self._fs, f"_{method}")(path, **arguments))
        with self._borrow() as fs:
            fs.invalidate_cache()
            return getattr(fs, method)(path, **arguments)

    @contextmanager
    def _borrow(self) -> Iterator[Any]:
        """A blocking file system, such as FTP's, serves one thread at a time. One that fails is not used again."""
        with self._slots:
            try:
                fs = self._idle.pop()
            except IndexError:
                fs = self._create()
            yield fs
            self._idle.append(fs)

    @property
    def _timeout(self) -> float:
        return max(TIMEOUT, self._own_timeout or 0)

    def _run(self, work: Awaitable[_T]) -> _T:
        return self._run_within(self._timeout, work)

    def _run_within(self, seconds: float | None, work: Awaitable[_T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(in_time(work, seconds), self._loop)
        try:
            return result_if_wanted(future)
        finally:
            future.cancel()


def _entry(url: str, info: Mapping[str, Any]) -> Entry:
    return Entry(url, info["type"] == "directory", info.get("size"), first_version(info, *_VERSION_KEYS))
