"""The folder in which a prediction keeps its finished rows. A change to what it holds needs a new `_VERSION`.

A file is a series of frames: a length in 8 bytes, a CRC-32 in 4, and the content. The first frame is a header in JSON.
Each rank of each run appends to a `.rows` file of its own, one `KeptBatch` in MessagePack for each batch.
The file `finished` has only a header, which also describes the output.
"""

import errno
import json
import os
import struct
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from ..base.errors import ResumeError, ShardsError
from ..sources.glimpses import what_differs

_VERSION = 1
_FRAME = struct.Struct("<QI")
# A batch outlives its process at once, and a crash of the machine after so many seconds.
_SYNC_EVERY = 5.0
_END_BYTES = 1 << 20


class KeptBatch(NamedTuple):
    set_number: int
    ids: list[int]
    rows: list[bytes]
    left_out: list[int]
    """The ids of records that were read since the last batch, and give no row."""
    schema: bytes
    """The columns so far, in the format's own form. Empty if they have not changed."""


class Kept:
    def __init__(self, output: Path, header: dict[str, Any]) -> None:
        """The `header` has this run's `facts`, `glimpses` and `seed`."""
        self.folder, self.header = output.with_name(f".{output.name}.kept"), {"version": _VERSION, **header}
        self.seeds: set[int] = set()
        """Of the runs whose rows were read."""
        self._output, self._name, self._open = output, f"{uuid.uuid4().hex}.rows", ExitStack()
        self._file: BinaryIO | None = None
        self._synced = time.monotonic()

    def enter(self, is_writer: bool) -> tuple[bool, list[str]]:
        """Whether the output is finished, which only its writer can tell, and the files of rows that this rank sees."""
        with self._on_disk():
            self.folder.mkdir(parents=True, exist_ok=True)
            return is_writer and self._take_over(), [path.name for path in self.folder.glob("*.rows")]

    def batches(self, name: str) -> Iterator[KeptBatch]:
        with self._on_disk():
            for number, frame in enumerate(_frames(self.folder / name)):
                if number:
                    yield msgspec.msgpack.decode(frame, type=KeptBatch)
                else:
                    self._check(json.loads(frame))

    def add(self, batch: KeptBatch) -> None:
        with self._on_disk():
            if self._file is None:
                self._file = self._open.enter_context((self.folder / self._name).open("xb"))
                self._file.write(_framed(json.dumps(self.header).encode()))
            self._file.write(_framed(msgspec.msgpack.encode(batch)))
            self._file.flush()
            if time.monotonic() - self._synced >= _SYNC_EVERY:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def mark_finished(self) -> None:
        with self._on_disk(), (self.folder / "finished").open("wb") as file:
            file.write(_framed(json.dumps({**self.header, "output": _outline(self._output)}).encode()))
            file.flush()
            os.fsync(file.fileno())
        # The output's new name must be on the disk before the rows go. Some systems cannot sync a folder.
        with suppress(OSError):
            self._open.callback(os.close, folder := os.open(self._output.parent, os.O_RDONLY))
            os.fsync(folder)

    def remove(self, names: list[str]) -> None:
        """These files, and this rank's own."""
        for name in *names, self._name:
            with suppress(OSError):
                (self.folder / name).unlink()

    def close(self) -> None:
        with suppress(OSError):
            self._open.close()

    def _take_over(self) -> bool:
        try:
            import fcntl

            # Unlike flock, it is not inherited by workers, which may outlive a killed rank.
            fcntl.lockf(self._open.enter_context((self.folder / "lock").open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (ImportError, OSError) as error:
            # Where there are no locks, two jobs only do the same work twice.
            if getattr(error, "errno", None) == errno.EAGAIN:
                raise ShardsError(f"Another job is writing {self._output}. End it, or choose another path.") from None
        for partial in self.folder.glob(".*.partial"):
            partial.unlink(missing_ok=True)
        for header in map(json.loads, _frames(self.folder / "finished")):
            if self._output.exists() and (header["version"] != _VERSION or header["output"] == _outline(self._output)):
                self._check(header)
                return True
        return False

    def _check(self, saved: dict[str, Any]) -> None:
        if saved["version"] != _VERSION:
            causes = [f"a later release of lightning_shards (version {saved['version']} of the folder)"]
        else:
            causes = [cause for cause, fact in self.header["facts"].items() if saved["facts"].get(cause) != fact]
            causes = causes or ["other data"] * any(map(what_differs, saved["glimpses"], self.header["glimpses"]))
        if causes:
            raise ResumeError(
                f"The predictions for {self._output} were begun with {' and '.join(causes)}. Go back to what that run "
                f"had, or choose another path. To predict everything again, delete {self.folder} on every node."
            )
        self.seeds.add(saved["seed"])

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardsError(
                f"Predictions cannot be kept in {self.folder}: {error}. Make room there, or let every node write "
                "there, and run again. The rows that were kept are not lost."
            ) from error


def _framed(content: bytes) -> bytes:
    return _FRAME.pack(len(content), zlib.crc32(content)) + content


def _frames(path: Path) -> Iterator[bytes]:
    """Up to the first that is torn or damaged. The records in the others are predicted again."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        most = os.fstat(file.fileno()).st_size
        while len(head := file.read(_FRAME.size)) == _FRAME.size:
            size, checksum = _FRAME.unpack(head)
            if not 0 < size <= most or zlib.crc32(content := file.read(size)) != checksum:
                return
            yield content


def _outline(path: Path) -> list[int]:
    """A checksum of each end and the size, which are quick to take and stay the same in a copy."""
    with path.open("rb") as file:
        first = zlib.crc32(file.read(_END_BYTES))
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        return [first, zlib.crc32(file.read()), file.tell()]
