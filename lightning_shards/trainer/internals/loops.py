"""Reads and rewrites Lightning's progress counters. These are internals, and all use of them is here.

Lightning restarts differently after each kind of checkpoint, keeps the old batch index against a new
length, and leaves counters that spoil the next resume. So a resume rewrites them into one of two clean
states: at the start of an epoch, or between two batches of one.
"""

import math
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import IO, Any, NamedTuple

from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import Trainer
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from .device_loader import DeviceLoader
from .quirks import lightning_module
from .wrappers import Method, Wrappers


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


def was_restored(trainer: Trainer) -> bool:
    return trainer.fit_loop._loaded_from_state_dict


def reloads(trainer: Trainer) -> bool:
    """Whether Lightning asks for new loaders between epochs."""
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]


def is_reloading(trainer: Trainer) -> bool:
    """Whether Lightning is about to replace the training loader, as it does on all ranks together."""
    return trainer.fit_loop._combined_loader is not None and bool(trainer.fit_loop._should_reload_train_dl)


def loader_states_in_checkpoint(trainer: Trainer) -> list[dict[str, Any]]:
    """Of the checkpoint being loaded, if any is."""
    return list(_fit_loop_in_checkpoint(trainer).get("state_dict", {}).get("combined_loader", ()))


def has_state_for(trainer: Trainer, datamodule: Any) -> bool:
    return type(datamodule).__qualname__ in trainer._checkpoint_connector._loaded_checkpoint


def states_to_load(trainer: Trainer) -> list[dict[str, Any]]:
    """Those of the training loaders, from a resume until Lightning has set the loaders up."""
    return trainer.fit_loop._combined_loader_states_to_load or loader_states_in_checkpoint(trainer)


def rewrite_checkpoint(trainer: Trainer, epoch: int, within: bool) -> None:
    """Sets the epoch in the checkpoint being loaded: Lightning may stop on it before it asks the loader anything."""
    if saved := _fit_loop_in_checkpoint(trainer):
        saved["epoch_progress"] = _epoch_counters(epoch, within)
        saved["epoch_loop.batch_progress"] = {**saved["epoch_loop.batch_progress"], "is_last_batch": False}


def rewrite_loops(trainer: Trainer, epoch: int, done: int, progress: Progress) -> None:
    """Makes batch `done` of this epoch the next. For the first `set_epoch` after a checkpoint was loaded."""
    fit_loop = trainer.fit_loop
    loop, within = fit_loop.epoch_loop, done > 0
    fit_loop.epoch_progress.load_state_dict(_epoch_counters(epoch, within))
    loop.batch_progress.load_state_dict(
        {"total": _counters(progress.batches), "current": _counters(done), "is_last_batch": progress.ended}
    )
    # One validation batch begun and not finished is Lightning's sign to validate first. It starts over.
    begun = _counters(0, begun=progress.owes_validation)
    loop.val_loop.batch_progress.load_state_dict({"total": begun, "current": _counters(0), "is_last_batch": False})
    # The fit loop's own setter would restart whenever max_steps is set.
    _Loop.restarting.fset(fit_loop, within)  # type: ignore[attr-defined]
    fit_loop.update_restart_stage()
    # Where validation is due, Lightning goes through the end of that step again, and counts it again.
    again = within and is_validation_due(trainer) and not loop._should_accumulate()
    loop._batches_that_stepped = progress.logged_steps - again


def is_validation_due(trainer: Trainer) -> bool:
    fetcher: Any = trainer.fit_loop._data_fetcher
    return trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def _fit_loop_in_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop") or {}


