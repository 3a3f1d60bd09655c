"""How the data-parallel ranks talk to each other: over a gloo group of their own, beside training's."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..base.errors import ShardsError
from ..base.torch_internals import OWN_GROUP
from .connection import Connection

T = TypeVar("T")

_FAN_OUT = 8
_EXCHANGE, _DIRECT = 0, 1


class RankError(ShardsError):
    """Another rank has failed."""


class RankLostError(RankError):
    """It has gone without a word, so no further step can be taken."""


class RankGroup(ABC):
    rank: int
    size: int
    only_first_saves = False
    """True if the state of rank 0 alone has to serve all ranks."""

    @abstractmethod
    def reduce(self, value: T, merge: Callable[[list[T]], T], for_others: Callable[[T], T] | None = None) -> T:
        """All ranks' values merged, in any grouping. Ranks other than 0 get what `for_others` makes of that."""

    @abstractmethod
    def send(self, data: bytes, rank: int) -> None: ...

    @abstractmethod
    def receive(self, rank: int) -> bytes: ...

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value."""
        if self.size == 1:
            return [value]
        values = self.reduce({self.rank: pickle.dumps(value, pickle.HIGHEST_PROTOCOL)}, union)
        return [value if rank == self.rank else pickle.loads(values[rank]) for rank in range(self.size)]


def union(parts: Iterable[dict[int, T]]) -> dict[int, T]:
    whole: dict[int, T] = {}
    for part in parts:
        whole |= part
    return whole


class SingleRank(RankGroup):
    rank, size = 0, 1

    def reduce(self, value: T, merge: Callable[[list[T]], T], for_others: Callable[[T], T] | None = None) -> T:
        return value

    def send(self, data: bytes, rank: int) -> None:
        raise AssertionError("there is no other rank")

    def receive(self, rank: int) -> bytes:
        raise AssertionError("there is no other rank")


class GlooGroup(RankGroup):
    @torch.inference_mode(False)
    def __init__(self, rank: int, size: int, timeout: timedelta | None = None) -> None:
        """Every process must call this. Those that share a rank (tensor-parallel partners) get a group each."""
        self.rank, self.size = rank, size
        everyone: Any = dist.new_group(backend="gloo", timeout=timeout, group_desc=OWN_GROUP)
        ranks = [torch.zeros((), dtype=torch.int64) for _ in range(dist.get_world_size())]
        dist.all_gather(ranks, torch.tensor(rank), everyone)
        partners = [[process for process, its in enumerate(ranks) if its == rank] for rank in range(size)]
        self._group: Any = everyone
        self._processes = list(range(size))
        if partners != [[process] for process in range(len(ranks))]:
            for members in map(list, zip(*partners, strict=True)):
                group = dist.new_group(members, backend="gloo", timeout=timeout, group_desc=OWN_GROUP)
                if dist.get_rank() in members:
                    self._group, self._processes = group, members
            dist.destroy_process_group(everyone)
        self._connections: dict[tuple[int, int], Connection] = {}

    def reduce(self, value: T, merge: Callable[[list[T]], T], for_others: Callable[[T], T] | None = None) -> T:
        """Values are merged on their way up a tree of ranks, and the result comes down again.

        A connection is told in good time to expect a message, and its ends never write at once. gloo's I/O thread spins
        while another thread writes to the same socket, so where cores are few, messages that cross (as in its
        collectives) often cost a whole time slice.
        """
        values, children = [value], range(self.size)[self.rank * _FAN_OUT + 1 :][:_FAN_OUT]
        with self._talking():
            below = [self._connection(child, _EXCHANGE) for child in children]
            for connection in below:
                values.append(pickle.loads(connection.receive()))
                connection.expect()
            result = merge(values) if below else value
            if self.rank:
                above = self._connection((self.rank - 1) // _FAN_OUT, _EXCHANGE)
                above.expect()
                above.send(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
                message = above.receive()
            else:
                message = pickle.dumps(for_others(result) if for_others else result, pickle.HIGHEST_PROTOCOL)
            for connection in below:
                connection.send(message)
        return pickle.loads(message) if self.rank else result

    def send(self, data: bytes, rank: int) -> None:
        with self._talking():
            self._connection(rank, _DIRECT).send(data)

    def receive(self, rank: int) -> bytes:
        with self._talking():
            return self._connection(rank, _DIRECT).receive()

    def close(self) -> None:
        """Closes the connections, so that a rank that waits for this one fails at once."""
        group, self._group = self._group, None
        for connection in self._connections.values():
            connection.close()
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)

    def _connection(self, rank: int, tag: int) -> Connection:
        if (rank, tag) not in self._connections:
            self._connections[rank, tag] = Connection(
                self._group, dist.get_group_rank(self._group, self._processes[rank]), tag
            )
        return self._connections[rank, tag]

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if self._group is None:
            raise RankError("This loader belongs to a run that has ended. Ask the DataModule for a new one.")
        try:
            yield
        except RuntimeError as error:
            # Only a dead rank's neighbours in the tree notice it. This passes the news on.
            self.close()
            raise RankLostError(
                "Another rank has failed or stopped answering while the ranks agreed on the next batch. Its own output "
                f"has the cause. ({error})"
            ) from error


_OF_DEFAULT_GROUP: WeakKeyDictionary[Any, GlooGroup] = WeakKeyDictionary()


def default_group(rank: int, size: int) -> RankGroup | None:
    """For a loader without a Trainer: all processes, if they are the ranks that it was told of."""
    if size == 1:
        return SingleRank()
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if dist.get_world_size() % size or (dist.get_world_size() == size and dist.get_rank() != rank):
        return None
    group = _OF_DEFAULT_GROUP.get(dist.group.WORLD)
    if group is None or (group.rank, group.size) != (rank, size):
        group = _OF_DEFAULT_GROUP[dist.group.WORLD] = GlooGroup(rank, size)
    return group
