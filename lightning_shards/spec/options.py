"""The options of one split's stream, checked once."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch

from ..base.checks import check_choice, check_count
from ..base.errors import OptionError
from ..base.machine import cores_of_a_rank
from ..base.sizes import parse_bytes
from ..batching.policy import Batching, policy_of
from ..cache import cache_path
from ..plan.hashing import key_of
from ..reading.images.options import Images


def default_seed(can_agree: bool) -> int:
    """What `seed_everything` and `torch.manual_seed` were given, or 0.

    Programs often give torch another seed on each rank, so that one counts only where the ranks can agree on it.
    """
    seeds = [int(os.environ["PL_GLOBAL_SEED"])] if "PL_GLOBAL_SEED" in os.environ else []
    # Left to itself, torch takes a seed of 64 random bits.
    if can_agree and (given := torch.initial_seed()) < 1 << 32 and given not in seeds:
        seeds.append(given)
    return key_of(*seeds) >> 32 if len(seeds) > 1 else sum(seeds)


@dataclass(frozen=True)
class Options:
    """`ShardedDataModule` documents these."""

    batch_size: int
    shuffle: bool = True
    seed: int | None = None
    shuffle_buffer: int | str = "64MB"
    drop_last: bool = False
    sharding: str = "auto"
    steps_per_epoch: int | str | None = None
    cache_dir: str | Path | None = None
    num_workers: int | str = 0
    worker_type: str = "process"
    pin_memory: bool | None = None
    prefetch_factor: int | None = None
    persistent_workers: bool = True
    multiprocessing_context: Any = None
    batching: Batching | None = None
    on_error: str = "raise"
    max_bad_share: float = 0.1
    canonical_ranks: int | None = None
    collate_in_workers: bool = False
    images: Images | None = None
    ranks_on_node: int | None = None
    """None if no Trainer has said."""
    accumulate: int | None = None
    """What `loader` was given. A Trainer tells its own to the stream."""
    continues: bool = False
    """Whether `on_change` is "continue"."""
    columns_from: tuple[Any, ...] = field(default=(), repr=False)
    """For evaluation data: the training data's paths and file sources, whose order of columns it takes."""

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 1)
        if isinstance(self.num_workers, str):
            check_choice("num_workers, if it is no number,", self.num_workers, "auto")
        if is_auto := isinstance(self.steps_per_epoch, str):
            check_choice("steps_per_epoch, if it is no number,", self.steps_per_epoch, "auto")
        counts = {"prefetch_factor": 1, "seed": 0, "canonical_ranks": 1, "accumulate": 1}
        counts |= {} if is_auto else {"steps_per_epoch": 1}
        counts |= {} if self.chooses_workers else {"num_workers": 0}
        for name, least in counts.items():
            if getattr(self, name) is not None or name == "num_workers":
                check_count(name, getattr(self, name), least)
        parse_bytes(self.shuffle_buffer, "shuffle_buffer")
        check_choice("sharding", self.sharding, "auto", "blocks", "stride", "files", "dispatch")
        check_choice("on_error", self.on_error, "raise", "skip", "shrink")
        if self.canonical_ranks and self.sharding == "dispatch":
            raise OptionError('canonical_ranks needs every rank to read, and with sharding="dispatch" only one does.')
        if self.continues and self.sharding in ("files", "dispatch"):
            raise OptionError(
                f'on_change="continue" needs an index of all files on every rank, and sharding="{self.sharding}" has '
                'none. Use sharding="auto".'
            )
        policy_of(self.batching, self.batch_size)
        if not 0 <= self.max_bad_share <= 1:
            raise OptionError(f"max_bad_share is a share from 0 to 1, not {self.max_bad_share!r}.")
        check_choice("worker_type", self.worker_type, "process", "thread")
        # NumPy's integers would reach the state, and make a checkpoint fail under weights_only=True.
        for name in "batch_size", *counts:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, int(getattr(self, name)))

    @classmethod
    def of(cls, holder: object, **overrides: Any) -> Self:
        """The options that an object has as attributes."""
        names = (one.name for one in fields(cls) if one.name not in overrides)
        return cls(**{name: getattr(holder, name) for name in names}, **overrides)

    @property
    def batches_by_length(self) -> bool:
        """Whether `batching` regroups the samples, so that the plan does not know the batches."""
        return self.batching is not None and self.batching.by_length

    @property
    def chooses_workers(self) -> bool:
        return self.num_workers == "auto"

    @property
    def workers(self) -> int:
        """Those that the user has asked for. The ones that "auto" starts have no part in the plan."""
        return 0 if self.chooses_workers else int(self.num_workers)

    @property
    def uses_threads(self) -> bool:
        return self.workers > 0 and self.worker_type == "thread"

    @property
    def cores(self) -> float:
        return cores_of_a_rank(self.ranks_on_node)

    @property
    def buffer_bytes(self) -> int:
        return parse_bytes(self.shuffle_buffer, "shuffle_buffer")

    @property
    def cache_path(self) -> Path:
        return cache_path(self.cache_dir)
