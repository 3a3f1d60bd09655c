"""Sets of positions held as ranges, so that their cost follows blocks and not records."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .hashing import Ints


def offsets_of(counts: Ints) -> Ints:
    """Where each item starts when the items are laid end to end, followed by the total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def narrowed(values: Ints) -> Ints:
    """In half the memory, if they fit. NumPy's sums of them have 64 bits again, but not its products."""
    return values.astype(np.int32) if values.max(initial=0) < 1 << 31 else values


def find(offsets: Ints, values: Ints) -> Ints:
    """The item that holds each value. Empty items are passed over."""
    return np.searchsorted(offsets, values, "right") - 1


@dataclass(frozen=True)
class Ranges:
    """Non-empty ranges laid end to end. An *offset* counts along them; a *position* is what stands there."""

    starts: Ints
    counts: Ints

    @classmethod
    def of(cls, starts: Ints, counts: Ints) -> "Ranges":
        """The ranges that are not empty, in ascending order."""
        filled = counts > 0
        starts, counts = starts[filled], counts[filled]
        if np.any(starts[1:] < starts[:-1]):
            order = np.argsort(starts, kind="stable")
            starts, counts = starts[order], counts[order]
        return cls(starts, counts)

    @classmethod
    def whole(cls, size: int) -> "Ranges":
        return cls.of(np.array([0]), np.array([size]))

    @cached_property
    def offsets(self) -> Ints:
        return offsets_of(self.counts)

    @property
    def total(self) -> int:
        return int(self.offsets[-1])

    @property
    def ends(self) -> Ints:
        return self.starts + self.counts

    def at(self, offsets: Ints) -> Ints:
        item = find(self.offsets, offsets)
        return self.starts[item] + (offsets - self.offsets[item])

    def positions(self) -> Ints:
        return np.arange(self.total) + np.repeat(self.starts - self.offsets[:-1], self.counts)

    def cut(self, offsets: Ints) -> "Ranges":
        """The same positions, with a new range starting at each of these offsets."""
        offsets = np.sort(offsets[offsets < self.total])
        offsets = offsets[np.diff(offsets, prepend=-1) > 0]
        item = find(self.offsets, offsets)
        new = self.offsets[item] != offsets
        offsets, after = offsets[new], item[new] + 1
        starts = np.insert(self.starts, after, self.at(offsets))
        return Ranges(starts, np.diff(np.insert(self.offsets, after, offsets)))

    def without(self, begins: Ints, ends: Ints) -> "Ranges":
        """What is left when the disjoint spans of offsets `begins[i]:ends[i]` are taken out."""
        parts = self.cut(np.concatenate([begins, ends]))
        here = parts.offsets[:-1]
        inside = np.searchsorted(np.sort(begins), here, "right") > np.searchsorted(np.sort(ends), here, "right")
        return Ranges.of(parts.starts, np.where(inside, 0, parts.counts))

    def slices(self, begins: Ints, ends: Ints) -> tuple["Ranges", Ints]:
        """The positions at the offsets `begins[i]:ends[i]`, and for each resulting range its `i`."""
        first = find(self.offsets, begins)
        pieces = np.where(ends > begins, find(self.offsets, ends - 1) + 1 - first, 0)
        item, owner = Ranges(first, pieces).positions(), np.repeat(np.arange(len(begins)), pieces)
        low, high = np.maximum(self.offsets[item], begins[owner]), np.minimum(self.offsets[item + 1], ends[owner])
        return Ranges(self.starts[item] + low - self.offsets[item], high - low), owner

    def below(self, position: int) -> int:
        """How many positions are lower, if the ranges ascend."""
        item = int(self.starts.searchsorted(position))
        return int(self.offsets[item] - max(self.starts[item - 1] + self.counts[item - 1] - position, 0)) if item else 0

    def between(self, begin: int, end: int) -> "Ranges":
        return self.slices(np.array([begin]), np.array([end]))[0]

    def joined(self) -> "Ranges":
        """The same positions, with ranges that touch made one."""
        opens = np.flatnonzero(self.starts != np.append(-1 + self.starts[:1], self.ends[:-1]))
        return Ranges(self.starts[opens], np.diff(np.append(self.offsets[opens], self.total)))

    def plus(self, positions: Ints) -> "Ranges":
        """These ranges and some single positions that are not in them."""
        if not len(positions):
            return self
        return Ranges.of(
            np.concatenate([self.starts, positions]), np.concatenate([self.counts, np.ones_like(positions)])
        )
