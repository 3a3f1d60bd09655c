"""Reading a compressed file from any offset, through a seek table that is made on the first pass."""

import io
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple, cast

from ..index_cache import IndexCache
from ..stored import Readable, StoredFile
from .codecs import CODECS
from .input import CompressedInput, DecoderStart
from .seek_table import SeekTable, TableEncoder

# These two decide where blocks begin, and so the order that checkpoints refer to.
_SPACING = 512 << 10
_TABLE_FROM = 128 << 10

_LEAST_WANTED, _MOST_WANTED = 8 << 10, 256 << 10
# A decoder may need the rest of one of its own blocks before it gives the bytes that were asked for.
_SLACK = 64 << 10
_NEAR_THE_END = 256 << 10

_Chunks = Generator[bytes | memoryview, None, None]


class _Route(NamedTuple):
    """How to serve one read."""

    offset: int = 0
    place: DecoderStart = DecoderStart(0)
    stored_bytes: int | None = None
    """About how many will be needed from the place on."""
    preview_at: int = -1
    preview: bytes = b""


class CompressedFile:
    """It keeps no open file, and what it remembers only saves work, so it can be shared, forked and pickled."""

    def __init__(self, stored: StoredFile, codec: str, cache: IndexCache) -> None:
        self._stored, self._codec_name, self._cache = stored, codec, cache
        self._has_table = stored.size >= _TABLE_FROM
        # Set by a pass that has checked the whole file.
        self._points: list[int] | None = None
        self._cannot_save = False

    @contextmanager
    def open(self, offset: int, size: int | None) -> Iterator[BinaryIO]:
        route = self._route(offset, size) if self._has_table else _Route()
        # No point lies before _SPACING, so a read from there loses nothing by making the table as it goes.
        if route is None and offset >= _SPACING and not self._cannot_save:
            with self._cache.lock(self._cache.seek_tables, self._stored):
                route = self._route(offset, size)
                if route is None:
                    self._check_all()
                    route = self._route(offset, size)
        surveying = route is None and not self._cannot_save
        route = route or _Route()
        begin = route.place.bit // 8
        with self._stored.open(begin, route.stored_bytes) as raw:
            compressed = CompressedInput(raw, begin, route.stored_bytes)
            decoded = self._survey(compressed) if surveying else self._decode(compressed, route)
            with closing(decoded), closing(_from_offset(decoded, compressed, route, offset)) as chunks:
                reader = _DecodedStream(chunks, compressed)
                yield cast(BinaryIO, io.BufferedReader(reader))
                # A format may stop at an end mark of its own. Going on from here saves a second pass.
                if surveying and reader.given >= _SPACING and self._stored.size - compressed.position < _NEAR_THE_END:
                    _exhaust(decoded, compressed)

    def seek_points(self) -> list[int]:
        """Raises unless the whole file is sound."""
        if self._points is None and self._has_table:
            with suppress(OSError), self._table() as table:
                return table.offsets()
        if self._points is None:
            self._check_all()
        assert self._points is not None
        return self._points

    def _check_all(self) -> None:
        with self._stored.open() as raw:
            compressed = CompressedInput(raw, 0)
            _exhaust(self._survey(compressed) if self._has_table else self._decode(compressed, _Route()), compressed)

    def _decode(self, compressed: CompressedInput, route: _Route) -> _Chunks:
        for item in CODECS[self._codec_name].decode(compressed, route.place):
            if isinstance(item, bytes):
                yield item
        if not self._has_table:
            self._points = [0]

    def _survey(self, compressed: CompressedInput) -> _Chunks:
        """All the decompressed bytes. If they are read to the end, the table is saved."""
        codec, encoder = CODECS[self._codec_name], TableEncoder()
        points, place, preview, at = [0], DecoderStart(0), bytearray(), 0
        with closing(self._cache.seek_tables.draft(self._cache.key(self._stored))) as draft:

            def add_last_point() -> None:
                draft.write(encoder.add(points[-1], DecoderStart(place.bit, bytes(preview)) if preview else place))
                preview.clear()

            for item in codec.survey(compressed, place):
                if isinstance(item, bytes):
                    if len(points) > 1:
                        preview += item[: codec.preview - len(preview)]
                    at += len(item)
                    yield item
                elif at - points[-1] >= _SPACING:
                    add_last_point()
                    points.append(at)
                    place = item
            add_last_point()
            encoder.add(at, DecoderStart(8 * self._stored.size))
            draft.write(encoder.ending())
            self._stored.check()
            self._cannot_save = not draft.publish([self._stored.name])
        self._points = points

    @contextmanager
    def _table(self) -> Iterator[SeekTable]:
        """Raises `OSError` if there is none, or if a part that is read is damaged."""
        with closing(self._cache.seek_tables.open(self._cache.key(self._stored))) as entry:
            yield SeekTable(entry)

    def _route(self, offset: int, size: int | None) -> _Route | None:
        with suppress(OSError), self._table() as table:
            return _route_in(table, offset, size, has_previews=CODECS[self._codec_name].preview > 0)
        return None


def _route_in(table: SeekTable, offset: int, size: int | None, *, has_previews: bool) -> _Route:
    first, _ = table.around(offset)
    place = DecoderStart(first.bit, b"" if has_previews else table.payload(first))
    if size is None:
        return _Route(first.offset, place)
    end = offset + size
    last, following = table.around(end)
    preview = table.payload(last) if has_previews else b""
    if has_previews:
        end_bit = last.bit if end <= last.offset + len(preview) else following.bit
    else:
        share = (end - last.offset) / max(following.offset - last.offset, 1)
        end_bit = min(last.bit + int(share * (following.bit - last.bit)) + 8 * _SLACK, following.bit)
    # Decoders look a few bytes past the end of a block.
    return _Route(first.offset, place, (end_bit - first.bit) // 8 + 32, last.offset, preview)


def _from_offset(decoded: _Chunks, compressed: CompressedInput, route: _Route, offset: int) -> _Chunks:
    """Drops what lies before `offset`, and gives the route's preview before its bytes are decoded."""
    at = route.offset
    while True:
        if route.preview and at == route.preview_at and offset < at + len(route.preview):
            yield memoryview(route.preview)[max(offset - at, 0) :]
            offset = at + len(route.preview)
        if at < offset:
            compressed.wanted = min(max(offset - at, _LEAST_WANTED), _MOST_WANTED)
        if (chunk := next(decoded, None)) is None:
            return
        if at + len(chunk) > offset:
            yield memoryview(chunk)[max(offset - at, 0) :]
        at += len(chunk)


def _exhaust(decoded: _Chunks, compressed: CompressedInput) -> None:
    compressed.wanted = _MOST_WANTED
    for _ in decoded:
        pass


class _DecodedStream(Readable):
    def __init__(self, chunks: _Chunks, compressed: CompressedInput) -> None:
        self.given = 0
        self._chunks, self._compressed = chunks, compressed
        self._ready: bytes | memoryview = b""
        self._failure: BaseException | None = None

    def readinto(self, buffer: Any) -> int:
        # A generator that has raised looks as if it had ended, which would pass for the end of the file.
        if self._failure is not None:
            raise self._failure
        if not self._ready:
            self._compressed.wanted = min(max(len(buffer), _LEAST_WANTED), _MOST_WANTED)
            try:
                self._ready = next(filter(None, self._chunks), b"")
            except BaseException as error:
                self._failure = error
                raise
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        self.given += size
        return size
