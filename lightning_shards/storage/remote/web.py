"""Web servers, through aiohttp."""

import asyncio
from collections.abc import Awaitable, Mapping
from html.parser import HTMLParser
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from aiohttp import ClientTimeout
from yarl import URL

from .backends import Backend, Page
from .failures import BadStatus, Refused
from .proxies import Proxies
from .redirects import MOST_REDIRECTS, REDIRECTS, Targets, for_strangers, is_same_server
from .replies import Entry, Part, body_of, extent, first_version, in_time, range_headers, receive_reply
from .urls import login_of, split_query

_T = TypeVar("_T")


class HttpBackend(Backend):
    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        session = {"timeout": ClientTimeout(), **(options.get("client_kwargs") or {})}
        # aiohttp sends what a session holds to every host, so credentials go with each request in its place.
        request = {name: session.pop(name) for name in ("auth", "cookies") if name in session}
        headers = {**dict(session.pop("headers", None) or {}), **dict(options.get("headers") or {})}
        headers = {_as_text(name): _as_text(value) for name, value in headers.items()}
        super().__init__(kind, {**request, **options, "headers": headers, "client_kwargs": session}, loop)
        self._proxies, self._targets = Proxies(session), Targets()
        timeout = options.get("timeout", session["timeout"])
        self._own_timeout = timeout.sock_read or timeout.total if isinstance(timeout, ClientTimeout) else timeout

    def stat(self, url: str) -> Entry:
        if split_query(url)[0].endswith("/") or not urlsplit(url).path:
            return Entry(url, is_folder=True)

        # Not HEAD, since a signed URL is good for GET alone.
        async def probe() -> Entry:
            self._targets.forget(url)
            reply, target = await self._get(url, "bytes=0-0")
            async with reply:
                if reply.status == 416:
                    return Entry(url, size=0)
                if reply.content_type == "text/html" and target != url and reply.url.path.endswith("/"):
                    return Entry(url, is_folder=True)
                size = extent(*range_headers(reply))[1]
                if reply.status == 206:
                    await reply.read()
                return Entry(url, False, size, _version(reply), redirects=target != url)

        return self._run(probe())

    def page(self, folder: Entry, token: Any) -> Page:
        """The links on a folder's index page that lead one level down."""
        address, query = split_query(folder.url)
        address = address.removesuffix("/") + "/"

        async def fetch() -> tuple[str, str]:
            async with (await self._get(address + query))[0] as reply:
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
        async def locate() -> str:
            # With no range, since a target may be signed for just the range that was asked for.
            reply, target = await self._get(entry.url)
            reply.close()
            return target

        async def get(target: str) -> Any:
            return (await self._get(entry.url, part.header, target))[0]

        async def answer() -> Any:
            if entry.redirects:
                try:
                    return await self._targets.ask(entry.url, lambda: self._shared(locate()), get)
                except BadStatus as error:
                    # Some targets are good for one request.
                    if error.passing:
                        raise
            return await get(entry.url)

        async def fetch() -> None:
            async with await answer() as reply:
                await receive_reply(reply, entry, _version(reply), part)

        self._run(fetch())

    async def _get(self, url: str, span: str | None = None, target: str | None = None) -> tuple[Any, str]:
        reply, target = await self._request("GET", url, span, target, **self._fs.kwargs)
        if reply.status in (200, 206, 416):
            return reply, target
        reply.release()
        raise BadStatus(reply.status, "", reply.reason or "", reply.headers)

    async def _request(
        self, method: str, home: str, span: str | None, target: str | None, **options: Any
    ) -> tuple[Any, str]:
        """The reply, and the URL that gave it. The options are for `home`, which is known to lead to any `target`.

        It follows redirects by itself: aiohttp would take a token's header, and the first host's proxy, to every host.
        """
        session, url = await self._fs.set_session(), target or home
        follows, params = options.pop("allow_redirects", True), options.pop("params", None)
        for _ in range(MOST_REDIRECTS):
            is_home = url == home or is_same_server(home, url)
            own = {"proxy": self._proxies.of(url), **(options if is_home else for_strangers(options))}
            own |= {"allow_redirects": False, "params": params if url == home else None}
            if span:
                # Offsets count the bytes as stored, so nothing on the way may compress or decompress them.
                headers = {**own.get("headers", {}), "Range": span, "Accept-Encoding": "identity"}
                own |= {"headers": headers, "auto_decompress": False}
            if is_home and url != home and (login := login_of(home)) and not login_of(url):
                url = url.replace("://", f"://{login}@", 1)
            reply = await session.request(method, _sendable(url), **own)
            if not (follows and reply.status in REDIRECTS and "Location" in reply.headers):
                return reply, url
            reply.release()
            url = str(_sendable(url).join(_sendable(reply.headers["Location"])))
        raise Refused("its server redirects in a circle. Check the URL")

    def _shared(self, work: Awaitable[_T]) -> asyncio.Task[_T]:
        """A request for which several callers wait. It has its own deadline, and may outlast them all."""
        task = asyncio.create_task(in_time(work, self._timeout))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # Or asyncio would log it.
        return task


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def _sendable(url: str) -> URL:
    """A signature covers the URL as it is spelled, so only what cannot be sent is escaped."""
    return URL(quote(url, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape"), encoded=True)


def _as_text(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _version(reply: Any) -> str:
    return first_version(reply.headers, "ETag", "Last-Modified")
