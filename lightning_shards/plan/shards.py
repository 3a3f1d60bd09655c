"""Gives each reader a shard of the shuffled order, and shuffles that shard window by window."""

import copy
from collections.abc import Callable

import numpy as np

from .hashing import Ints, bit_lengths, scramble
from .ranges import Ranges, find, offsets_of
from .runs import ShuffledOrder

# How many units that cannot seek one reader keeps open, to mix them.
OPEN_UNITS = 8
_PIECES_IN_EXCERPT = 4096


class Shards:
    """Reader `r` gets the next `shard_sizes[r]` of the remaining records. What is left over is dropped."""

    def __init__(self, order: ShuffledOrder, remaining: Ranges, shard_sizes: Ints, buffer: int, key: int) -> None:
        self._order, self._key = order, key
        self._recent: tuple[int, Ints] | None = None
        self._bounds = offsets_of(shard_sizes)
        pieces = remaining
        if order.units is not None and remaining.total:
            pieces = remaining.cut(self._bounds)
            pieces = _interleaved(pieces, order.units[order.runs_at(pieces.starts)], self._bounds)
        self._pieces = pieces
        self._weights = np.append(order.weights[order.runs_at(pieces.starts)], 1)
        self._bytes = offsets_of(self._weights[:-1] * pieces.counts)
        self._byte_bounds = self._bytes_before(self._bounds)
        shard = np.maximum(np.diff(self._byte_bounds), 1)
        # Equal windows: a short last one would mix badly.
        self._widths = -(-shard // -(-shard // buffer))

    def span(self, reader: int, offset: int) -> tuple[int, int]:
        """The offsets, within the reader's shard, of the window that holds this offset."""
        base = self._bounds[reader]
        begin, end = self._windows(np.array([reader]), np.array([base + offset]))
        return int(begin[0] - base), int(end[0] - base)

    def positions(self, reader: int, span: tuple[int, int]) -> Ints:
        """A window's positions in the shuffled order, in the order the reader hands them over."""
        begin, end = self._bounds[reader] + np.array(span)
        recent = self._recent
        if recent is None or recent[0] != begin:
            recent = self._recent = begin, self._shuffled(begin, end, Ranges.positions)
        return recent[1]

    def ids(self, reader: int, span: tuple[int, int]) -> Ints:
        """The records at those positions."""
        begin, end = self._bounds[reader] + np.array(span)
        return self._shuffled(begin, end, self._order.ids_in)

    def excerpt(self, reader: int, offset: int) -> tuple["Shards", int]:
        """A small copy that has the `span` and `ids` of this window and some later ones, and where those end."""
        order, offsets, base = self._order, self._pieces.offsets, self._bounds[reader]
        further = min(int(find(offsets, base + offset)) + _PIECES_IN_EXCERPT, len(offsets) - 1)
        last_offset = min(offsets[further], self._bounds[reader + 1]) - 1
        (begin, _), (_, end) = self._windows(np.array([reader, reader]), np.array([base + offset, last_offset]))
        # A window's first byte may lie in the record before it.
        first, last = find(offsets, np.array([max(begin - 1, 0), end - 1]))
        starts, counts = self._pieces.starts[first : last + 1], self._pieces.counts[first : last + 1]
        runs = order.runs_at(starts)
        some = ShuffledOrder(order.first_ids[runs], order.counts[runs], order.keys[runs], order.weights[runs], None)
        starts = starts - order.offsets[runs] + some.offsets[:-1]
        # One piece stands for all earlier ones, so that offsets and bytes keep their values.
        pieces = Ranges(np.append(0, starts), np.append(offsets[first], counts))
        weights, bytes_ = np.append(1, self._weights[first : last + 2]), np.append(0, self._bytes[first : last + 2])
        excerpt = copy.copy(self)
        vars(excerpt).update(_order=some, _pieces=pieces, _weights=weights, _bytes=bytes_)
        return excerpt, int(end - base)

    def _shuffled(self, begin: int, end: int, values_of: Callable[[Ranges], Ints]) -> Ints:
        offsets = self._pieces.offsets
        first, last = find(offsets, np.array([begin, end - 1]))
        bounds = np.clip(offsets[first : last + 2], begin, end)
        pieces = Ranges(self._pieces.at(bounds[:-1]), np.diff(bounds))
        # The narrowest type makes the stable sort below a radix sort.
        piece = np.repeat(np.arange(last + 1 - first, dtype=np.min_scalar_type(last + 1 - first)), pieces.counts)
        drawn = piece.take(draw_order(end - begin, int(self._masks(np.array([begin]))[0])))
        # A draw takes the front of the piece that holds its slot, so what is left stays a range.
        values = np.empty(end - begin, np.int64)
        values[np.argsort(drawn, kind="stable")] = values_of(pieces)
        return values

    def remaining(self, taken: Ints) -> Ranges:
        """What is left when each reader has handed over `taken[reader]` records."""
        here = self._bounds[:-1] + taken
        begins, ends = here.copy(), here.copy()
        busy = np.flatnonzero(here < self._bounds[1:])
        begins[busy], ends[busy] = self._windows(busy, here[busy])
        pieces = self._pieces.cut(np.concatenate([self._bounds, begins, ends]))
        fronts = pieces.offsets[:-1]
        reader = np.minimum(find(self._bounds, fronts), len(taken) - 1)
        gone = np.where(fronts < begins[reader], pieces.counts, 0)
        open_ = np.flatnonzero((fronts >= begins[reader]) & (fronts < ends[reader]))
        reader = reader[open_]
        draws = here - begins
        below = drawn_below(ends - begins, self._masks(begins), draws, reader, fronts[open_] - begins[reader])
        closes = pieces.offsets[open_ + 1] == ends[reader]
        gone[open_] = np.where(closes, draws[reader], np.roll(below, -1)) - below
        del reader, below, open_
        return Ranges.of(pieces.starts + gone, pieces.counts - gone)

    def _masks(self, begins: Ints) -> Ints:
        return (scramble(begins, self._key) >> np.uint64(1)).astype(np.int64)

    def _windows(self, readers: Ints, offsets: Ints) -> tuple[Ints, Ints]:
        base, width = self._byte_bounds[readers], self._widths[readers]
        begin = base + (self._bytes_before(offsets) - base) // width * width
        end = np.minimum(begin + width, self._byte_bounds[readers + 1])
        return self._first_offset_from(begin), self._first_offset_from(end)

    def _bytes_before(self, offsets: Ints) -> Ints:
        piece = find(self._pieces.offsets, offsets)
        return self._bytes[piece] + (offsets - self._pieces.offsets[piece]) * self._weights[piece]

    def _first_offset_from(self, byte: Ints) -> Ints:
        piece = find(self._bytes, byte)
        return self._pieces.offsets[piece] - (self._bytes[piece] - byte) // self._weights[piece]


def _interleaved(pieces: Ranges, units: Ints, bounds: Ints) -> Ranges:
    """Reorders each shard so that it advances through several units at once, each still front to back."""
    fronts = pieces.offsets[:-1]
    bounds = np.append(bounds, pieces.total)
    reader = find(bounds, fronts)
    unit_front, _ = _groups(pieces, units, reader)
    stream = (unit_front - bounds[reader]) * OPEN_UNITS // (bounds[reader + 1] - bounds[reader])
    stream_front, stream_size = _groups(pieces, stream, reader)
    order = np.lexsort(((fronts - stream_front + pieces.counts // 2) / stream_size, reader))
    return Ranges(pieces.starts[order], pieces.counts[order])


def _groups(pieces: Ranges, labels: Ints, reader: Ints) -> tuple[Ints, Ints]:
    """For each piece, the first offset and the size of its stretch of equal label and reader."""
    opens = (np.diff(labels, prepend=-1) != 0) | (np.diff(reader, prepend=-1) != 0)
    fronts = np.append(pieces.offsets[:-1][opens], pieces.total)
    group = np.cumsum(opens) - 1
    return fronts[group], np.diff(fronts)[group]


def draw_order(size: int, mask: int) -> Ints:
    """The slots of a window of this size, in the order they are drawn: bit reversal, flipped by a random mask.

    Any stretch of this order is spread evenly over the window, so a batch draws on as many runs as it can. And the
    number of draws below a slot has a closed form, so a resume can tell how much of each run is gone.
    """
    bits = max(int(size) - 1, 0).bit_length()
    low, high = _bit_reversed(bits // 2), _bit_reversed(bits - bits // 2)
    slots = (high[:, None] | low << (bits - bits // 2)).ravel()
    slots ^= mask & (len(slots) - 1)
    return slots[slots < size]


def _bit_reversed(bits: int) -> Ints:
    slots = np.zeros(1, np.int64)
    for _ in range(bits):
        slots = np.concatenate([2 * slots, 2 * slots + 1])
    return slots


def drawn_below(sizes: Ints, masks: Ints, draws: Ints, window: Ints, slots: Ints) -> Ints:
    """How many of the first `draws[w]` draws of window `w = window[i]` fell below `slots[i]`.

    The order takes all slots of one parity and then the others, and so on within each half. The first
    draws are therefore a few whole residue classes, at most one for each power of two.
    """
    below = np.zeros(len(slots), np.int64)
    residue = np.zeros_like(sizes)
    left = draws.copy()
    for bit in range(int(bit_lengths(sizes).max(initial=0)) + 1):
        early = residue | (masks & (1 << bit))
        round_up = (2 << bit) - 1 - early
        members = (sizes + round_up) >> (bit + 1)
        gone = members <= left
        left -= members * gone
        residue = np.where(gone, early ^ (1 << bit), early)
        counted = np.where(gone, round_up, -sizes)[window]
        counted += slots
        np.maximum(counted, 0, out=counted)
        counted >>= bit + 1
        below += counted
    return below
