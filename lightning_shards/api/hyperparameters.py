"""Saves a DataModule's arguments in a safe form, in checkpoints, logs and configs, and leaves the live values alone."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any, Self

from lightning.pytorch import LightningDataModule, Trainer

from ..contract import holds_objects, restored, storable
from ..storage.remote.credentials import hidden_options
from ..trainer.internals import methods, restoring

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
    owner, name = methods.checkpoint_dump(trainer)
    if getattr(getattr(owner, name), "func", None) is not _dump:
        setattr(owner, name, partial(_dump, trainer, kind, getattr(owner, name)))
    for cli in filter(None, map(sys.modules.get, ["lightning.pytorch.cli", "pytorch_lightning.cli"])):
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, cli.SaveConfigCallback) and isinstance(callback.config, Namespace):
                callback.config = config = copy(callback.config)
                if "data" in vars(config):
                    config.data = _safe_config(config.data)


def safe_copy(values: Any, as_text: bool = False) -> Any:
    """Of the same type, which may be OmegaConf's."""
    safe = copy(values)
    safe.update(storable(dict(values), as_text=as_text))
    return safe


def saved_objects(path: Any, weights_only: bool | None, given: dict[str, Any]) -> dict[str, Any]:
    """Those of a checkpoint's arguments that hold sources or batching objects, made again, unless they are given."""
    start = None if isinstance(path, str | os.PathLike) else path.tell()
    checkpoint = restoring.read_checkpoint(path, weights_only)
    if start is not None:
        path.seek(start)
    saved = dict(checkpoint.get(_VALUES, {}))
    # As after `save_hyperparameters(config)`, where the values are those of one argument.
    if (name := checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_NAME)) not in (None, "kwargs"):
        saved = {name: saved}
    made = {name: restored(value, name) for name, value in saved.items() if name not in given}
    return {name: value for name, value in made.items() if holds_objects(saved[name])}


def _safe_config(value: Any, name: str = "") -> Any:
    """A copy of what LightningCLI has parsed, in the same types, since its parser checks them when it saves."""
    if name == "storage_options":
        return hidden_options(value)
    if isinstance(value, Namespace):
        vars(safe := copy(value)).update(_safe_config(vars(value)))
        return safe
    if type(value) is dict:
        return {key: _safe_config(item, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_safe_config, value))
    return type(value)(storable(value)) if type(value) is str or isinstance(value, PurePath) else value


def _dump(trainer: Any, kind: type, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint = dump(*args, **kwargs)
    if isinstance(trainer.datamodule, kind) and _VALUES in checkpoint:
        checkpoint[_VALUES] = safe_copy(checkpoint[_VALUES])
    return checkpoint
