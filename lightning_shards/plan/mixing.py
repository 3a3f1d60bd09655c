"""How well a plan's shuffle mixes sorted data."""

import numpy as np

from .hashing import Ints
from .position import PassPosition
from .schedule import Topology
from .source import Plan

_LABELS, _BATCH = 100, 64
_PLACES, _BATCHES_AT_EACH = 6, 32


def mixing_of(plan: Plan, topology: Topology) -> float:
    """Were the data sorted into 100 labels: those in 64 records in a row from one reader, against a full shuffle's.

    It is the mean over some readers and steps of the first pass.
    """
    if plan.buffer is None and plan.shuffle:
        return 1.0
    phase = plan.phase(PassPosition(0, topology))
    steps, found, expected = phase.schedule.steps, 0, 0.0
    for place in range(_PLACES if steps else 0):
        rank, step = place * topology.world_size // _PLACES, steps * (2 * place + 1) // (2 * _PLACES)
        ids = np.zeros(0, np.int64)
        for window in phase.windows(rank, step):
            ids = np.concatenate([ids, window[: _BATCH * _BATCHES_AT_EACH]])
            if len(ids) >= _BATCH * _BATCHES_AT_EACH:
                break
        if size := min(len(ids), _BATCH):
            batches = ids[: len(ids) // size * size].reshape(-1, size)
            found += _distinct(batches // max(plan.records / _LABELS, 1))
            expected += len(batches) * _in_a_full_shuffle(plan.records, size)
    return min(found / expected, 1.0) if expected else 1.0


def _distinct(labels: Ints) -> int:
    """In each row, added up."""
    return len(labels) + int(np.count_nonzero(np.diff(np.sort(labels))))


def _in_a_full_shuffle(records: int, batch: int) -> float:
    labels = min(records, _LABELS)
    lacks_one = np.prod(np.maximum(1 - records / labels / (records - np.arange(batch)), 0))
    return float(labels * (1 - lacks_one))
