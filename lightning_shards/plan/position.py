"""A position in a pass. It refers to the plan, so it holds numbers and never records."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .pieces import Item, Piece, index_of_item, rejoined
from .schedule import Topology

# A batch that is formed but not yet trained on: its packs, each with its samples.
Group = tuple[tuple[Item, ...], ...]


def plan_index_of(topology: Topology, rank: int, step: int, row: int) -> int:
    """Names a record by the step and the row at which a phase reads it."""
    return (step * topology.world_size + rank) * topology.batch_size + row


def rows_by_step(topology: Topology, indexes: Iterable[int]) -> dict[tuple[int, int], list[int]]:
    """The rows that these plan indexes name in each (rank, step), in an order that lets each reader move forward."""
    slots = defaultdict(list)
    for index in sorted(indexes):
        batch, row = divmod(index, topology.batch_size)
        slots[batch % topology.world_size, batch // topology.world_size].append(row)
    return dict(sorted(slots.items(), key=lambda slot: topology.reader(*slot[0])))


class BufferState(NamedTuple):
    """Where batches depend on the data: how far one rank has read, and what it has read but not trained on."""

    steps_read: int = 0
    """Steps of the plan."""
    queue: tuple[Group, ...] = ()
    unbatched: tuple[Item, ...] = ()
    exhausted: int = 0
    """How many of those steps, at their end, came from workers with nothing more to read."""

    def items(self) -> list[Item]:
        return [*(item for group in self.queue for pack in group for item in pack), *self.unbatched]

    def indexes(self) -> list[int]:
        """Plan indexes. One below 0 names a sample that an earlier phase began: see `PassPosition.carried`."""
        return list(map(index_of_item, self.items()))

    def without(self, place: int) -> "BufferState":
        """After the batch at this place in the queue is taken."""
        return BufferState(
            self.steps_read, self.queue[:place] + self.queue[place + 1 :], self.unbatched, self.exhausted
        )


@dataclass(frozen=True)
class PastPhase:
    """How far a pass got on one topology."""

    topology: Topology
    steps: tuple[int, ...]
    """One count for all ranks, or one for each."""
    unused: tuple[int, ...] = ()
    """The plan indexes of records in those steps that were not trained on."""
    begun: tuple[Piece, ...] = ()
    """What is left of the samples that were trained on in part. To the plan, those are consumed."""


class PassPosition(NamedTuple):
    """The next step to train on. It is a tuple because several are made and compared at each step."""

    pass_number: int
    topology: Topology
    step: int = 0
    past: tuple[PastPhase, ...] = ()
    buffers: tuple[BufferState, ...] = ()
    """One for each rank, where batches depend on the data."""

    def new_phase(self, topology: Topology) -> "PassPosition":
        """The same place in the data, with what is left sharded anew."""
        past = (*self.past, self.as_past()) if self.step else self.past
        return PassPosition(self.pass_number, topology, 0, past)

    def as_past(self) -> PastPhase:
        if not self.buffers:
            return PastPhase(self.topology, (self.step,))
        items = [item for buffer in self.buffers for item in buffer.items()]
        pieces = rejoined(sorted(item for item in items if isinstance(item, tuple)))
        unused = sorted(item for item in (*items, *pieces) if not isinstance(item, tuple))
        steps_read = tuple(buffer.steps_read for buffer in self.buffers[: self.topology.world_size])
        return PastPhase(
            self.topology, steps_read, tuple(unused), tuple(one for one in pieces if isinstance(one, tuple))
        )

    def carried(self) -> list[Piece]:
        """The pieces that this phase starts with. A sample whose first piece is `begun[k]` has the index `-1 - k`."""
        firsts: dict[int, int] = {}
        begun = self.past[-1].begun if self.past else ()
        return [(-1 - firsts.setdefault(piece[0], k), *piece[1:]) for k, piece in enumerate(begun)]

    def origin_of(self, index: int) -> tuple[int, int]:
        """The number of the phase that read a sample, and its plan index there."""
        phase = len(self.past)
        while index < 0:
            phase -= 1
            index = self.past[phase].begun[-1 - index][0]
        return phase, index

    def phase_start(self, number: int) -> "PassPosition":
        topology = self.past[number].topology if number < len(self.past) else self.topology
        return PassPosition(self.pass_number, topology, 0, self.past[:number])

    def at(self, step: int, buffers: tuple[BufferState, ...] = ()) -> "PassPosition":
        """Another step in this phase."""
        return PassPosition(self.pass_number, self.topology, step, self.past, buffers)

    def next_pass(self) -> "PassPosition":
        return PassPosition(self.pass_number + 1, self.topology)
