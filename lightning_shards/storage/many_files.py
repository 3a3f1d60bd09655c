"""Work on each of many files: in threads where they help, and with no garbage collection."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from .remote.waiting import RequestPool
from .stored import StoredFile

TINY = 64 << 10
"""The work on a smaller file is nearly all Python's, so threads spend their time handing over the interpreter lock."""
# Threads do help once so many tiny files in a row have each taken so many seconds, as on a network file system.
_SLOW_FILES, _SLOW_SECONDS = 16, 0.001
# A disk may have been slow only for a moment.
_TRY_AGAIN_EVERY = 4096

_T = TypeVar("_T")


def map_files(
    work: Callable[[StoredFile], _T], files: Sequence[StoredFile], is_quick: Callable[[StoredFile], bool] | None = None
) -> list[_T]:
    """The results, in the order of the files. Local files that are tiny or quick are done first, in this thread."""
    done: dict[int, _T] = {}
    slow = 0
    for place, file in enumerate(files):
        slow = slow if place % _TRY_AGAIN_EVERY else 0
        if (file.size < TINY or (is_quick and is_quick(file))) and file.concurrency == 1 and slow < _SLOW_FILES:
            began = time.perf_counter()
            done[place] = work(file)
            slow = slow + 1 if time.perf_counter() - began > _SLOW_SECONDS else 0
    pool = RequestPool(max(min(os.cpu_count() or 1, 8), *(file.concurrency for file in files)))
    try:
        others = iter(pool.results(work, [file for place, file in enumerate(files) if place not in done]))
        return [done[place] if place in done else next(others) for place in range(len(files))]
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def gc_paused() -> Iterator[None]:
    """For work that makes no cycles. Each collection would go through all that torch and Lightning have imported."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
