"""Keeps Lightning from tripping over a DataModule that serves every split."""

import os
from collections.abc import Callable
from types import MethodType
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..batching.policy import Batching
from ..sources.contract.source import Source
from ..storage import redact
from .loops import initial_hyperparameters


class HiddenWithoutValidation:
    """Makes `val_dataloader` look undefined to a `fit` that has no validation data, so that it is skipped.

    Before `setup`, Lightning warns unless the method and `validation_step` are both there or both missing.
    """

    def __init__(self, method: Callable[[Any], Any], is_set_up: Callable[[Any], bool]) -> None:
        self._method, self._is_set_up = method, is_set_up

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return self._method
        trainer = getattr(module, "trainer", None)
        hidden = (
            trainer is not None
            and (trainer.state.fn, trainer.state.status, module.val) == ("fit", "running", None)
            and (self._is_set_up(module) or not is_overridden("validation_step", trainer.lightning_module))
        )
        return MethodType(LightningDataModule.val_dataloader if hidden else self._method, module)


def clean_hyperparameters(module: LightningDataModule) -> None:
    """Checkpoints hold what `save_hyperparameters` caught. A Path or a Source there would not load again
    under `weights_only=True`, and credentials must not be there at all."""
    for saved in module.hparams, initial_hyperparameters(module):
        if saved:
            saved.update(_plain(dict(saved)))


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: None if key == "storage_options" else _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is str or isinstance(value, os.PathLike):
        return redact(os.fspath(value))
    return repr(value) if isinstance(value, Source | Batching) else value
