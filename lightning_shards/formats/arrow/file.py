"""One Arrow file, in the IPC file or the IPC stream format: its schema, its batches and their rows. Needs pyarrow."""

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...base.errors import DataError
from ...base.sizes import format_bytes
from ...storage.stored import StoredFile
from .buffers import BatchBuffers
from .cache import RecentValues
from .layout import BufferLayout, Numbering, is_plain, unsupported_type
from .messages import SCHEMA, BatchHeader, FlatTable, batch_header, footer_offsets, read_envelope
from .ranges import FileRanges
from .selection import ColumnSelection
from .sizes import OversizeError
from .slices import Budget, DictionaryValues, Slicer
from .table_source import explained

_MAGIC = b"ARROW1"
_HEADER, _TAIL = 4 << 10, 64 << 10
# Between the headers of batches up to this size, to download the bytes is quicker than another request.
_READ_THROUGH = 1 << 20
_HELD = 8 << 20
_SAMPLED_ROWS, _SAMPLED_BYTES = 512, 4 << 20
# zstd, at best, makes 4 bytes of 128 KB.
_BEST_RATIO = 1 << 16


class _Schema(NamedTuple):
    names: list[str]
    layouts: list[BufferLayout]
    counts: Numbering
    checksum: int
    size: int
    first_batch: int
    """Where the messages after a stream's schema start. 0 in the file format."""
    plain: Any
    """pyarrow's schema, if pyarrow can read a batch by itself, and it takes as much memory as it has bytes."""


_schemas = RecentValues[_Schema](16 << 20, lambda schema: schema.size)
_dictionaries = RecentValues[DictionaryValues](64 << 20, lambda values: values.array.nbytes + values.sizes.nbytes)


