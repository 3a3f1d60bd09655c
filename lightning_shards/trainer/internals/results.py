"""Lightning's running sums of what `self.log` was given."""

from typing import Any

import torch
from lightning.pytorch import Trainer


def collections_of(trainer: Trainer) -> list[Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)]


def current_collection(trainer: Trainer) -> Any:
    return trainer._results


def forget_numbers(trainer: Trainer) -> None:
    """Lightning remembers each key's arguments from run to run, and refuses others. Logged torchmetrics stay."""
    for results in collections_of(trainer):
        for key in [key for key, entry in results.items() if entry.is_tensor]:
            del results[key]


def entry_of(results: Any, hook: str, name: str, add_dataloader_idx: bool) -> Any:
    is_numbered = add_dataloader_idx and results.dataloader_idx is not None
    return results[f"{hook}.{name}" + f".{results.dataloader_idx}" * is_numbered]


def totals_of(entry: Any) -> tuple[float, float]:
    """The sum, maximum or minimum so far, and for a mean the sum of the weights."""
    return float(entry.value), float(entry.cumulated_batch_size) if entry.meta.is_mean_reduction else 1


def set_epoch_value(entry: Any, value: float) -> None:
    entry._computed = torch.tensor(value, dtype=entry.value.dtype, device=entry.value.device)


def set_step_value(entry: Any, value: torch.Tensor) -> None:
    entry._forward_cache = value
