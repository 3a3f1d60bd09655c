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
    """Task number `n` has slot `n % slots`, so there must be more slots than tasks in flight."""

    def __init__(self, slots: int) -> None:
        self._slots, self._number = slots, next(_NUMBERS)
        self._memory: mmap.mmap | None = None
        with suppress(OSError):  # The pipe works too.
            self._memory = _RINGS[self._number] = mmap.mmap(-1, slots * _SLOT_BYTES)

    def put(self, task_number: int, data: bytes) -> Any:
        """In a worker. Pickled, the result comes out in the rank as `data`."""
        if self._memory is None or not _WORTH_IT <= len(data) <= _SLOT_BYTES:
            return data
        start = task_number % self._slots * _SLOT_BYTES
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
