"""What differs between Lightning's two import names and between its strategies, and what it asks of a DataModule."""

import inspect
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import MethodType
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from ...base.errors import OptionError

OUR_IMPORT_FOR = {"lightning.pytorch": "lightning_shards", "pytorch_lightning": "lightning_shards.pytorch_lightning"}


def package_of(thing: object) -> str:
    """Which of Lightning's two names a Trainer, DataModule or callback belongs to."""
    return _package_of(tuple(kind.__module__ for kind in type(thing).__mro__))


@cache
def _package_of(modules: tuple[str, ...]) -> str:
    homes = (f"{module}." for module in modules)
    return next(package for home in homes for package in OUR_IMPORT_FOR if home.startswith(f"{package}."))


def lightning_module(thing: object, name: str = "") -> Any:
    return import_module(f"{package_of(thing)}.{name}".rstrip("."))


def check_same_package(ours: object, package: str) -> None:
    if package_of(ours) != package:
        name = next(kind.__name__ for kind in type(ours).__mro__ if kind.__module__.startswith("lightning_shards."))
        raise OptionError(
            f"This Trainer is from `{package}`, and {type(ours).__name__} is built on `{package_of(ours)}`. Lightning "
            f"cannot mix the two. Use `from {OUR_IMPORT_FOR[package]} import {name}`."
        )


class CallsOnSet:
    """An ordinary attribute, but for a function that is called once it is set."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, holder: object, value: Any) -> None:
        vars(holder)[self._name] = value
        self._function(holder)


class Hideable:
    """A `*_dataloader` method that looks undefined to a running Trainer while `is_hidden(module, trainer)`."""

    def __init__(self, method: Callable[[Any], Any], is_hidden: Callable[[Any, Trainer], bool]) -> None:
        self._method, self._is_hidden = method, is_hidden

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return self._method
        trainer, method = getattr(module, "trainer", None), self._method
        if trainer is not None and trainer.state.status == "running" and self._is_hidden(module, trainer):
            method = getattr(lightning_module(module).LightningDataModule, method.__name__)
        return MethodType(method, module)


def has_validation_step(trainer: Trainer) -> bool:
    is_overridden = lightning_module(trainer, "utilities.model_helpers").is_overridden
    return bool(is_overridden("validation_step", trainer.lightning_module))


def sees_batches_before_transfer(trainer: Any, split: str) -> bool:
    """Whether a hook, a step that takes `dataloader_iter`, or a strategy's own way of moving them does."""
    is_overridden = lightning_module(trainer, "utilities.model_helpers").is_overridden
    holders, hooks = (
        (trainer.lightning_module, trainer.datamodule),
        ("on_before_batch_transfer", "transfer_batch_to_device"),
    )
    name = {"train": "training", "val": "validation"}.get(split, split)
    takes_iterator = (
        "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, f"{name}_step")).parameters
    )
    is_hooked = any(is_overridden(hook, holder) for holder in holders for hook in hooks)
    return is_hooked or takes_iterator or overrides_strategy(trainer, "batch_to_device")


def is_scaling_batch_size() -> bool:
    """Whether the Tuner is trying batch sizes. It leaves no sign of that on the Trainer."""
    return _is_called_from(".tuner.batch_size_scaling")


def is_tuning() -> bool:
    return _is_called_from(".tuner.batch_size_scaling", ".tuner.lr_finder")


def _is_called_from(*modules: str) -> bool:
    return any(frame.f_globals.get("__name__", "").endswith(modules) for frame, _ in traceback.walk_stack(None))


def overrides_strategy(trainer: Trainer, method: str) -> bool:
    base = lightning_module(trainer, "strategies").Strategy
    return getattr(type(trainer.strategy), method) is not getattr(base, method)


def has_process_group(trainer: Trainer) -> bool:
    """Whether there are other ranks, and `torch.distributed` reaches them. Under XLA it does not."""
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


def saves_in_parts(trainer: Trainer) -> bool:
    """Whether a checkpoint needs all ranks, as under FSDP, DeepSpeed and ZeroRedundancyOptimizer."""
    has_parts = any(hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers)
    return has_parts or overrides_strategy(trainer, "save_checkpoint")


def accumulated_by_strategy(trainer: Trainer) -> int | None:
    """The batches since DeepSpeed last changed the weights. It counts them itself, and on across epochs."""
    batches = getattr(trainer.strategy.model, "micro_steps", None)
    if batches is None or not trainer.strategy.handles_gradient_accumulation:
        return None
    return int(batches % trainer.accumulate_grad_batches)


def accumulation_schedulers(trainer: Any) -> list[Any]:
    kind = lightning_module(trainer, "callbacks").GradientAccumulationScheduler
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]
