"""A checkpoint restores a schedule's total steps, and a resume on another global batch may take more than those."""

import math
import warnings

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import OneCycleLR


def warn_of_short_schedules(trainer: Trainer, epoch: int, done: int) -> None:
    """For a run that goes on after `done` batches of this epoch. OneCycleLR would fail only when its steps run out."""
    batches, accumulate = trainer.num_training_batches, trainer.accumulate_grad_batches
    if batches == math.inf or not trainer.lightning_module.automatic_optimization:
        return
    epochs = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) - epoch
    left = epochs * math.ceil(batches / accumulate) - math.ceil(done / accumulate)
    if trainer.max_steps >= 0:
        left = min(left, trainer.max_steps - trainer.global_step)
    for config in trainer.lr_scheduler_configs:
        schedule = config.scheduler
        is_cycle = isinstance(schedule, OneCycleLR) and (config.interval, config.frequency) == ("step", 1)
        if is_cycle and (has := vars(schedule)["total_steps"] - schedule.last_epoch) < left < math.inf:
            warnings.warn(
                f"The checkpoint's OneCycleLR has {has:,} steps left, and will fail after them, since this run has "
                f"{left:,}. On fewer ranks, raise accumulate_grad_batches to keep the global batch. For a longer run, "
                "use a LambdaLR, whose function is not in the checkpoint.",
                stacklevel=1,
            )
