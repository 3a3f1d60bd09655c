"""A place in the data. It refers to the plan, so it holds numbers and never records."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .schedule import Topology

# A batch that is formed but not yet trained on: its packs, each with the codes of its samples.
Group = tuple[tuple[int, ...], ...]


def code_of(topology: Topology, rank: int, step: int, row: int) -> int:
    """Names a record by its place in a leg's plan."""
    return (step * topology.world_size + rank) * topology.batch_size + row


def slots_of(topology: Topology, codes: Iterable[int]) -> dict[tuple[int, int], list[int]]:
    """The rows that these codes name in each (rank, step), in an order that lets each reader move forward."""
    slots = defaultdict(list)
    for code in sorted(codes):
        batch, row = divmod(code, topology.batch_size)
        slots[batch % topology.world_size, batch // topology.world_size].append(row)
    return dict(sorted(slots.items(), key=lambda slot: topology.reader(*slot[0])))


class Holding(NamedTuple):
    """Where batches depend on the data: how far one rank has read, and what it has read but not trained on."""

    pulled: int = 0
    """Steps of the plan."""
    queue: tuple[Group, ...] = ()
    loose: tuple[int, ...] = ()
    dry: int = 0
    """How many of those steps, at their end, came from workers with nothing more to read."""

    def codes(self) -> list[int]:
        return [*(code for group in self.queue for pack in group for code in pack), *self.loose]

    def without(self, place: int) -> "Holding":
        """After the batch at this place in the queue is taken."""
        return Holding(self.pulled, self.queue[:place] + self.queue[place + 1 :], self.loose, self.dry)


@dataclass(frozen=True)
class PastLeg:
    """How far a pass got on one topology."""

    topology: Topology
    steps: tuple[int, ...]
    """One count for all ranks, or one for each."""
    unused: tuple[int, ...] = ()
    """The codes of records in those steps that were not trained on."""


@dataclass(frozen=True)
class Position:
    """The next step to train on."""

    pass_number: int
    topology: Topology
    step: int = 0
    past: tuple[PastLeg, ...] = ()
    holdings: tuple[Holding, ...] = ()
    """One for each rank, where batches depend on the data."""

    def new_leg(self, topology: Topology) -> "Position":
        """The same place in the data, with what is left dealt out anew."""
        past = (*self.past, self.as_past()) if self.step else self.past
        return Position(self.pass_number, topology, 0, past)

    def as_past(self) -> PastLeg:
        if not self.holdings:
            return PastLeg(self.topology, (self.step,))
        unused = sorted(code for holding in self.holdings for code in holding.codes())
        pulled = tuple(holding.pulled for holding in self.holdings[: self.topology.world_size])
        return PastLeg(self.topology, pulled, tuple(unused))

    def at(self, step: int, holdings: tuple[Holding, ...] = ()) -> "Position":
        """Another step on this leg."""
        return Position(self.pass_number, self.topology, step, self.past, holdings)

    def next_pass(self) -> "Position":
        return Position(self.pass_number + 1, self.topology)
