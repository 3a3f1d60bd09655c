"""A position in a pass. It refers to the plan, so it holds numbers and never records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .buffers import BufferState, Piece, pick, rejoined
from .schedule import Topology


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
    buffers: Sequence[BufferState] = ()
    """One for each rank, where batches depend on the data."""
    played: int = 0
    """With `canonical_ranks`: so many ranks have had this step already. Their `buffers` still hold its batch."""
    turn: int | None = None
    """With `played`: what picks that batch from a queue."""

    @property
    def is_begun(self) -> bool:
        return bool(self.step or self.past or self.played)

    def new_phase(self, topology: Topology) -> "PassPosition":
        """The same place in the data, with what is left sharded anew."""
        past = (*self.past, self.as_past()) if self.step or self.played else self.past
        return PassPosition(self.pass_number, topology, 0, past)

    def as_past(self) -> PastPhase:
        if not self.buffers:
            ranks = range(self.topology.world_size if self.played else 1)
            return PastPhase(self.topology, tuple(self.step + (rank < self.played) for rank in ranks))
        buffers = [
            buffer.without(pick(len(buffer.queue), self.turn)) if rank < self.played else buffer
            for rank, buffer in enumerate(self.buffers)
        ]
        items = [item for buffer in buffers for item in buffer.items()]
        pieces = rejoined(sorted(item for item in items if isinstance(item, tuple)))
        unused = sorted(item for item in (*items, *pieces) if not isinstance(item, tuple))
        steps_read = tuple(buffer.steps_read for buffer in buffers[: self.topology.world_size])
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

    def at(self, step: int, buffers: Sequence[BufferState] = ()) -> "PassPosition":
        """Another step in this phase."""
        return PassPosition(self.pass_number, self.topology, step, self.past, buffers)

    def within(self, played: int, buffers: Sequence[BufferState] = (), turn: int | None = None) -> "PassPosition":
        """This step, once so many of its ranks have had it."""
        return PassPosition(self.pass_number, self.topology, self.step, self.past, buffers, played, turn)

    def next_pass(self) -> "PassPosition":
        return PassPosition(self.pass_number + 1, self.topology)
