"""Arrow's IPC formats, which Feather and Hugging Face's `datasets` write."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...base.errors import DataError
from ...base.sizes import format_bytes
from ...contract import Block, Rows, concat, note_columns
from ...finding import find_files
from ...storage.datafile import DataFile
from ...storage.stored import StoredFile
from ...storage.unpacked import Content
from .saved_dataset import without_leftovers
from .selection import fitted, type_name
from .table_source import TableSource, explained

if TYPE_CHECKING:
    from .buffers import BatchBuffers

_WHOLE_BATCH = 6 << 20
_JOINED_BLOCK = 1 << 20
_SMALL_BATCH = 64 << 10
# A block costs time for each column, so it grows with their number, up to so many. A part of a batch costs most.
_WIDEST = 32


class Arrow(TableSource):
    """Reads Arrow and Feather files, with pyarrow. A record is one row, as a dict of Python values.

    It reads the IPC file and stream formats, Feather version 2, and the folders that Hugging Face's `save_to_disk`
    writes. Give a saved `DatasetDict` as `splits_from`: as `train`, its top folder has the records of all splits.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        columns: The top-level columns to read, in this order. Every file must have them. None means all, but for the
            index that pandas stores as `__index_level_0__`.
        partitioning: Folders such as `lang=en/` that a folder or glob finds give a column for each key. With "hive", so
            do those that a glob or a file's path spells out.
        **options: The options that all file formats share. See `FileSource`.

    Example:
        >>> import pyarrow as pa, pyarrow.feather as feather
        >>> feather.write_feather(pa.table({"text": ["good", "bad"], "stars": [5, 1]}), "reviews.feather")
        >>> list(ShardedDataModule(Arrow("reviews.feather"), shuffle=False).loader("train"))
        [{'text': ['good', 'bad'], 'stars': tensor([5, 1])}]
    """

    suffixes = (".arrow", ".arrows", ".feather", ".ipc")
    scan_version = 3
    _blocks_vary = True
    _format_name, _pyarrow_module = "Arrow", "pyarrow.ipc"
    _joined_advice = (
        "Some batches are large and compressed, and so can only be read from their start. Pass unpack=True, or write "
        'the files with compression="uncompressed", or with batches of about 4 MB or less: '
        "write_feather(..., chunksize=<rows>)."
    )

    def scan(self, file: DataFile) -> Iterator[Block]:
        """A block is some neighbouring batches, or a part of one. Its `offset` is that of its first batch."""
        return self._scan(file)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        for batches in self._batches(file, blocks):
            yield _as_one([fitted(batch, file.fit) for batch in batches])

    def _unpacked_content(self, file: DataFile) -> Content | None:
        selection = self._selection(file)
        from .file import ArrowFile

        batches = ArrowFile(file.stored, selection, {}, self.max_record_bytes).batches()
        return self._copy_of(file, list(self._scan(file))) if any(batch.codec for batch, _ in batches) else None

    def _scan(self, file: DataFile) -> Iterator[Block]:
        selection = self._selection(file)
        from .file import ArrowFile

        arrow, target = ArrowFile(file.stored, selection, file.notes, self.max_record_bytes), self._block_bytes(file)
        types = arrow.types()
        note_columns(file, types, map(type_name, types.values()))
        width = 1 if self._unpack else min(max(arrow.width(), 1), _WIDEST)
        # So that the batches of 1,000 texts that `save_to_disk` writes are read whole, which is quicker.
        uncut = target * (2 if self._unpack else max(2 * width, 8))
        block, first, reached = Block(0, 0, 0), 0, 0
        for batch, size in arrow.batches():
            rows, offset = batch.rows, batch.offset
            if size - (64 << 10) > rows * self.max_record_bytes:
                raise self._too_large(file, f"the batch from row {first}")
            if offset != reached or block.size + size > target * max(width // 4, 1):
                yield block
                block = Block(0, offset, 0, first)
            whole, piece = (_WHOLE_BATCH, _JOINED_BLOCK) if batch.codec else (uncut, target * width)
            if size <= whole:
                block, reached = block._replace(records=block.records + rows, size=block.size + size), batch.end
            else:
                file.notes.setdefault("first_rows", {})[str(offset)] = first
                step, reached = -(-rows // -(-size // piece)), 0
                for row in range(0, rows, step):
                    count = min(step, rows - row)
                    yield Block(count, offset, size * count // rows, first + row, joined=bool(batch.codec and row))
            first += rows
        yield block

    def _batches(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[list[Any]]:
        selection = self._selection(file)
        from .file import ArrowFile
        from .sizes import OversizeError

        arrow = ArrowFile(file.stored, selection, file.notes, self.max_record_bytes)
        batch: BatchBuffers | None = None
        read_to, last = 0, max((block.line + block.records for block in blocks), default=0)
        for block in blocks:
            offset, first = block.offset, file.notes.get("first_rows", {}).get(str(block.offset), block.line)
            parts, row, end = [], block.line, block.line + block.records
            while row < end:
                with explained(file.stored, f"the batch from row {first}"):
                    if batch is None or batch.header.offset != offset:
                        batch = arrow.open_batch(offset, end - row)
                    stop = min(end, first + batch.header.rows)
                    try:
                        if row >= read_to:
                            # A call costs more than the bytes of a copy's small batch, so its blocks share one.
                            is_small = (
                                self._unpack and not batch.header.codec and batch.header.end - offset <= _SMALL_BATCH
                            )
                            read_to = min(last, first + batch.header.rows) if is_small else stop
                            rows, read_from = arrow.read(batch, row - first, read_to - first), row
                        parts.append(rows if len(rows) == stop - row else rows.slice(row - read_from, stop - row))
                    except OversizeError as error:
                        raise self._refusal(file, first + error.row, error.count) from None
                offset, first, row = batch.header.end, stop, stop
            yield parts

    def _after_listing(self, files: list[StoredFile]) -> list[StoredFile]:
        def find(path: str) -> list[StoredFile]:
            return find_files([path], (), self._storage_options, self._retry_for)

        return super()._after_listing(without_leftovers(files, self.paths, find))

    def _refusal(self, file: DataFile, row: int, count: int) -> DataError:
        if count == 1:
            return self._too_large(file, f"row {row}")
        return DataError(
            f"{file.name}, rows {row} to {row + count - 1}: these are read together, and need far more memory than "
            f"the other rows of their batch, and more than {format_bytes(self.max_record_bytes)}. Write the file with "
            "fewer rows in a batch, or raise the limit: Arrow(..., max_record_bytes=...)."
        )


def _as_one(batches: list[Any]) -> Rows:
    """A window is quickest if each of its blocks is one batch."""
    import pyarrow as pa

    from ...contract.arrow_rows import ArrowTable

    if len(batches) > 1 and batches[0].num_columns:
        # Their dictionaries may have too many values between them.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            batches = pa.Table.from_batches(batches).combine_chunks().to_batches()
    return concat(list(map(ArrowTable, batches)))
