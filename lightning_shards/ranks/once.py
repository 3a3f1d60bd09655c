"""Long work that one process does for the whole job.

The result goes through the job's key-value store. A collective would time out, and would hang a rank that asks alone.
"""

import json
import time
from collections.abc import Callable

import torch.distributed as dist

from ..base.torch_internals import default_store
from .agreement import Agreement, processes
from .group import RankError

# The store refuses a value of 8 MB.
_PIECE = 4 << 20
_LOOK_EVERY = 0.05


def made_once(name: str, make: Callable[[], str], task: str, only_first_can: bool) -> str:
    """By rank 0, or by another if that one does not come. `name` is the same on all ranks, and new each time."""
    rank, store = dist.get_rank(), dist.PrefixStore(f"lightning_shards/{name}/once", default_store())
    maker = 0 if only_first_can else Agreement(rank, processes(), name).answer_of_rank_zero("maker", rank)
    if maker == rank:
        try:
            made = make()
        except BaseException as error:
            store.set("outcome", json.dumps([f"{type(error).__name__}: {error!s:.2000}", 0]))
            raise
        for start in range(0, len(made), _PIECE):
            store.set(str(start), made[start : start + _PIECE])
        store.set("outcome", json.dumps([None, len(made)]))
        return made
    try:
        while not store.check(["outcome"]):
            time.sleep(_LOOK_EVERY)
        cause, size = json.loads(store.get("outcome"))
        if not cause:
            return "".join(store.get(str(start)).decode() for start in range(0, size, _PIECE))
    except RuntimeError as error:
        cause = f"It has gone, and its own output has the cause. ({error})"
    raise RankError(f"Rank {maker} failed to {task}. {cause}")
