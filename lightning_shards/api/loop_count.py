"""Counts the loops over a `ShardedDataset`, of which only the copies in a DataLoader's workers know."""

import torch
from torch.utils.data import get_worker_info

from ..base.checks import check_count

# On one machine. Ranks that are forked or spawned after the dataset was made share its memory too.
_MOST_RANKS, _MOST_WORKERS = 64, 256
# A DataLoader asks a worker for two batches at once, and for a third when the first is taken.
_MADE_FOR_A_LOOK = 3


class LoopCount:
    """A look at the first batch is no loop."""

    def __init__(self) -> None:
        self._chosen = torch.full((), -1, dtype=torch.int64).share_memory_()
        # Each of n workers adds 1/n to its own as it begins, so all see the same whole number of loops before theirs.
        self._begun = torch.zeros((_MOST_RANKS, _MOST_WORKERS), dtype=torch.float64).share_memory_()
        # For this loop and the last: the epoch, and 1 if the loop went on beyond a look.
        self._loops = torch.zeros((_MOST_RANKS, 2, 2), dtype=torch.int64).share_memory_()
        self._this = 0, 0

    def choose(self, epoch: int) -> None:
        check_count("epoch", epoch, 0)
        self._chosen.fill_(epoch)

    def chosen(self) -> int | None:
        return int(self._chosen) if self._chosen >= 0 else None

    def begin(self, rank: int, restored: int | None) -> int:
        """Returns the loop's epoch."""
        worker, rank = get_worker_info(), rank % _MOST_RANKS
        turn = int(self._begun[rank].sum() + 1e-6) % 2
        following, self._this = int(self._loops[rank, 1 - turn].sum()), (rank, turn)
        epoch = next(one for one in (restored, self.chosen(), following) if one is not None)
        if worker is None or worker.id == 0:
            self._loops[self._this] = torch.tensor([epoch, 0])
        self._begun[rank, worker.id % _MOST_WORKERS if worker else 0] += 1 / (worker.num_workers if worker else 1)
        return epoch

    def note(self, made: int | None) -> None:
        """That this worker has made so many batches, or all."""
        worker = get_worker_info()
        if made in (None, _MADE_FOR_A_LOOK + 1 if worker else 2) and (worker is None or worker.id == 0):
            self._loops[self._this][1] = 1
