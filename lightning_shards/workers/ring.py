"""Memory that a rank shares with its workers, for messages that would be slow through a pipe.

A pipe takes 64 KB at a time, and a new shared-memory file costs a page fault for every 4 KB. This memory is used over
and over. It has no name, so it needs no room in /dev/shm, and goes when the processes do.
"""

import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

# Pages are only paid for once they are written to.
_SLOT_BYTES = 256 << 20
_WORTH_IT = 32 << 10
_ALIGNMENT = 64
_IN_USE = 3


class Parcel(NamedTuple):
    """What goes through the pipe: the sizes of a message's parts in a slot, or else the parts themselves."""

    slot: int | None
    sizes: list[int]
    parts: list[bytearray] | None = None


class Ring:
    """The rank lends a slot to each task, and takes it back when nothing uses the result any more."""

    def __init__(self, in_flight: int, lends_results: bool = True) -> None:
        # As many results may wait for their step, and a few be in use. Any more are copied out, for a program that
        # keeps all its batches.
        self._most_held = (in_flight + _IN_USE) * lends_results
        slots = in_flight + self._most_held
        self._free, self._held = list(range(slots)), set[int]()
        self._memory: Any = None
        self._file: int | None = None
        with suppress(OSError, OverflowError):  # The pipe works too.
            if os.name == "posix":
                self._file = _nameless_file()
                os.ftruncate(self._file, slots * _SLOT_BYTES)
                self._memory = mmap.mmap(self._file, 0)

    def close_file(self) -> None:
        """Once the workers have started. The memory stays."""
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def lend(self) -> int | None:
        """The one that was used last, so that few are ever written to."""
        return self._free.pop() if self._free else None

    def take_back(self, slot: int | None) -> None:
        if slot is not None:
            self._held.discard(slot)
            self._free.append(slot)

    def put(self, slot: int | None, parts: Sequence[memoryview]) -> Parcel:
        sizes = [part.nbytes for part in parts]
        if self._memory is None or slot is None or not _WORTH_IT <= sum(map(_padded, sizes)) <= _SLOT_BYTES:
            return Parcel(slot, sizes, list(map(bytearray, parts)))
        for place, part in zip(_cut(self._slot(slot), sizes), parts, strict=True):
            place[:] = np.frombuffer(part, np.uint8)
        return Parcel(slot, sizes)

    def look_at(self, parcel: Parcel) -> Any:
        """The value, whose arrays are good only as long as the slot is lent."""
        return _loaded(parcel.parts or list(_cut(self._slot(parcel.slot), parcel.sizes)))

    def take(self, parcel: Parcel) -> Any:
        """The value, to keep. The slot comes back by itself."""
        if parcel.parts or parcel.slot is None or len(parcel.sizes) == 1 or len(self._held) >= self._most_held:
            body, *arrays = parcel.parts or _cut(self._slot(parcel.slot), parcel.sizes)
            try:
                return _loaded([body, *(arrays if parcel.parts else (array.copy() for array in arrays))])
            finally:
                self.take_back(parcel.slot)
        # An array over foreign memory is the base of all its views, so it lives exactly as long as one of them does.
        whole = self._slot(parcel.slot)
        self._held.add(parcel.slot)
        weakref.finalize(whole, self.take_back, parcel.slot).atexit = False
        return _loaded(list(_cut(whole, parcel.sizes)))

    def _slot(self, slot: int | None) -> Any:
        return np.frombuffer(self._memory, np.uint8, _SLOT_BYTES, (slot or 0) * _SLOT_BYTES)

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is not forked."""
        return {"file": None if self._memory is None or self._file is None else reduction.DupFd(self._file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._file = state["file"] and state["file"].detach()
        self._memory = self._file and mmap.mmap(self._file, 0)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("lightning-shards")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _cut(memory: Any, sizes: list[int]) -> Iterator[Any]:
    start = 0
    for size in sizes:
        yield memory[start : start + size]
        start += _padded(size)


def _loaded(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
