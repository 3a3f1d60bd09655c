"""Some of a source's ids, in one or two bytes each, so that a holdout may have hundreds of millions."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from .hashing import Ints
from .holdout import Spread
from .ranges import Ranges, find, offsets_of

_IDS_AT_ONCE = 1 << 20
_MOST_ROUNDS = 1 << 12
# Listing a page's ids is quicker than a search for each, if at least one in so many is asked for.
_DENSE = 4


class IdSet:
    """Ids that differ only in their low bits are a *page*. It holds those bits, and where each page starts."""

    def __init__(self, sets: Sequence[Spread | Ranges | Ints], limit: int) -> None:
        """The union of ascending sets that have no id in common, and none from `limit` on."""
        count = sum(one.total if isinstance(one, Ranges) else len(one) for one in sets)
        self._bits = bits = min(8, 16, 32, key=lambda bits: count * bits // 8 + 16 * (limit >> bits))
        self._low = np.empty(count, f"u{bits // 8}")
        self._firsts = np.zeros((limit >> bits) + 2, np.int64)
        digest, done, width = hashlib.blake2b(digest_size=8), 0, max(_IDS_AT_ONCE, limit // _MOST_ROUNDS)
        for low in range(0, limit, width):
            ids = np.sort(np.concatenate([_between(one, low, low + width) for one in sets]), kind="stable")
            digest.update(ids.astype("<i8", copy=False).data)
            self._low[done : (done := done + len(ids))] = ids
            in_pages = np.bincount((ids >> bits) - (low >> bits))
            self._firsts[(low >> bits) + 1 :][: len(in_pages)] += in_pages
        self._rounds = int(self._firsts.max()).bit_length()
        self._firsts.cumsum(out=self._firsts)
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._low)

    def at(self, numbers: Ints) -> Ints:
        """The ids that stand at these places in it."""
        return (find(self._firsts, numbers) << self._bits) + self._low[numbers]

    def others_at(self, numbers: Ints) -> Ints:
        """The same among the ids that it lacks."""
        pages = find(self._others, numbers)
        if len(numbers) >= len(self._firsts):
            asked = np.flatnonzero(np.bincount(pages))
            if len(asked) << self._bits <= _DENSE * len(numbers):
                return (pages << self._bits) + self._low_of_others(numbers, pages, asked)
        most = numbers - (pages << self._bits)
        return numbers + self._count(pages, lambda places: self._low[places] - places <= most)

    def below(self, ids: Ints) -> Ints:
        """How many of its ids are lower than each of these."""
        low = ids & ((1 << self._bits) - 1)
        return self._count(ids >> self._bits, lambda places: self._low[places] < low)

    def has(self, ids: Ints) -> bool:
        return bool((self.below(ids + 1) > self.below(ids)).all())

    def pieces(self) -> Iterator[Ints]:
        for first in range(0, len(self), _IDS_AT_ONCE):
            yield self.at(np.arange(first, min(first + _IDS_AT_ONCE, len(self))))

    @cached_property
    def _others(self) -> Ints:
        """How many ids it lacks before each page."""
        others = np.arange(0, len(self._firsts) << self._bits, 1 << self._bits)
        others -= self._firsts
        return others

    def _low_of_others(self, numbers: Ints, pages: Ints, asked: Ints) -> Ints:
        """From a list of all the ids that it lacks in the `asked` pages."""
        size, listed = 1 << self._bits, Ranges(self._firsts[asked], self._firsts[asked + 1] - self._firsts[asked])
        lacks = np.ones(len(asked) * size, bool)
        lacks[np.repeat(np.arange(len(asked)) * size, listed.counts) + self._low[listed.positions()]] = False
        shifts = np.zeros(asked[-1] + 1, np.int64)
        shifts[asked] = offsets_of(size - listed.counts)[:-1] - self._others[asked]
        return np.flatnonzero(lacks)[numbers + shifts[pages]] & (size - 1)

    def _count(self, pages: Ints, holds_at: Callable[[Ints], Ints]) -> Ints:
        """A binary search in each of these pages, for the first place at which something does not hold."""
        found, ends = self._firsts[pages], self._firsts[pages + 1]
        for bit in reversed(range(self._rounds)):
            further = np.minimum(found + (1 << bit), ends)
            found = np.where(holds_at(further - 1), further, found)
        return found


def _between(ids: Spread | Ranges | Ints, low: int, high: int) -> Ints:
    if isinstance(ids, Ranges):
        some = slice(max(ids.starts.searchsorted(low) - 1, 0), ids.starts.searchsorted(high))
        starts = np.maximum(ids.starts[some], low)
        return Ranges.of(starts, np.minimum(ids.starts[some] + ids.counts[some], high) - starts).positions()
    return ids.between(low, high) if isinstance(ids, Spread) else ids[slice(*ids.searchsorted([low, high]))]
