"""What a rank holds where batches depend on the data, as plan indexes."""

from collections.abc import Iterable
from typing import NamedTuple

# For Packing(too_long="split"), as four numbers, so that a checkpoint holds no token:
# the sample's index, where the piece starts and stops in it, and the length of the whole sample.
Piece = tuple[int, int, int, int]
# What a batch is formed from: a whole sample's index, or a piece.
Item = int | Piece
# A batch that is formed but not yet trained on: its packs, each with its samples.
Group = tuple[tuple[Item, ...], ...]

_GOLDEN = 0x9E3779B97F4A7C15


def index_of_item(item: Item) -> int:
    return item[0] if isinstance(item, tuple) else item


def rejoined(items: Iterable[Item]) -> list[Item]:
    """Neighbours that follow each other in one sample become one item."""
    items = list(items)
    if list(map(type, items)).count(tuple) < 2:
        return items
    result: list[Item] = []
    last: Item = 0
    for item in items:
        if isinstance(item, tuple) and isinstance(last, tuple) and last[0] == item[0] and last[2] == item[1]:
            index, _, stop, length = item
            result[-1] = last = index if stop - last[1] == length else (index, last[1], stop, length)
        else:
            result.append(last := item)
    return result


def pick(length: int, turn: int | None) -> int:
    """Which batch of a queue to take: the first, or with a `turn`, the same quantile on every rank.

    Queues that take turns are sorted from the costliest down, and turn 0 takes the costliest.
    """
    return 0 if turn is None else (turn * _GOLDEN % 2**64) * length >> 64


class BufferState(NamedTuple):
    """How far one rank has read, and what it has read but not trained on."""

    steps_read: int = 0
    """Steps of the plan."""
    queue: tuple[Group, ...] = ()
    unbatched: tuple[Item, ...] = ()
    exhausted: int = 0
    """How many of those steps, at their end, came from workers with nothing more to read."""
    repacks: bool = False
    """True if packing all its samples anew gives the same packs, so a checkpoint need not list each pack."""
    loose: tuple[int, ...] = ()
    """From such a checkpoint: all samples but the first of each pack in the queue, which is all that those have."""

    def items(self) -> list[Item]:
        return [*(item for group in self.queue for pack in group for item in pack), *self.loose, *self.unbatched]

    def indexes(self) -> list[int]:
        """Plan indexes. One below 0 names a sample that an earlier phase began: see `PassPosition.carried`."""
        return list(map(index_of_item, self.items()))

    def without(self, place: int) -> "BufferState":
        """After the batch at this place in the queue is taken."""
        return self._replace(queue=self.queue[:place] + self.queue[place + 1 :])
