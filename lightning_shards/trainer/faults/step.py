"""How far Lightning has got with the batch in hand, so that a checkpoint may be taken at any line.

Lightning counts a batch a little after its optimizer step, and steps the schedulers later still. In between, its
counters say less than the weights do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer

from ..internals import loops, methods
from ..internals.wrappers import Method, Wrappers


@dataclass
class TrainingStep:
    before: loops.Counts
    yielded_before: int = 0
    """The batches that the loader had given in this epoch."""
    updating: bool = False
    """An optimizer has its gradients, and has not returned."""
    updated: set[int] = field(default_factory=set)
    """The ids of the optimizers that have returned."""
    global_step: int = 0
    """What it is once Lightning has counted those."""
    scheduler_epochs: list[Any] = field(default_factory=list)
    finished: bool = False
    """Its validation and all else is done, too."""
    ended_epoch: bool = False
    """There was no batch, or a hook has skipped the rest of the epoch."""


class StepWatch:
    def __init__(self, trainer: Trainer, wrappers: Wrappers) -> None:
        self._trainer = trainer
        self.yielded: Callable[[], int] = int
        self.step = TrainingStep(loops.counts(trainer), finished=True)
        self.steps_finished = 0
        self.batches_at_update = 0
        """How many batches were trained on once the last step of an optimizer was counted."""
        wrappers.wrap(methods.training_step(trainer), self._advance)
        wrappers.wrap(methods.end_of_step(trainer), self._end)
        wrappers.wrap(methods.after_backward(trainer), self._after_backward)
        wrappers.wrap(Method(trainer.precision_plugin, "optimizer_step"), self._optimizer_step)

    @property
    def is_counted(self) -> bool:
        return loops.batches_processed(self._trainer) > self.step.before.batches

    @property
    def is_uncounted(self) -> bool:
        """Whether the weights hold a batch that Lightning has yet to count."""
        return bool(self.step.updated) and not self.step.finished and not self.is_counted

    @property
    def is_winding_up(self) -> bool:
        """Whether the batch is trained on, and hooks or a validation are still to come."""
        return not self.step.finished and (self.is_counted or self.is_uncounted)

    @property
    def is_half_applied(self) -> bool:
        """Whether the weights hold a part of this batch's update, which no resume could complete or undo."""
        step = self.step
        if step.finished or self.is_counted:
            return False
        return step.updating or 0 < len(step.updated) < len(self._trainer.optimizers)

    def accumulated_by_hand(self, batches: int) -> int:
        """Under manual optimization: how many of so many batches have only gone into gradients."""
        weights = (
            one for optimizer in self._trainer.optimizers for group in optimizer.param_groups for one in group["params"]
        )
        return batches - self.batches_at_update if any(weight.grad is not None for weight in weights) else 0

    def unfinished(self) -> dict[str, Any]:
        """What a resume has to make up for."""
        trainer, step = self._trainer, self.step
        if step.finished or not step.updated:
            return {}
        owed = loops.due_schedulers(trainer)[loops.counts(trainer).scheduler_steps - step.before.scheduler_steps :]
        # One that has stepped and is not yet counted.
        owed = [number for number in owed if _scheduler_epochs(trainer)[number] == step.scheduler_epochs[number]]
        unfinished = {"global_step": step.global_step > trainer.global_step and step.global_step, "schedulers": owed}
        return {name: value for name, value in unfinished.items() if value}

    def _advance(self, advance: Callable[..., None], *args: Any) -> None:
        self.step = TrainingStep(loops.counts(self._trainer), self.yielded())
        try:
            advance(*args)
        except StopIteration:
            self.step.finished = self.step.ended_epoch = True
            raise

    def _end(self, end: Callable[..., None], *args: Any) -> None:
        end(*args)
        self.step.finished = True
        self.steps_finished += 1

    def _after_backward(self, hooks: Callable[..., None], *args: Any) -> None:
        hooks(*args)
        self.step.updating = True

    def _optimizer_step(self, update: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = update(optimizer, *args, **kwargs)
        trainer, step = self._trainer, self.step
        step.global_step = trainer.global_step + loops.counts_update(trainer)
        step.scheduler_epochs = _scheduler_epochs(trainer)
        self.batches_at_update = step.before.batches + 1
        step.updated.add(id(optimizer))
        step.updating = False
        return result


def _scheduler_epochs(trainer: Trainer) -> list[Any]:
    return [getattr(config.scheduler, "last_epoch", None) for config in trainer.lr_scheduler_configs]
