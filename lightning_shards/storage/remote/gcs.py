"""Google Cloud Storage's JSON API, with the session and the credentials that gcsfs sets up."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from aiohttp import ClientTimeout
from gcsfs.core import GCSFileSystem
from yarl import URL

from .buckets import BucketBackend, Key, KeyPage
from .failures import BadStatus
from .proxies import Proxies
from .replies import Entry, Part, body_of, first_version, receive_reply, version_of

_T = TypeVar("_T")


class GcsBackend(BucketBackend):
    uses = ("split_path", "_get_headers", "_get_params", "_location", "_set_session")

    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        # The class that gcsfs registers with fsspec uses gRPC, which crashes or hangs in a forked worker.
        super().__init__(GCSFileSystem, options, loop)
        self._proxies = Proxies(options.get("session_kwargs") or {})
        timeout = options.get("requests_timeout")
        self._own_timeout = timeout.sock_read or timeout.total if isinstance(timeout, ClientTimeout) else timeout

    def read(self, entry: Entry, part: Part) -> None:
        async def take(reply: Any) -> None:
            await receive_reply(reply, entry, version_of("generation", reply.headers.get("x-goog-generation")), part)

        key = self._key(entry.url)
        self._get(f"download/{_path_of(key)}", {"alt": "media", "generation": key.version}, take, part.header)

    def _look_up(self, key: Key) -> tuple[int, str]:
        facts = json.loads(self._get(_path_of(key), {"generation": key.version}, body_of))
        return int(facts["size"]), first_version(facts, "generation")

    def _list(self, prefix: Key, token: Any, most: int | None) -> KeyPage:
        query = {"prefix": prefix.name, "delimiter": "/", "pageToken": token, "maxResults": most}
        query["fields"] = "items(name,size,generation),prefixes,nextPageToken"
        page = json.loads(self._get(_path_of(prefix._replace(name="")), query, body_of))
        objects = [
            (item["name"], int(item["size"]), first_version(item, "generation")) for item in page.get("items", [])
        ]
        return KeyPage(objects, page.get("prefixes", []), page.get("nextPageToken"))

    def _get(self, path: str, query: Mapping[str, Any], use: Callable[[Any], Awaitable[_T]], span: str = "") -> _T:
        """Not through gcsfs's `_call`, which retries for half a minute, and drops the status."""
        # In this thread, since it may wait for a new token.
        headers = self._fs._get_headers(None)
        # Unless gzip is accepted, an object that is stored with that encoding comes decompressed and whole.
        headers |= {"Range": span, "Accept-Encoding": "gzip"} if span else {}
        url = f"{self._fs._location}/{path}?{urlencode(self._fs._get_params(query), quote_via=quote)}"

        async def fetch() -> _T:
            session = await self._fs._set_session()
            options = {"headers": headers, "auto_decompress": not span, "timeout": ClientTimeout()}
            async with session.get(URL(url, encoded=True), proxy=self._proxies.of(url), **options) as reply:
                if reply.status in (200, 206, 416):
                    return await use(reply)
                message = _message_in(await reply.read()) or reply.reason or ""
                raise BadStatus(reply.status, "", message, reply.headers, expired=reply.status == 401)

        return self._run(fetch())


def _path_of(key: Key) -> str:
    return f"storage/v1/b/{quote(key.bucket, safe='')}/o" + (key.name and f"/{quote(key.name, safe='')}")


def _message_in(body: bytes) -> str:
    """A failed download is explained in plain text, and anything else in JSON."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = body.decode(errors="replace")
        return text[:500] if text.strip().isprintable() else ""
