"""Memory that a rank shares with its forked workers, for messages that would be slow through a pipe.

A pipe takes 64 KB at a time, and a new shared-memory file costs a page fault for every 4 KB. This memory is used over
and over. It is no file, so it needs no room in /dev/shm, and goes when the processes do.
"""

import mmap
from contextlib import suppress
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

# Pages are only paid for once they are written to.
_SLOT_BYTES = 4 << 20
_WORTH_IT = 32 << 10

_RINGS: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()
_NUMBERS = count()


class Ring:
    """The rank lends a slot to each task, until it has received the result."""

    def __init__(self, slots: int) -> None:
        self._free, self._number = list(range(slots)), next(_NUMBERS)
        self._memory: mmap.mmap | None = None
        with suppress(OSError):  # The pipe works too.
            self._memory = _RINGS[self._number] = mmap.mmap(-1, slots * _SLOT_BYTES)

    def lend(self) -> int | None:
        return self._free.pop() if self._free else None

    def take_back(self, slot: int | None) -> None:
        if slot is not None:
            self._free.append(slot)

    def put(self, slot: int | None, data: bytes) -> Any:
        """In a worker. Pickled, the result comes out in the rank as `data`."""
        if self._memory is None or slot is None or not _WORTH_IT <= len(data) <= _SLOT_BYTES:
            return data
        start = slot * _SLOT_BYTES
        self._memory[start : start + len(data)] = data
        return _InRing(self._number, start, start + len(data))

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked does not have the memory, and uses the pipe."""
        return {**vars(self), "_memory": None}


class _InRing:
    def __init__(self, *place: int) -> None:
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _take, self._place


def _take(ring: int, start: int, stop: int) -> bytes:
    return _RINGS[ring][start:stop]
