"""Reads the checkpoint that Lightning is loading, and rewrites the progress counters on a resume.

Lightning restarts differently after each kind of checkpoint, keeps the old batch index against a new
length, and leaves counters that spoil the next resume. So a resume rewrites them into one of two clean
states: at the start of an epoch, or between two batches of one.
"""

import traceback
from typing import IO, Any

from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import Trainer
from lightning.pytorch.loops.loop import _Loop

from .loops import Progress, is_validation_due


def was_restored(trainer: Trainer) -> bool:
    return trainer.fit_loop._loaded_from_state_dict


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


def saved_state_of(trainer: Trainer, loader: Any) -> dict[str, Any] | None:
    """What the checkpoint holds for a training loader that Lightning is setting up."""
    frame: Any = next(frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "setup_data")
    stateful = [one for one in frame.f_locals["combined_loader"].flattened if hasattr(one, "load_state_dict")]
    states = states_to_load(trainer)
    return states[stateful.index(loader)] if len(states) == len(stateful) else None


def read_checkpoint(path: Any | IO[bytes], weights_only: bool | None) -> dict[str, Any]:
    """Without its tensors' data."""
    checkpoint: dict[str, Any] = _load(path, map_location="meta", weights_only=weights_only)
    return checkpoint


def _fit_loop_in_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop") or {}


def _counters(count: int, begun: bool = False) -> dict[str, int]:
    return {"ready": count + begun, "started": count + begun, "processed": count, "completed": count}


def _epoch_counters(epoch: int, within: bool) -> dict[str, dict[str, int]]:
    return {"total": _counters(epoch, within), "current": _counters(epoch, within)}
