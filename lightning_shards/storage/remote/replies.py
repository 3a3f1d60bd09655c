"""Taking in a reply: its deadline, its headers and its body."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from .failures import Changed, RangeIgnored, Refused

LEAST_PROGRESS = 16 << 10
"""Fewer bytes than this do not show that a server works, since a broken one may send a byte now and then."""

_PIECE = 1 << 20
_EXTEND_DEADLINE: ContextVar[Callable[[], None]] = ContextVar("extend_deadline")

_T = TypeVar("_T")
_Read = Callable[[int], Awaitable[bytes]]


class Entry(NamedTuple):
    """An object or a folder. `size` is None if the listing does not give it, and `version` empty if nothing does."""

    url: str
    is_folder: bool = False
    size: int | None = None
    version: str = ""
    commit: str = ""
    """On the Hugging Face Hub, the commit at which it was listed, and at which it is read."""
    redirects: bool = False
    """On the web, whether its URL led to another."""


class Part(NamedTuple):
    """The bytes from `start` to `stop`, which go to `take` as they come. With `skip`, a whole object is read past."""

    start: int
    stop: int
    take: Callable[[bytes], None]
    skip: bool

    @property
    def header(self) -> str:
        return f"bytes={self.start}-{self.stop - 1}"


async def in_time(work: Awaitable[_T], seconds: float | None) -> _T:
    """The seconds begin anew when a body starts to be read here, and with each `LEAST_PROGRESS` bytes of it."""
    if seconds is None:
        return await work
    clock = asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(seconds) as limit:
            _EXTEND_DEADLINE.set(lambda: None if limit.expired() else limit.reschedule(clock() + seconds))
            return await work
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"the server sent less than {LEAST_PROGRESS >> 10} KB in {seconds:g} s") from None
        raise


async def body_of(reply: Any) -> bytes:
    """Of an aiohttp reply."""
    read, pieces = _extending_deadline(reply.content.read), []
    while data := await read(_PIECE):
        pieces.append(data)
    return b"".join(pieces)


async def receive_reply(reply: Any, entry: Entry, version: str, part: Part) -> None:
    """Passes on the part from an aiohttp reply, which says that it is of this version."""
    if reply.status == 416:
        raise Changed
    await receive(reply.content.read, *range_headers(reply), entry, version, part)


async def receive(
    read: _Read, content_range: str | None, length: int | None, entry: Entry, version: str, part: Part
) -> None:
    at, size = extent(content_range, length)
    if size != entry.size or (version and entry.version and version != entry.version):
        raise Changed
    if at > part.start:
        raise Refused(f"the server was asked for byte {part.start} onwards and sent byte {at} onwards")
    if content_range is None and not part.skip:
        raise RangeIgnored
    read = _extending_deadline(read)
    while at < part.stop and (data := await read(_PIECE)):
        part.take(data[max(part.start - at, 0) : part.stop - at])
        at += len(data)


def range_headers(reply: Any) -> tuple[str | None, int | None]:
    return reply.headers.get("Content-Range", "") if reply.status == 206 else None, reply.content_length


def extent(content_range: str | None, length: int | None) -> tuple[int, int]:
    """Where a reply's body begins, and the size of the whole object."""
    if content_range is None and length is not None:
        return 0, length
    if match := re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+)", content_range or ""):
        return int(match[1]), int(match[2])
    raise Refused("the server does not tell its size. Download it, and give the local path")


def version_of(key: str, value: object) -> str:
    """In one spelling, whether it comes from a listing or from a reply. Users' indexes are kept under it."""
    if not value:
        return ""
    value = value.timestamp() if isinstance(value, datetime) else value
    return f"{key}=" + str(value).removeprefix("W/").strip('"')


def first_version(facts: Mapping[str, Any], *keys: str) -> str:
    return next((version_of(key, facts[key]) for key in keys if facts.get(key)), "")


def _extending_deadline(read: _Read) -> _Read:
    extend, count = _EXTEND_DEADLINE.get(), 0
    extend()

    async def counted(size: int) -> bytes:
        nonlocal count
        data = await read(size)
        count += len(data)
        if count >= LEAST_PROGRESS:
            count = 0
            extend()
        return data

    return counted
