"""The stages that call the user's hooks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...base.errors import BadRecord, BadValuesError, ShardsError
from ...batching.fields import Widths
from ...batching.sequences import can_be_cut, default_sample_length, with_separator
from ...contract import Chunk, ColumnMap, Records, Rows, as_rows, is_arrow_table
from ..hooks import Split
from .blame import describe_records, record_at_fault
from .measure import Measure, as_length, check_has_answer, check_time_comes_first
from .runner import Skips, Stage


class HookError(ShardsError):
    """A hook returned something that cannot be used."""


@dataclass(frozen=True)
class PerRecord(Stage):
    """Each record goes through all of these hooks before the next one does. Random draws depend on that order."""

    split: Split
    keep: Callable[[Any, Split], bool] | None = None
    transform: Callable[[Any, Split], Any] | None = None
    measure: Measure | None = None
    keeps_form: bool = False
    """True to pass on the kept rows as they came, so that `transform_batch` still gets arrays."""

    timed_as = "transform"

    def __call__(self, chunk: Chunk, skips: Skips) -> Chunk:
        keep, transform, measure = self.keep, self.transform, self.measure
        if transform and not (keep or measure):
            return _transformed(chunk, transform, self.split, skips)
        if measure and not (keep or transform) and (done := measure.all_at_once(chunk, skips.counts)) is not None:
            return done
        split = self.split.for_call(chunk.part, lambda: chunk.ids[row : row + 1])
        separator, splits = (measure.separator, measure.too_long == "split") if measure else (None, False)
        counts = skips.counts
        kept: list[int] = []
        samples: list[Any] = []
        lengths: list[float] = []
        for row, sample in enumerate(skips.records_of(chunk)):
            try:
                hook = "keep"
                if keep and not keep(sample, split):
                    continue
                hook = "transform"
                if transform:
                    sample = transform(sample, split)
                if measure:
                    hook = "sample_length"
                    if measure.needs_answers:
                        check_has_answer(sample)
                    if separator is not None:
                        sample = with_separator(sample, separator, measure.kinds)
                    length = measure.sample_length(sample)
                    length = length if type(length) is int else as_length(length)
            except BadRecord as error:
                skips.bad(chunk, row, error)
                continue
            except Exception as error:
                error.add_note(f"Raised by `{hook}` on {chunk.locate(row)}.")
                raise
            if measure:
                counts.samples += 1
                counts.tokens += length
                if splits:
                    if not length:
                        continue
                    if measure.sample_length is not default_sample_length and not can_be_cut(sample, length):
                        raise _cannot_be_split(chunk.locate(row), sample, length)
                elif length > measure.longest:
                    if (fitted := measure.fit(sample, length, counts, partial(chunk.locate, row))) is None:
                        continue
                    sample, length = fitted
                lengths.append(length)
            kept.append(row)
            samples.append(sample)
        if len(kept) < len(chunk):
            chunk = chunk.take(np.array(kept, np.int64), None if self.keeps_form else Records(samples))
        elif not self.keeps_form:
            chunk = chunk.with_rows(Records(samples))
        if measure and measure.by_first_axis:
            check_time_comes_first(samples)
        dtype = object if Widths in map(type, lengths) else None if lengths else np.int64
        return replace(chunk, lengths=np.array(lengths, dtype)) if measure else chunk


def _cannot_be_split(place: str, sample: Any, length: float) -> HookError:
    return HookError(
        f'{place}: too_long="split" cannot cut this {type(sample).__name__}. `sample_length` gives {length:,}, and the '
        "sample is no list, array or tensor of that length, nor a dict with one."
    )


def _transformed(chunk: Chunk, transform: Callable[[Any, Split], Any], split: Split, skips: Skips) -> Chunk:
    """The commonest case, with the least work for each record."""
    samples, bad = list[Any](), list[int]()
    split = split.for_call(chunk.part, lambda: chunk.ids[len(samples) + len(bad) :][:1])
    for record in skips.records_of(chunk):
        try:
            samples.append(transform(record, split))
        except BadRecord as error:
            bad.append(len(samples) + len(bad))
            skips.bad(chunk, bad[-1], error)
        except Exception as error:
            error.add_note(f"Raised by `transform` on {chunk.locate(len(samples) + len(bad))}.")
            raise
    return (
        chunk.take(np.delete(np.arange(len(chunk)), bad), Records(samples))
        if bad
        else chunk.with_rows(Records(samples))
    )


@dataclass(frozen=True)
class TransformBatch(Stage):
    split: Split
    hook: Callable[[Any, Split], Any]

    timed_as = "transform"

    def __call__(self, chunk: Chunk, skips: Skips) -> Chunk:
        try:
            result = self._result(chunk)
        except BadValuesError:
            raise
        except Exception as error:
            if isinstance(error, BadRecord) and (causes := self._bad_alone(chunk)):
                raise BadValuesError(causes) from None
            row = record_at_fault(chunk, self._result, error)
            place = describe_records(chunk) if row is None else chunk.locate(row)
            error.add_note(f"Raised by `transform_batch` on {place}.")
            raise
        try:
            return chunk.with_rows(_one_row_each(result, len(chunk)))
        except BadValuesError:
            raise
        except ValueError as error:
            raise HookError(f"`transform_batch` returned {error}. It was given {describe_records(chunk)}.") from None

    def _bad_alone(self, chunk: Chunk) -> dict[int, Exception]:
        causes: dict[int, Exception] = {}
        for row in range(len(chunk)):
            try:
                self._result(chunk.take(np.array([row])))
            except BadRecord as error:
                causes[row] = error
            except Exception:
                continue  # It shows again once the bad records are gone, unless it comes of being alone.
        return causes

    def _result(self, chunk: Chunk) -> Any:
        result = self.hook(chunk.rows.columns(), self.split.for_call(chunk.part, lambda: chunk.ids))
        if is_arrow_table(result):
            result = as_rows(result).columns()
        # Columns that were passed through are converted now, and may fail like those that the hook asked for.
        return dict(result) if isinstance(result, ColumnMap) else result


def _one_row_each(result: Any, count: int) -> Rows:
    rows = as_rows(result)
    if len(rows) != count:
        raise ValueError(
            f"{len(rows):,} rows for {count:,} records. Return one row for each record: to leave records out, override "
            "`keep`, and to join them, use batching=Packing(...)"
        )
    return rows
