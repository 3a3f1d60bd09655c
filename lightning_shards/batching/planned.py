"""Equal steps where the plan knows every batch beforehand: a step of the plan is a batch, and no rank waits."""

from collections.abc import Iterator

from ..plan.position import PassPosition
from ..sources.chunk import concat_chunks
from .batcher import Batch, Batcher, Collator, StepChunks, Workers


class PlannedBatcher(Batcher):
    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    @staticmethod
    def in_worker(step: StepChunks, collator: Collator) -> Batch:
        chunk = concat_chunks(step.chunks)
        return Batch(collator(chunk.rows), chunk.ids, step.is_padding)

    def batches(self, position: PassPosition) -> Iterator[tuple[Batch, PassPosition]]:
        for step in range(position.step, self._workers.steps(position)):
            batch = self._workers.get(position)
            position = position.at(step + 1)
            yield batch, position
