"""Work in the background ends early once nobody wants its result. It looks for that wherever it waits or loops."""

import threading
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

LOOK_EVERY = 0.1
EXITING = threading.Event()
ENDS: ContextVar[tuple[threading.Event, ...]] = ContextVar("ends", default=())
"""Any of these ends the work of this thread. There are none in the foreground, which Ctrl-C reaches by itself."""

_T = TypeVar("_T")

# Python waits for the threads of every pool before it runs `atexit`'s functions. These run before that.
threading._register_atexit(EXITING.set)  # type: ignore[attr-defined]  # noqa: SLF001


class Unwanted(BaseException):
    """It is no `Exception`, so that nothing takes it for a fault of the data, or tries again."""


def stop_if_unwanted() -> None:
    for end in ENDS.get():
        if end.is_set():
            raise Unwanted


def result_if_wanted(future: Future[_T]) -> _T:
    while not future.done():
        stop_if_unwanted()
        with suppress(TimeoutError):
            future.exception(LOOK_EVERY)
    return future.result()
