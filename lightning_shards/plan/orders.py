"""Global orders: one sequence of all records, the same for every topology, which readers stride over."""

from typing import Protocol

import numpy as np

from .hashing import Ints, permute, scramble
from .ranges import find, offsets_of
from .runs import Runs, ShuffledOrder
from .shards import Shards

# A reader that does not shuffle has no use for a large window.
_UNSHUFFLED_WINDOW = 4 << 20
_IDS_AT_ONCE = 1 << 16


class Order(Protocol):
    def window_end(self, position: int) -> int:
        """The end of the positions that are read together with this one."""

    def ids(self, positions: Ints) -> Ints:
        """The records at these positions."""


class FileOrder:
    """Records as they are stored."""

    def __init__(self, runs: Runs, buffer: int) -> None:
        self._offsets = runs.offsets.astype(np.int64)
        self._bytes = offsets_of(np.diff(runs.offsets) * runs.weights)
        self._width = min(buffer, _UNSHUFFLED_WINDOW)

    def window_end(self, position: int) -> int:
        run = find(self._offsets, np.array([position]))
        after = np.maximum(find(self._bytes, self._bytes[run] + self._width), run + 1)
        return int(self._offsets[after[0]])

    def ids(self, positions: Ints) -> Ints:
        return positions


class WindowOrder:
    """Windows of a fixed number of records, each shuffled unless `key` is None."""

    def __init__(self, records: int, window: int, key: int | None, buffered: bool) -> None:
        self._records, self._window, self._key, self._buffered = records, window, key, buffered

    def window_end(self, position: int) -> int:
        width = self._window if self._buffered else _IDS_AT_ONCE
        return position - position % width + width

    def ids(self, positions: Ints) -> Ints:
        if self._key is None:
            return positions
        window, slot = np.divmod(positions, self._window)
        first = positions - slot
        sizes = np.minimum(self._records - first, self._window)
        return first + permute(slot, sizes, scramble(window, self._key))


class BlockOrder:
    """Shuffled blocks, in the order that a single reader would hand them over."""

    def __init__(self, runs: Runs, buffer: int, key: int) -> None:
        self._order = ShuffledOrder.of(runs, key)
        self._shards = Shards(self._order, self._order.everything(), np.array([runs.records]), buffer, key)

    def window_end(self, position: int) -> int:
        return self._shards.span(0, position)[1]

    def ids(self, positions: Ints) -> Ints:
        parts = []
        while len(positions):
            span = self._shards.span(0, int(positions[0]))
            cut = np.searchsorted(positions, span[1])
            parts.append(self._shards.positions(0, span)[positions[:cut] - span[0]])
            positions = positions[cut:]
        return self._order.ids(np.concatenate(parts))
