"""The agreement of a Trainer's ranks."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from ..base.errors import OptionError
from ..ranks.agreement import Agreement
from ..ranks.group import GlooGroup, RankGroup, SingleRank
from .internals.loops import strategy_timeout
from .internals.quirks import has_process_group

T = TypeVar("T")

_MOST_RANKS_THAT_ALL_KNOW = 64


class TrainerAgreement(Agreement):
    """It adds collectives over all processes. They go through the strategy, and so need no group of our own."""

    def __init__(self, trainer: Trainer) -> None:
        # Not global_rank: tensor-parallel partners share a data-parallel rank, and need the same batches.
        sampler_kwargs = trainer.distributed_sampler_kwargs or {}
        super().__init__(sampler_kwargs.get("rank", 0), sampler_kwargs.get("num_replicas", 1))
        self._trainer = trainer
        self._gloo: GlooGroup | None = None
        self.only_first_saves = self.size > _MOST_RANKS_THAT_ALL_KNOW
        """In a large job, telling every rank what each other holds would slow the steps. Checkpoints are rank 0's."""

    def of_first(self, value: T) -> T:
        return self._trainer.strategy.broadcast(value)

    def of_each(self, value: T) -> list[T]:
        """One for each data-parallel rank. Of tensor-parallel partners, the last counts."""
        trainer = self._trainer
        told: list[Any] = [None] * trainer.world_size
        if has_process_group(trainer):
            with torch.inference_mode(False):
                dist.all_gather_object(told, (self.rank, value))
        else:
            told = [trainer.strategy.broadcast((self.rank, value), source) for source in range(len(told))]
        return list(dict(told).values())

    def on_all(self, truths: Sequence[bool]) -> list[bool]:
        """Whether each holds in every process."""
        strategy = self._trainer.strategy
        mine = torch.tensor(truths, dtype=torch.float32, device=strategy.root_device)
        return (strategy.reduce(mine, reduce_op="sum") == self._trainer.world_size).tolist() if truths else []

    def highest(self, numbers: list[int]) -> list[int]:
        """Of each, over all processes that have a process group."""
        if not has_process_group(self._trainer):
            return numbers
        mine = torch.tensor(numbers, dtype=torch.int32, device=self._trainer.strategy.root_device)
        dist.all_reduce(mine, dist.ReduceOp.MAX)
        return mine.tolist()

    def group(self) -> RankGroup:
        """The first call is a collective. A run whose lengths are all known never makes it."""
        if self.size == 1:
            return SingleRank()
        if not has_process_group(self._trainer):
            raise OptionError(
                f"The ranks have to talk to each other, and {type(self._trainer.strategy).__name__} gives them no "
                'torch.distributed group. Do without `keep`, TokenBudget, Packing, on_error="skip", sharding="files" '
                'or "dispatch", data of unknown length, and PredictionWriter.'
            )
        if self._gloo is None:
            self._gloo = GlooGroup(self.rank, self.size, strategy_timeout(self._trainer))
            self._gloo.only_first_saves = self.only_first_saves
        return self._gloo

    def close(self) -> None:
        if self._gloo is not None:
            self._gloo.close()
