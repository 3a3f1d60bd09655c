"""Runs stages: the one place where they are timed, and where bad records are named or skipped."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from ...base.errors import BadRecord, BadValuesError, DataError, cause_of
from ...batching.skips import SkipCounts
from ...contract import Chunk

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


class Skips:
    """What the stages leave out of one step. Here a bad record is an error, as with `on_error="raise"`."""

    def __init__(self) -> None:
        self.counts, self.bad_ids = SkipCounts(), list[int]()
        self.times: RecordTimes | None = None
        self.seed_record: Callable[[str, int], None] | None = None
        """In evaluation: makes what a stage draws for the record with this id depend on nothing else."""

    def records_of(self, chunk: Chunk) -> Iterable[Any]:
        """For the hooks that take one record at a time."""
        records: Iterable[Any] = chunk.rows.records()
        if self.seed_record is not None:
            records = _each_seeded(chunk, records, self.seed_record)
        return records if self.times is None else self.times.timing(chunk, records)

    def bad(self, chunk: Chunk, row: int, error: Exception) -> None:
        """If this returns, the record is left out."""
        cure = ' To go on without such records, pass on_error="shrink".' * isinstance(error, BadRecord)
        raise DataError(f"{chunk.locate(row)}: {cause_of(error)}{cure}") from error


def _each_seeded(chunk: Chunk, records: Iterable[Any], seed: Callable[[str, int], None]) -> Iterator[Any]:
    for record_id, record in zip(chunk.ids.tolist(), records, strict=True):
        seed("hooks", record_id)
        yield record


class SkipsBad(Skips):
    def bad(self, chunk: Chunk, row: int, error: Exception) -> None:
        if isinstance(error, MemoryError):
            super().bad(chunk, row, error)
        self.counts.bad += 1
        self.bad_ids.append(int(chunk.ids[row]))
        self.counts.places.append(place := chunk.locate(row))
        self.counts.examples.append(f"{place}: {cause_of(error)}")


class Stage(ABC):
    timed_as: ClassVar[str]
    """The name under which `DataMonitor` shows its time."""

    @abstractmethod
    def __call__(self, chunk: Chunk, skips: Skips) -> Chunk:
        """The chunk is never empty. After a `BadValuesError`, this is called again without those records."""


def run_stages(stages: Iterable[Stage], chunk: Chunk, skips: Skips, lap: Callable[[str], None] | None = None) -> Chunk:
    """`lap` is called after each stage. The result may be empty."""
    skips.counts.read += len(chunk.ids)
    for stage in stages:
        while len(chunk.ids):
            try:
                chunk = stage(chunk, skips)
                break
            except BadValuesError as error:
                causes = error.causes
            for row in sorted(causes):
                skips.bad(chunk, row, causes[row])
            chunk = chunk.take(np.delete(np.arange(len(chunk)), list(causes)))
        if lap:
            lap(stage.timed_as)
    return chunk
