"""Azure Blob Storage, through the client that adlfs sets up."""

from collections.abc import Awaitable
from typing import Any, TypeVar

from azure.core.exceptions import HttpResponseError
from azure.core.pipeline.transport import HttpRequest

from .buckets import BucketBackend, Key, KeyPage
from .failures import BadStatus, Changed
from .replies import Entry, Part, range_headers, receive, version_of

_T = TypeVar("_T")


class AzureBackend(BucketBackend):
    """Each request has `retry_total=0`, since the client's retries would multiply ours."""

    uses = ("service_client._pipeline", "_timeout_kwargs")

    def read(self, entry: Entry, part: Part) -> None:
        key = self._key(entry.url)
        blob = self._fs.service_client.get_blob_client(key.bucket, key.name)
        request = HttpRequest("GET", blob.url, {"x-ms-range": part.header, "x-ms-version": blob.api_version})
        if key.version:
            request.format_parameters({"versionid": key.version})

        # The pipeline signs the request. `download_blob` would hold back the bytes until it has all, and unzip them.
        async def fetch() -> None:
            result = await blob._pipeline.run(request, stream=True, retry_total=0, **self._timeouts)
            async with result.http_response.internal_response as reply:
                if reply.status == 416:
                    raise Changed
                if reply.status not in (200, 206):
                    raise _bad_status(reply.status, reply.reason, reply.headers)
                # Before azure-storage-blob 12.23, the pipeline takes in the whole body itself.
                taken = [await reply.read()] if reply.content.at_eof() else []

                async def read(size: int) -> bytes:
                    return taken.pop() if taken else await reply.content.read(size)

                await receive(read, *range_headers(reply), entry, version_of("etag", reply.headers.get("ETag")), part)

        self._ask(fetch())

    def _key(self, url: str) -> Key:
        """Not adlfs's `split_path`, which cuts a name at "#"."""
        host, _, name = url.partition("://")[2].partition("/")
        if "@" not in host and host.endswith(".dfs.core.windows.net"):
            host, _, name = name.partition("/")
        name, _, version = name.partition("?versionid=")
        return Key(host.partition("@")[0], name, version or None)

    def _look_up(self, key: Key) -> tuple[int, str]:
        blob = self._fs.service_client.get_blob_client(key.bucket, key.name)
        facts = self._ask(blob.get_blob_properties(version_id=key.version, retry_total=0, **self._timeouts))
        return facts.size, version_of("etag", facts.etag)

    def _list(self, prefix: Key, token: Any, most: int | None) -> KeyPage:
        async def fetch() -> KeyPage:
            container = self._fs.service_client.get_container_client(prefix.bucket)
            listing = container.walk_blobs(prefix.name or None, results_per_page=most, retry_total=0, **self._timeouts)
            pages = listing.by_page(token)
            items = [item async for item in await anext(pages)]
            objects = [(item.name, item.size, version_of("etag", item.etag)) for item in items if item.has_key("size")]
            return KeyPage(objects, [item.name for item in items if not item.has_key("size")], pages.continuation_token)

        return self._ask(fetch())

    @property
    def _timeouts(self) -> dict[str, Any]:
        return {name: value for name, value in self._fs._timeout_kwargs.items() if name != "timeout"}

    @property
    def _timeout(self) -> float:
        return max(super()._timeout, self._timeouts.get("read_timeout", 0))

    def _ask(self, work: Awaitable[_T]) -> _T:
        try:
            return self._run(work)
        except HttpResponseError as error:
            reply: Any = error.response
            # The client raises the same type when it gets no token, or a reply breaks off.
            if reply is None or reply.status_code < 300:
                raise
            # A reply that names no error is the token service's, or a proxy's.
            reason = reply.reason if "x-ms-error-code" in reply.headers else error.message.partition("\n")[0]
            raise _bad_status(reply.status_code, reason, reply.headers) from None


def _bad_status(status: int, reason: str | None, headers: Any) -> BadStatus:
    """Azure explains an error in the status line, and names it in a header."""
    return BadStatus(status, headers.get("x-ms-error-code", ""), reason or "", headers, expired=status == 401)
