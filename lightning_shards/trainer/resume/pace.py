"""Keeps a learning-rate schedule in step with the share of the data that is done.

A schedule over `max_epochs` counts on a number of optimizer steps in each epoch. With `keep` or `batching`, that is an
estimate, and after a resume it may be that of another global batch. So the schedulers get their own count, in *ticks*:
`per_epoch` of them in each epoch, spread evenly over the steps that it really has.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from ...base.errors import OptionError
from ...spec.estimates import with_estimates
from ...spec.spec import Spec
from ..agreement import TrainerAgreement
from ..internals import fetching, loops, methods
from ..internals.quirks import is_tuning
from ..internals.wrappers import Wrappers
from .carrying_over import EpochLength
from .replay import FreshSchedules


class Pace:
    """Of one `fit`. Until it `is_on`, a tick is a step, as Lightning has it."""

    def __init__(
        self, trainer: Trainer, wrappers: Wrappers, ranks: TrainerAgreement, spec_in_use: Callable[[], Spec | None]
    ) -> None:
        self._trainer, self._ranks, self._spec_in_use = trainer, ranks, spec_in_use
        self.is_on = False
        self._per_epoch: int | None = None
        self._total: int | float | None = None
        """What `estimated_stepping_batches` has answered."""
        self._ticks, self._line = 0, (0, 0, 1)
        """In this epoch; and a step, the ticks that were left at it, and the steps that were."""
        self._is_tuning = False
        self._fresh = FreshSchedules(trainer, wrappers, lambda: self._total is not None)
        # A property can be replaced only in its class. Other Trainers get Lightning's.
        theirs: Any = type(trainer).estimated_stepping_batches
        ours = property(lambda one: self._estimate(theirs.fget(one)) if one is trainer else theirs.fget(one))
        wrappers.set(type(trainer), "estimated_stepping_batches", ours)
        self._tick = getattr(*methods.scheduler_steps(trainer))
        wrappers.wrap(methods.scheduler_steps(trainer), self._after_step)
        wrappers.wrap(methods.optimization(trainer), self._before_step)

    def state(self, spec: Spec, done: int) -> dict[str, Any]:
        """After so many batches of the epoch."""
        return {
            "is_on": self.is_on,
            "per_epoch": self._per_epoch if self.is_on else self._known_steps(),
            "ticks": self._ticks if self.is_on else done // self._trainer.accumulate_grad_batches,
            "total": None if self._total == math.inf else self._total,
            "global_batch": EpochLength.of(self._trainer, spec).global_batch,
        }

    def begin_epoch(self, spec: Spec, done: int, saved: Mapping[str, Any] | None, is_open_ended: bool) -> None:
        """`saved` is the state that this epoch resumes from. It is empty if the checkpoint has none."""
        self._is_tuning, step = is_tuning(), done // self._trainer.accumulate_grad_batches
        if self._is_tuning or not self._trainer.lightning_module.automatic_optimization:
            return
        self._ticks = step
        if saved is not None:
            self._resume(spec, step, saved)
        if is_open_ended and not self.is_on:
            self.is_on, self._per_epoch = True, self._steps(spec)
        if self.is_on and self._per_epoch:
            left, steps = max(self._per_epoch - self._ticks, 0), self._steps(spec)
            # Without a length, the ticks are all that tells how much of the epoch is left.
            self._line = step, left, max(steps - step if self._is_exact(spec) else left * steps // self._per_epoch, 1)

    def _estimate(self, lightnings: int | float) -> int | float:
        trainer, spec = self._trainer, self._spec_in_use()
        if spec is None or trainer.max_epochs in (None, -1):
            self._total = lightnings
            return lightnings
        per_epoch = self._per_epoch or self._steps(spec)
        total = per_epoch * max(trainer.max_epochs or 0, 1)
        if 0 <= trainer.max_steps < total:
            total = trainer.max_steps
        elif not self.is_on and trainer.lightning_module.automatic_optimization:
            self.is_on, self._per_epoch = True, per_epoch
            self.begin_epoch(spec, loops.batches_begun(trainer) * fetching.is_fetching(trainer), None, False)
        self._total = total
        return total

    def _resume(self, spec: Spec, step: int, saved: Mapping[str, Any]) -> None:
        """A schedule that was sized for this run is replayed up to here. One that was not keeps its own ticks."""
        trainer, global_batch = self._trainer, EpochLength.of(self._trainer, spec).global_batch
        has_changed = saved.get("global_batch", global_batch) != global_batch and trainer.max_steps == -1
        if not (self._fresh.were_sized or (self._fresh.exist() and (has_changed or saved.get("is_on")))):
            return
        if self._fresh.were_sized and not self.is_on:
            # It goes by `max_steps`.
            if saved.get("total") not in (None, self._total):
                self._fresh.replay(trainer.global_step)
            return
        try:
            now = self._steps(spec)
        except OptionError:
            return  # No schedule can have been sized for the epochs of such data.
        before = saved.get("per_epoch") or max(round(now * global_batch / saved.get("global_batch", global_batch)), 1)
        ticks = min(saved.get("ticks", step), before)
        if self._fresh.were_sized:
            is_resized = (
                (saved["total"], before) != (self._total, now)
                if saved
                else trainer.global_step != trainer.current_epoch * now + step
            )
        else:
            is_resized = has_changed and self._fresh.differ()
        share = step if self._is_exact(spec) else ticks * now // before
        if is_resized and self._fresh.replay(trainer.current_epoch * now + share):
            before, ticks = now, share
        self.is_on, self._per_epoch, self._ticks = True, before, ticks

    def _before_step(self, optimize: Callable[..., Any], *args: Any) -> Any:
        if self.is_on and loops.is_last_step(self._trainer):
            self._tick_until(1)
        return optimize(*args)

    def _after_step(self, step: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        if not self.is_on or self._is_tuning or interval != "step" or update_plateau_schedulers:
            return step(interval, update_plateau_schedulers)
        first, ticks, steps = self._line
        taken = loops.batches_begun(self._trainer) // self._trainer.accumulate_grad_batches - first
        self._tick_until(0 if loops.is_last_step(self._trainer) else -(-ticks * max(steps - taken, 1) // steps))

    def _tick_until(self, left: int) -> None:
        if not (self._is_tuning or loops.is_accumulating(self._trainer)):
            while self._ticks < (self._per_epoch or 0) - left:
                self._tick("step", False)
                self._ticks += 1

    def _known_steps(self) -> int | None:
        batches = self._trainer.num_training_batches
        return None if batches == math.inf else math.ceil(batches / self._trainer.accumulate_grad_batches)

    def _is_exact(self, spec: Spec) -> bool:
        return bool(spec.steps_per_epoch or spec.has_length) and self._known_steps() is not None

    def _steps(self, spec: Spec) -> int:
        """Of the optimizer in a whole epoch."""
        known = self._known_steps()
        if known is not None and (self._is_exact(spec) or len(fetching.loaders_in_use(self._trainer)["train"]) > 1):
            return known
        try:
            guessed = spec if spec.steps_per_epoch else spec.but(options=replace(spec.options, steps_per_epoch="auto"))
            batches = with_estimates(guessed, self._ranks).steps_per_epoch or 1
        except OptionError as error:
            if known is not None:
                return known
            raise OptionError(
                "trainer.estimated_stepping_batches has nothing to go by: the number of steps in an epoch is unknown "
                "until the data has been read. Give the DataModule a number as steps_per_epoch, or the Trainer "
                "max_steps and no max_epochs."
            ) from error
        return min(math.ceil(batches / self._trainer.accumulate_grad_batches), known or batches)
