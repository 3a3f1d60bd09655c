"""The lengths of samples, for `batching`."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...base.errors import BadRecord, DataError, OptionError
from ...batching.fields import FieldKinds
from ...batching.sequences import cut
from ...batching.skips import SkipCounts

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

    def fit(
        self, sample: Any, length: float, counts: SkipCounts, locate: Callable[[], str]
    ) -> tuple[Any, float] | None:
        """For a sample that is longer than `longest`. None leaves it out."""
        if self.too_long == "raise":
            more = ', or for running text "split" to lose nothing' * (self.owner == "Packing")
            raise self._refusal(locate(), length, f'pass too_long="truncate" or "skip"{more}')
        fitted = None
        if self.too_long == "truncate":
            sample = cut(sample, length, 0, int(self.longest), self.kinds)
            fitted = sample, as_length(self.sample_length(sample))
            if fitted[1] > self.longest:
                raise self._refusal(locate(), fitted[1], "it cannot be cut here")
        counts.too_long += 1
        counts.cut_tokens += length - (fitted[1] if fitted else 0)
        return fitted

    def _refusal(self, place: str, length: float, cure: str) -> DataError:
        return DataError(
            f"{place}: the sample has length {round(length, 3):,}, and {self.owner} allows {self.longest:,}. Shorten "
            f"it in `transform`, or raise the limit; {cure}."
        )


def as_length(value: Any) -> float:
    """An int, if it is whole."""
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
