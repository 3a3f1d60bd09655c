"""A pack: one file with many named values, of which a few can be read without reading the rest.

It is a magic line, pages, a table of the pages, and the table's offset in 8 bytes. A page is a MessagePack map from
name to value, and names ascend through the file. The table lists each page's first name, offset and size. Each page,
and the table, is a CRC-32 and then a zlib stream, so a damaged page costs only its own values.
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, BinaryIO

import msgspec
from isal import isal_zlib

PACK_VERSION = 1
_MAGIC = b"lightning-shards pack %d\n" % PACK_VERSION
# Before compression. Looking up one name decodes one page.
_PAGE_BYTES = 16 << 10
_OFFSET_BYTES = 8
_DAMAGE: tuple[Any, ...] = (isal_zlib.error, msgspec.DecodeError)

NamedValue = tuple[str, msgspec.Raw]
_Table = list[tuple[str, int, int]]
_PAGE = msgspec.msgpack.Decoder(dict[str, msgspec.Raw])
_TABLE = msgspec.msgpack.Decoder(_Table)


def write_pack(values: Iterable[NamedValue], write: Callable[[bytes], None]) -> int:
    """Returns the number of values. They must be sorted by name."""
    write(_MAGIC)
    table: _Table = []
    offset, count = len(_MAGIC), 0
    for page in _pages_of(values):
        data = _encode(page)
        write(data)
        table.append((next(iter(page)), offset, len(data)))
        offset, count = offset + len(data), count + len(page)
    write(_encode(table) + offset.to_bytes(_OFFSET_BYTES, "little"))
    return count


def find_in_pack(path: str, names: Sequence[str]) -> Iterator[NamedValue]:
    """The values that the pack has for these sorted names. What is damaged counts as absent."""
    with open(path, "rb", buffering=0) as file:
        table, start = _table(path, file), 0
        while start < len(names):
            following = bisect_right(table, names[start], key=itemgetter(0))
            stop = bisect_left(names, table[following][0], start) if following < len(table) else len(names)
            if following:
                page = _page(file, *table[following - 1][1:])
                yield from [(name, page[name]) for name in names[start:stop] if name in page]
            start = stop


def read_pack(path: str) -> Iterator[NamedValue]:
    """All the values that are not damaged, sorted by name."""
    with open(path, "rb", buffering=0) as file:
        for _, offset, size in _table(path, file):
            yield from _page(file, offset, size).items()


def _pages_of(values: Iterable[NamedValue]) -> Iterator[dict[str, msgspec.Raw]]:
    page, size = {}, 0
    for name, value in values:
        page[name] = value
        size += len(name) + len(value)
        if size >= _PAGE_BYTES:
            yield page
            page, size = {}, 0
    if page:
        yield page


def _page(file: BinaryIO, offset: int, size: int) -> dict[str, msgspec.Raw]:
    file.seek(offset)
    return _decode(file.read(size), _PAGE) or {}


def _table(path: str, file: BinaryIO) -> _Table:
    status = os.fstat(file.fileno())
    return _read_table(path, status.st_size, status.st_mtime_ns)


# With sharding="files", a reader looks up one file after another, and the table is as long as the pack is large.
@lru_cache(32)
def _read_table(path: str, size: int, modified: int) -> _Table:
    with open(path, "rb") as file:
        if size < len(_MAGIC) + _OFFSET_BYTES or file.read(len(_MAGIC)) != _MAGIC:
            return []
        end = file.seek(size - _OFFSET_BYTES)
        offset = file.seek(min(int.from_bytes(file.read(_OFFSET_BYTES), "little"), end))
        return _decode(file.read(end - offset), _TABLE) or []


def _encode(value: object) -> bytes:
    body = isal_zlib.compress(msgspec.msgpack.encode(value), 1)
    return _checksum(body) + body


def _decode(data: bytes, decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
    """None if the data is damaged."""
    try:
        return decoder.decode(isal_zlib.decompress(data[4:])) if data[:4] == _checksum(data[4:]) else None
    except _DAMAGE:
        return None


def _checksum(body: bytes) -> bytes:
    return isal_zlib.crc32(body).to_bytes(4, "little")
