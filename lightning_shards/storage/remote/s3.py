"""S3, through the botocore client that s3fs sets up."""

import asyncio
from collections.abc import Mapping
from typing import Any

from botocore.exceptions import ClientError

from .backends import TIMEOUT
from .buckets import BucketBackend, Key, KeyPage
from .failures import BadStatus, Changed, Refused
from .replies import Entry, Part, extent, first_version, receive

_CONNECTIONS = 100
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")


class S3Backend(BucketBackend):
    uses = ("split_path", "set_session", "get_s3", "req_kw", "_get_s3_method_kwargs")

    def __init__(self, kind: Any, options: Mapping[str, Any], loop: asyncio.AbstractEventLoop) -> None:
        # botocore's retries would multiply ours.
        config = {"max_pool_connections": _CONNECTIONS, "retries": {"total_max_attempts": 1}, "read_timeout": TIMEOUT}
        own = options.get("config_kwargs") or {}
        super().__init__(kind, {**options, "config_kwargs": config | own}, loop)
        self._own_timeout = own.get("read_timeout")

    def read(self, entry: Entry, part: Part) -> None:
        async def fetch() -> None:
            if (reply := await self._get(self._key(entry.url), part.header)) is None:
                raise Changed
            try:
                headers = reply.get("ContentRange"), reply.get("ContentLength")
                await receive(reply["Body"].read, *headers, entry, first_version(reply, "ETag"), part)
            finally:
                reply["Body"].close()

        self._run(fetch())

    def _look_up(self, key: Key) -> tuple[int, str]:
        # Not HEAD, whose refusals have no body to tell the cause.
        async def probe() -> tuple[int, str]:
            if (reply := await self._get(key, "bytes=0-0")) is None:
                return 0, ""
            try:
                await reply["Body"].read(1)
            finally:
                reply["Body"].close()
            return extent(reply.get("ContentRange"), reply.get("ContentLength"))[1], first_version(reply, "ETag")

        return self._run(probe())

    def _list(self, prefix: Key, token: Any, most: int | None) -> KeyPage:
        request = {"Prefix": prefix.name, "Delimiter": "/", "ContinuationToken": token, "MaxKeys": most}
        reply = self._run(self._send("list_objects_v2", prefix.bucket, request))
        token = reply.get("NextContinuationToken") if reply.get("IsTruncated") else None
        if reply.get("IsTruncated") and not token:
            raise Refused("its listing breaks off and does not say where it goes on. List the files' URLs one by one")
        objects = [(item["Key"], item["Size"], first_version(item, "ETag")) for item in reply.get("Contents", [])]
        return KeyPage(objects, [item["Prefix"] for item in reply.get("CommonPrefixes", [])], token)

    async def _get(self, key: Key, span: str) -> Any:
        """None if the object ends before the range."""
        try:
            return await self._send(
                "get_object", key.bucket, {"Key": key.name, "Range": span, "VersionId": key.version}
            )
        except BadStatus as error:
            if error.status == 416:
                return None
            raise

    async def _send(self, operation: str, bucket: str, request: Mapping[str, Any]) -> Any:
        """Not through s3fs's `_call_s3`, which retries, and drops the status."""
        given = {name: value for name, value in request.items() if value is not None}
        try:
            await self._fs.set_session()
            method = getattr(await self._fs.get_s3(bucket), operation)
            return await method(**self._fs._get_s3_method_kwargs(method, Bucket=bucket, **given, **self._fs.req_kw))
        except ClientError as error:
            about, facts = error.response.get("Error", {}), error.response.get("ResponseMetadata", {})
            status, code = facts.get("HTTPStatusCode", 0), about.get("Code") or ""
            # With no body, botocore gives the status as the code.
            code, message = "" if code.isdigit() else code, about.get("Message") or ""
            raise BadStatus(status, code, message, facts.get("HTTPHeaders", {}), expired=code in _EXPIRED) from None