class ArrowFile:
    """For one thread at a time. It holds no open file. Empty `notes` are filled in, by this and by `batches`."""

    def __init__(self, stored: StoredFile, selection: ColumnSelection, notes: dict[str, Any], limit: int) -> None:
        self._stored, self._selection, self._notes, self._limit = stored, selection, notes, limit
        self._ranges, self._offsets = FileRanges(stored), tuple[int, ...]()
        with explained(stored, "its schema"):
            if "checksum" in notes:
                self._schema = _schemas.get((stored.name, stored.size, stored.version), self._read_schema)
            else:
                self._schema = self._read_schema()
        if notes.setdefault("checksum", self._schema.checksum) != self._schema.checksum:
            raise stored.changed()
        layouts = dict(zip(self._schema.names, self._schema.layouts, strict=True))
        self._columns = {name: layouts[name] for name in selection.among(stored.name, self._schema.names)}
        self._last_dictionaries: dict[int, tuple[int, DictionaryValues]] = {}

    def types(self) -> dict[str, Any]:
        """Of the columns that are read."""
        return {name: column.extension or column.type for name, column in self._columns.items()}

    def width(self) -> int:
        """The number of arrays without children that are read."""
        return sum(not array.children for column in self._columns.values() for array in column.arrays())

    def batches(self) -> Iterator[tuple[BatchHeader, int]]:
        """Each batch that has rows, with about how many bytes its chosen columns take once read."""
        for name, column in self._columns.items():
            if (kind := unsupported_type(column)) is not None:
                raise DataError(
                    f"{self._stored.name}: column {name!r} holds the type {kind}, which is not supported. Write it "
                    "as a plain list, struct or value, or leave it out with columns=[...]."
                )
        arrays = [array for column in self._columns.values() for array in column.arrays()]
        may_share = any(array.form in ("dictionary", "views") for array in arrays)
        number, row, row_size = 0, 0, 0
        for header in self._headers():
            if header.dictionary is not None:
                self._note_dictionary(header)
            elif header.rows:
                with explained(self._stored, f"the batch from row {row}"):
                    buffers = self._checked(header)
                    size = self._stated_size(buffers, arrays)
                    # A header counts a repeated string once, so such columns are measured in a few batches.
                    if may_share and not number & (number - 1):
                        row_size = self._measured_row(buffers, size)
                yield header, max(size, row_size * header.rows)
                number, row = number + 1, row + header.rows

    def open_batch(self, offset: int, rows: int) -> BatchBuffers:
        """`rows` is how many are about to be read, from this batch and those that follow it."""
        header = self._header(offset, _HEADER)
        if rows > header.rows > 0 and not self._ranges.holds(header.end, header.end + 1):
            ahead = (header.end - offset) * rows // header.rows
            if ahead <= _READ_THROUGH:
                self._ranges.hold([(offset, offset + ahead + _HEADER)])
        return self._checked(header)

    def read(self, buffers: BatchBuffers, start: int, stop: int) -> Any:
        """Some rows, as a record batch in memory of its own. Raises `OversizeError`."""
        if stop - start == buffers.header.rows and (batch := self._read_whole(buffers.header)) is not None:
            return self._selection.completed(batch)
        budget = Budget(start, stop - start, self._limit)
        columns = self._slice(buffers, budget)
        if budget.total > budget.most:
            raise OversizeError(start, stop - start)
        return self._selection.batch(columns, stop - start)

    def _read_whole(self, header: BatchHeader) -> Any:
        """By pyarrow, which is quickest. None if that could read or hold more than is needed, or finds a fault."""
        size, schema = header.end - header.offset, self._schema
        if schema.plain is None or header.codec or size > self._limit or len(self._columns) < len(schema.names):
            return None
        data = self._ranges.read(header.offset, size)
        try:
            batch = pa.ipc.read_record_batch(pa.py_buffer(data), schema.plain)
            batch.validate(full=True)
        except (pa.ArrowException, OSError):
            # A bad string must fail only its own record.
            return None
        return batch

    def _slice(self, buffers: BatchBuffers, budget: Budget) -> dict[str, Any]:
        header, ranges = buffers.header, self._ranges
        is_at_hand = ranges.holds(header.body, header.end) or (not header.codec and ranges.map(header.body, header.end))
        if not is_at_hand and (header.codec or budget.rows == header.rows):
            spans = [span for column in self._columns.values() for span in buffers.spans(column)]
            if sum(end - start for start, end in spans) <= _HELD and not all(ranges.holds(*span) for span in spans):
                ranges.hold(spans)
        try:
            slicer = Slicer(buffers, budget, partial(self._dictionary, header.offset))
            return {name: slicer.column(layout) for name, layout in self._columns.items()}
        finally:
            ranges.unmap()

    def _read_schema(self) -> _Schema:
        name, ranges = self._stored.name, self._ranges
        ranges.hold([(0, _HEADER)])
        head = bytes(ranges.read(0, min(self._stored.size, 8)))
        if head.startswith(b"FEA1"):
            raise DataError(
                f"{name} is Feather version 1, which is not Arrow's format. Write it again as version 2: "
                "pyarrow.feather.write_feather(pyarrow.feather.read_table(path), new_path)."
            )
        if head.startswith(_MAGIC):
            data, first_batch = self._read_footer(), 0
            schema = pa.ipc.open_file(pa.BufferReader(head + data)).schema
            footer = FlatTable(data)
            table, self._offsets = footer.table(1), footer_offsets(footer)
        else:
            try:
                kind, header, _, first_batch = read_envelope(ranges.read, 0)
            except ValueError:
                kind, header = 0, None
            if kind != SCHEMA or header is None:
                raise DataError(
                    f"{name} does not start as an Arrow file or stream does: it is truncated, corrupt, or of another "
                    "format. Copy or download it again."
                )
            data, table = bytes(ranges.read(0, first_batch)), header
            schema = pa.ipc.read_schema(pa.py_buffer(data))
        if table.number(0, "<h"):
            raise DataError(f"{name} is big-endian, which is not supported. Read it with pyarrow, and write it again.")
        counts = Numbering()
        layouts = [counts.layout(kind, field) for kind, field in zip(schema.types, table.tables(1), strict=True)]
        plain = schema.remove_metadata() if all(map(is_plain, layouts)) else None
        return _Schema(schema.names, layouts, counts, zlib.crc32(data), 512 * counts.nodes, first_batch, plain)

    def _read_footer(self) -> bytes:
        """With its size and the magic that follow it."""
        size = self._stored.size
        self._ranges.hold([(max(size - _TAIL, 0), size)])
        tail = bytes(self._ranges.read(max(size - 10, 0), min(size, 10)))
        length = int.from_bytes(tail[:4], "little") + 10
        if not tail.endswith(_MAGIC) or length + 8 > size:
            raise DataError(
                f"{self._stored.name} does not end in an Arrow footer: it is truncated, or still being written. Copy "
                "or download it again."
            )
        return bytes(self._ranges.read(size - length, length))

    def _headers(self) -> Iterator[BatchHeader]:
        """Those of all dictionaries and batches."""
        listed, ahead = iter(self._offsets), _HEADER
        offset = self._schema.first_batch or next(listed, None)
        while offset is not None:
            if offset == self._stored.size:
                raise DataError(
                    f"{self._stored.name} does not end in the marker that ends an Arrow stream: it is truncated, or "
                    "its writer was not closed. Copy or download it again. If it is whole, read it with "
                    "pyarrow.ipc.open_stream, and write it again."
                )
            with explained(self._stored, f"the batch at byte {offset}"):
                self._look_ahead(offset, ahead)
                envelope = read_envelope(self._ranges.read, offset)
                if self._schema.first_batch and not envelope.kind:
                    break
                if envelope.end > self._stored.size:
                    raise ValueError("it is truncated")
                header = batch_header(envelope, offset)
            yield header
            size = header.end - offset
            is_short = size <= (_READ_THROUGH if self._stored.concurrency > 1 else _HEADER)
            ahead = min(64 * size, _HELD) if is_short else _HEADER
            offset = header.end if self._schema.first_batch else next(listed, None)
        if self._schema.first_batch and envelope.end < self._stored.size:
            raise DataError(
                f"{self._stored.name} has more data after the end of its Arrow stream, as when files are joined with "
                "cat. Keep each stream in a file of its own."
            )

    def _header(self, offset: int, ahead: int) -> BatchHeader:
        self._look_ahead(offset, ahead)
        return batch_header(read_envelope(self._ranges.read, offset), offset)

    def _look_ahead(self, offset: int, size: int) -> None:
        if not self._ranges.holds(offset, offset + 8):
            self._ranges.hold([(offset, offset + max(size, _HEADER + 64 * self._schema.counts.nodes))])

    def _checked(self, header: BatchHeader) -> BatchBuffers:
        counts = self._schema.counts
        expected = 2 * counts.nodes, 2 * (counts.buffers + sum(header.view_buffers)), counts.views
        if (len(header.nodes), len(header.buffers), len(header.view_buffers)) != expected:
            raise ValueError("it does not have the arrays that the schema has")
        if any(header.nodes[2 * column.node] != header.rows for column in self._columns.values()):
            raise ValueError("its columns do not have as many rows as it says")
        return BatchBuffers(self._ranges, header)

    def _stated_size(self, buffers: BatchBuffers, arrays: list[BufferLayout]) -> int:
        header = buffers.header
        size = sum(header.nodes[2 * array.node] * array.width for array in arrays)
        size += sum(buffers.size(number) for array in arrays for number in buffers.of_strings(array))
        if (size := max(size, header.rows)) > _BEST_RATIO * 8 * (header.end - header.offset):
            raise ValueError(f"it says that it holds {format_bytes(size)}, which its bytes cannot")
        return size

    def _measured_row(self, buffers: BatchBuffers, size: int) -> int:
        """The mean size of a batch's first rows."""
        rows = buffers.header.rows
        budget = Budget(0, max(min(rows, _SAMPLED_ROWS, _SAMPLED_BYTES * rows // size), 1), self._limit)
        # Reading names the row.
        with suppress(OversizeError):
            self._slice(buffers, budget)
        # Here a dictionary may lack the values that are still to be added to it.
        self._last_dictionaries.clear()
        return min(budget.total // budget.rows, self._limit)

    def _note_dictionary(self, header: BatchHeader) -> None:
        """For each id, the notes list its dictionaries, each as the offsets of the batches that add up to it."""
        known = self._notes.setdefault("dictionaries", {}).setdefault(str(header.dictionary), [])
        if not (header.is_delta and known):
            known.append([])
        known[-1].append(header.offset)

    def _dictionary(self, offset: int, layout: BufferLayout) -> DictionaryValues:
        """The one that holds for the batch at this offset."""
        assert layout.dictionary is not None
        number, values = layout.dictionary
        if not (known := self._notes.get("dictionaries", {}).get(str(number))):
            # A stream need not have it while the column is all nulls.
            return DictionaryValues(pa.nulls(0, layout.type.value_type), np.zeros(0, np.int64))
        # In the file format there is only one, and it may lie after its batches.
        offsets = known[max(bisect_right(known, offset, key=lambda offsets: offsets[0]) - 1, 0)]
        if self._last_dictionaries.get(number, (None,))[0] != offsets[0]:
            stored = self._stored
            key = stored.name, stored.size, stored.version, self._limit, offsets[0], len(offsets)
            found = _dictionaries.get(key, partial(self._read_dictionary, offsets, values))
            self._last_dictionaries[number] = offsets[0], found
        return self._last_dictionaries[number][1]

    def _read_dictionary(self, offsets: list[int], layout: BufferLayout) -> DictionaryValues:
        arrays, sizes, total = [], [], 0
        for offset in offsets:
            ranges = FileRanges(self._stored)
            ranges.hold([(offset, offset + _TAIL)])
            header = batch_header(read_envelope(ranges.read, offset), offset)
            try:
                budget = Budget(0, header.rows, self._limit)
                budget.hold(total)
                slicer = Slicer(BatchBuffers(ranges, header), budget, partial(self._dictionary, offset))
                arrays.append(slicer.values(layout))
            except IndexError:
                raise ValueError("a dictionary does not have the arrays that the schema has") from None
            except OversizeError:
                raise DataError(
                    f"{self._stored.name}: the dictionary at byte {offsets[0]} is read whole, and is larger than "
                    f"{format_bytes(self._limit)}. Write its column as plain values, or raise max_record_bytes=..."
                ) from None
            sizes.append(budget.sizes())
            total += budget.total
        return DictionaryValues(arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays), np.concatenate(sizes))
