"""Seekable streams over the members that are too large to read whole."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, BinaryIO

from ..datafile import skip
from ..stored import Readable, Seekable

# Going on to a later offset is cheaper than opening again, up to about the distance between seek points.
_READ_PAST = 512 << 10


class Reopening(Seekable):
    """Seeks in bytes that `open_at(offset, hint)` gives only from front to back. It opens them at the first read."""

    def __init__(
        self,
        open_at: Callable[[int, int | None], AbstractContextManager[BinaryIO]],
        size: int,
        offset: int,
        hint: int | None,
    ) -> None:
        super().__init__(size, offset)
        self._open_at, self._hinted = open_at, range(offset, offset + (hint or 0))
        self._stack = ExitStack()
        self._stream: BinaryIO | None = None
        self._reached = 0

    def readinto(self, buffer: Any) -> int:
        # A buffer that is filled past the hint would cost a remote zip another request.
        end = min(self._hinted.stop, self._size) if self._at in self._hinted else self._size
        if (wanted := min(len(buffer), end - self._at)) <= 0:
            return 0
        if self._stream is None or not 0 <= self._at - self._reached <= _READ_PAST:
            self._stack.close()
            hint = end - self._at if self._at in self._hinted else None
            self._stream, self._reached = self._stack.enter_context(self._open_at(self._at, hint)), self._at
        try:
            skip(self._stream, self._at - self._reached)
            if not (data := self._stream.read(wanted)):
                raise OSError(f"it ends before byte {self._at:,}")
        except BaseException:
            # What opened the stream words the error.
            self._stream = None
            with self._stack:
                raise
        buffer[: len(data)] = data
        self._at = self._reached = self._at + len(data)
        return len(data)

    def close(self) -> None:
        try:
            self._stack.close()
        finally:
            super().close()


class Framed(Readable):
    """Some bytes, then `size` bytes of a stream, then some more."""

    def __init__(self, head: bytes, stream: BinaryIO, size: int, tail: bytes) -> None:
        self._parts = [(io.BytesIO(head), len(head)), (stream, size), (io.BytesIO(tail), len(tail))]

    def read(self, size: int = -1) -> bytes:
        for number, (part, left) in enumerate(self._parts):
            if left > 0:
                data = part.read(left if size < 0 else min(size, left))
                self._parts[number] = part, left - len(data)
                return data
        return b""
