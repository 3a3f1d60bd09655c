"""Threads whose work can be cancelled, and pauses between attempts, which end early once nobody wants the result."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from typing import Any, ParamSpec, TypeVar

from ...base.cancelling import ENDS, EXITING, LOOK_EVERY

_A_MOMENT = 0.5

_P = ParamSpec("_P")
_T = TypeVar("_T")


class RequestPool(ThreadPoolExecutor):
    """`shutdown(cancel_futures=True)` also ends running tasks, and what they gave to other pools.

    It waits only a moment for them. One that is in a long call of a library or of the user's ends later, by itself.
    """

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._cancelled = threading.Event()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        context = Context()
        context.run(ENDS.set, (*(ENDS.get() or [EXITING]), self._cancelled))
        future = super().submit(lambda: context.run(fn, *args, **kwargs))
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def results(self, work: Callable[[Any], _T], items: Iterable[Any]) -> list[_T]:
        """As `map`, but an error does not wait for slow items before it. Of errors close in time, the first item's."""
        tasks = [self.submit(work, item) for item in items]
        futures.wait(tasks, return_when=futures.FIRST_EXCEPTION)
        if failed := [place for place, task in enumerate(tasks) if task.done() and task.exception()]:
            futures.wait(tasks[: failed[0]], _A_MOMENT)
        return [task.result() for task in tasks if task.done()]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._cancelled.set()
            super().shutdown(False, cancel_futures=True)
            wait = wait and not futures.wait(self._unfinished.copy(), _A_MOMENT).not_done
        super().shutdown(wait)


def now() -> float:
    return time.monotonic()


def pause(seconds: float, quit: threading.Event | None) -> bool:
    """False if it was ended early."""
    ends, until = [EXITING, *ENDS.get(), *([quit] if quit else [])], time.monotonic() + seconds
    while not any(end.is_set() for end in ends):
        if (left := until - time.monotonic()) <= 0:
            return True
        time.sleep(min(left, LOOK_EVERY))
    return False