def _batch_progress(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress


def _counters(count: int, begun: bool = False) -> dict[str, int]:
    return {"ready": count + begun, "started": count + begun, "processed": count, "completed": count}


def _epoch_counters(epoch: int, within: bool) -> dict[str, dict[str, int]]:
    return {"total": _counters(epoch, within), "current": _counters(epoch, within)}


def loaders_in_use(trainer: Trainer) -> dict[str, list[Any]]:
    """The loaders that this run iterates, by stage."""
    validation = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    stages: dict[str, Any] = {
        "train": trainer.fit_loop,
        "val": validation,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    return {
        stage: [
            loader.loader if isinstance(loader, DeviceLoader) else loader
            for loader in getattr(loop._combined_loader, "flattened", [])
        ]
        for stage, loop in stages.items()
    }


def fetch_anew(trainer: Trainer) -> None:
    """Has Lightning iterate the training loader again, unless it is about to.

    It reads a loader without a length one batch ahead, and in the first epoch does so before it says which epoch.
    """
    fit_loop = trainer.fit_loop
    about_to = trainer.current_epoch > 0 and not fit_loop.is_resuming and not fit_loop.epoch_loop.restarting
    if fit_loop._data_fetcher is not None and not about_to:
        iter(fit_loop._data_fetcher)


def logged_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_fetching(trainer: Trainer) -> bool:
    """Whether training has begun to take batches."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and fetcher._start_profiler == trainer.fit_loop.epoch_loop._on_before_fetch


def step_takes_iterator(trainer: Trainer) -> bool:
    """Then a step may take several batches, and Lightning's counters count steps."""
    return is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True)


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


def counts_on_a_length(trainer: Trainer) -> bool:
    """If not, Lightning reads a batch ahead to learn which is the last."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and fetcher.length is not None


def announce_last_batch(trainer: Trainer) -> None:
    """Of the one that is being fetched, where that comes before the length that Lightning counts on."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.length = fetcher.fetched + 1


def drop_length(trainer: Trainer, wrappers: Wrappers) -> None:
    """Has this epoch go on until the loader ends."""
    fit_loop: Any = trainer.fit_loop
    wrappers.set(fit_loop, "max_batches", math.inf)
    fit_loop._combined_loader.limits = [math.inf]
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1:
        trainer.val_check_batch = math.inf


def evaluated_loader(trainer: Trainer, dataloader_idx: int) -> Any:
    """None if a batch comes from several."""
    loop: Any = trainer._active_loop
    loaders = loop._combined_loader.flattened
    loader = loaders[dataloader_idx] if len(loaders) == 1 or loop._combined_loader._mode == "sequential" else None
    return loader.loader if isinstance(loader, DeviceLoader) else loader


def kept_predictions(trainer: Trainer, dataloader_idx: int) -> list[Any]:
    return trainer.predict_loop._predictions[dataloader_idx]


def narrow_predictions(trainer: Trainer, wrappers: Wrappers, narrow: Callable[[], list[float]]) -> None:
    """`narrow` may change the loaders, and gives their new numbers of batches. The other hooks run even with none.

    It comes after the hooks at the start, which may yet load weights. Lightning would read a batch before those.
    """
    loop = trainer.predict_loop
    reset = loop.reset

    def reset_unread() -> None:
        limits, loop.max_batches = loop.max_batches, [0] * len(loop.max_batches)
        reset()
        loop.max_batches = limits

    def start(on_run_start: Callable[[], None]) -> None:
        on_run_start()
        loop.max_batches = narrow()
        reset()

    wrappers.set(loop, "reset", reset_unread)
    wrappers.wrap(Method(loop, "on_run_start"), start)


def trainer_that_sets_up() -> Trainer | None:
    """A loader that was passed to a Trainer gets no other sign of it than this call of `iter`, on the stack."""
    frame = sys._getframe(2)
    if frame.f_code.co_name != "_check_dataloader_iterable" or frame.f_back is None:
        return None
    trainer: Trainer = frame.f_back.f_locals.get("trainer") or frame.f_back.f_locals["self"].trainer
    return trainer


def saved_state_of(trainer: Trainer, loader: Any) -> dict[str, Any] | None:
    """What the checkpoint holds for a training loader that Lightning is setting up."""
    frame: Any = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "setup_data")
    stateful = [one for one in frame.f_locals["combined_loader"].flattened if hasattr(one, "load_state_dict")]
    states = states_to_load(trainer)
    return states[stateful.index(loader)] if len(states) == len(stateful) else None


