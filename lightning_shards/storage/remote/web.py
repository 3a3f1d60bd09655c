"""Web servers, through aiohttp."""

import asyncio
from collections.abc import Mapping
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from aiohttp import ClientRequest, ClientTimeout
from yarl import URL

from .backends import Backend, Page
from .failures import BadStatus, Refused
from .replies import Entry, Part, body_of, extent, first_version, range_headers, receive_reply
from .urls import split_query


class HttpBackend(Backend):
    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        session = {"timeout": ClientTimeout(), "requote_redirect_url": False, "request_class": _AsSpelled}
        session |= options.get("client_kwargs") or {}
        # aiohttp sends a session's login to every host that a redirect names, and a request's only to the first.
        login = {"auth": session.pop("auth")} if "auth" in session else {}
        super().__init__(kind, {**login, **options, "client_kwargs": session}, loop)
        timeout = options.get("timeout", session["timeout"])
        self._own_timeout = timeout.sock_read or timeout.total if isinstance(timeout, ClientTimeout) else timeout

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
                size = extent(*range_headers(reply))[1]
                if reply.status == 206:
                    await reply.read()
                return Entry(url, False, size, _version(reply))

        return self._run(probe())

    def page(self, folder: Entry, token: Any) -> Page:
        """The links on a folder's index page that lead one level down."""
        address, query = split_query(folder.url)
        address = address.removesuffix("/") + "/"

        async def fetch() -> tuple[str, str]:
            async with await self._get(address + query) as reply:
                if reply.content_type != "text/html":
                    raise Refused("the server shows no index page for this folder. List the files' URLs one by one")
                return str(reply.url), (await body_of(reply)).decode(reply.charset or "utf-8", "replace")

        base, text = self._run(fetch())
        links, here, found = _Links(), urlsplit(base), {}
        links.feed(text)
        for link in (urlsplit(urljoin(base, target)) for target in links.targets):
            parent, _, name = unquote(link.path).removesuffix("/").rpartition("/")
            if name and link.hostname == here.hostname and parent == unquote(here.path).removesuffix("/"):
                found[name] = Entry(address + quote(name) + query, is_folder=link.path.endswith("/"))
        return Page(list(found.items()))

    def read(self, entry: Entry, part: Part) -> None:
        async def fetch() -> None:
            async with await self._get(entry.url, part.header) as reply:
                await receive_reply(reply, entry, _version(reply), part)

        self._run(fetch())

    async def _get(self, url: str, span: str | None = None) -> Any:
        reply = await self._request("GET", url, span, **self._fs.kwargs)
        if reply.status in (200, 206, 416):
            return reply
        reply.release()
        raise BadStatus(reply.status, "", reply.reason or "", reply.headers)

    async def _request(self, method: str, url: str, span: str | None = None, **options: Any) -> Any:
        session = await self._fs.set_session()
        if span:
            # Offsets count the bytes as stored, so nothing on the way may compress or decompress them.
            headers = {**options.get("headers", {}), "Range": span, "Accept-Encoding": "identity"}
            options |= {"headers": headers, "auto_decompress": False}
        return await session.request(method, _sendable(url), **options)


class _AsSpelled(ClientRequest):
    """With `requote_redirect_url=False`, aiohttp would send even a space in a redirect's target as it is."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        super().__init__(method, _sendable(f"{url.origin()}{url.raw_path_qs}"), **options)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def _sendable(url: str) -> URL:
    """A signature covers the URL as it is spelled, so only what cannot be sent is escaped."""
    return URL(quote(url, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape"), encoded=True)


def _version(reply: Any) -> str:
    return first_version(reply.headers, "ETag", "Last-Modified")
