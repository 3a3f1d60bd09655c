"""The headers in Arrow's IPC formats, as File.fbs, Message.fbs and Schema.fbs of its specification lay them out.

pyarrow shows nothing of a batch before it has read and decompressed all of it. These headers tell its rows, its size
and where its columns lie.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

SCHEMA, DICTIONARY, BATCH = 1, 2, 3

_CONTINUATION = b"\xff" * 4
_MAX_HEADER = 64 << 20
_CODECS = ("lz4", "zstd")

# Takes an offset and a size.
ReadBytes = Callable[[int, int], Any]


class FlatTable:
    """A table of FlatBuffers. A field goes by its place in the table's definition, where a union takes two."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._at = self._follow(pointer)
        self._slots = self._at - self._unpack("<i", self._at)[0]
        self._slot_count = self._unpack("<H", self._slots)[0] // 2 - 2

    def number(self, field: int, form: str) -> int:
        at = self._find(field)
        return self._unpack(form, at)[0] if at else 0

    def has(self, field: int) -> bool:
        return bool(self._find(field))

    def table(self, field: int) -> "FlatTable":
        if not (at := self._find(field)):
            raise ValueError("a header lacks a field")
        return FlatTable(self._data, at)

    def tables(self, field: int) -> list["FlatTable"]:
        start, count = self._vector(field)
        return [FlatTable(self._data, at) for at in range(start, start + 4 * count, 4)]

    def longs(self, field: int, each: int = 1) -> tuple[int, ...]:
        """A vector whose items are `each` 64-bit numbers, as one flat tuple."""
        start, count = self._vector(field)
        return self._unpack(f"<{count * each}q", start)

    def _vector(self, field: int) -> tuple[int, int]:
        if not (pointer := self._find(field)):
            return 0, 0
        at = self._follow(pointer)
        return at + 4, self._unpack("<I", at)[0]

    def _find(self, field: int) -> int:
        within = self._unpack("<H", self._slots + 4 + 2 * field)[0] if field < self._slot_count else 0
        return self._at + within if within else 0

    def _follow(self, pointer: int) -> int:
        return pointer + self._unpack("<I", pointer)[0]

    def _unpack(self, form: str, at: int) -> tuple[int, ...]:
        try:
            # Python would count a negative offset from the end.
            return struct.unpack_from(form, self._data, at if at >= 0 else len(self._data))
        except struct.error:
            raise ValueError("a header points outside itself") from None


class Envelope(NamedTuple):
    """One message of a file: a header, and then a body."""

    kind: int
    """0 for the marker that ends a stream."""
    header: FlatTable | None
    body: int
    end: int


class BatchHeader(NamedTuple):
    """Of a batch of rows, or of the values of a dictionary."""

    offset: int
    body: int
    end: int
    rows: int
    nodes: tuple[int, ...]
    """For each array, children included: its length, and its number of nulls."""
    buffers: tuple[int, ...]
    """For each buffer: its offset in the body, and its size there."""
    codec: str | None
    view_buffers: tuple[int, ...]
    """For each array of views, how many buffers its strings lie in."""
    dictionary: int | None
    is_delta: bool
    """True if these values are added to the dictionary, and False if they replace it."""


def read_envelope(read: ReadBytes, offset: int) -> Envelope:
    start, size = offset + 4, bytes(read(offset, 4))
    # Before Arrow 0.15, the size came first.
    if size == _CONTINUATION:
        start, size = start + 4, bytes(read(start, 4))
    length = int.from_bytes(size, "little")
    if not length:
        return Envelope(0, None, start, start)
    if length > _MAX_HEADER:
        raise ValueError(f"the header at byte {offset} is too long")
    message = FlatTable(bytes(read(start, length)))
    if not (kind := message.number(1, "<B")) or (body_size := message.number(3, "<q")) < 0:
        raise ValueError(f"the header at byte {offset} is malformed")
    return Envelope(kind, message.table(2), start + length, start + length + body_size)


def batch_header(envelope: Envelope, offset: int) -> BatchHeader:
    kind, header, body, end = envelope
    if header is None or kind not in (DICTIONARY, BATCH):
        raise ValueError(f"there is no batch at byte {offset}")
    dictionary, is_delta = None, False
    if kind == DICTIONARY:
        dictionary, is_delta, header = header.number(0, "<q"), bool(header.number(2, "<B")), header.table(1)
    rows, nodes, buffers, views = header.number(0, "<q"), header.longs(1, 2), header.longs(2, 2), header.longs(4)
    if min(rows, *nodes, *buffers, *views, 0) < 0:
        raise ValueError(f"the batch at byte {offset} has a negative length")
    codec = None
    if header.has(3):
        compression = header.table(3)
        if (number := compression.number(0, "<B")) >= len(_CODECS) or compression.number(1, "<B"):
            raise ValueError(f"the batch at byte {offset} has an unknown compression")
        codec = _CODECS[number]
    return BatchHeader(offset, body, end, rows, nodes, buffers, codec, views, dictionary, is_delta)


def footer_offsets(footer: FlatTable) -> tuple[int, ...]:
    """Where the dictionaries of a file start, and then its batches."""
    return footer.longs(2, 3)[::3] + footer.longs(3, 3)[::3]
