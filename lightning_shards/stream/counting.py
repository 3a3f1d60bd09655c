"""Weighs each batch within its optimizer step, so that the gradient is that of one big batch.

Lightning divides each loss by the accumulation, also in a short last one, and the ranks average their gradients. So a
batch's mean loss needs the factor: its targets, divided by those of an average batch of the optimizer step.
"""

from collections import deque
from collections.abc import Callable, MutableMapping
from time import perf_counter
from typing import Any

from ..batching.batcher import Batch, PlannedWindow
from ..batching.targets import count_targets, token_labels
from ..plan import PassPosition
from ..ranks.group import SingleRank
from ..spec.spec import Spec
from ..workers.prefetcher import Prefetcher
from .link import Batches, Link, Pull, Stepping
from .target import Target


class CountTargets(Link):
    """It holds the batches of one optimizer step, its *window*, and adds up their targets with the other ranks.

    Where the targets are the records of planned batches, the plan has that sum. Then it holds nothing, no rank waits,
    and the factor is worked out only if `batch_info` is asked.
    """

    def __init__(self, spec: Spec, workers: Prefetcher, target: Target) -> None:
        super().__init__(spec, workers, target)
        self._stepping = Stepping()
        self._counts: deque[float] = deque()
        """Of the batch in hand and those that are started, after any that were dropped."""
        # The first batch shows whether there are labels. It has the same fields on all ranks.
        is_unplanned = spec.synced or spec.hooks.count_targets or spec.options.on_error == "shrink"
        self._must_count: bool | None = True if is_unplanned else None

    @staticmethod
    def is_wanted(spec: Spec, target: Target) -> bool:
        return spec.hooks.split == "train"

    def lead(self, given: int) -> int:
        return self._stepping.accumulate - 1 if self._must_count else 0

    def start(self, batch: Batch) -> Callable[[], Batch]:
        if self._must_count is None:
            self._must_count = token_labels(batch.value) is not None
        if self._must_count:
            hook, is_causal = self.spec.hooks.count_targets, self._stepping.is_causal
            self._counts.append(0 if batch.is_padding else count_targets(batch.value, len(batch.ids), is_causal, hook))
        return lambda: batch

    def batches(self, before: Callable[[PassPosition], Batches], chain: Pull, position: PassPosition) -> Batches:
        steps, left, expected = super().batches(before, chain, position), 0, -1
        average: float | PlannedWindow | None = None
        while True:
            number = self.number(chain)
            if opens := not left or number != expected:
                self._stepping = chain.find_stepping()
            if (step := next(steps, None)) is None:
                return
            if opens:
                left, average = self._open(chain, number, position)
            (batch, position), left, expected = step, left - 1, number + 1
            yield self._weighed(batch, average), position

    def _open(self, chain: Pull, number: int, position: PassPosition) -> tuple[int, float | PlannedWindow | None]:
        """The batches of the window that starts here, and the targets of an average one if those can be known."""
        spec, (accumulate, limit, carried, _, may_talk) = self.spec, self._stepping
        size = int(max(min(accumulate - (number + (carried or 0)) % accumulate, min(limit, chain.end) - number), 1))
        if not self._must_count:
            return size, PlannedWindow(position, size, accumulate if carried is None else size)
        while len(self._counts) > len(self.started) + 1:
            self._counts.popleft()
        counts = list(self._counts)[:size]
        group = SingleRank() if spec.world_size == 1 else chain.find_group() if spec.synced or may_talk else None
        if group is None:
            return len(counts), None
        began, total = perf_counter(), group.reduce(sum(counts), sum)
        self.workers.waited_for_ranks(perf_counter() - began)
        # A window that goes on in the next epoch counts for its share of the batches.
        return len(counts), total / (group.size * (accumulate if carried is None else len(counts))) or 1.0

    def _weighed(self, batch: Batch, average: float | PlannedWindow | None) -> Batch:
        if not isinstance(average, float):
            return Batch(*batch[:-1], average)
        if _is_pack_for_transformers(batch.value):
            # Not a tensor, which Lightning would round or overflow under half precision.
            batch.value["num_items_in_batch"] = average
            return batch
        return batch._replace(loss_scale=self._counts[-len(self.started) - 1] / average)


def _is_pack_for_transformers(value: Any) -> bool:
    return isinstance(value, MutableMapping) and "cu_seq_lens_q" in value and "labels" in value


def loss_scale_of(spec: Spec, batch: Batch) -> float | None:
    """None if the other ranks' targets are unknown."""
    if batch.is_padding:
        return 0.0
    if not isinstance(batch.loss_scale, PlannedWindow):
        return batch.loss_scale
    (position, batches, divisor), ranks = batch.loss_scale, spec.world_size
    records, wanted = 0, batches * ranks
    while wanted:
        schedule, first = spec.data.schedule(position), position.step * spec.batch_ranks + position.played
        # Batches that were played before a resume come again as padding.
        some = min(wanted, schedule.steps * spec.batch_ranks - first // ranks * ranks)
        records += schedule.records_in(first, first // ranks * ranks + some)
        position, wanted = position.next_pass(), wanted - some if spec.steps_per_epoch or not records else 0
    return len(batch.ids) * ranks * divisor / records
