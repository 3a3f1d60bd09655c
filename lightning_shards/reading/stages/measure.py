"""The lengths of samples, for `batching`."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...base.errors import BadRecord, DataError, OptionError
from ...batching.fields import (
    IGNORED_LABEL,
    MAPPINGS,
    FieldKinds,
    Shape,
    Widths,
    length_of,
    shape_of,
    token_fields,
    tokens_beside,
)
from ...batching.sequences import cut, default_sample_length, token_runs, with_runs
from ...batching.skips import SkipCounts
from ...contract import Chunk, Rows
from .decode import to_records

_MOST_CHANNELS, _FEWEST_FRAMES = 2, 256


@dataclass(frozen=True)
class Measure:
    """How long a sample is, and what `batching` does with one that is too long."""

    sample_length: Callable[[Any], Any]
    longest: float = sys.maxsize
    too_long: str = "raise"
    separator: int | None = None
    owner: str = ""
    """The name of the `batching` object's class."""
    kinds: FieldKinds = field(default_factory=FieldKinds)
    needs_answers: bool = False
    """Whether a sample's "assistant_masks" will become its labels."""

    @property
    def by_first_axis(self) -> bool:
        return self.sample_length is default_sample_length or isinstance(self.sample_length, FieldLengths)

    def fit(
        self, sample: Any, length: float, counts: SkipCounts, locate: Callable[[], str]
    ) -> tuple[Any, float] | None:
        """For a sample that is longer than `longest`. None leaves it out."""
        if self.too_long == "raise":
            more = ', or for running text "split" to lose nothing' * (self.owner == "Packing")
            raise self._refusal(locate(), length, f'pass too_long="truncate" or "skip"{more}')
        fitted = None
        if self.too_long == "truncate":
            if isinstance(length, Widths):
                sample = _cut_fields(sample, length.fields, _most_of_each(length.fields, self.longest), self.kinds)
            else:
                sample = cut(sample, length, 0, int(self.longest), self.kinds)
            fitted = sample, as_length(self.sample_length(sample))
            if fitted[1] > self.longest:
                raise self._refusal(locate(), fitted[1], "it cannot be cut here")
        counts.too_long += 1
        counts.cut_tokens += length - (fitted[1] if fitted else 0)
        return fitted

    def all_at_once(self, chunk: Chunk, counts: SkipCounts) -> Chunk | None:
        """What the per-record stage gives for samples with `token_runs`. None where it has more to do or to say."""
        rows, runs = chunk.rows, token_runs(chunk.rows) if self.sample_length is default_sample_length else None
        if not runs or "assistant_masks" in runs or (self.separator is not None and len(runs) > 1):
            return None
        lengths = fitted = runs["input_ids"].lengths + (self.separator is not None)
        over = 0 if self.too_long == "split" else np.count_nonzero(lengths > self.longest)
        if over and (self.too_long == "raise" or not all(self.kinds.is_per_token(key, True) for key in runs)):
            return None
        if (separator := self.separator) is not None:
            rows = with_runs(rows, lambda one: one.followed_by(separator))
        if over and self.too_long == "truncate":
            fitted = np.minimum(lengths, int(self.longest))
            rows = with_runs(rows, lambda one: one.cut(fitted * 0, fitted))
        kept = np.flatnonzero(fitted > 0 if self.too_long == "split" else fitted <= self.longest)
        counts.samples, counts.tokens = counts.samples + len(lengths), counts.tokens + int(lengths.sum())
        counts.too_long += int(over)
        counts.cut_tokens += int(lengths.sum() - fitted[kept].sum())
        chunk = replace(chunk, rows=rows, lengths=fitted)
        return chunk if len(kept) == len(chunk) else chunk.take(kept)

    def _refusal(self, place: str, length: float, cure: str) -> DataError:
        return DataError(
            f"{place}: the sample has length {round(length, 3):,}, and {self.owner} allows {self.longest:,}. Shorten "
            f"it in `transform`, or raise the limit; {cure}."
        )


