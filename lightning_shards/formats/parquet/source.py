"""Parquet, through pyarrow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ...base.errors import DataError
from ...contract import Block, concat, note_columns
from ...storage.datafile import DataFile
from ...storage.unpacked import Content
from ..arrow.selection import fitted, type_name
from ..arrow.source import Arrow
from ..arrow.table_source import TableSource, is_copy

if TYPE_CHECKING:
    from .file import ParquetFile

# A row group written as 4 MB takes a little more once read.
_WHOLE_GROUP = 6 << 20
_JOINED_BLOCK = 1 << 20
# A row group is decoded whole if it has at most a joined block's bytes for each column, up to so many columns.
_WIDEST = 48


class Parquet(TableSource):
    """Reads Parquet files, with pyarrow. A record is one row, as a dict of Python values.

    Without hooks, a float32 column is a float32 tensor. A few files with large row groups are shuffled from a copy in
    the cache: see `unpack` in `FileSource`. pandas stores no `RangeIndex`, so call `reset_index()` before you save one
    that you need.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        columns: The top-level columns to read, in this order. Every file must have them. None means all, but for the
            index that pandas stores as `__index_level_0__`.
        partitioning: Folders such as `lang=en/` that a folder or glob finds give a column for each key. With "hive", so
            do those that a glob or a file's path spells out.
        **options: The options that all file formats share. See `FileSource`.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> pq.write_table(pa.table({"text": ["good", "bad"], "stars": [5, 1]}), "reviews.parquet")
        >>> source = Parquet("reviews.parquet", columns=["stars"])
        >>> list(ShardedDataModule(source, shuffle=False).loader("train"))
        [{'stars': tensor([5, 1])}]
    """

    suffixes = (".parquet", ".parq", ".pq")
    releases_gil = True
    scan_version = 3
    _format_name, _pyarrow_module = "Parquet", "pyarrow.parquet"
    _joined_advice = (
        "Some row groups are large, and a row group can only be read from its start. Pass unpack=True, or write the "
        "files with row groups of about 4 MB or less: pyarrow.parquet.write_table(..., row_group_size=<rows>)."
    )

    def scan(self, file: DataFile) -> Iterator[Block]:
        """A block's `offset` is the number of its row group, and its `line` that of its first row, from 0."""
        return self._reader_of_copies().scan(file) if is_copy(file) else self._scan(file)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        if is_copy(file):
            yield from self._reader_of_copies().read_blocks(file, blocks)
            return
        for batches in self._batches(file, blocks):
            from ...contract.arrow_rows import ArrowTable

            yield concat([ArrowTable(fitted(batch, file.fit)) for batch in batches])

    def _reader_of_copies(self) -> Arrow:
        reader = Arrow(self.paths[0], max_record_bytes=self.max_record_bytes, unpack=True)
        reader._has_large_blocks = self._has_large_blocks  # noqa: SLF001 - both are table sources
        if not (self.partitioning or self.columns):
            reader._hive_partitions = self._hive_partitions  # noqa: SLF001 - both are table sources
        return reader

    def _unpacked_content(self, file: DataFile) -> Content | None:
        return self._copy_of(file, list(self._scan(file)))

    def _scan(self, file: DataFile) -> Iterator[Block]:
        selection = self._selection(file)
        from .file import ParquetFile

        parquet = ParquetFile(file.stored, selection, self.max_record_bytes)
        file.notes["checksum"] = parquet.checksum
        note_columns(file, parquet.names, map(type_name, parquet.types()))
        starts, sizes = parquet.first_rows, parquet.sizes()
        for group, (least, _) in enumerate(sizes):
            # Page headers and statistics count in the footer's figure, so only a clear excess is refused here.
            if least - (64 << 10) > (starts[group + 1] - starts[group]) * self.max_record_bytes > 0:
                raise self._too_large(file, f"row group {group}, from row {starts[group]}")
        with self._refusing_oversize(file):
            string_sizes = parquet.string_sizes()
        for group, ((_, fixed), strings) in enumerate(zip(sizes, string_sizes, strict=True)):
            first, end = starts[group : group + 2]
            size = max(fixed + strings, end - first, 1)
            pieces = 1 if size <= _WHOLE_GROUP else -(-size // _JOINED_BLOCK)
            step = max(-(-(end - first) // pieces), 1)
            for row in range(first, end, step):
                rows = min(step, end - row)
                yield Block(rows, group, size * rows // (end - first), row, joined=row > first)

    def _batches(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[list[Any]]:
        with self._refusing_oversize(file):
            yield from self._read_blocks(file, blocks)

    @contextmanager
    def _refusing_oversize(self, file: DataFile) -> Iterator[None]:
        self._need_pyarrow()
        from ..arrow.sizes import OversizeError

        try:
            yield
        except OversizeError as error:
            raise self._too_large(file, f"row {error.row}") from None

    def _read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[list[Any]]:
        selection = self._selection(file)
        from ..arrow.sizes import first_row_above
        from .file import ParquetFile

        parquet = ParquetFile(file.stored, selection, self.max_record_bytes, file.notes["checksum"])
        for group, members in groupby(blocks, key=lambda block: block.offset):
            for block, batches in _batches_of(parquet, group, list(members)):
                if sum(batch.num_rows for batch in batches) != block.records:
                    raise DataError(
                        f"{file.name}: row group {group} does not have as many rows as the footer says. The file "
                        "is corrupt: write or download it again."
                    )
                before = 0
                for batch in batches:
                    if (row := first_row_above(batch, self.max_record_bytes)) is not None:
                        raise self._too_large(file, self.locate_in(file, block, before + row))
                    before += batch.num_rows
                if selection.from_folders:
                    batches = list(map(selection.completed, batches))
                yield batches


def _batches_of(parquet: "ParquetFile", group: int, blocks: list[Block]) -> Iterator[tuple[Block, list[Any]]]:
    """Each of these consecutive blocks of one row group, with the Arrow batches that make it up."""
    at, end = parquet.first_rows[group : group + 2]
    rows = blocks[0].records
    if not parquet.width:
        from ..arrow.selection import without_columns

        yield from ((block, [without_columns(block.records)]) for block in blocks)
        return
    # A stream holds pages of every column, so a group of many short columns takes less memory whole. It is faster too.
    if rows == end - at or blocks[0].size * (end - at) // rows <= _JOINED_BLOCK * min(parquet.width, _WIDEST):
        stream = iter(parquet.read_whole(group))
    else:
        # The last block may be short, and skipping to it in batches of its size would be slow.
        is_last = blocks[0].line + rows == end
        stream = parquet.stream(group, max(rows, rows * _JOINED_BLOCK // blocks[0].size) if is_last else rows)
    batch = None
    for block in blocks:
        batches, row, stop = [], block.line, block.line + block.records
        while row < stop:
            if batch is not None and row < at + batch.num_rows:
                batches.append(batch.slice(row - at, stop - row))
                row += batches[-1].num_rows
                continue
            at += 0 if batch is None else batch.num_rows
            if (batch := next(stream, None)) is None:
                break
        yield block, batches
