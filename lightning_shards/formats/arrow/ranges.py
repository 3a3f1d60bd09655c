"""Ranges of a file's bytes, read with few requests or through a memory map."""

import mmap
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ...storage.stored import StoredFile

Bytes = NDArray[np.uint8]

# Reading past a gap of this size is cheaper than another request.
_GAP = 256 << 10


def fetch(stored: StoredFile, offset: int, size: int) -> bytes:
    if size <= 0:
        return b""
    with stored.open(offset, size) as stream:
        return stream.read(size)


def merged(spans: Iterable[tuple[int, int]]) -> list[list[int]]:
    """The start and end of each request that it takes to read these spans."""
    requests: list[list[int]] = []
    for start, end in sorted(spans):
        if requests and start <= requests[-1][1] + _GAP:
            requests[-1][1] = max(requests[-1][1], end)
        else:
            requests.append([start, end])
    return requests


class FileRanges:
    """What it does not hold is a request of its exact size. It keeps no file open but for a map."""

    def __init__(self, stored: StoredFile) -> None:
        self._stored = stored
        self._held: list[tuple[int, Bytes]] = []
        self.is_mapped = False

    def read(self, offset: int, size: int) -> Bytes:
        """It may be a view of a map, which changes with the file. Copy what is to be kept."""
        if (data := self._find(offset, size)) is not None:
            return data
        if offset < 0 or offset + size > self._stored.size:
            raise ValueError(f"it is truncated: it has {self._stored.size:,} bytes, and needs {offset + size:,}")
        data = np.frombuffer(fetch(self._stored, offset, size), np.uint8)
        if len(data) < size:
            raise self._stored.changed()
        return data

    def holds(self, start: int, end: int) -> bool:
        return self._find(start, end - start) is not None

    def hold(self, spans: Iterable[tuple[int, int]]) -> None:
        """In place of what it held. Spans are cut at the end of the file."""
        size = self._stored.size
        self._held = [(start, self.read(start, max(min(end, size) - start, 0))) for start, end in merged(spans)]
        self.is_mapped = False

    def map(self, start: int, end: int) -> bool:
        """Holds a span as a memory map, if the file is on a disk that allows it and the address space has room."""
        if type(self._stored) is not StoredFile:
            return False
        start -= start % mmap.ALLOCATIONGRANULARITY
        try:
            with self._stored.open() as file:
                mapping = mmap.mmap(file.fileno(), end - start, access=mmap.ACCESS_READ, offset=start)
        except (OSError, ValueError):
            return False
        self._held, self.is_mapped = [(start, np.frombuffer(mapping, np.uint8))], True
        return True

    def unmap(self) -> None:
        """To touch a map of a file that has since been cut short would kill the process, so none is kept for long."""
        if self.is_mapped:
            self.hold([])

    def _find(self, offset: int, size: int) -> Bytes | None:
        for start, data in self._held:
            if start <= offset and offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        return None