def strategy_timeout(trainer: Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def set_received_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def read_checkpoint(path: Any | IO[bytes], weights_only: bool | None) -> dict[str, Any]:
    """Without its tensors' data."""
    checkpoint: dict[str, Any] = _load(path, map_location="meta", weights_only=weights_only)
    return checkpoint


# The methods that are wrapped.


def all_loops(trainer: Trainer) -> Method:
    return Method(trainer, "_run_stage")


def teardown(trainer: Trainer) -> Method:
    """It runs at the end of every run, however that ends."""
    return Method(trainer, "_teardown")


def training_step(trainer: Trainer) -> Method:
    """From fetching the batch to `on_train_batch_end`."""
    return Method(trainer.fit_loop.epoch_loop, "advance")


def end_of_step(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "on_advance_end")


def validation_step(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop.val_loop, "_evaluation_step")


def evaluation_steps(trainer: Trainer) -> list[Method]:
    """Each takes the batch, its index and that of its loader, and includes the hooks around the step."""
    evaluations = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    return [*(Method(loop, "_evaluation_step") for loop in evaluations), Method(trainer.predict_loop, "_predict_step")]


def training_epoch(trainer: Trainer) -> Method:
    """All its batches, after `on_train_epoch_start`."""
    return Method(trainer.fit_loop, "advance")


def optimization(trainer: Trainer) -> Method:
    """From the forward pass to the optimizer's step."""
    return Method(trainer.fit_loop.epoch_loop.automatic_optimization, "run")


def validation_choice(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "_should_check_val_fx")


def end_of_batches(trainer: Trainer) -> Method:
    """All ranks come here after a loader's last batch, and before anything asks for the epoch's metrics."""
    return Method(trainer._logger_connector, "epoch_end_reached")


def optimizer_restore(trainer: Trainer) -> Method:
    return Method(trainer._checkpoint_connector, "restore_optimizers_and_schedulers")


def after_backward(trainer: Trainer) -> Method:
    """The last hooks, and the clipping, before the optimizer changes the weights."""
    return Method(trainer.precision_plugin, "_after_closure")


def zero_grad_choice(trainer: Trainer) -> Method:
    """It returns what clears the gradients before this batch's backward pass, or None."""
    return Method(trainer.fit_loop.epoch_loop.automatic_optimization, "_make_zero_grad_fn")


def scheduler_steps(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "update_lr_schedulers")


def datamodule_restore(trainer: Trainer) -> Method:
    return Method(trainer._checkpoint_connector, "restore_datamodule")


def checkpoint_dump(trainer: Trainer) -> Method:
    return Method(trainer._checkpoint_connector, "dump_checkpoint")


def signal_setup(trainer: Trainer) -> Method:
    return Method(trainer._signal_connector, "register_signal_handlers")


def sigterm_handler(trainer: Trainer) -> Method:
    return Method(trainer._signal_connector, "_sigterm_notifier_fn")


def requeue_handler(trainer: Trainer) -> Method:
    return Method(trainer._signal_connector, "_slurm_sigusr_handler_fn")


def sigterm_broadcast(trainer: Trainer) -> Method:
    return Method(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def steps_outside_fit(trainer: Trainer) -> list[Method]:
    evaluations = [Method(loop, "_evaluation_step") for loop in (trainer.validate_loop, trainer.test_loop)]
    return [*evaluations, Method(trainer.predict_loop, "_predict_step")]


# Validation by the clock.


def timed_validation_choice(trainer: Trainer) -> Method | None:
    """None unless `val_check_interval` is a time."""
    is_timed = vars(trainer).get("_val_check_time_interval") is not None
    return Method(trainer.fit_loop.epoch_loop, "_should_check_val_fx") if is_timed else None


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


# Ranks that `multiprocessing` has started.


def is_spawned(trainer: Trainer) -> bool:
    launchers = lightning_module(trainer, "strategies.launchers")
    return type(trainer.strategy.launcher) is launchers._MultiProcessingLauncher


def whole_run(trainer: Trainer) -> Method:
    """From setting up the strategy to the `teardown` hooks."""
    return Method(trainer, "_run")


def result_for_parent(trainer: Trainer) -> Method:
    return Method(trainer.strategy.launcher, "_collect_rank_zero_results")


def end_after(trainer: Trainer, error: BaseException) -> None:
    """Calls the `on_exception` hooks, and tears down."""
    lightning_module(trainer, "trainer.call")._interrupt(trainer, error)
    trainer._teardown()
