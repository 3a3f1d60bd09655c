"""Weighs each batch within its optimizer step, so that the gradient is that of one big batch.

Lightning divides each loss by the accumulation, also in a short last one, and the ranks average their gradients. So a
batch's mean loss needs the factor: its targets, divided by those of an average batch of the optimizer step.
"""

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from itertools import islice, zip_longest
from time import perf_counter
from typing import Any

from ..batching.batcher import Batch, PlannedWindow
from ..batching.targets import count_targets, token_labels
from ..plan import PassPosition
from ..ranks.group import RankGroup, SingleRank
from ..sources.mix import mixture_of
from ..spec.spec import Spec
from ..workers.prefetcher import Prefetcher
from .link import Batches, Link, Pull, Stepping
from .target import Target

Average = float | PlannedWindow | None
_MOST_AHEAD, _MOST_BYTES_AHEAD = 15, 32 << 20


class CountTargets(Link):
    """It holds the batches of one optimizer step, its *window*, and adds up their targets with the other ranks.

    An exchange takes about half a millisecond, so where batches are small it holds more, and one serves several steps.

    Where the targets are the records of planned batches, the plan has that sum. Then it holds nothing, no rank waits,
    and the factor is worked out only if `batch_info` is asked.
    """

    def __init__(self, spec: Spec, workers: Prefetcher, target: Target) -> None:
        super().__init__(spec, workers, target)
        self._stepping = Stepping()
        self._own: deque[float] = deque()
        """The targets of the batch in hand and of those that are started."""
        self._of_all: deque[float] = deque()
        """Their means over the ranks, as far as known. A rank that has met an error knows as many as the others."""
        # Otherwise the first batch shows whether there are labels, since all have the same fields.
        mix = mixture_of(spec.opened)
        may_differ = mix and (mix.one_part or spec.options.batch_size == 1)
        is_unplanned = may_differ or spec.synced or spec.hooks.count_targets or spec.options.on_error == "shrink"
        self._must_count: bool | None = True if is_unplanned else None

    @staticmethod
    def is_wanted(spec: Spec, target: Target) -> bool:
        return spec.hooks.split == "train"

    def lead(self, given: int) -> int:
        return self._stepping.accumulate - 1 + super().lead(given) if self._must_count else 0

    def start(self, batch: Batch) -> Callable[[], Batch]:
        if self._must_count is None:
            self._must_count = token_labels(batch.value) is not None
        if self._must_count:
            hook, is_causal = self.spec.hooks.count_targets, self._stepping.is_causal
            own = 0 if batch.is_padding else count_targets(batch.value, len(batch.ids), is_causal, hook)
            self._own.append(own)
        return lambda: batch

    def batches(self, before: Callable[[PassPosition], Batches], chain: Pull, position: PassPosition) -> Batches:
        if not self.goes_on_at(position):
            self._own.clear()
            self._of_all.clear()
        steps, left, expected = super().batches(before, chain, position), 0, -1
        average: Average = None
        is_held = True
        while True:
            if is_held and self._must_count is False:
                steps, is_held = before(position), False
            number = self.number(chain)
            if opens := not left or number != expected:
                self._stepping = chain.find_stepping()
            if (step := next(steps, None)) is None:
                return
            if opens:
                left, average = self._open(chain, number, position, step[0])
            (batch, position), left, expected = step, left - 1, number + 1
            yield self._weighed(batch, average), position

    def _open(self, chain: Pull, number: int, position: PassPosition, first: Batch) -> tuple[int, Average]:
        """The batches of the window that starts here, and the targets of an average one if those can be known."""
        spec, (accumulate, limit, carried, _, may_talk) = self.spec, self._stepping
        size = int(max(min(accumulate - (number + (carried or 0)) % accumulate, min(limit, chain.end) - number), 1))
        divisor = accumulate if carried is None else None
        if not self._must_count:
            return size, PlannedWindow(position, size, divisor)
        if len(self._of_all) < size:
            group = SingleRank() if spec.world_size == 1 else chain.find_group() if spec.synced or may_talk else None
            if group is None:
                self._of_all.clear()
                return size, None
            self._exchange(group, first)
        size = min(size, len(self._of_all))
        return size, sum(islice(self._of_all, size)) / (divisor or size) or 1.0

    def _exchange(self, group: RankGroup, first: Batch) -> None:
        new, size = list(self._own)[len(self._of_all) :], _bytes_of(first.value) if group.size > 1 else 0
        began, (totals, size) = perf_counter(), group.reduce((new, size), _merged)
        self.workers.waited_for_ranks(perf_counter() - began)
        self._of_all.extend(total / group.size for total in totals)
        self.ahead = min(_MOST_BYTES_AHEAD // max(size, 1), _MOST_AHEAD) * (group.size > 1)

    def _weighed(self, batch: Batch, average: Average) -> Batch:
        own = self._own.popleft() if self._own else 0
        if not isinstance(average, float):
            return Batch(*batch[:-1], average)
        self._of_all.popleft()
        if _is_pack_for_transformers(batch.value):
            # Not a tensor, which Lightning would round or overflow under half precision.
            batch.value["num_items_in_batch"] = average
            return batch
        return batch._replace(loss_scale=own / average)


def _merged(reports: list[tuple[list[float], int]]) -> tuple[list[float], int]:
    """A rank that has met an error has fewer counts."""
    counts, sizes = zip(*reports, strict=True)
    return list(map(sum, zip_longest(*counts, fillvalue=0))), max(sizes)


def _bytes_of(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_bytes_of, value.values() if isinstance(value, Mapping) else value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)


def _is_pack_for_transformers(value: Any) -> bool:
    return isinstance(value, MutableMapping) and "cu_seq_lens_q" in value and "labels" in value


def loss_scale_of(spec: Spec, batch: Batch) -> float | None:
    """None if the other ranks' targets are unknown."""
    if batch.is_padding:
        return 0.0
    if not isinstance(batch.loss_scale, PlannedWindow):
        return batch.loss_scale
    (position, batches, divisor), ranks = batch.loss_scale, spec.world_size
    records, wanted, found = 0, batches * ranks, 0
    while wanted:
        schedule, first = spec.data.schedule(position), position.step * spec.batch_ranks + position.played
        # Batches that were played before a resume come again as padding.
        some = min(wanted, schedule.steps * spec.batch_ranks - first // ranks * ranks)
        records += schedule.records_in(first, first // ranks * ranks + some)
        found += some
        position, wanted = position.next_pass(), wanted - some if spec.steps_per_epoch or not records else 0
    return len(batch.ids) * (ranks * divisor if divisor else found) / records
