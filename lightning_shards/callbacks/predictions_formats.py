"""The files that predictions are written to. A change to what they hold needs a new `_VERSION`.

CSV and JSONL have no version mark, so that every line is a row. A later version would add a field.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol

import msgspec

from ..base.errors import OptionError, ShardsError
from ..base.sizes import gathered
from .predictions_csv import CsvLines
from .predictions_rows import RECORD_ID, Column, records_of

_VERSION = 1
_VERSION_KEY = "lightning_shards.predictions.version"
_GROUP_BYTES = 16 << 20
_PIECE_BYTES = 256 << 10


class Format(Protocol):
    schema: Any
    """What the writing rank must know of this rank's rows before it writes the first."""

    def encode(self, columns: Mapping[str, Column], ids: list[int]) -> list[bytes]:
        """A batch's rows. What the file cannot hold is refused here, not after the last batch."""

    def write(self, rows: Iterable[bytes], schemas: list[Any], file: BinaryIO) -> None: ...

    def dump_schema(self) -> bytes: ...

    def load_schema(self, kept: bytes) -> None:
        """Takes in that of an earlier run's rows."""


class _JsonLines:
    schema: Any = None

    def encode(self, columns: Mapping[str, Column], ids: list[int]) -> list[bytes]:
        try:
            lines = [json.dumps(record, ensure_ascii=False, separators=(",", ":")) for record in records_of(columns)]
        except TypeError as error:
            raise OptionError(f"predict_step's result does not fit JSON: {error}. Write a .parquet file.") from error
        # A lone surrogate has no UTF-8, and its backslash form is JSON's too.
        return [f"{line}\n".encode(errors="backslashreplace") for line in lines]

    def write(self, rows: Iterable[bytes], schemas: list[Any], file: BinaryIO) -> None:
        file.writelines(rows)

    def dump_schema(self) -> bytes:
        return b""

    def load_schema(self, kept: bytes) -> None:
        pass


class _Parquet:
    def __init__(self, has_ids: bool) -> None:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise ShardsError(
                f"Parquet needs pyarrow ({error}). Run `pip install pyarrow`, or write .jsonl."
            ) from error
        self._arrow = pyarrow
        self.schema: Any = pyarrow.schema([(RECORD_ID, pyarrow.int64())] * has_ids)

    def encode(self, columns: Mapping[str, Column], ids: list[int]) -> list[bytes]:
        try:
            with self._typing():
                schema = self._arrow.schema([(name, self._type_of(column)) for name, column in columns.items()])
                self.schema = self._unified([schema, self.schema])
                return list(map(msgspec.msgpack.encode, records_of(columns)))
        except (UnicodeEncodeError, OptionError):
            _refuse_surrogates(columns, ids)
            raise

    def write(self, rows: Iterable[bytes], schemas: list[Any], file: BinaryIO) -> None:
        arrow = self._arrow
        with self._typing():
            schema = self._unified(schemas).with_metadata({_VERSION_KEY: str(_VERSION)})
            # As Python objects, rows take several times the room, so few are in that form at a time.
            pieces = (
                arrow.RecordBatch.from_pylist(list(map(msgspec.msgpack.decode, piece)), schema)
                for piece in gathered(rows, len, _PIECE_BYTES)
            )
            with arrow.parquet.ParquetWriter(file, schema) as writer:
                for group in gathered(pieces, lambda piece: piece.nbytes, _GROUP_BYTES):
                    writer.write_table(arrow.Table.from_batches(group))

    def dump_schema(self) -> bytes:
        return self.schema.serialize().to_pybytes()

    def load_schema(self, kept: bytes) -> None:
        with self._typing():
            self.schema = self._unified([self._arrow.ipc.read_schema(self._arrow.py_buffer(kept)), self.schema])

    def _type_of(self, column: Column) -> Any:
        if isinstance(column, list):
            return self._arrow.array(column).type
        found = self._arrow.from_numpy_dtype(column.dtype)
        for _ in column.shape[1:]:
            found = self._arrow.list_(found)
        return found

    def _unified(self, schemas: list[Any]) -> Any:
        """One batch may have only None, empty lists or whole numbers where another has more."""
        return self._arrow.unify_schemas(schemas, promote_options="permissive")

    @contextmanager
    def _typing(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OverflowError) as error:
            raise OptionError(
                f"predict_step's results do not fit Parquet: {error}. Keep to one type for each key, or write .jsonl."
            ) from error


def _refuse_surrogates(columns: Mapping[str, Column], ids: list[int]) -> None:
    for record_id, record in zip(ids, records_of(columns), strict=True):
        for name, value in record.items():
            try:
                json.dumps([name, value], ensure_ascii=False, default=repr).encode()
            except UnicodeEncodeError as error:
                where = f"record {record_id}, column {name!r}"
                raise OptionError(
                    f"predict_step's result for {where}, holds the lone surrogate {error.object[error.start]!r}. "
                    "Parquet's strings are UTF-8, which has none. Replace it in predict_step, with "
                    'text.encode(errors="replace").decode(), or write .jsonl, which keeps it.'
                ) from None


FORMATS: dict[str, Callable[[bool], Format]] = {
    ".csv": CsvLines,
    ".jsonl": lambda _: _JsonLines(),
    ".parquet": _Parquet,
}
"""Each is told whether the rows have ids, for a file without rows."""
