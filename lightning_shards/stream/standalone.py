"""Loaders that no Trainer has given a rank or a seed, and that therefore look out for the usual mistakes."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ..base.errors import OptionError
from ..ranks.agreement import Agreement
from ..spec.spec import Spec
from .loader import Loader

# How many loaders this process has compared with the others', by (rank, world size).
_COMPARED: Counter[tuple[int, int]] = Counter()


class UnrankedLoader(Loader):
    """From a `*_dataloader()` called outside a run. It holds all the data, which is right for one process only."""

    def __iter__(self) -> Iterator[Any]:
        if _processes() > 1:
            raise OptionError(
                "This loader was made outside a Trainer, so it has no rank, and every process would get every record. "
                "Pass the DataModule itself, as in trainer.fit(model, datamodule=data), or use "
                "data.loader(split, rank=..., world_size=...)."
            )
        return super().__iter__()


class HandRankedLoader(Loader):
    """From `loader(...)`."""

    _is_checked = False

    def __iter__(self) -> Iterator[Any]:
        spec = self.stream.spec
        if not self._is_checked and spec.hooks.split == "train" and _processes() > 1:
            if spec.world_size == 1:
                warnings.warn(
                    f"This training loader has world_size=1 in a job of {_processes()} processes, so each that uses "
                    "it gets every record. Pass rank= and world_size= to loader().",
                    stacklevel=2,
                )
            elif (spec.options.shuffle or any(spec.estimates)) and not spec.dispatches:
                _compare_with_others(spec)
            self._is_checked = True
        return super().__iter__()


def _processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _compare_with_others(spec: Spec) -> None:
    """It is no collective, so that no rank waits for one that makes no loader."""
    rank, world_size = spec.rank, spec.world_size
    ranks = Agreement(rank, world_size, f"{world_size} ranks by hand")
    mine = json.loads(json.dumps(spec.estimates))
    seed, estimates = ranks.first_answer(_COMPARED[rank, world_size], [spec.seed, mine])
    _COMPARED[rank, world_size] += 1
    if seed != spec.seed and spec.options.shuffle:
        raise OptionError(
            f"Rank {rank} shuffles with seed {spec.seed} and another rank with {seed}, so records would be lost and "
            "repeated. Give the DataModule the same seed= on every rank. Augmentations still differ by rank."
        )
    if estimates != mine:
        raise OptionError(
            f"Rank {rank} has other estimates of the data than another rank, so the hooks give other results for the "
            "same records. Have them draw only on the global generators of random, NumPy and torch."
        )
