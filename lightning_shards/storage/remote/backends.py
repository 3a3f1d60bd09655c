"""One request to a store, through fsspec. Retries are the caller's business.

fsspec's own reads hide a response's headers and drop the bytes of a broken one. So for S3 and HTTP we make the
request with the file system's client, which lets one request both fetch a range and vouch for its version.
"""

import asyncio
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from html.parser import HTMLParser
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from .urls import has_login, split_query

TIMEOUT = 30.0
"""Seconds that a server may stay silent."""

_PIECE = 1 << 20
_CONNECTIONS = 100
_BLOCKING_CONNECTIONS = 8
# In order of preference. Each store has its own word for what changes with the content.
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "sha", "md5", "mtime", "last_modified", "modify", "created")

_T = TypeVar("_T")


class Entry(NamedTuple):
    """An object or a folder. `size` is None if the listing does not give it, and `version` empty if nothing does."""

    url: str
    is_folder: bool = False
    size: int | None = None
    version: str = ""


class Changed(Exception):
    """The store holds another version than the one asked for."""


class RangeIgnored(Exception):
    """The server answered with the whole object."""


class Refused(Exception):
    """Asking again would not help."""


class Backend:
    """Any fsspec file system. A read is followed by a look at the object's version."""

    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        own = {"skip_instance_cache": True, "use_listings_cache": False} | ({"loop": loop} if kind.async_impl else {})
        self._create = lambda: kind(**{**options, **own})
        self._fs = self._create()
        self._idle = [self._fs]
        self._slots = threading.Semaphore(_BLOCKING_CONNECTIONS)

    def stat(self, url: str) -> Entry:
        return _entry(url, self._call("info", url))

    def children(self, url: str) -> dict[str, Entry]:
        """What a folder holds, by name."""
        address, query = split_query(url)
        folder = self._fs._strip_protocol(address).strip("/")
        found = {}
        for info in self._call("ls", address, detail=True, patience=None):
            # Consoles make a folder visible with an empty object of the folder's own name.
            if (path := info["name"].strip("/")) != folder:
                name = path.rpartition("/")[2]
                found[name] = _entry(f"{address.removesuffix('/')}/{name}{query}", info)
        return found

    def read(self, entry: Entry, start: int, stop: int, take: Callable[[bytes], None], skip: bool) -> None:
        """Hands `take` the bytes of a range as they come. With `skip`, a whole object in reply is read past."""
        data = self._call("cat_file", entry.url, start=start, end=stop, patience=4 * TIMEOUT)
        info = self._call("info", entry.url)
        key = entry.version.partition("=")[0]
        if info["size"] != entry.size or (key in info and _version(info, key) != entry.version):
            raise Changed
        if len(data) > stop - start:
            raise Refused("the store does not honour byte ranges")
        take(data)

    def _call(self, method: str, url: str, patience: float | None = TIMEOUT, **arguments: Any) -> Any:
        path = self._fs._strip_protocol(url)
        if self._fs.async_impl:
            return self._run(asyncio.wait_for(getattr(self._fs, f"_{method}")(path, **arguments), patience))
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

    def _run(self, work: Coroutine[Any, Any, _T]) -> _T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


class S3Backend(Backend):
    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        # botocore, s3fs and we each retry, and the three counts multiply.
        config = {"max_pool_connections": _CONNECTIONS, "retries": {"total_max_attempts": 1}, "read_timeout": TIMEOUT}
        super().__init__(kind, {**options, "config_kwargs": config | (options.get("config_kwargs") or {})}, loop)
        self._fs.retries = 2
        self._run(self._fs.set_session())

    def stat(self, url: str) -> Entry:
        if has_login(url):
            raise Refused('an S3 URL takes no login. Use storage_options={"key": ..., "secret": ...}')
        return super().stat(url)

    def read(self, entry: Entry, start: int, stop: int, take: Callable[[bytes], None], skip: bool) -> None:
        bucket, key, version = self._fs.split_path(entry.url)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **self._fs.req_kw}

        async def fetch() -> None:
            try:
                reply = await self._fs._call_s3("get_object", **request, **({"VersionId": version} if version else {}))
            except OSError as error:
                if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "InvalidRange":
                    raise Changed from None
                raise
            try:
                first, size = _extent(reply.get("ContentRange"), reply.get("ContentLength"))
                _verify(entry, size, _version(reply, "ETag") if "ETag" in reply else "")
                await _receive(reply["Body"].read, first, start, stop, take, skip or "ContentRange" in reply)
            finally:
                reply["Body"].close()

        self._run(fetch())


