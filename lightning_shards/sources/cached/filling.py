"""Makes the entries that are missing. All processes that come here share the work, by a lock for each entry.

So ranks and jobs need not know of each other, and what one leaves undone in a kill, another does.
"""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from ...base.errors import printable
from ...base.forks import open_descriptors, stop_sharing, tokenizers_told
from ...contract.files.indexing import progress_bar

if TYPE_CHECKING:
    from .results import Results

_SECONDS_FOR_EACH_FORK, _PATIENCE = 2, 30


def fill(results: "Results", cores: float) -> None:
    store, is_done = results.store, results.key("done")
    if store.get(is_done) is not None:
        return
    results.check_repeats()
    forks = min(int(cores) - 1, int(results.sample.seconds * results.data.records / _SECONDS_FOR_EACH_FORK))
    is_quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    with (
        _helped(results, forks),
        progress_bar(printable(results.label), results.data.records, is_quiet, " records") as bar,
    ):
        # The second round waits for those that others had in hand.
        is_saved = all(_make_entries(results, waits, bar.update if not waits else None) for waits in (False, True))
    if is_saved:
        store.put(is_done, b"", [])


def _make_entries(results: "Results", waits: bool, passed: Callable[[int], object] | None) -> bool:
    with closing(results.computing()) as computing:
        for entry in range(results.entries):
            if not results.has(entry):
                with results.store.lock(results.key(entry), f"computing {results.label}", waits) as is_mine:
                    if (is_mine or waits) and not results.has(entry) and not results.make(entry, computing):
                        return False
            if passed:
                passed(min(results.per_entry, results.data.records - entry * results.per_entry))
    return True


@contextmanager
def _helped(results: "Results", count: int) -> Iterator[None]:
    """By forks. Nothing depends on them: whatever one fails at, this process does, and then raises the error."""
    forks = []
    try:
        if count > 0 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
            arguments = results, open_descriptors(), os.getpid()
            with tokenizers_told(), suppress(OSError):
                for _ in range(count):
                    fork = multiprocessing.get_context("fork").Process(target=_help, args=arguments, daemon=True)
                    fork.start()
                    forks.append(fork)
        yield
    finally:
        for fork in forks:
            fork.kill()
            fork.join()


def _help(results: "Results", descriptors: dict[int, os.stat_result], parent: int) -> None:
    """It first repeats the sample, since a function may fail, hang or give other results in a fork."""
    with suppress(BaseException):
        stop_sharing(descriptors)
        warnings.simplefilter("ignore")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE + int(_PATIENCE * results.sample.seconds * len(results.sample.digests)))
        results.check_repeats()
        signal.alarm(0)
        _make_entries(results, False, lambda _: os.getppid() == parent or sys.exit())
    os._exit(0)
