"""Draws records in proportion to their weights."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .hashing import Ints, scramble

# Whole numbers, whose sums are the same on every machine.
_TOTAL = 1 << 52


class Weights(NamedTuple):
    values: NDArray[Any]
    """For each record, its weight, or with `balanced` the number of its class."""
    balanced: bool = False

    def of(self, ids: Ints) -> "Weights":
        return self._replace(values=self.values[ids])

    def relative(self) -> NDArray[np.float64]:
        """Their mean is 1."""
        return np.diff(bounds := self.bounds(), prepend=0) * (len(bounds) / bounds[-1])

    def bounds(self) -> Ints:
        """The sums up to each record."""
        values = 1 / np.bincount(self.values)[self.values] if self.balanced else self.values
        return np.cumsum(np.ceil(values / values.max() * (_TOTAL // len(values))).astype(np.int64))


def drawn_by_weight(bounds: Ints, slots: Ints, keys: NDArray[np.uint64] | np.uint64) -> Ints:
    """Slot i draws from the i-th equal stretch of all weight, so a record's count is within 2 of what is due."""
    chance = (scramble(slots, 0) ^ keys) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)
    places = ((slots + chance / 2**53) * (int(bounds[-1]) / len(bounds))).astype(np.int64)
    return bounds.searchsorted(np.minimum(places, bounds[-1] - 1), "right")
