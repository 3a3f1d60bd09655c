"""An object in a store, as a seekable file."""

import io
import os
import threading
import uuid
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar, cast

from ...base.errors import DataError
from ...base.sizes import format_bytes
from ..stored import Origin, Seekable, StoredFile
from .cache import PAGE, RemoteCache
from .client import Client, Missing
from .failures import Changed, RangeIgnored
from .replies import Entry
from .urls import public_name
from .waiting import RequestPool

_SMALLEST_REQUEST = 64 << 10
_LARGEST_REQUEST = 2 << 20
_AHEAD = 2
# Without ranges every block costs the bytes before it too, which only a small object can afford.
_SKIP_UP_TO = 2 << 20


@dataclass(frozen=True)
class RemoteFile(StoredFile):
    entry: Entry = field(repr=False, compare=False)
    client: Client = field(repr=False, compare=False)
    cache: RemoteCache | None = field(default=None, compare=False)

    concurrency: ClassVar[int] = 64

    @classmethod
    def listed(cls, entry: Entry, client: Client, origin: Origin | None = None) -> "RemoteFile":
        name = public_name(entry.url)
        if entry.size is None:
            raise DataError(f"{name}: the store does not tell its size. Download it, and give the local path.")
        if entry.size and not entry.version:
            warnings.warn(
                "A store gives neither an ETag nor a modification time, so its objects are indexed again by every "
                "rank of every run, and a change that keeps their size goes unnoticed. Consider a local copy.",
                stacklevel=1,
            )
        return cls(name, entry.size, entry.version or uuid.uuid4().hex, entry, client, origin=origin)

    def open(self, offset: int = 0, size: int | None = None) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(_RangeStream(self, offset, size)))

    def check(self) -> None:
        """Nothing is left to do: each reply has been held to the listed version."""

    def fetch(self, start: int, stop: int, quit: threading.Event) -> bytes:
        """These bytes, in at most one request if all goes well."""
        try:
            if self.cache is not None:
                return self._through(self.cache, start, stop, quit)
            return self._download(start, stop, quit)
        except (Changed, Missing):
            raise self.changed() from None
        except RangeIgnored:
            raise DataError(
                f"{self.name}: its server ignores Range requests, so each block would cost a download of the whole "
                f"{format_bytes(self.size)}. Give the source a remote_cache that holds all the data with room to "
                "spare, or download the file and give the local path."
            ) from None

    def _download(self, start: int, stop: int, quit: threading.Event) -> bytes:
        pieces: list[bytes] = []
        self.client.read(self.entry, start, stop, pieces.append, self.size <= _SKIP_UP_TO, quit)
        return b"".join(pieces)

    def _through(self, cache: RemoteCache, start: int, stop: int, quit: threading.Event) -> bytes:
        pages = {page: cache.get(self, page) or b"" for page in range(start // PAGE, -(-stop // PAGE))}
        if missing := [page for page, body in pages.items() if not body]:
            first, end = missing[0] * PAGE, min((missing[-1] + 1) * PAGE, self.size)
            try:
                data = self._download(first, end, quit)
            except RangeIgnored:
                if self.size > cache.limit * 0.8:
                    raise
                self.client.read(self.entry, 0, self.size, self._keeper(cache, pages), True, quit)
            else:
                fresh = {page: data[page * PAGE - first :][:PAGE] for page in missing}
                cache.put(self, fresh)
                pages |= fresh
        return b"".join(pages.values())[start % PAGE : start % PAGE + stop - start]

    def _keeper(self, cache: RemoteCache, wanted: dict[int, bytes]) -> Callable[[bytes], None]:
        """Takes the whole object piece by piece, caches all its pages, and fills in the wanted ones."""
        rest, page = bytearray(), 0

        def take(data: bytes) -> None:
            nonlocal page
            rest.extend(data)
            while rest and len(rest) >= min(PAGE, self.size - page * PAGE):
                body = bytes(rest[:PAGE])
                del rest[:PAGE]
                cache.put(self, {page: body})
                if page in wanted:
                    wanted[page] = body
                page += 1

        return take


class _RangeStream(Seekable):
    """Asks for what the hint announced. Beyond that, it asks for more the longer the reading has gone straight on."""

    def __init__(self, file: RemoteFile, offset: int, size: int | None) -> None:
        super().__init__(file.size, offset)
        self._file = file
        self._hinted = range(offset, min(offset + (size or 0), file.size))
        self._start, self._data = offset, b""
        self._streak = 0
        self._start_afresh()

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._file.size:
            return 0
        if not 0 <= self._at - self._start < len(self._data):
            self._load(len(buffer))
        piece = memoryview(self._data)[self._at - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)

    def close(self) -> None:
        if self._process == os.getpid():
            self._quit.set()
            if self._pool is not None:
                self._pool.shutdown(wait=False, cancel_futures=True)
        self._data = b""
        self._ahead.clear()
        super().close()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._quit = threading.Event()
        self._pool: RequestPool | None = None
        self._ahead: deque[tuple[range, Future[bytes]]] = deque()

    def _load(self, wanted: int) -> None:
        if self._process != os.getpid():
            self._start_afresh()
        # A short hop forwards, as over a tar member, does not end a streak.
        onwards = 0 <= self._at - self._start - len(self._data) < _SMALLEST_REQUEST
        self._streak = self._streak + len(self._data) if onwards else 0
        self._data = b""
        while self._ahead and self._at not in self._ahead[0][0]:
            self._ahead.popleft()[1].cancel()
        span, future = self._ahead.popleft() if self._ahead else (self._span(self._at, wanted), None)
        self._read_ahead(span.stop)
        self._start = span.start
        self._data = future.result() if future else self._file.fetch(span.start, span.stop, self._quit)

    def _read_ahead(self, after: int) -> None:
        end = self._hinted.stop if self._at in self._hinted else self._file.size
        # Never more than has been read already, since the caller may stop at any time.
        while len(self._ahead) < min(self._streak // _LARGEST_REQUEST, _AHEAD):
            start = self._ahead[-1][0].stop if self._ahead else after
            if start >= end:
                return
            span = self._span(start, _LARGEST_REQUEST)
            self._pool = self._pool or RequestPool(_AHEAD + 1)
            self._ahead.append((span, self._pool.submit(self._file.fetch, span.start, span.stop, self._quit)))

    def _span(self, start: int, wanted: int) -> range:
        if start in self._hinted:
            stop = self._hinted.stop
        else:
            stop = min(start + max(wanted, _SMALLEST_REQUEST, 2 * self._streak), self._file.size)
        if stop - start > _LARGEST_REQUEST:
            # On a page's edge, so that two requests in flight do not both download that page for the cache.
            stop = (start + _LARGEST_REQUEST) // PAGE * PAGE
        return range(start, stop)
