"""Equal steps where the plan knows every batch beforehand: a step of the plan is a batch, and no rank waits."""

from collections.abc import Iterator

import torch

from ..formats.tokens.rows import TokenRows
from ..plan.position import PassPosition
from ..sources.chunk import concat_chunks
from .batcher import Batch, Batcher, Collator, StepChunks, Workers


class PlannedBatcher(Batcher):
    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    @staticmethod
    def in_worker(step: StepChunks, collator: Collator) -> Batch:
        chunk = concat_chunks(step.chunks)
        is_late = type(chunk.rows) is TokenRows and collator.hook is None
        return Batch(chunk.rows if is_late else collator(chunk.rows), chunk.ids, step.is_padding)

    def batches(self, position: PassPosition) -> Iterator[tuple[Batch, PassPosition]]:
        for step in range(position.step, self._workers.steps(position)):
            batch = finished(self._workers.get(position))
            position = position.at(step + 1)
            yield batch, position


def finished(batch: Batch) -> Batch:
    """Tokens become int64 only when their batch is taken. Until then they have as little as a quarter of the size."""
    if type(batch.value) is TokenRows:
        return Batch(torch.from_numpy(batch.value.column()), batch.ids, batch.is_padding)
    return batch
