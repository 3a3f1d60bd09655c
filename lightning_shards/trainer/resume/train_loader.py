"""The loader that `fit` gets."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from ...base.errors import OptionError
from ...spec.spec import Spec
from ...stream.loader import Loader
from ...stream.state import EpochPosition
from ..internals import fetching
from ..internals.quirks import is_scaling_batch_size
from .epoch import MOST_REWOUND

if TYPE_CHECKING:
    from .tracker import Tracker

# How many batches Lightning, or a prefetching wrapper, may hold beyond those trained on.
_READ_AHEAD = 64


class TrainLoader(Loader):
    """A loader whose position is kept by a `Tracker`, from the moment the Trainer announces an epoch to it."""

    def __init__(self, spec: Spec, tracker: "Tracker") -> None:
        # The Tuner goes on to the first batch size that is larger than the data. Only a real epoch is refused.
        self._refused = spec if spec.drops_everything and is_scaling_batch_size() else None
        super().__init__(replace(spec, options=replace(spec.options, drop_last=False)) if self._refused else spec)
        self.tracker = tracker
        start = self.first_position(tracker.trainer.current_epoch)
        self.begin(start, self.stream.steps_left(start), {})

    def begin(self, start: EpochPosition, count: int | None, trail: dict[int, EpochPosition]) -> None:
        """Makes the next iteration give so many batches from this position, and note their positions in `trail`."""
        self.stream.move_to(start)
        self._count, self._trail, self._has_ended = count, trail, False

    def set_epoch(self, epoch: int) -> None:
        if self._refused and not is_scaling_batch_size():
            self._refused.check_has_a_step()
        self.tracker.begin_epoch(self, epoch)

    def __len__(self) -> int:
        """Always the whole epoch: after a resume, Lightning counts on from the steps that are done."""
        return self.stream.epoch_steps or self.stream.spec.length()

    def __iter__(self) -> Iterator[Any]:
        tracker, trainer, stream = self.tracker, self.tracker.trainer, self.stream
        in_use = fetching.loaders_in_use(trainer)["train"]
        if tracker.loader is not self and self in in_use and not tracker.rejoin(self):
            return  # Lightning reads ahead before it has announced the epoch. See fetching.fetch_anew.
        if self._has_ended and len(in_use) > 1:
            # Lightning goes round a loader that is shorter than those beside it.
            stream.move_to(stream.reached._replace(position=stream.next_epoch(stream.reached).position))
            self._count = stream.spec.steps_per_epoch
        batches = self._noted(stream.batches(self._count), in_use)
        may_end_early = stream.spec.synced and not stream.spec.steps_per_epoch and len(in_use) == 1
        yield from self._with_last_announced(batches) if may_end_early and tracker.loader is self else batches
        self._has_ended = True

    def _with_last_announced(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Where Lightning counts on a limit, it would skip the last update and the validation of a shorter pass."""
        trainer, waiting = self.tracker.trainer, list(islice(batches, 1))
        while waiting:
            has_length = fetching.counts_on_a_length(trainer)
            is_sure = not has_length or self.stream.reached.done >= trainer.num_training_batches
            waiting += islice(batches, not is_sure)
            if len(waiting) == 1 and not is_sure:
                fetching.announce_last_batch(trainer)
            yield waiting.pop(0)
            waiting += islice(batches, is_sure and not waiting)

    def _noted(self, batches: Iterator[Any], in_use: list[Any]) -> Iterator[Any]:
        tracker, trainer, stream = self.tracker, self.tracker.trainer, self.stream
        is_manual = not trainer.lightning_module.automatic_optimization
        for value in batches:
            if tracker.loader is None and self not in in_use and fetching.is_fetching(trainer):
                raise OptionError(
                    "The training loader is wrapped in an object that hides the epoch from it, so every epoch would "
                    "be the same. Give the wrapper `batch_sampler = loader.batch_sampler`, and have it yield one "
                    "batch for each that it takes."
                )
            # Batches yielded are not batches trained on, so the positions of the last few are kept.
            self._trail[stream.reached.done] = stream.reached
            self._trail.pop(
                stream.reached.done - (MOST_REWOUND if is_manual else trainer.accumulate_grad_batches) - _READ_AHEAD,
                None,
            )
            yield value

    def state_dict(self) -> dict[str, Any]:
        """A second copy. Lightning files the first under the DataModule's class name, and drops it on a rename."""
        return self.tracker.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The tracker has read it from the checkpoint already. Lightning does not always call this."""

    def first_position(self, epoch: int) -> EpochPosition:
        """Where an epoch starts when nothing is known of those before it."""
        return self.stream.fresh_pass(epoch) if self.stream.spec.synced else self.stream.start_of(epoch)
