"""What the rest of the package needs of a split's data, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from ...contract import IndexedSource
from ...plan import PassPosition, Plan, Schedule, Topology
from ...reading.reader import Reader


class PlannedData(ABC):
    """Gives any reader its records from any position on."""

    records: int | None
    """The number of records that one pass yields, if that is known."""
    plan: Plan
    """It decides the size of each step. A subclass may take the order from a plan of its own."""
    sharding: str
    decodes_randomly: bool
    """Whether decoding may draw random numbers, so that the generators must be seeded for it."""
    has_ids = True
    weighs_tokens = False
    """True if the plan is right only once it is made with the estimated lengths of its parts."""
    weighs_records = False
    """True if that is so where records are left out, with the share of each part's that is kept."""
    weights_by_step: Mapping[int, Sequence[float]] = {}
    """A `Mix`'s schedule, where it is followed. The plan is right only once it is made with a `Course`."""
    reads_by_step = False
    """True if reading several steps in one call would give their records in another order."""

    def schedule(self, position: PassPosition) -> Schedule:
        return self.plan.schedule(position)

    def schedule_of(self, records: int, topology: Topology, drop_last: bool) -> Schedule:
        """Of the batches that so many of its records make."""
        return Schedule(records, topology, drop_last)

    def plans(self) -> list[tuple[IndexedSource, Plan]]:
        """Of each source whose numbered records are shuffled on their own."""
        return []

    def drawn_per_pass(self) -> dict[str | None, int]:
        """The records by part of a mixture, or under None."""
        return {None: self.records or 0}

    def order_options(self) -> dict[str, Any]:
        """The options that define the order, in the form that a checkpoint holds."""
        shuffle = bool(self.plan.shuffle)
        return {"shuffle": shuffle, "shuffle_buffer": self.plan.buffer if shuffle else None}

    def position_details(self, position: PassPosition) -> dict[str, Any]:
        """More for a checkpoint to hold about a position."""
        return {}

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """What a resume compares, to tell that the data is the same."""

    @abstractmethod
    def reader(self, position: PassPosition, rank: int) -> Reader:
        """For the step at this position, and the same worker's later ones."""

    @abstractmethod
    def explain(self, topology: Topology) -> tuple[str, float]:
        """How the data is read and why, and about how many times each byte is."""
