"""One source with an index."""

import math
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ...contract import IndexedSource, decodes_randomly, mixes_finely
from ...plan import OPEN_UNITS, PassPosition, Plan, Runs, Topology, offsets_of
from ...reading.fetching import reader_of
from ...reading.reader import Reader
from ..options import Options
from .data import PlannedData

_MOST_THREADS = OPEN_UNITS
# `unpack=True` asks for good mixing, and its copies are on a local disk, where short reads cost little.
_FINER_RUNS = 8


class PlannedSource(PlannedData):
    def __init__(self, source: IndexedSource, options: Options, seed: int) -> None:
        self._source, self._options, self.records = source, options, source.records
        self.plan = plan_of(source, options, options.buffer_bytes, seed)
        self.sharding = "stride" if self.plan.stride else "blocks"
        self.decodes_randomly = decodes_randomly(source.source)

    def fingerprint(self) -> dict[str, Any]:
        return self._source.fingerprint()

    def plans(self) -> list[tuple[IndexedSource, Plan]]:
        return [(self._source, self.plan)]

    def reader(self, position: PassPosition, rank: int) -> Reader:
        windows = self.plan.phase(position).deferred_windows(rank, position.step)
        return reader_of(
            self._source, windows, self._options.buffer_bytes, None, reading_threads(self._source, self._options)
        )

    def explain(self, topology: Topology) -> tuple[str, float]:
        return explain_reading(self._source, self.plan, topology)


def reading_threads(source: IndexedSource, options: Options) -> int:
    """Workers already keep the cores busy. Without them, a source that can read in threads does."""
    has_workers = options.workers or get_worker_info()
    return min(math.ceil(options.cores), _MOST_THREADS) if source.index.releases_gil and not has_workers else 1


def plan_of(source: IndexedSource, options: Options, buffer: int, seed: int) -> Plan:
    index = source.index
    if source.sizes is None or index.random_access:
        runs, window = None, None if index.random_access else index.buffer_records
    else:
        finer = _FINER_RUNS if any(mixes_finely(leaf.core.source) for leaf in source.leaves()) else 1
        runs, window = Runs.of(source.counts, source.sizes, source.joined, buffer, finer), buffer
    stride = runs is None or options.sharding == "stride"
    return Plan(
        source.records,
        runs,
        window,
        stride,
        options.shuffle,
        options.drop_last,
        seed,
        source.weights and source.weights.bounds(),
    )


def explain_reading(source: IndexedSource, plan: Plan, topology: Topology) -> tuple[str, float]:
    if source.index.random_access:
        return "the source has random access, so each reader fetches only its own records", 1.0
    if plan.stride or source.sizes is None:
        return "every reader goes through all of the data, and decodes only its own records", topology.readers
    shards = topology.readers if plan.shuffle else topology.world_size
    # Where two shards meet, both read the block, and the second also skips through half its unit on average.
    sizes = source.sizes.astype(float)
    units = np.diff(offsets_of(source.sizes)[np.append(np.flatnonzero(~source.joined), len(sizes))]).astype(float)
    cost = 1 + (shards - 1) * ((sizes**2).sum() + (units**2).sum()) / 2 / max(sizes.sum(), 1) ** 2
    reason = "each reader has its own runs of records, found through the index"
    if shards < topology.readers:
        reason = "each rank has its own stretch; to keep file order, its workers pass over each other's records"
    if source.joined.any() and cost > 1.2:
        reason += ". " + (source.index.advice or _CANNOT_SEEK)
    elif cost > 1.2:
        reason += ". The data has few blocks, so readers share some"
    return reason, float(cost) * topology.readers / shards


_CANNOT_SEEK = (
    "Some of the data cannot be entered in the middle, so readers skip through it. "
    "unpack=True on the source cures that. More files would split cheaply too, and for compressed ones gzip, or "
    "zstd in several frames (see docs/reference/indexes.md)"
)
