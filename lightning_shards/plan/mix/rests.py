"""What is left of a cycle when the data changes, and how new records are mixed into it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..hashing import Ints
from ..orders import Order
from ..ranges import Ranges
from ..runs import ShuffledOrder
from ..source import Plan
from .patterns import Pattern

# So many records may each be a run of their own.
_MOST_SINGLE = 1 << 20


class Rest(NamedTuple):
    """What is left of a cycle. A `ShuffledOrder` is dealt to the readers in blocks, and they stride over any other."""

    order: ShuffledOrder | Order
    left: Ranges


def mixed(old: Rest, new: Rest, plan: Plan, first_id: int) -> Rest:
    """Each spread evenly over the other. The `plan` is that of the new records, whose ids start at `first_id`."""
    if isinstance(old.order, ShuffledOrder):
        return Rest(*old.order.merged(old.left, plan.shuffled_order(0).renumbered(first_id)))
    if isinstance(new.order, ShuffledOrder) and old.left.total <= _MOST_SINGLE:
        # Readers have strided over the old records, and should not have to over the new ones.
        ids = old.order.ids(old.left.positions())
        ones = np.ones_like(ids)
        singles = ShuffledOrder(ids, ones, ones.astype(np.uint64), ones * new.order.weights[0], None)
        return Rest(*singles.merged(singles.everything(), new.order))
    if isinstance(new.order, ShuffledOrder):
        new = Rest(Renumbered(plan.order(0), first_id), Ranges.whole(plan.records))
    return Rest(_InTurns((old, new)), Ranges.whole(old.left.total + new.left.total))


@dataclass(frozen=True)
class Renumbered:
    order: Order
    first_id: int

    def window_end(self, position: int) -> int:
        return self.order.window_end(position)

    def ids(self, positions: Ints) -> Ints:
        return self.order.ids(positions) + self.first_id


@dataclass(frozen=True)
class _InTurns:
    """Rests that readers stride over, as the parts of a mixture."""

    rests: tuple[Rest, ...]

    def window_end(self, position: int) -> int:
        counts, ends = [rest.left.total for rest in self.rests], []
        for (order, left), below in zip(self.rests, Pattern([counts]).below(np.array([position])), strict=True):
            assert not isinstance(order, ShuffledOrder)
            end = order.window_end(int(left.at(np.minimum(below, left.total - 1))[0]))
            ends.append(-(-left.below(end) * sum(counts) // left.total))
        return max(min(ends), position + 1)

    def ids(self, positions: Ints) -> Ints:
        ids, counts = np.empty_like(positions), [rest.left.total for rest in self.rests]
        for rest, (below, through) in zip(
            self.rests, Pattern([counts]).below(np.stack([positions, positions + 1])), strict=True
        ):
            if len(its := np.flatnonzero(through > below)):
                ids[its] = rest.order.ids(rest.left.at(below[its]))
        return ids
