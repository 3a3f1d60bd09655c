"""Equal steps where the plan knows every batch beforehand: a step of the plan is a batch, and no rank waits."""

from collections.abc import Iterator

import torch

from ..formats.tokens.rows import TokenRows
from ..plan.position import PassPosition
from ..sources.chunk import concat_chunks
from .batcher import Batch, Batcher, Collator, StepChunks, Turns, Workers


class PlannedBatcher(Batcher):
    def __init__(self, workers: Workers, turns: Turns) -> None:
        self._workers, self._turns = workers, turns

    @staticmethod
    def in_worker(step: StepChunks, collator: Collator) -> Batch:
        chunk = concat_chunks(step.chunks)
        is_late = type(chunk.rows) is TokenRows and collator.hook is None
        return Batch(chunk.rows if is_late else collator(chunk.rows), chunk.ids, step.is_padding)

    def batches(self, position: PassPosition) -> Iterator[tuple[Batch, PassPosition]]:
        played, position = position.played, position.at(position.step)
        turns, all_turns = self._turns.left(played), self._turns.left(0)
        for rank, _ in turns:
            self._workers.expect(position, rank)
        for step in range(position.step, self._workers.steps(position)):
            following = position.at(step + 1)
            for rank, after in turns:
                batch = finished(self._workers.get(position, rank))
                batch = batch._replace(is_padding=True) if rank < played else batch
                yield batch, position.within(after) if after else following
            position, played, turns = following, 0, all_turns


def finished(batch: Batch) -> Batch:
    """Tokens become int64 only when their batch is taken. Until then they have as little as a quarter of the size."""
    if type(batch.value) is TokenRows:
        return Batch(torch.from_numpy(batch.value.column()), batch.ids, batch.is_padding)
    return batch
