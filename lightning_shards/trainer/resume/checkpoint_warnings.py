"""Warns where a run does not fit the checkpoint that it loads, in ways that Lightning lets pass."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from ..internals.quirks import accumulation_schedulers


def warn_of_another_global_batch(trainer: Trainer, state: Mapping[str, Any], world_size: int) -> None:
    """With `canonical_ranks`. On the same ranks, another accumulation is taken to be meant."""
    saved = state.get("canonical", {})
    if (
        "accumulate" not in saved
        or saved["world_size"] == world_size
        or not trainer.lightning_module.automatic_optimization
        or accumulation_schedulers(trainer)
    ):
        return
    had, has = saved["world_size"] * saved["accumulate"], world_size * trainer.accumulate_grad_batches
    if had != has:
        cure = f"accumulate_grad_batches={had // world_size}" if had % world_size == 0 else "fewer ranks"
        warnings.warn(
            f"An optimizer step had {had} batches before the checkpoint, and has {has} now, so this is not the same "
            f"run despite canonical_ranks. To keep it, resume with {cure}.",
            stacklevel=1,
        )


def warn_of_other_classes(state: Mapping[str, Any], split: str, fingerprint: Mapping[str, Any]) -> None:
    """For an evaluation. Without `train`, its labels count its own folders, of which some may be missing."""
    trained, now = _classes_in(state.get("data", {})), _classes_in(fingerprint)
    if trained and now - trained:
        had, has = (min(classes).partition(",")[0] for classes in (trained, now - trained))
        warnings.warn(
            f"The {split} data's {has} classes are not the {had} that the checkpoint was trained on, so a label may "
            "mean another class. Pass train= too, or give Files the training data's classes=.",
            stacklevel=1,
        )


def warn_of_another_holdout(state: Mapping[str, Any], split: str, training: Mapping[str, Any]) -> None:
    """For an evaluation. `training` is the fingerprint of what its holdouts leave."""
    saved = state.get("data", {})
    for fact, value in training.items():
        # Training may have had no holdout. A part that it did not have at all is safe.
        had_the_data = f"{fact.removesuffix('holdout')}records" in saved
        if fact.rpartition(" ")[2] == "holdout" and had_the_data and saved.get(fact) != value:
            warnings.warn(
                f"Other records are held out than when the checkpoint was saved, so the {split} data may hold records "
                "that the model was trained on. Use the files, and the val and test, of that run.",
                stacklevel=1,
            )
            return


def _classes_in(fingerprint: Mapping[str, Any]) -> set[str]:
    """Each is a count and a hash. A part's facts start with its name."""
    return {value for fact, value in fingerprint.items() if fact.rpartition(" ")[2] == "classes"}
