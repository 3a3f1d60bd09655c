"""What `Parquet` and `Arrow` share: their options, their errors, their unpacked copies and their need of pyarrow."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ...base.checks import check_names
from ...base.errors import DataError, OptionError, ShardsError
from ...contract import Block, FileSource, Index, Paths, Written, as_listed
from ...finding import partitioned_roots
from ...storage.datafile import DataFile
from ...storage.stored import StoredFile
from ...storage.unpacked import Content, UnpackedFile
from .selection import ColumnSelection

if TYPE_CHECKING:
    from .hive import HivePartitions

# A batch of a block's size is read by pyarrow in one call, and a part of one by Python, a column at a time.
_BATCH_BYTES = 30 << 10
# A batch's header takes about a tenth of this.
_BYTES_PER_COLUMN = 512


class TableSource(FileSource):
    """A format of tables that pyarrow holds. A block's `line` is the number of its first row, from 0.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        columns: The top-level columns to read, in this order. Every file must have them. None means all.
        partitioning: "hive" makes a column of the values in folder names, such as `lang=en/`, in all of a
            glob's or a file's path. None does so only for the folders that a folder or glob has found.
        **options: Those of `FileSource`.
    """

    _notes_columns = _has_fixed_columns = True
    _format_name: ClassVar[str]
    _pyarrow_module: ClassVar[str]
    _joined_advice: ClassVar[str]

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None = None,
        *,
        partitioning: Literal["hive"] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(paths, **options)
        self.columns = check_names("columns", columns, '["text", "label"]')
        if partitioning not in (None, "hive"):
            raise OptionError(f'partitioning={partitioning!r} is unknown. Give "hive", or None.')
        self.partitioning = partitioning
        self._hive_partitions: HivePartitions | None = None

    def index(self, cache_dir: Path) -> Index:
        # With a cached index, nothing else would miss pyarrow before a worker does.
        self._need_pyarrow()
        index = replace(super().index(cache_dir), advice=self._joined_advice)
        if self._hive_partitions is None or not self.partitioning:
            return index
        values = self._hive_partitions.describe([file.name for file in index.details.files])
        digest = hashlib.blake2b(values.encode(), digest_size=8).hexdigest()
        return replace(index, fingerprint={**index.fingerprint, "partitions": digest})

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        return f"row {block.line + row}"

    def _first_record(self, file: DataFile, block: Block) -> object:
        """Its numbers, text and bytes, in all of the file's own columns."""
        import pyarrow as pa

        plain = copy.copy(self)
        plain.columns, plain._hive_partitions, plain._unpack = None, None, False  # noqa: SLF001 - a copy of self
        if self.columns is not None or is_copy(file):
            file = DataFile(as_listed(file.stored), None, file.cache)
            block = next(block for block in plain._scan(file) if block.records)  # noqa: SLF001
        batch = next(batch for batch in next(plain._batches(file, [block])) if batch.num_rows)  # noqa: SLF001
        values = []
        for column in batch.slice(0, 1).columns:
            with suppress(pa.ArrowException, ValueError, OverflowError):
                values.append(column[0].as_py())
        return values

    def _scan(self, file: DataFile) -> Iterator[Block]:
        """As `scan`, of a file that is no unpacked copy."""
        raise NotImplementedError

    def _chosen_part(self) -> object:
        return self.columns

    def _after_listing(self, files: list[StoredFile]) -> list[StoredFile]:
        self._hive_partitions = None
        roots = partitioned_roots(files)
        if self.partitioning or roots:
            self._need_pyarrow()
            from .hive import HivePartitions

            # A key's type depends on all files, and with sharding="files" no index has them all.
            paths = self.paths if self.partitioning else roots
            self._hive_partitions = HivePartitions(paths, [file.name for file in files], not self.partitioning)
        return files

    def _from_folders(self, name: str, of_copy: bool) -> dict[str, Any]:
        """Values that no option asks for are added after a copy is read. Checkpoints depend on a copy's size."""
        is_asked_for = self.partitioning or self.columns
        if self._hive_partitions is None or (of_copy and is_asked_for):
            return {}
        return self._hive_partitions.values(name)

    def _batches(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[list[Any]]:
        """Those of pyarrow that make up each of these consecutive blocks."""
        raise NotImplementedError

    def _copy_of(self, file: DataFile, blocks: list[Block]) -> Content | None:
        """It has the columns that were asked for, with those from folder names."""
        blocks = [block for block in blocks if block.records]
        plain = copy.copy(self)
        if not (self.partitioning or self.columns):
            plain._hive_partitions = None  # noqa: SLF001 - a copy of this source
        size = max(self._block_bytes_for(sum(block.size for block in blocks)) * 15 // 16, _BATCH_BYTES)
        return _as_stream(plain._batches(file, blocks), size) if blocks else None  # noqa: SLF001

    def _unpacked_by(self, file: StoredFile) -> str:
        values = self._from_folders(file.name, of_copy=False) if self.partitioning or self.columns else None
        return repr([self.columns, values or None]) + " in large batches" * self._has_large_blocks

    def _selection(self, file: DataFile) -> ColumnSelection:
        """Raises if the file cannot be read at all."""
        self._need_pyarrow()
        if is_copy(file):
            return ColumnSelection(None, self._from_folders(file.name, of_copy=True))
        if file.codec:
            raise DataError(
                f"{file.name} is wrapped in {file.codec}, but {self._format_name} is not read front to back. "
                f"Decompress the file: {self._format_name} compresses its own columns."
            )
        return ColumnSelection(self.columns, self._from_folders(file.name, of_copy=False))

    def _need_pyarrow(self) -> None:
        try:
            import_module(self._pyarrow_module)
        except ImportError as error:
            raise ShardsError(
                f"{self._format_name} needs pyarrow ({error}). Install it with `pip install pyarrow`."
            ) from error


def is_copy(file: DataFile) -> bool:
    return isinstance(file.stored, UnpackedFile)


@contextmanager
def explained(stored: StoredFile, place: str) -> Iterator[None]:
    """Turns pyarrow's errors into ones that name the file."""
    import pyarrow as pa

    try:
        yield
    except MemoryError as error:
        raise DataError(
            f"{stored.name}: {place} needs more memory than this process can get. It may hold a huge record, or "
            "values that repeat a long string. Leave such a column out with columns=[...], or allow more memory."
        ) from error
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(
            f"{stored.name}: {place} cannot be read ({str(error).strip()}). If the file is corrupt, copy or download "
            "it again."
        ) from error


def _as_stream(blocks: Iterable[list[Any]], batch_bytes: int) -> Content:
    """An Arrow stream with no compression, of the batches that make up each block. There must be some."""
    import pyarrow as pa

    batches, written = chain.from_iterable(blocks), Written()
    first = next(batches)
    with pa.ipc.new_stream(written, first.schema) as writer:
        for batch in chain([first], batches):
            size = max(batch_bytes, _BYTES_PER_COLUMN * batch.num_columns)
            rows = max(batch.num_rows * size // max(batch.nbytes, 1), 1)
            for start in range(0, batch.num_rows, rows):
                writer.write_batch(batch.slice(start, rows))
            yield written.take()
    yield written.take()
