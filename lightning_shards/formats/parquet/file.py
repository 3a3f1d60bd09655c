"""One Parquet file: its footer, the memory that its row groups need, and their rows. Needs pyarrow."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...base.errors import DataError
from ...storage.stored import Seekable, StoredFile
from ..arrow.cache import RecentValues
from ..arrow.ranges import fetch, merged
from ..arrow.selection import ColumnSelection
from ..arrow.sizes import string_bytes
from ..arrow.table_source import explained
from .repeats import RepeatCheck, may_exceed, rows_in_a_step

_MAGIC = b"PAR1"
_TAIL = 64 << 10
_MAX_DEPTH, _MOST_HELD = 100, 8 << 20
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 4}
_NARROW = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}
_SHARING_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}
_SAMPLED_GROUPS, _SAMPLED_ROWS, _SAMPLED_BYTES = 4, 512, 4 << 20


class _Footer(NamedTuple):
    metadata: Any
    checksum: int
    size: int
    first_rows: list[int]


_footers = RecentValues[_Footer](16 << 20, lambda footer: footer.size)


class ParquetFile:
    """For one thread at a time. It holds no open file. With the footer's `checksum`, the footer is parsed once.

    What reads rows may raise `OversizeError`, for one above `limit`.
    """

    def __init__(self, stored: StoredFile, selection: ColumnSelection, limit: int, checksum: int | None = None) -> None:
        self._stored, self._limit = stored, limit
        self._bytes = _Bytes(stored)
        with explained(self._stored, "its footer"):
            footer = _read_footer(stored) if checksum is None else _cached_footer(stored, checksum)
            self._metadata, self.checksum, _, self.first_rows = footer
            self._reader = self._open(0)
            self._leaves = self._select(selection)
        self.width = len(self._leaves)
        """The number of Parquet columns that are read."""

    def types(self) -> list[Any]:
        """One for each of `names`."""
        schema = self._reader.schema_arrow
        return [schema.field(name).type for name in self.names]

    def sizes(self) -> list[tuple[int, int]]:
        """For each row group, by the footer: the bytes that its records take at least, and those of its values.

        In the second figure, a string counts only as its offset, and a number as wide as it is stored.
        """
        with explained(self._stored, "its footer"):
            columns = list(map(self._metadata.schema.column, self._leaves))
            widths = [_WIDTHS.get(column.physical_type, column.length) for column in columns]
            # A few bytes can stand for a list of a billion equal values.
            listed = [
                (place, _NARROW.get(column.converted_type, widths[place]))
                for place, column in enumerate(columns)
                if column.max_repetition_level
            ]
            sizes = []
            for group in range(self._metadata.num_row_groups):
                chunks = self._chunks(group)
                for chunk in chunks:
                    if chunk.file_path or (chunk.num_values and _span(chunk)[1] > self._stored.size):
                        raise ValueError(f"row group {group} lies outside the file")
                fixed = sum(chunk.num_values * width for chunk, width in zip(chunks, widths, strict=True))
                stated = sum(chunk.total_uncompressed_size for chunk in chunks)
                sizes.append((max(stated, sum(chunks[place].num_values * width for place, width in listed)), fixed))
            return sizes

    def string_sizes(self) -> list[int]:
        """For each row group, about how many bytes its strings take once read.

        The footer counts a repeated string once, so columns that may repeat are measured in a few row groups.
        """
        groups = range(self._metadata.num_row_groups)
        filled = [group for group in groups if self.first_rows[group + 1] > self.first_rows[group]]
        steps = _SAMPLED_GROUPS - 1
        sampled = sorted({filled[(len(filled) - 1) * step // steps] for step in range(steps + 1)}) if filled else []
        measured, rows = dict.fromkeys(self._leaves, 0), 0
        for group in sampled:
            rows += self._measure(group, measured)
        sizes = []
        for group in groups:
            count, size = self.first_rows[group + 1] - self.first_rows[group], 0
            for leaf, chunk in zip(self._leaves, self._chunks(group), strict=True):
                if chunk.physical_type == "BYTE_ARRAY":
                    stated = chunk.total_uncompressed_size
                    guess = min(measured[leaf] * count // max(rows, 1), stated * chunk.num_values)
                    size += max(stated, guess) if _may_repeat(chunk) else stated
            sizes.append(size)
        return sizes

    def read_whole(self, group: int) -> list[Any]:
        """The batches of a small row group, fetched with few requests."""
        spans = merged(map(_span, self._chunks(group)))
        # pyarrow reads a disk a column at a time, which spares the memory, and with no call to Python for each.
        is_direct = type(self._stored) is StoredFile and sum(end - start for start, end in spans) > _MOST_HELD
        with explained(self._stored, f"row group {group}"), self._bytes.holding([] if is_direct else spans):
            for repeats in self._repeat_checks(group, self._leaves):
                repeats.check(self.first_rows[group + 1] - self.first_rows[group])
            with pa.OSFile(os.fsencode(self._stored.name)) if is_direct else nullcontext() as file:
                reader = self._open(0, file=file) if is_direct else self._reader
                return reader.read_row_group(group, self._leaves, use_threads=False).to_batches()

    def stream(self, group: int, rows: int, leaves: list[int] | None = None) -> Iterator[Any]:
        """A row group in batches of at most `rows`, holding about a page of each column at a time."""
        leaves = leaves or self._leaves
        with explained(self._stored, f"row group {group}"):
            reader = self._open(min(max((8 << 20) // len(leaves), 16 << 10), 1 << 20))
            batches = reader.iter_batches(rows, [group], leaves, use_threads=False)
            checks = list(self._repeat_checks(group, leaves))
            done = 0
            while True:
                for repeats in checks:
                    repeats.check(done + rows)
                if (batch := next(batches, None)) is None:
                    return
                done += batch.num_rows
                yield batch

    def _repeat_checks(self, group: int, leaves: list[int]) -> Iterator[RepeatCheck]:
        schema, chunks = self._metadata.schema, self._metadata.row_group(group)
        first, end = self.first_rows[group : group + 2]
        for leaf in leaves:
            if schema.column(leaf).max_repetition_level and may_exceed(chunk := chunks.column(leaf), self._limit):
                reader = self._open(1 << 20, as_dictionary=leaf)
                batches = reader.iter_batches(rows_in_a_step(chunk, end - first), [group], [leaf], use_threads=False)
                yield RepeatCheck(batches, first, chunk.num_values, self._limit)

    def _measure(self, group: int, totals: dict[int, int]) -> int:
        """Adds the string bytes of a row group's first rows to each leaf's total. Returns how many rows."""
        paths = self._reader.column_paths
        chunks = zip(self._leaves, self._chunks(group), strict=True)
        names = {paths[leaf][0] for leaf, chunk in chunks if _may_repeat(chunk)}
        leaves = [leaf for leaf in self._leaves if paths[leaf][0] in names]
        rows = size = 0
        for batch in self.stream(group, 16, leaves) if leaves else ():
            for leaf, length in zip(leaves, string_bytes(batch), strict=True):
                totals[leaf] += length
                size += length
            rows += batch.num_rows
            if rows >= _SAMPLED_ROWS or size >= _SAMPLED_BYTES:
                break
        return rows

    def _open(self, buffer_size: int, as_dictionary: int | None = None, file: Any = None) -> Any:
        reader = pq.ParquetReader()
        # Buffering ahead, like use_threads, would start one of Arrow's thread pools.
        options = {"buffer_size": buffer_size, "pre_buffer": False, "page_checksum_verification": True}
        types = _reader_defaults() if as_dictionary is None else {"read_dictionary": [as_dictionary]}
        reader.open(file or self._bytes, metadata=self._metadata, **options, **types)
        return reader

    def _select(self, selection: ColumnSelection) -> list[int]:
        """The numbers of the Parquet columns that make up these fields. A nested field has several."""
        leaves: dict[str, list[int]] = {}
        for leaf, path in enumerate(self._reader.column_paths):
            if len(path) > _MAX_DEPTH:
                raise DataError(f"{self._stored.name}: column {path[0]!r} is nested too deeply. Write it flatter.")
            leaves.setdefault(path[0], []).append(leaf)
        self.names = selection.among(self._stored.name, self._reader.schema_arrow.names)
        return [leaf for name in self.names for leaf in leaves[name]]

    def _chunks(self, group: int) -> list[Any]:
        return list(map(self._metadata.row_group(group).column, self._leaves))


class _Bytes(Seekable):
    """The file for pyarrow, which reads whole column chunks or pages: each read is a request of its exact size."""

    def __init__(self, stored: StoredFile) -> None:
        super().__init__(stored.size)
        self._stored = stored
        self._held: list[tuple[int, memoryview]] = []

    @contextmanager
    def holding(self, spans: list[list[int]]) -> Iterator[None]:
        self._held = [(start, memoryview(fetch(self._stored, start, end - start))) for start, end in spans]
        try:
            yield
        finally:
            self._held = []

    def read(self, size: int = -1) -> Any:
        at, left = self._at, max(self._stored.size - self._at, 0)
        size = left if size < 0 else min(size, left)
        self._at += size
        for start, data in self._held:
            if start <= at and at + size <= start + len(data):
                return data[at - start : at - start + size]
        return fetch(self._stored, at, size)


def _reader_defaults() -> dict[str, bool]:
    """`pq.read_table` gives UUID and JSON columns their own types from pyarrow 21 on, but the bare reader does not."""
    return {"arrow_extensions_enabled": True} if int(pa.__version__.split(".")[0]) >= 21 else {}


def _span(chunk: Any) -> tuple[int, int]:
    # Some writers put 0 for a dictionary page that is not there.
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _may_repeat(chunk: Any) -> bool:
    return chunk.physical_type == "BYTE_ARRAY" and not _SHARING_ENCODINGS.isdisjoint(chunk.encodings)


def _read_footer(stored: StoredFile) -> _Footer:
    tail = fetch(stored, max(stored.size - _TAIL, 0), min(stored.size, _TAIL))
    if tail.endswith(b"PARE"):
        raise DataError(f"{stored.name} is encrypted Parquet, which is not supported. Write a decrypted copy.")
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size + len(_MAGIC) > stored.size:
        raise DataError(
            f"{stored.name} does not end in a Parquet footer: it is truncated, still being written, or of another "
            "format. Copy or download it again."
        )
    data = tail[-size:] if size <= len(tail) else fetch(stored, stored.size - size, size)
    metadata = pq.read_metadata(pa.BufferReader(_MAGIC + data))
    # The footer's own total is wrong in some writers' files.
    counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    if min(counts, default=0) < 0:
        raise ValueError("a row group has a negative number of rows")
    return _Footer(metadata, zlib.crc32(data), size, list(accumulate(counts, initial=0)))


def _cached_footer(stored: StoredFile, checksum: int) -> _Footer:
    def read() -> _Footer:
        if (footer := _read_footer(stored)).checksum != checksum:
            raise stored.changed()
        return footer

    return _footers.get((stored.name, stored.size, stored.version, checksum), read)
