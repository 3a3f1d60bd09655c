"""`Packing(too_long="split")`: samples are laid end to end, and cut wherever a row ends."""

from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..contract import Chunk, Records
from ..plan import Group, Item, Piece, index_of_item, rejoined, shuffled
from .batcher import Batch
from .buffer import SampleBuffer, items_in
from .policy import Lengths, Policy, in_batches
from .sequences import cut, token_runs, with_runs


def cut_into_rows(pool: list[Item], lengths: Lengths, length: int, batch_size: int) -> tuple[list[Group], list[Group]]:
    """The batches whose rows are all full, and the rest as one batch."""
    rows: list[tuple[Item, ...]] = []
    row: list[Item] = []
    room = length
    for item in rejoined(pool):
        size = lengths[item]
        if size < room:
            row.append(item)
            room -= size
            continue
        index, start, stop, whole = item if isinstance(item, tuple) else (item, 0, size, size)
        while stop - start >= room:
            rows.append((*row, index if room == whole else (index, start, start + room, whole)))
            row, start, room = [], start + room, length
        if start < stop:
            row.append((index, start, stop, whole))
            room -= stop - start
    full = len(rows) // batch_size
    batches = in_batches([*rows, tuple(row)] if row else rows, batch_size)
    return batches[:full], batches[full:]


class PieceBuffer(SampleBuffer):
    """It holds a sample whole for as long as it has any piece of it, and cuts it when a batch is taken."""

    def samples(self, items: list[Item]) -> Chunk:
        pieces = {row: item for row, item in enumerate(items) if type(item) is tuple}
        indexes = items.copy()
        for row, piece in pieces.items():
            indexes[row] = piece[0]
        held, rows = self._find(indexes)
        chunk = held.take(rows, held.rows.take_lazily(rows))
        assert chunk.lengths is not None
        starts, lengths = np.zeros_like(chunk.lengths), chunk.lengths.copy()
        for row, (_, start, stop, _) in pieces.items():
            starts[row], lengths[row] = start, stop - start
        if (runs := token_runs(chunk.rows)) and all(self._policy.kinds.is_per_token(key, True) for key in runs):
            return replace(chunk, rows=with_runs(chunk.rows, lambda one: one.cut(starts, lengths)), lengths=lengths)
        samples = list(chunk.rows.records())
        for row, (_, start, stop, whole) in pieces.items():
            samples[row] = cut(samples[row], whole, start, stop, self._policy.kinds)
        return replace(chunk, rows=Records(samples), lengths=lengths)

    @staticmethod
    def batch_of(value: Any, chunk: Chunk, is_padding: bool) -> Batch:
        """It names a sample once, in however many rows it lies."""
        assert chunk.lengths is not None
        _, firsts, sample = np.unique(chunk.plan_index, return_index=True, return_inverse=True)
        order, lengths = firsts.argsort(), np.bincount(sample, chunk.lengths).astype(np.int64)
        return Batch(value, chunk.ids[firsts[order]], is_padding, lengths[order])

    def form_last(self, ranks: int, drop_last: bool) -> None:
        """Only the last step gets padding."""
        self._unbatch()
        size = self._policy.batch_size
        rows = [row for batches in self._group(self._policy) for batch in batches for row in batch]
        steps, over = divmod(len(rows), ranks * size)
        # If the last step has fewer rows than there are ranks, the last two share theirs evenly.
        shared = 2 if 0 < over < ranks and steps and size > 1 and not drop_last else 1
        full = (steps - shared + 1) * ranks * size
        batches, rest = in_batches(rows[:full], size), [] if drop_last else rows[full:]
        if 0 < len(rest) < ranks:
            # Shorter rows, so that no rank has to repeat another's. A row of one token would have no target.
            items = items_in([tuple(rest)])
            length = min(max(-(-sum(map(self._lengths.__getitem__, items)) // ranks), 2), self._policy.capacity // size)
            rest = [row for (row,) in chain(*cut_into_rows(items, self._lengths, length, 1))]
        count = min(shared * ranks, len(rest))
        bounds = [len(rest) * number // max(count, 1) for number in range(count + 1)]
        self.unbatched = []
        self._add(batches + [tuple(rest[start:stop]) for start, stop in pairwise(bounds)])

    def _whole(self, items: list[Item]) -> Chunk:
        return super().samples(list(dict.fromkeys(map(index_of_item, items))))

    def _in_order(self, items: list[Item]) -> list[Item]:
        return items

    def _group(self, policy: Policy) -> tuple[list[Group], list[Group]]:
        if self._shuffles:
            # A step of a mixture comes sorted by part. What is begun goes first, so that it is soon finished.
            items = rejoined(self.unbatched)
            begun: list[Piece] = [item for item in items if isinstance(item, tuple)]
            whole = [item for item in items if not isinstance(item, tuple)]
            self.unbatched = [*begun, *map(whole.__getitem__, shuffled(len(whole), self._pool_key()).tolist())]
        return super()._group(policy)
