"""From measured times to the number of workers, and to the GPU's share of the decoding. Pure, and so testable."""

import math
from dataclasses import astuple, dataclass
from enum import Enum, auto

LEAST_GAIN = 0.05
"""A smaller share of the time is not worth a worker."""
# Workers are to be this much faster than training, so that they catch up after a slow batch.
_HEADROOM = 1.3
_MOST_FOR_A_CORE = 4
_BUSY_ENOUGH = 0.9
_KEPT = 0.6
# The same work takes more CPU time in several processes, whose data is in no cache and whose cores idle at times.
_WASTE = 1.35


class Reading(Enum):
    """Who reads, where several processes work on one reader's steps."""

    BY_EACH = auto()
    """With random access, each reads its own records."""
    BY_ONE = auto()
    """The first process reads for the others. If it is alone, it does all the work."""
    BY_THE_RANK = auto()


@dataclass
class Costs:
    """Seconds, all for the same steps."""

    outside: float = 0.0
    """That the training thread spent on other things than loading."""
    waited: float = 0.0
    """That it spent on loading, or waiting for workers."""
    reading: float = 0.0
    work: float = 0.0
    """Decoding, the hooks and collation, on one core."""
    cpu: float = 0.0
    """Of all threads in the training process."""
    loading_cpu: float = 0.0
    """The part of that while the training thread was loading."""
    relaying: float = 0.0
    """To pass raw records to another process."""
    packing: float = 0.0
    receiving: float = 0.0
    """What is left for the training thread when workers make the batches."""
    steps: float = 0

    @property
    def seconds(self) -> float:
        return self.outside + self.waited

    def after(self, earlier: "Costs") -> "Costs":
        """With a fading share of earlier ones, since reading comes in bursts."""
        return Costs(*(now + _KEPT * then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


def most_workers(costs: Costs, reading: Reading, cores: float) -> int:
    """One for each core, or more if they mostly wait, as for a store."""
    for_a_core = min(max(round(costs.waited / max(costs.loading_cpu, 1e-9)), 1), _MOST_FOR_A_CORE)
    return math.ceil(cores * for_a_core) + (reading is Reading.BY_ONE)


def workers_needed(costs: Costs, reading: Reading, cores: float, most: int) -> int:
    """The fewest that keep ahead of training, or past which more cannot help."""
    counts = range(1, most + 1)
    best = min(max(_of_workers(costs, reading, count), _of_cores(costs, reading, count) / cores) for count in counts)
    enough = max(_of_the_rank(costs, reading) / _HEADROOM, best / _HEADROOM, _of_workers(costs, reading, most))
    return next(count for count in counts if _of_workers(costs, reading, count) <= enough)


def gain(costs: Costs, reading: Reading, cores: float, count: int) -> float:
    """The share of the time that so many workers would save, if the costs are those without any."""
    limits = _of_the_rank(costs, reading), _of_workers(costs, reading, count), _of_cores(costs, reading, count) / cores
    return 1 - max(limits) / costs.seconds


def gpu_share(step: float, decoding: float, other_work: float, cores: float) -> float:
    """Decoding on the GPU slows the step, so it gets only the share of the pictures that the cores cannot do in time.

    The seconds are those of one batch, with all of its pictures decoded on one core.
    """
    spare = max(_BUSY_ENOUGH * cores * step - other_work, LEAST_GAIN * step)
    return max(1 - spare / max(decoding, 1e-9), 0.0)


def _is_relayed(reading: Reading, count: int) -> bool:
    return reading is Reading.BY_THE_RANK or (reading is Reading.BY_ONE and count > 1)


def _of_the_rank(costs: Costs, reading: Reading) -> float:
    return costs.outside + costs.receiving + (costs.reading + costs.relaying) * (reading is Reading.BY_THE_RANK)


def _of_workers(costs: Costs, reading: Reading, count: int) -> float:
    if not _is_relayed(reading, count):
        return (costs.reading + costs.work + costs.packing) / count
    if reading is Reading.BY_THE_RANK:
        return (costs.work + costs.packing) / count
    return max(costs.reading + costs.relaying, (costs.work + costs.packing) / (count - 1))


def _of_cores(costs: Costs, reading: Reading, count: int) -> float:
    return _WASTE * (costs.cpu + costs.packing + costs.receiving + 2 * costs.relaying * _is_relayed(reading, count))
