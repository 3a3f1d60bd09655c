"""Keeps what was parsed of files, such as their footers, up to a size."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
# Even a tiny footer takes some kilobytes once parsed.
_SMALLEST = 8 << 10


class RecentValues(Generic[_Value]):
    """Shared by a process's threads with no lock, which a fork could leave held. Each step on it is atomic."""

    def __init__(self, limit: int, size_of: Callable[[_Value], int]) -> None:
        """It holds up to `limit` bytes besides the newest value."""
        self.limit, self._size_of = limit, size_of
        self._kept: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if (kept := self._kept.get(key)) is not None:
            with suppress(KeyError):
                self._kept.move_to_end(key)
            return kept[0]
        value = make()
        excess = sum(size for _, size in list(self._kept.values())) - self.limit
        with suppress(KeyError):
            while excess > 0:
                excess -= self._kept.popitem(last=False)[1][1]
        self._kept[key] = value, max(self._size_of(value), _SMALLEST)
        return value
