"""All ranks of a job, played in one process."""

import copy
import io
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ..api.datamodule import ShardedDataModule
from ..ranks.group import RankError, RankGroup
from ..stream.loader import Loader


class Step(NamedTuple):
    """Its name is part of the digests in tests/stored."""

    ids: list[int | None]
    """Empty for padding. Under `sharding="files"`, None for each record. If samples are split, one per token."""
    value: Any


class Played(NamedTuple):
    ranks: list[list[Step]]
    lengths: list[int | None]
    state: dict[str, Any]
    """Rank 0's after its last step, as it comes out of a checkpoint."""


def play(
    module: ShardedDataModule,
    topology: tuple[int, int],
    split: str = "train",
    name: str | None = None,
    *,
    state: dict[str, Any] | None = None,
    steps: int | None = None,
) -> Played:
    """An epoch, or its first steps, on (world size, workers)."""
    module = copy.copy(module)
    world_size, module.num_workers = topology
    with warnings.catch_warnings():
        # Checks use samples and small windows on purpose.
        warnings.filterwarnings("ignore", ".* is shuffled poorly")
        loaders = [module.loader(split, name=name, rank=rank, world_size=world_size) for rank in range(world_size)]
    if state is not None:
        for loader in loaders:
            loader.load_state_dict(state)
    lengths = [len(loader) if loader.stream.epoch_steps else None for loader in loaders]
    ranks = _RankThreads(world_size).run(loaders, steps)
    file = io.BytesIO()
    torch.save(loaders[0].state_dict(), file)
    return Played(ranks, lengths, torch.load(io.BytesIO(file.getvalue()), weights_only=True))


class _RankThreads:
    """Ranks as threads, of which one runs at a time, because hooks use the global generators."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.turn = threading.Condition()
        self.mail: dict[tuple[int, int], list[Any]] = defaultdict(list)
        self.errors: list[BaseException] = []
        self.finished: set[int] = set()

    def run(self, loaders: list[Loader], steps: int | None) -> list[list[Step]]:
        ranks: list[list[Step]] = [[] for _ in loaders]

        def be_rank(rank: int, loader: Loader) -> None:
            with self.turn:
                try:
                    loader.stream.find_group = lambda _: _PlayedGroup(self, rank)
                    for batch_idx, value in enumerate(islice(loader, steps), loader.stream.start.done):
                        info = loader.batch_info(batch_idx)
                        unknown: Any = [None] * (info.weight // self.size)
                        ids: Any = info.ids or unknown
                        lengths = loader.stream.recent[batch_idx].lengths
                        if lengths is not None and loader.stream.spec.collator.policy.splits:
                            ids = np.repeat(ids, lengths).tolist()
                        ranks[rank].append(Step([] if info.is_padding else ids, value))
                except BaseException as error:
                    self.errors.append(error)
                loader.close()
                self.finished.add(rank)
                self.turn.notify_all()

        threads = [threading.Thread(target=be_rank, args=job, daemon=True) for job in enumerate(loaders)]
        for action in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                action(thread)
        if self.errors:
            raise min(self.errors, key=lambda error: isinstance(error, RankError))
        return ranks

    def wait(self, until: Callable[[], object]) -> None:
        self.turn.notify_all()
        self.turn.wait_for(until)


class _PlayedGroup(RankGroup):
    def __init__(self, threads: _RankThreads, rank: int) -> None:
        self._threads, self.rank, self.size = threads, rank, threads.size

    def reduce(self, value: Any, merge: Callable[[Any], Any], for_others: Callable[[Any], Any] | None = None) -> Any:
        for rank in range(self.size):
            self.send(copy.deepcopy(value), rank)
        result = merge([self.receive(rank) for rank in range(self.size)])
        return for_others(result) if for_others and self.rank else result

    def send(self, data: Any, rank: int) -> None:
        self._threads.mail[self.rank, rank].append(data)

    def receive(self, rank: int) -> Any:
        box = self._threads.mail[rank, self.rank]
        self._threads.wait(lambda: box or rank in self._threads.finished)
        if not box:
            raise RankError(f"Rank {self.rank} waits for rank {rank}, which has finished. A real job would hang.")
        return box.pop(0)
