"""Warns of learning-rate schedules that are shorter than the run."""

import math
import warnings
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, PolynomialLR, SequentialLR

from ...base.torch_internals import last_stage_of
from ..internals.quirks import is_estimating_steps

# The attribute with the total steps, and what happens after them.
_ENDING = {
    OneCycleLR: ("total_steps", "fail"),
    CosineAnnealingLR: ("T_max", "rise again"),
    PolynomialLR: ("total_iters", "stay at 0"),
}
# Epochs round up to whole optimizer steps, and a rate is near 0 for this share of its steps past the end.
_HARMLESS = 0.02


def warn_if_asked_for_steps(trainer: Trainer) -> None:
    """For a training loader with no length, as it is made."""
    if trainer.max_steps == -1 and is_estimating_steps():
        warnings.warn(
            "trainer.estimated_stepping_batches is -1, since the number of training steps depends on the data, and a "
            'schedule made from it is wrong. Pass steps_per_epoch="auto" or a number, or give the Trainer max_steps.',
            stacklevel=1,
        )


def warn_of_short_schedules(trainer: Trainer, epoch: int, done: int) -> None:
    """For a run that resumes after `done` batches of this epoch. A checkpoint restores a schedule's total steps."""
    batches, accumulate = trainer.num_training_batches, trainer.accumulate_grad_batches
    if batches == math.inf or not trainer.lightning_module.automatic_optimization:
        return
    epochs = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) - epoch
    left = epochs * math.ceil(batches / accumulate) - math.ceil(done / accumulate)
    if trainer.max_steps >= 0:
        left = min(left, trainer.max_steps - trainer.global_step)
    for config in trainer.lr_scheduler_configs:
        schedule: Any = config.scheduler
        start, last = last_stage_of(schedule) if isinstance(schedule, SequentialLR) else (0, schedule)
        kind = next((kind for kind in _ENDING if isinstance(last, kind)), None)
        if kind is None or (config.interval, config.frequency) != ("step", 1):
            continue
        name, ending = _ENDING[kind]
        total = start + getattr(last, name)
        has, spare = total - schedule.last_epoch, 0 if ending == "fail" else max(total * _HARMLESS, 1)
        # A cosine that is past its end already is meant to go round.
        if has >= 0 and has + spare < left < math.inf:
            warnings.warn(
                f"The checkpoint's {type(last).__name__} has {has:,} steps left, and will {ending} after them, since "
                f"this run has {left:,}. On fewer ranks, raise accumulate_grad_batches to keep the global batch. To go "
                "past the earlier max_steps or max_epochs, use a LambdaLR, whose function is not in the checkpoint.",
                stacklevel=1,
            )
