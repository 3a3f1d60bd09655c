"""A checkpoint restores a scheduler's total steps, though this run may have another. So the new one is replayed."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from ..internals import methods
from ..internals.wrappers import Wrappers


class FreshSchedules:
    """The schedulers as `configure_optimizers` made them, before the checkpoint was loaded into them."""

    def __init__(self, trainer: Trainer, wrappers: Wrappers, has_asked: Callable[[], bool]) -> None:
        self._trainer, self._has_asked = trainer, has_asked
        self._states: list[Any] = []
        self._settings: list[dict[str, Any]] = []
        self.were_sized = False
        """Whether `estimated_stepping_batches` was asked for before they were made."""
        wrappers.wrap(methods.optimizer_restore(trainer), self._restore)

    def exist(self) -> bool:
        return any(map(_goes_by_steps, self._trainer.lr_scheduler_configs))

    def replay(self, ticks: int) -> bool:
        """False if it cannot be done, since a scheduler that goes by epochs or by a metric has a say in the rate."""
        configs = self._trainer.lr_scheduler_configs
        if not (self._states and all(map(_goes_by_steps, configs))):
            return False
        for group, settings in zip(self._groups(), self._settings, strict=False):
            group.update(copy.deepcopy(settings))
        for config, state in zip(configs, self._states, strict=True):
            config.scheduler.load_state_dict(copy.deepcopy(state))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for tick in range(1, ticks + 1):
                for config in (config for config in configs if not tick % config.frequency):
                    self._trainer.lightning_module.lr_scheduler_step(config.scheduler, None)
        return True

    def differ(self) -> bool:
        """Whether the program has given them other lengths or rates than the checkpoint's."""
        restored, configs = self._numbers(), self._trainer.lr_scheduler_configs
        try:
            is_replayed = self.replay(getattr(configs[0].scheduler, "last_epoch", 0) * configs[0].frequency)
        except ValueError:
            return True  # It has fewer steps in all than were taken.
        return is_replayed and not all(
            math.isclose(*pair, abs_tol=1e-12) for pair in zip(restored, self._numbers(), strict=False)
        )

    def _restore(self, restore: Callable[[], None]) -> None:
        self.were_sized = self._has_asked() and self.exist()
        self._states = [copy.deepcopy(config.scheduler.state_dict()) for config in self._trainer.lr_scheduler_configs]
        self._settings = [
            copy.deepcopy({name: value for name, value in group.items() if name != "params"})
            for group in self._groups()
        ]
        restore()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def _numbers(self) -> list[float]:
        states = [config.scheduler.state_dict() for config in self._trainer.lr_scheduler_configs]
        return [*(float(group["lr"]) for group in self._groups()), *_numbers_in(states)]


def _goes_by_steps(config: Any) -> bool:
    return config.interval == "step" and not config.reduce_on_plateau


def _numbers_in(value: Any) -> list[float]:
    if isinstance(value, dict | list | tuple):
        return [
            number for item in (value.values() if isinstance(value, dict) else value) for number in _numbers_in(item)
        ]
    return [value] if type(value) in (int, float) else []
