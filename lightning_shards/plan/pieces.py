"""Pieces of samples, for `Packing(too_long="split")`. A piece is four numbers, so a checkpoint holds no token."""

from collections.abc import Iterable

# The sample's index, where the piece starts and stops in it, and the length of the whole sample.
Piece = tuple[int, int, int, int]
# What a batch is formed from: a whole sample's index, or a piece.
Item = int | Piece


def index_of_item(item: Item) -> int:
    return item[0] if isinstance(item, tuple) else item


def rejoined(items: Iterable[Item]) -> list[Item]:
    """Neighbours that follow each other in one sample become one item."""
    result: list[Item] = []
    last: Item = 0
    for item in items:
        if isinstance(item, tuple) and isinstance(last, tuple) and last[0] == item[0] and last[2] == item[1]:
            index, _, stop, length = item
            result[-1] = last = index if stop - last[1] == length else (index, last[1], stop, length)
        else:
            result.append(last := item)
    return result
