"""Finds the records that the hooks take longest over, while a `DataMonitor` asks for that."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from ...sources.contract.chunk import Chunk

# A record stands out if it takes so many times the mean, and so many seconds.
_TIMES_THE_MEAN, _LEAST_SECONDS = 20, 0.002


class RecordTimes:
    """Of one worker. Naming a record may cost a read, so it names only the slowest so far, and those that stand out."""

    def __init__(self) -> None:
        self._records, self._seconds, self._longest = 0, 0.0, 0.0
        self._slow: list[tuple[str, float]] = []

    def timing(self, chunk: Chunk, records: Iterable[Any]) -> Iterator[Any]:
        began = last = perf_counter()
        longest, slowest = 0.0, 0
        for row, record in enumerate(records):
            yield record
            if (now := perf_counter()) - last > longest:
                longest, slowest = now - last, row
            last = now
        stands_out = longest > max(_TIMES_THE_MEAN * self._seconds / max(self._records, 1), _LEAST_SECONDS)
        # The first records pay for imports and the like.
        if self._records and (stands_out or longest > self._longest):
            self._slow.append((chunk.locate(slowest), longest))
            self._longest = max(self._longest, longest)
        self._records, self._seconds = self._records + len(chunk), self._seconds + last - began

    def take(self) -> list[tuple[str, float]]:
        slow, self._slow = self._slow, []
        return slow
