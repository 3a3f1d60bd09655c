"""A source whose length is unknown."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...contract import Chunk, IndexedSource, Records, Rows, concat, decodes_randomly, rows_of
from ...plan import ENDLESS, Ints, PassPosition, Plan, Topology
from ...reading.reader import Reader
from ...reading.stats import decoding_status, status_writer
from ..options import Options
from .data import PlannedData


class PlannedStream(PlannedData):
    """Strides over an endless order. Records that lie past the stream's end are missing from their steps."""

    records = None
    sharding = "stride"

    def __init__(self, source: IndexedSource, options: Options, seed: int) -> None:
        self._source = source
        self.plan = Plan(ENDLESS, None, source.index.buffer_records, True, options.shuffle, False, seed)
        self.decodes_randomly = decodes_randomly(source.source)

    def fingerprint(self) -> dict[str, Any]:
        return {"records": "unknown"}

    def reader(self, position: PassPosition, rank: int) -> Reader:
        return _StreamReader(self._source, self.plan.phase(position).windows(rank, position.step))

    def explain(self, topology: Topology) -> tuple[str, float]:
        return "the source is a stream of unknown length, which every reader goes through", topology.readers


class _StreamReader(Reader):
    def __init__(self, source: IndexedSource, windows: Iterator[Ints]) -> None:
        self._source, self._windows, self._blocks = source, windows, source.read_to_the_end()
        self._block: Any = ()
        self._block_start = 0
        self._rows: Rows = Records([])
        self._ids = self._order = np.zeros(0, np.int64)
        self.ended = False

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        chunks = []
        while count and not self.ended:
            if not len(self._ids):
                self._load(next(self._windows))
            ids, order = self._ids[:count], self._order[:count]
            self._ids, self._order = self._ids[count:], self._order[count:]
            if len(present := np.flatnonzero(order < len(self._rows))):
                chunks.append(
                    Chunk(self._rows.take(order[present]), ids[present], plan_index + present, None, self._source)
                )
            count, plan_index = count - len(ids), plan_index + len(ids)
        return chunks

    def skip(self, count: int) -> None:
        while count and not self.ended:
            if not len(self._ids):
                self._load(next(self._windows))
            count, self._ids, self._order = max(count - len(self._ids), 0), self._ids[count:], self._order[count:]

    def close(self) -> None:
        self._blocks, self._rows = iter(()), Records([])

    def _load(self, ids: Ints) -> None:
        status_writer()(f"reading {self._source.label}")
        self._rows, self._ids = Records([]), ids
        wanted = np.sort(ids)
        self._order = wanted.searchsorted(ids)
        parts = []
        while len(wanted):
            end = self._block_start + len(self._block)
            if here := int(wanted.searchsorted(end)):
                parts.append(rows_of(self._block, wanted[:here] - self._block_start))
                wanted = wanted[here:]
            else:
                self._block_start, self._block = end, next(self._blocks, ())
                if not len(self._block):
                    break
        # Later windows lie further on, so they are empty too.
        self.ended = not parts
        self._rows = concat(parts)
        status_writer()(decoding_status(self._source))
