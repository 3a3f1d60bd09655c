"""Runs stages: the one place where they are timed, and where bad records are named or skipped."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from ...batching.skips import SkipCounts
from ...errors import BadRecord, BadValuesError, DataError, cause_of
from ...sources.contract.chunk import Chunk
from .timing import RecordTimes


class Skips:
    """What the stages leave out of one step. Here a bad record is an error, as with `on_error="raise"`."""

    def __init__(self) -> None:
        self.counts = SkipCounts()
        self.times: RecordTimes | None = None

    def records_of(self, chunk: Chunk) -> Iterable[Any]:
        """For the hooks that take one record at a time."""
        records = chunk.rows.records()
        return records if self.times is None else self.times.timing(chunk, records)

    def bad(self, chunk: Chunk, row: int, error: Exception) -> None:
        """If this returns, the record is left out."""
        cure = ' To go on without such records, pass on_error="shrink".' * isinstance(error, BadRecord)
        raise DataError(f"{chunk.locate(row)}: {cause_of(error)}{cure}") from error


class SkipsBad(Skips):
    def bad(self, chunk: Chunk, row: int, error: Exception) -> None:
        if isinstance(error, MemoryError):
            super().bad(chunk, row, error)
        self.counts.bad += 1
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
