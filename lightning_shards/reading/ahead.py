"""An iterator that works on its next item in a thread."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import TypeVar

from ..storage.remote.waiting import RequestPool

T = TypeVar("T")


class Ahead(Iterator[T]):
    """No item may be None."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items, self._thread = items, RequestPool(1)
        self._coming: Future[T | None] | None = None

    def __next__(self) -> T:
        coming, self._coming = self._coming, None
        if (item := coming.result() if coming else next(self._items, None)) is None:
            raise StopIteration
        self._coming = self._thread.submit(next, self._items, None)
        return item

    def pause(self) -> None:
        """Waits for the item in hand, and ends the thread. Another starts when it is needed."""
        self._thread.shutdown()
        self._thread = RequestPool(1)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._coming = None
