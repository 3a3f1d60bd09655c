"""Pauses between attempts, which end early once nobody wants the result."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import ParamSpec, TypeVar

_LOOK_EVERY = 0.1
_EXITING = threading.Event()
_ENDS: ContextVar[tuple[threading.Event, ...]] = ContextVar("ends", default=(_EXITING,))

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Python waits for the threads of every pool before it runs `atexit`'s functions. These run before that.
threading._register_atexit(_EXITING.set)  # type: ignore[attr-defined]  # noqa: SLF001


class RequestPool(ThreadPoolExecutor):
    """`shutdown(cancel_futures=True)` also ends the pauses of running tasks, and of what they gave to other pools."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._cancelled = threading.Event()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        context = Context()
        context.run(_ENDS.set, (*_ENDS.get(), self._cancelled))
        return super().submit(lambda: context.run(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._cancelled.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def now() -> float:
    return time.monotonic()


def pause(seconds: float, quit: threading.Event | None) -> bool:
    """False if it was ended early."""
    ends, until = [*_ENDS.get(), *([quit] if quit else [])], time.monotonic() + seconds
    while not any(end.is_set() for end in ends):
        if (left := until - time.monotonic()) <= 0:
            return True
        time.sleep(min(left, _LOOK_EVERY))
    return False
