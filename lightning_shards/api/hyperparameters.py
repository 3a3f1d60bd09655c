"""Puts what `save_hyperparameters` caught into checkpoints in a safe form, and leaves the live values alone."""

import os
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from lightning.pytorch import LightningDataModule, Trainer

from ..contract import holds_objects, restored, storable
from ..trainer.internals import loops

_VALUES = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY


class SafeHyperparameters:
    """A base of the DataModule, ahead of Lightning's."""

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Builds the DataModule from the arguments that `save_hyperparameters` stored, as Lightning's method does.

        Sources and batching objects are built again too. Credentials are never stored, so pass a source that needs them
        again, as a keyword argument.
        """
        objects = {} if hparams_file else saved_objects(checkpoint_path, weights_only, kwargs)
        load: Any = super().load_from_checkpoint  # type: ignore[misc]
        return load(checkpoint_path, map_location, hparams_file, weights_only, **objects, **kwargs)

    @property
    def hparams_initial(self) -> Any:
        """What loggers get, so it holds no credentials."""
        return safe_copy(super().hparams_initial, as_text=True)  # type: ignore[misc]


def store_safely(trainer: Trainer, kind: type) -> None:
    """For the Trainer's DataModules of this kind. It lasts, since checkpoints are also saved after a run."""
    owner, name = loops.checkpoint_dump(trainer)
    if getattr(getattr(owner, name), "func", None) is not _dump:
        setattr(owner, name, partial(_dump, trainer, kind, getattr(owner, name)))


def safe_copy(values: Any, as_text: bool = False) -> Any:
    """Of the same type, which may be OmegaConf's."""
    safe = copy(values)
    safe.update(storable(dict(values), as_text=as_text))
    return safe


def saved_objects(path: Any, weights_only: bool | None, given: dict[str, Any]) -> dict[str, Any]:
    """Those of a checkpoint's arguments that hold sources or batching objects, made again, unless they are given."""
    start = None if isinstance(path, str | os.PathLike) else path.tell()
    checkpoint = loops.read_checkpoint(path, weights_only)
    if start is not None:
        path.seek(start)
    saved = dict(checkpoint.get(_VALUES, {}))
    # As after `save_hyperparameters(config)`, where the values are those of one argument.
    if (name := checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_NAME)) not in (None, "kwargs"):
        saved = {name: saved}
    made = {name: restored(value, name) for name, value in saved.items() if name not in given}
    return {name: value for name, value in made.items() if holds_objects(saved[name])}


def _dump(trainer: Any, kind: type, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint = dump(*args, **kwargs)
    if isinstance(trainer.datamodule, kind) and _VALUES in checkpoint:
        checkpoint[_VALUES] = safe_copy(checkpoint[_VALUES])
    return checkpoint
