"""The loader that `fit` gets."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...base.errors import OptionError
from ...spec.spec import Spec
from ...stream.loader import Loader
from ...stream.state import EpochPosition
from ..internals import loops
from ..internals.quirks import is_scaling_batch_size
from .schedules import warn_if_asked_for_steps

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
        self._tracker = tracker
        if self.stream.epoch_steps is None and tracker.trainer.is_global_zero:
            warn_if_asked_for_steps(tracker.trainer)
        start = self.first_position(tracker.trainer.current_epoch)
        self.begin(start, self.stream.steps_left(start), {})

    def begin(self, start: EpochPosition, count: int | None, trail: dict[int, EpochPosition]) -> None:
        """Makes the next iteration give so many batches from this position, and note their positions in `trail`."""
        self.stream.move_to(start)
        self._count, self._trail = count, trail

    def set_epoch(self, epoch: int) -> None:
        if self._refused and not is_scaling_batch_size():
            self._refused.check_has_a_step()
        self._tracker.begin_epoch(self, epoch)

    def __len__(self) -> int:
        """Always the whole epoch: after a resume, Lightning counts on from the steps that are done."""
        return self.stream.epoch_steps or self.stream.spec.length()

    def __iter__(self) -> Iterator[Any]:
        tracker, trainer, stream = self._tracker, self._tracker.trainer, self.stream
        in_use = loops.loaders_in_use(trainer)["train"]
        if tracker.loader is not self and self in in_use and not tracker.rejoin(self):
            return  # Lightning reads ahead before it has announced the epoch. See loops.fetch_anew.
        for value in stream.batches(self._count):
            if tracker.loader is None and self not in in_use and loops.is_fetching(trainer):
                raise OptionError(
                    "The training loader is wrapped in an object that hides the epoch from it, so every epoch would "
                    "be the same. Give the wrapper `batch_sampler = loader.batch_sampler`, and have it yield one "
                    "batch for each that it takes."
                )
            # Batches yielded are not batches trained on, so the positions of the last few are kept.
            self._trail[stream.reached.done] = stream.reached
            self._trail.pop(stream.reached.done - trainer.accumulate_grad_batches - _READ_AHEAD, None)
            yield value
        if (
            tracker.loader is self
            and stream.epoch_steps is None
            and loops.never_validates(trainer, stream.reached.done)
        ):
            warnings.warn(
                f"The epoch ended after {stream.reached.done} steps, before val_check_interval or limit_train_batches "
                "was reached, so Lightning skips its validation. Lower that option, or use steps_per_epoch.",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        """A second copy. Lightning files the first under the DataModule's class name, and drops it on a rename."""
        return self._tracker.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The tracker has read it from the checkpoint already. Lightning does not always call this."""

    def first_position(self, epoch: int) -> EpochPosition:
        """Where an epoch starts when nothing is known of those before it."""
        return self.stream.fresh_pass(epoch) if self.stream.spec.synced else self.stream.start_of(epoch)
