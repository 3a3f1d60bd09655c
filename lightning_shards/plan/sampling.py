"""Samples of a plan: records from all over the data, and how well its batches mix."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .hashing import Ints, bit_lengths, key_of, permute, scramble
from .position import PassPosition
from .ranges import Ranges, find, offsets_of
from .schedule import Topology
from .source import Plan

_LABELS, _BATCH = 100, 64
_PLACES, _BATCHES_AT_EACH = 6, 32
# What a sample may read for each of its records, which is 64 MB for 10,000.
_BYTES_PER_RECORD = 6400
_FEWEST_BLOCKS = 16
# Skipping through data that cannot seek is cheaper than reading it, and may cost so many times as many bytes.
_SKIPPED_PER_READ = 32
_SIZE_IF_UNKNOWN = 16 << 10
_KEY = key_of("sample")


class Sample(NamedTuple):
    ids: Ints
    """Ascending."""
    weights: NDArray[Any]
    """They add up to the source's records."""


def sample_of_records(counts: Ints, sizes: Ints | None, joined: NDArray[np.bool_], wanted: int) -> Sample:
    """About `wanted` records, from blocks all over the data. There are fewer where records are large.

    A block's chance goes half by its records and half by its bytes. So the few long documents that hold many of the
    tokens are not left to luck.
    """
    counts = counts.astype(np.int64, copy=False)
    sizes = counts * _SIZE_IF_UNKNOWN if sizes is None else np.maximum(sizes, 1)
    chances = (counts / counts.sum() + sizes / sizes.sum()) / 2
    budget = wanted * _BYTES_PER_RECORD
    affordable = max(int(budget / (chances * sizes).sum()), _FEWEST_BLOCKS)
    draws = wanted if affordable >= len(counts) else min(affordable, wanted)
    # One draw from each of so many equal stretches, in an order that has blocks of similar records together.
    order = np.argsort(bit_lengths(sizes // counts).astype(np.uint8), kind="stable")
    places = (np.arange(draws) + scramble(np.arange(draws), _KEY) / 2.0**64) / draws
    drawn = np.sort(order[np.minimum(np.cumsum(chances[order]).searchsorted(places), len(counts) - 1)])
    blocks, inverse = np.unique(_within_reach(drawn, sizes, joined, _SKIPPED_PER_READ * budget), return_inverse=True)
    stands_for = np.bincount(inverse, counts[drawn] / chances[drawn])
    taken = np.minimum(-(-np.bincount(inverse) * wanted // draws), counts[blocks])
    owners = np.repeat(blocks, taken)
    ids = offsets_of(counts)[owners]
    ids += permute(Ranges(np.zeros_like(taken), taken).positions(), counts[owners], scramble(owners, _KEY))
    return Sample(np.sort(ids), np.repeat(stands_for / taken, taken) * (counts.sum() / stands_for.sum()))


def _within_reach(blocks: Ints, sizes: Ints, joined: NDArray[np.bool_], budget: int) -> Ints:
    """If getting to the blocks means skipping more than the budget, each moves towards the start of its unit."""
    starts, firsts = offsets_of(sizes), np.flatnonzero(~joined)
    units = firsts[find(firsts, blocks)]
    depths = starts[blocks] - starts[units]
    skipped = int(depths[np.diff(units, append=-1) != 0].sum())
    return blocks if skipped <= budget else find(starts, starts[units] + (depths * (budget / skipped)).astype(np.int64))


def mixing_of(plan: Plan, topology: Topology) -> float:
    """Were the data sorted into 100 labels: those in 64 records in a row from one reader, against a full shuffle's.

    It is the mean over some readers and steps of the first pass.
    """
    if plan.buffer is None and plan.shuffle:
        return 1.0
    # Of a copy, which takes the phase that it remembers with it.
    phase = replace(plan).phase(PassPosition(0, topology))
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
