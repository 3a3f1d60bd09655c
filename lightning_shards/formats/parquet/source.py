"""Parquet, through pyarrow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import DataError, OptionError, ShardsError
from ...sources.contract.files import FileSource, Paths
from ...sources.contract.index_key import IndexKey
from ...sources.contract.indexing import Block
from ...sources.contract.rows import concat
from ...sources.contract.source import Index
from ...storage.datafile import DataFile

if TYPE_CHECKING:
    from .file import ParquetFile

# A row group written as 4 MB takes a little more once read.
_WHOLE_GROUP = 6 << 20
_JOINED_BLOCK = 1 << 20
# A row group is decoded whole if it has at most a joined block's bytes for each column, up to so many columns.
_WIDEST = 48
_ADVICE = (
    "Some row groups are large, and a row group can only be read from its start. Write the files with "
    "row groups of about 4 MB or less: pyarrow.parquet.write_table(..., row_group_size=<rows>)."
)


class Parquet(FileSource):
    """A record is a dict of Python values, as pyarrow's `to_pylist()` gives them.

    Args:
        paths: A path, glob or folder, or a list of those.
        columns: The top-level columns to read, in this order. Every file must have them. None means all.
        **options: Those of `FileSource`.
    """

    suffixes = (".parquet", ".parq", ".pq")
    releases_gil = True
    _index_key = IndexKey("lightning_shards.sources.parquet", ("columns",))

    def __init__(self, paths: Paths, columns: Sequence[str] | None = None, **options: Any) -> None:
        super().__init__(paths, **options)
        if columns is not None and (
            isinstance(columns, str)
            or not isinstance(columns, Sequence)
            or not all(isinstance(name, str) for name in columns)
            or not 0 < len(columns) == len(set(columns))
        ):
            raise OptionError(f'columns={columns!r} must be a list of different names, such as ["text", "label"].')
        self.columns = None if columns is None else list(columns)

    def index(self, cache_dir: Path) -> Index:
        # With a cached index, nothing else would miss pyarrow before a worker does.
        _file_class()
        return replace(super().index(cache_dir), advice=_ADVICE)

    def scan(self, file: DataFile) -> Iterator[Block]:
        """A block's `offset` is the number of its row group, and its `line` that of its first row, from 0."""
        if file.codec:
            raise DataError(
                f"{file.name} is wrapped in {file.codec}, but Parquet is read from its end. Decompress the file: "
                "Parquet compresses its own columns."
            )
        parquet = _file_class()(file.stored, self.columns)
        file.notes["checksum"] = parquet.checksum
        starts, sizes = parquet.first_rows, parquet.sizes()
        for group, (stated, _) in enumerate(sizes):
            # Page headers and statistics count in the footer's figure, so only a clear excess is refused here.
            if stated - (64 << 10) > (starts[group + 1] - starts[group]) * self.max_record_bytes > 0:
                raise self._too_large(file, f"row group {group}, from row {starts[group]}")
        for group, ((_, fixed), strings) in enumerate(zip(sizes, parquet.string_sizes(), strict=True)):
            first, end = starts[group : group + 2]
            size = max(fixed + strings, end - first, 1)
            pieces = 1 if size <= _WHOLE_GROUP else -(-size // _JOINED_BLOCK)
            step = max(-(-(end - first) // pieces), 1)
            for row in range(first, end, step):
                rows = min(step, end - row)
                yield Block(rows, group, size * rows // (end - first), row, joined=row > first)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        parquet = _file_class()(file.stored, self.columns, file.notes["checksum"])
        from ..arrow.rows import ArrowTable
        from ..arrow.sizes import first_row_above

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
                yield concat(list(map(ArrowTable, batches)))

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        return f"row {block.line + row}"


def _file_class() -> "type[ParquetFile]":
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError as error:
        raise ShardsError(f"Parquet needs pyarrow ({error}). Install it with `pip install pyarrow`.") from error
    from .file import ParquetFile

    return ParquetFile


def _batches_of(parquet: "ParquetFile", group: int, blocks: list[Block]) -> Iterator[tuple[Block, list[Any]]]:
    """Each of these consecutive blocks of one row group, with the Arrow batches that make it up."""
    at, end = parquet.first_rows[group : group + 2]
    rows = blocks[0].records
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
