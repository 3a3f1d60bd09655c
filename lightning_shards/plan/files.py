"""The plan of `sharding="files"`, which gives readers whole files and needs a file's length only once it is reached."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .hashing import Ints, key_of, shuffled
from .orders import Order
from .position import PassPosition, PastPhase, rows_by_step
from .ranges import Ranges
from .schedule import ENDLESS, Schedule, Topology, shard_of

_FEWEST_MIXED, _MOST_MIXED = 4, 1024


@dataclass(frozen=True)
class FileGroup:
    """Files that one reader mixes with each other."""

    files: tuple[int, ...]
    left: Ranges | None = None
    """Once an earlier phase has begun the group: the positions in its order that remain."""

    def remaining(self, records: int) -> Ranges:
        return self.left or Ranges.whole(records)


class FilesPlan:
    def __init__(
        self, sizes: Sequence[int], records_in: Callable[[tuple[int, ...]], int], buffer: int, shuffle: bool, seed: int
    ) -> None:
        """`records_in` is asked only about files that an earlier phase has read."""
        self._sizes, self._records_in = sizes, records_in
        self._buffer, self._shuffle, self._seed = buffer, shuffle, seed
        self._recent: tuple[PassPosition, list[FileGroup]] | None = None

    def shard(self, position: PassPosition, rank: int) -> tuple[Iterator[FileGroup], int]:
        """The files of the reader whose step this is, and how many of their records it has read before the step."""
        topology = position.topology
        groups = self._shard(self._remaining(position), topology, topology.reader(rank, position.step))
        return groups, position.step // topology.workers * topology.batch_size

    def seed_of(self, group: FileGroup) -> int:
        return key_of(self._seed, *group.files)

    def _remaining(self, position: PassPosition) -> list[FileGroup]:
        recent = self._recent
        if recent is None or recent[0] != position.at(0):
            count, key = len(self._sizes), key_of(self._seed, position.pass_number)
            groups = [FileGroup((file,)) for file in (shuffled(count, key).tolist() if self._shuffle else range(count))]
            for past in position.past:
                groups = self._left_by(groups, past)
            recent = self._recent = position.at(0), groups
        return recent[1]

    def _shard(self, groups: list[FileGroup], topology: Topology, reader: int) -> Iterator[FileGroup]:
        files: list[int] = []
        size = 0
        for group in shard_of(groups, reader, topology.readers):
            if group.left is not None or not self._shuffle:
                yield group
                continue
            files += group.files
            size += self._sizes[files[-1]]
            if len(files) == _MOST_MIXED or (len(files) >= _FEWEST_MIXED and 4 * size >= self._buffer):
                yield FileGroup(tuple(files))
                files, size = [], 0
        if files:
            yield FileGroup(tuple(files))

    def _left_by(self, groups: list[FileGroup], past: PastPhase) -> list[FileGroup]:
        topology = past.topology
        taken = Schedule(ENDLESS, topology, False).taken(np.array(past.steps)).tolist()
        unused: list[list[int]] = [[] for _ in taken]
        for (rank, step), rows in rows_by_step(topology, past.unused).items():
            first = step // topology.workers * topology.batch_size
            unused[topology.reader(rank, step)] += [first + row for row in rows]
        begun: list[FileGroup] = []
        touched: set[int] = set()
        for reader, skip in enumerate(taken):
            back = np.array(unused[reader], np.int64)
            for group in self._shard(groups, topology, reader):
                if skip <= 0:
                    break
                touched.update(group.files)
                left = group.remaining(self._records_in(group.files))
                rest = left.without(np.array([0]), np.array([min(skip, left.total)]))
                rest = rest.plus(left.at(back[(back >= 0) & (back < left.total)]))
                begun += [FileGroup(group.files, rest)] if rest.total else []
                skip, back = skip - left.total, back - left.total
        return begun + [group for group in groups if group.files[0] not in touched]


def windows_of(order: Order, left: Ranges, offset: int) -> Iterator[Ints]:
    """The ids that remain of a group, from this offset on."""
    while offset < left.total:
        end = order.window_end(int(left.at(np.array([offset]))[0]))
        stop = int(np.clip(end - left.starts, 0, left.counts).sum())
        yield order.ids(left.at(np.arange(offset, stop)))
        offset = stop
