"""Sorts any number of rows in bounded memory."""

import heapq
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from ..base.errors import ShardsError
from ..base.sizes import gathered

# The number of the predict set, the record's id, and the encoded row.
Row = tuple[int, int, bytes]

_RUN_BYTES = 16 << 20
_CHUNK_BYTES = 128 << 10
_RUNS_AT_ONCE = 64
_ROW_OVERHEAD = 128
_HEAD = 8

rows_of = msgspec.msgpack.Decoder(list[Row]).decode


def chunks_of(rows: Iterable[Row]) -> Iterator[bytes]:
    return map(msgspec.msgpack.encode, gathered(rows, _size, _CHUNK_BYTES))


def _size(row: Row) -> int:
    return len(row[2]) + _ROW_OVERHEAD


class Spill:
    """Sorted runs in a file without a name, which goes with the process however that ends."""

    def __init__(self, folder: Path) -> None:
        # The output's disk comes first, since the temporary folder is often small, or in memory.
        self._folder = folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(dir=self._folder, prefix=".", buffering=0)  # noqa: SIM115
        self._runs: list[tuple[int, int]] = []
        self._held: list[Row] = []
        self._held_bytes = self._end = 0

    def add(self, row: Row) -> None:
        self._held.append(row)
        self._held_bytes += _size(row)
        if self._held_bytes >= _RUN_BYTES:
            self._store(sorted(self._held))
            self._held, self._held_bytes = [], 0

    def sorted(self) -> Iterator[Row]:
        while len(self._runs) > _RUNS_AT_ONCE:
            first, self._runs = self._runs[:_RUNS_AT_ONCE], self._runs[_RUNS_AT_ONCE:]
            self._store(heapq.merge(*map(self._read, first)))
        return heapq.merge(sorted(self._held), *map(self._read, self._runs))

    def close(self) -> None:
        self._file.close()

    def _store(self, rows: Iterable[Row]) -> None:
        start = self._end
        try:
            for chunk in chunks_of(rows):
                left = memoryview(len(chunk).to_bytes(_HEAD, "little") + chunk)
                self._file.seek(self._end)
                self._end += len(left)
                while left:
                    left = left[self._file.write(left) :]
        except OSError as error:
            raise ShardsError(f"Predictions cannot be kept in {self._folder}: {error}. Make room there.") from error
        self._runs.append((start, self._end))

    def _read(self, run: tuple[int, int]) -> Iterator[Row]:
        offset, end = run
        while offset < end:
            self._file.seek(offset)
            size = int.from_bytes(self._file.read(_HEAD), "little")
            offset += _HEAD + size
            yield from rows_of(self._file.read(size))
