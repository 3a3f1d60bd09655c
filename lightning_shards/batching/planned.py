"""Equal steps where the plan knows every batch beforehand: a step of the plan is a batch, and no rank waits."""

import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ..base.errors import printable
from ..contract import Chunk, NarrowRows, concat_chunks
from ..plan import PassPosition
from .batcher import Batch, Batcher, Collator, StepChunks, Turns, Workers
from .skips import SkipCounts

_MOST_NAMED = 1000


class Shrinking(NamedTuple):
    """For `on_error="shrink"`."""

    split: str
    max_bad_share: float
    records: float
    """What that is a share of."""


class PlannedBatcher(Batcher):
    def __init__(self, workers: Workers, turns: Turns, shrinking: Shrinking | None) -> None:
        self._workers, self._turns, self._shrinking = workers, turns, shrinking
        self._skipped = SkipCounts()
        self._known: set[int] = set()
        self._expected: PassPosition | None = None

    @staticmethod
    def in_worker(step: StepChunks, collator: Collator) -> Batch:
        chunk = concat_chunks(step.chunks)
        return Batch(
            chunk.rows if _is_late(chunk, collator) else collator(chunk.rows, chunk.ids),
            chunk.ids,
            step.is_padding,
            None,
            tuple(zip(step.skipped.places, step.skipped.examples, strict=True)) if step.skipped.bad else (),
        )

    def batches(self, position: PassPosition) -> Iterator[tuple[Batch, PassPosition]]:
        if position is not self._expected:
            self.report()
        played, position = position.played, position.at(position.step)
        turns, all_turns = self._turns.left(played), self._turns.left(0)
        for rank, _ in turns:
            self._workers.expect(position, rank)
        for step in range(position.step, self._workers.steps(position)):
            following = position.at(step + 1)
            for rank, after in turns:
                batch = finished(self._workers.get(position, rank))
                if self._shrinking:
                    self._note(batch, self._shrinking)
                self._expected = position.within(after) if after else following
                place = position.pass_number, len(position.past), step, rank
                # The ids outlive the batch, and as they came, they would keep its memory from being used again.
                yield (
                    Batch(batch.value, batch.ids.copy(), batch.is_padding or rank < played, None, (), place),
                    self._expected,
                )
            position, played, turns = following, 0, all_turns
        self.report()

    def report(self) -> None:
        skipped, self._skipped, self._known = self._skipped, SkipCounts(), set()
        if self._shrinking and skipped.bad > _MOST_NAMED:
            skipped.report(self._shrinking.split)

    def _note(self, batch: Batch, shrinking: Shrinking) -> None:
        """A record that is drawn again counts once. Its message may differ: Pillow's has an address in memory."""
        split, max_bad_share, records = shrinking
        new = {hash(place): text for place, text in batch.bad if hash(place) not in self._known}
        self._known.update(new)
        bad = list(new.values())
        for text in bad[: max(_MOST_NAMED - self._skipped.bad, 0)]:
            warnings.warn(printable(f"A bad {split} record is left out of its batch. {text}"), stacklevel=1)
        self._skipped.add(
            SkipCounts(read=len(bad) + len(batch.ids) * (not batch.is_padding), bad=len(bad), examples=bad)
        )
        self._skipped.check(max_bad_share, records, finished=False)


def batches_of(chunk: Chunk, bounds: Iterable[tuple[int, int]], collator: Collator) -> Iterator[Batch]:
    """As `in_worker` gives them, for several steps that were read as one chunk and lack no record."""
    rows, ids = chunk.rows, chunk.ids
    if _is_late(chunk, collator):
        return (Batch(rows.slice(start, stop), ids[start:stop]) for start, stop in bounds)
    return (Batch(collator(rows.slice(start, stop), ids[start:stop]), ids[start:stop]) for start, stop in bounds)


def _is_late(chunk: Chunk, collator: Collator) -> bool:
    return type(chunk.rows) is NarrowRows and collator.hook is None


def finished(batch: Batch) -> Batch:
    """Tokens become int64 only when their batch is taken. Until then they have as little as a quarter of the size."""
    if type(batch.value) is NarrowRows:
        return Batch(torch.from_numpy(batch.value.column()), batch.ids, batch.is_padding, None, batch.bad)
    return batch
