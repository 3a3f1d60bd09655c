"""One training epoch as a checkpoint sees it: which of its batches are in the weights, and what is left to do."""

from dataclasses import dataclass, field, replace

from lightning.pytorch import Trainer

from ...stream.loader import Loader
from ...stream.state import EpochPosition
from ..faults.step import StepWatch
from ..internals import fetching, loops
from ..internals.loops import Progress
from ..internals.quirks import accumulated_by_strategy

# Batches, under manual optimization.
MOST_REWOUND = 4096


@dataclass
class Epoch:
    """From where Lightning announced it, which after a resume is not its start."""

    trainer: Trainer
    watch: StepWatch
    loader: Loader
    start: EpochPosition
    batches_before: int
    finished_before: int
    resumed: Progress | None = None
    previous: "Epoch | None" = None
    """Kept while a strategy still accumulates gradients of it."""
    trail: dict[int, EpochPosition] = field(default_factory=dict)
    """The positions after the last few batches that the loader gave, by their `done`."""

    def steps(self) -> int:
        """The batches that have been trained on."""
        watch = self.watch
        if not fetching.step_takes_iterator(self.trainer):
            return loops.batches_processed(self.trainer) + watch.is_uncounted - self.batches_before
        is_untrained = not (watch.step.finished or watch.is_winding_up)
        return (watch.step.yielded_before if is_untrained else self.yielded()) - self.start.done

    def yielded(self) -> int:
        return next(reversed(self.trail), self.start.done)

    def position_after(self, steps: int) -> EpochPosition:
        """Beside a longer loader, the epoch may go on after this one has ended."""
        done = self.start.done + steps
        return self.trail[min(done, self.yielded())]._replace(done=done) if steps else self.start

    def checkpoint(self) -> tuple[EpochPosition, Progress, bool]:
        """Where a resume goes on. The last value is true if that is back inside an epoch that has ended."""
        steps = self.steps()
        at = self.position_after(steps)
        progress = self._progress(at, steps)
        # Gradients that are still being accumulated are in no checkpoint, so their batches are not trained on.
        lost = accumulated_by_strategy(self.trainer)
        if lost is None and not self.trainer.lightning_module.automatic_optimization:
            lost = 0 if progress.ended else min(self.watch.accumulated_by_hand(progress.batches), steps, MOST_REWOUND)
        elif lost is None:
            lost = 0 if progress.ended else min(at.done % self.trainer.accumulate_grad_batches, steps)
        if not lost:
            return at, progress, False
        epoch, back = self, lost
        while back > steps and epoch.previous is not None:
            back, steps, epoch = back - steps, epoch.batches_before - epoch.previous.batches_before, epoch.previous
        rewound = Progress(progress.batches - lost, progress.logged_steps)
        return epoch.position_after(max(steps - back, 0)), rewound, progress.ended or epoch is not self

    def _progress(self, at: EpochPosition, steps: int) -> Progress:
        trainer, watch, step = self.trainer, self.watch, self.watch.step
        is_past_end = loops.epochs_ended(trainer) > at.epoch
        if self.resumed and not steps and watch.steps_finished == self.finished_before:
            owes = self.resumed.owes_validation and not loops.has_validated(trainer, 0)
            return replace(self.resumed, closed=self.resumed.ended and is_past_end, owes_validation=owes)
        on_last = steps and (step.ended_epoch or (loops.is_last_batch(trainer) and at.done >= self.yielded()))
        ended = bool(on_last or at.done >= trainer.num_training_batches or (self.resumed and self.resumed.ended))
        batches = loops.batches_processed(trainer) + watch.is_uncounted
        if not watch.is_winding_up:
            return Progress(batches, loops.logged_step(trainer), ended, ended and is_past_end)
        validated = loops.has_validated(trainer, step.before.validation_steps)
        owes = not validated and (trainer.validating or loops.is_validation_due(trainer))
        logged_steps = step.before.logged_steps + (not loops.is_accumulating(trainer))
        return Progress(batches, logged_steps, ended, ended and not (validated or owes), bool(owes))
