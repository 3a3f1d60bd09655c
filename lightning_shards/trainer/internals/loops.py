"""Reads Lightning's progress counters, and what follows from them about the step in hand."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from .quirks import lightning_module


@dataclass(frozen=True)
class Progress:
    """What a checkpoint needs to know of the loops, besides the epoch and the steps done in it."""

    batches: int
    """Trained on in all epochs."""
    logged_steps: int
    """The step number that loggers are given."""
    ended: bool = False
    """The epoch has no more batches."""
    closed: bool = False
    """Nothing at all is left of the epoch."""
    owes_validation: bool = False


class Counts(NamedTuple):
    """Lightning's counters at one moment."""

    batches: int
    logged_steps: int
    scheduler_steps: int
    validation_steps: int


def batches_processed(trainer: Trainer) -> int:
    """Of all the counters, the one that is right at every kind of checkpoint."""
    processed: int = _batch_progress(trainer).total.processed
    return processed


def counts(trainer: Trainer) -> Counts:
    loop = trainer.fit_loop.epoch_loop
    return Counts(
        batches_processed(trainer),
        loop._batches_that_stepped,
        loop.scheduler_progress.total.completed,
        loop.val_loop.batch_progress.total.completed,
    )


def is_last_batch(trainer: Trainer) -> bool:
    """Lightning knows it as soon as it has fetched that batch."""
    is_last: bool = _batch_progress(trainer).is_last_batch
    return is_last


def epochs_ended(trainer: Trainer) -> int:
    """This rises just before `on_train_epoch_end`."""
    progress: Any = trainer.fit_loop.epoch_progress.current
    return int(progress.processed)


def has_validated(trainer: Trainer, since: int) -> bool:
    """Whether a validation has run to its last batch since the count of `validation_steps` was this."""
    progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    is_through = progress.is_last_batch and progress.current.completed == progress.current.ready
    return progress.total.completed > since and is_through


def counts_update(trainer: Trainer) -> bool:
    """Whether this call of the optimizer raises `global_step`. DeepSpeed's is also called while it accumulates."""
    return not (trainer.lightning_module.automatic_optimization and is_accumulating(trainer))


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def due_schedulers(trainer: Trainer) -> list[int]:
    """Those that Lightning steps just after this batch, in its order."""
    loop = trainer.fit_loop.epoch_loop
    if not trainer.lightning_module.automatic_optimization:
        return []
    intervals = [("step", loop.batch_idx + 1)] * (not is_accumulating(trainer))
    intervals += [("epoch", trainer.current_epoch + 1)] * loop._num_ready_batches_reached()
    return [
        number
        for interval, count in intervals
        for number, config in enumerate(trainer.lr_scheduler_configs)
        if config.interval == interval and count % config.frequency == 0 and not config.reduce_on_plateau
    ]


def set_global_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    progress: Any = (
        loop.automatic_optimization.optim_progress.optimizer.step
        if automatic
        else loop.manual_optimization.optim_step_progress
    )
    progress.total.completed = step


def current_progress(trainer: Trainer) -> Progress:
    return Progress(batches_processed(trainer), logged_step(trainer))


def is_validation_due(trainer: Trainer) -> bool:
    fetcher: Any = trainer.fit_loop._data_fetcher
    return trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def _batch_progress(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress


def logged_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def ends_before_validation(trainer: Trainer) -> bool:
    """Whether the epoch is at its last batch, and has not come to the batch after which Lightning would validate."""
    loop, interval = trainer.fit_loop.epoch_loop, trainer.val_check_batch or 0
    is_short = is_last_batch(trainer) and loop.batch_idx + 1 < interval
    return is_short and trainer.check_val_every_n_epoch is not None and loop._should_check_val_epoch()


def is_last_step(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def batches_begun(trainer: Trainer) -> int:
    """In this epoch."""
    return int(_batch_progress(trainer).current.ready)


def kept_predictions(trainer: Trainer, dataloader_idx: int) -> list[Any]:
    return trainer.predict_loop._predictions[dataloader_idx]


def strategy_timeout(trainer: Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def set_received_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def is_time_to_validate(trainer: Trainer) -> bool:
    """By this process's clock."""
    interval, last = (vars(trainer).get(name) for name in ("_val_check_time_interval", "_last_val_time"))
    return interval is not None and last is not None and time.monotonic() - last >= interval


def choose_validation(trainer: Trainer, choose: Callable[[], bool], is_time: bool) -> bool:
    """Lightning's choice, with `is_time` in place of its clock. Just after a resume, the checkpoint decides."""
    loop, settings = trainer.fit_loop.epoch_loop, vars(trainer)
    is_time = loop.val_loop.restarted_mid_evaluation if loop.restarting else is_time
    interval, settings["_val_check_time_interval"] = settings["_val_check_time_interval"], 0 if is_time else math.inf
    try:
        return choose()
    finally:
        settings["_val_check_time_interval"] = interval


def is_spawned(trainer: Trainer) -> bool:
    launchers = lightning_module(trainer, "strategies.launchers")
    return type(trainer.strategy.launcher) is launchers._MultiProcessingLauncher