@dataclass(frozen=True)
class FieldLengths:
    """The default `sample_length` where each field is padded on its own: the sum of those with a length of their own.

    One sample cannot tell which those are. Its labels may be as long as its tokens by chance, or be a fixed number of
    classes.
    """

    kinds: FieldKinds
    has_budget: bool
    has_own_collate: bool
    """Then it is unknown what becomes of the fields beside "input_ids"."""
    _first: Shape = field(default_factory=dict)

    def __call__(self, sample: Any) -> int:
        if not isinstance(sample, MAPPINGS) or (self.has_own_collate and "input_ids" in sample):
            # Without a budget, a sample needs no length.
            is_needless = not self.has_budget and not isinstance(sample, MAPPINGS) and length_of(sample) < 0
            return 0 if is_needless else default_sample_length(sample)
        shape = shape_of(sample)
        widths = {name: shape[name] for name in token_fields(shape)}
        if self.has_budget and not widths:
            return default_sample_length(sample)
        tokens = dict(widths)
        for name, length in shape.items():
            # The commonest fields show what they are, which spares a look at the data.
            beside = "input_ids" if name == "labels" and _starts_ignored(sample[name]) else tokens_beside(name)
            if name in tokens or length == tokens.get(beside or ""):
                continue
            if (habit := self.kinds.habit_of(name)) is None:
                if self.has_budget and length not in tokens.values() and self._first.setdefault(name, length) != length:
                    raise OptionError(
                        f"sample[{name!r}] has a length of its own. TokenBudget counts such a field only if a sample "
                        'of numbered records shows it. Give the source its length=, use sharding="auto" or Pad(), or '
                        "override `sample_length`."
                    )
            elif length not in (habit.always, shape.get(habit.as_long_as or "")):
                if habit.as_long_as and habit.always is None:
                    raise BadRecord(
                        f"sample[{name!r}] has {length:,} values, though in other samples it has one for each of "
                        f"sample[{habit.as_long_as!r}]. Mend it in `transform`."
                    )
                widths[name] = max(length, habit.always or 0)
        return widths["input_ids"] if widths.keys() == {"input_ids"} else Widths.of(widths)


def _starts_ignored(labels: Any) -> bool:
    return length_of(labels) > 0 and length_of(labels[0]) < 0 and bool(labels[0] == IGNORED_LABEL)


def _most_of_each(widths: Shape, budget: float) -> int:
    """The longest fields are cut first."""
    ascending = sorted(widths.values())
    return max((int(budget) - sum(ascending[:whole])) // (len(ascending) - whole) for whole in range(len(ascending)))


def _cut_fields(sample: Any, widths: Shape, most: int, kinds: FieldKinds, within: str = "") -> dict[Any, Any]:
    """Those that count, and those that have a value for each of their tokens."""
    result = dict(sample)
    for key, value in sample.items():
        name = f"{within}{key}"
        if isinstance(value, MAPPINGS):
            result[key] = _cut_fields(value, widths, most, kinds, f"{name}.")
        elif name in widths or (length_of(value) in widths.values() and _follows(name, kinds)):
            result[key] = value[:most]
    return result


def _follows(name: str, kinds: FieldKinds) -> bool:
    return (habit := kinds.habit_of(name)) is None or habit.as_long_as is not None


def check_has_answer(sample: Any) -> None:
    """transformers gives a mask of zeros for every template that does not mark the turns, and few do."""
    if isinstance(sample, MAPPINGS) and length_of(mask := sample.get("assistant_masks", ())) > 0 and 1 not in mask:
        raise BadRecord(
            'sample["assistant_masks"] is 0 throughout, so nothing would be learned. If the chat template has no '
            "{% generation %} block, use chat_sample(tokenizer, messages), which needs none."
        )


def as_length(value: Any) -> float:
    """An int, if it is whole."""
    if isinstance(value, Widths):
        return value
    length = math.nan if value is None else float(value)
    if not 0 <= length < math.inf:
        raise BadRecord(f"`sample_length` gave {value}, which is no length")
    return int(length) if length.is_integer() else length


def check_time_comes_first(samples: list[Any]) -> None:
    """For samples that were measured by their first axis."""
    arrays: list[Any] = [sample.get("input_ids") if isinstance(sample, Mapping) else sample for sample in samples[:16]]
    if shapes := [tuple(array.shape) for array in arrays if getattr(array, "ndim", 0) > 1]:
        firsts, lasts = {shape[0] for shape in shapes}, {shape[-1] for shape in shapes}
        is_sound = max(firsts) <= _MOST_CHANNELS and min(lasts) >= _FEWEST_FRAMES
        if (len(firsts) == 1 or is_sound) if len(lasts) > 1 else (is_sound and len(firsts) == 1 and len(shapes) > 3):
            raise OptionError(
                f"A sample of the shape {list(shapes[0])} would count as length {shapes[0][0]}, but its last axis "
                "looks like time. Return it as [time] or [time, channels]. Or override `sample_length` to say which "
                "axis counts, and for the last one, `collate` to pad it."
            )


def to_samples(rows: Rows) -> Rows:
    """Tokens that lie in arrays are measured and packed as they are."""
    return rows if token_runs(rows) else to_records(rows)