class HttpBackend(Backend):
    def stat(self, url: str) -> Entry:
        if split_query(url)[0].endswith("/") or not urlsplit(url).path:
            return Entry(url, is_folder=True)

        # Not HEAD, since a signed URL is good for GET alone.
        async def probe() -> Entry:
            async with await self._get(url, "bytes=0-0") as reply:
                if reply.status == 416:
                    return Entry(url, size=0)
                if reply.content_type == "text/html" and reply.history and reply.url.path.endswith("/"):
                    return Entry(url, is_folder=True)
                size = _http_extent(reply)[1]
                if reply.status == 206:
                    await reply.read()
                return Entry(url, False, size, _http_version(reply))

        return self._run(probe())

    def children(self, url: str) -> dict[str, Entry]:
        """The links on a folder's index page that lead one level down."""
        address, query = split_query(url)
        folder = address.removesuffix("/") + "/"

        async def fetch() -> tuple[str, str]:
            async with await self._get(folder + query) as reply:
                if reply.content_type != "text/html":
                    raise Refused("the server shows no index page for this folder. List the files' URLs one by one")
                return str(reply.url), await reply.text(errors="replace")

        base, page = self._run(fetch())
        links, here, found = _Links(), urlsplit(base), {}
        links.feed(page)
        for link in (urlsplit(urljoin(base, target)) for target in links.targets):
            parent, _, name = unquote(link.path).removesuffix("/").rpartition("/")
            if name and link.hostname == here.hostname and parent == unquote(here.path).removesuffix("/"):
                found[name] = Entry(folder + quote(name) + query, is_folder=link.path.endswith("/"))
        return found

    def read(self, entry: Entry, start: int, stop: int, take: Callable[[bytes], None], skip: bool) -> None:
        async def fetch() -> None:
            async with await self._get(entry.url, f"bytes={start}-{stop - 1}") as reply:
                if reply.status == 416:
                    raise Changed
                first, size = _http_extent(reply)
                _verify(entry, size, _http_version(reply))
                await _receive(reply.content.read, first, start, stop, take, skip or reply.status == 206)

        self._run(fetch())

    async def _get(self, url: str, span: str | None = None) -> Any:
        from aiohttp import ClientTimeout
        from yarl import URL

        session = await self._fs.set_session()
        timeout = ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT)
        options = {"timeout": self._fs.client_kwargs.get("timeout", timeout), **self._fs.kwargs}
        if span:
            # Offsets count the bytes as stored, so nothing on the way may compress or decompress them.
            headers = {**options.get("headers", {}), "Range": span, "Accept-Encoding": "identity"}
            options |= {"headers": headers, "auto_decompress": False}
        # A signature covers the URL as it is spelled, so only what cannot be sent is escaped.
        reply = await session.get(URL(quote(url, safe="%/:?#[]@!$&'()*+,;="), encoded=True), **options)
        if reply.status in (200, 206, 416):
            return reply
        reply.release()
        kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}
        passing = reply.status in (408, 425, 429) or reply.status >= 500
        raise kinds.get(reply.status, OSError if passing else Refused)(f"HTTP {reply.status} {reply.reason}")


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


async def _receive(
    read: Callable[[int], Awaitable[bytes]], at: int, start: int, stop: int, take: Callable[[bytes], None], skip: bool
) -> None:
    """Passes on the part from `start` to `stop` of a body that begins at byte `at`."""
    if at > start:
        raise Refused(f"the server was asked for byte {start} onwards and sent byte {at} onwards")
    if not skip:
        raise RangeIgnored
    while at < stop and (data := await read(_PIECE)):
        take(data[max(start - at, 0) : stop - at])
        at += len(data)


def _verify(entry: Entry, size: int, version: str) -> None:
    if size != entry.size or (version and entry.version and version != entry.version):
        raise Changed


def _extent(content_range: str | None, length: int | None) -> tuple[int, int]:
    """Where a reply's body begins, and the size of the whole object."""
    if content_range is None and length is not None:
        return 0, length
    if match := re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+)", content_range or ""):
        return int(match[1]), int(match[2])
    raise Refused("the server does not tell its size. Download it, and give the local path")


def _http_extent(reply: Any) -> tuple[int, int]:
    return _extent(reply.headers.get("Content-Range", "") if reply.status == 206 else None, reply.content_length)


def _http_version(reply: Any) -> str:
    return next((_version(reply.headers, key) for key in ("ETag", "Last-Modified") if key in reply.headers), "")


def _entry(url: str, info: Mapping[str, Any]) -> Entry:
    version = next((_version(info, key) for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(url, info["type"] == "directory", info.get("size"), version)


def _version(facts: Mapping[str, Any], key: str) -> str:
    """In one spelling, whether it comes from a listing or from a reply."""
    value = facts[key].timestamp() if isinstance(facts[key], datetime) else facts[key]
    return f"{key}=" + str(value).removeprefix("W/").strip('"')
