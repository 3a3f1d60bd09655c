"""Counts and reports the records and tokens that a pass leaves out."""

import warnings
from dataclasses import dataclass, field

from ..base.errors import DataError

_SHOWN = 5
# Fewer bad records than this are never too many, and a share of fewer records than that says little.
_FEW_BAD, _FEW_READ = 10, 1000


@dataclass
class SkipCounts:
    read: int = 0
    bad: int = 0
    too_long: int = 0
    """Samples that are truncated or skipped for their length."""
    samples: int = 0
    """Those that were measured, with their `tokens` before any was cut."""
    tokens: float = 0
    cut_tokens: float = 0
    examples: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """Of one step's bad records, each beside its example. `add` does not keep them."""

    def add(self, other: "SkipCounts") -> None:
        self.read += other.read
        self.bad += other.bad
        self.too_long += other.too_long
        self.samples += other.samples
        self.tokens += other.tokens
        self.cut_tokens += other.cut_tokens
        self.examples += other.examples[: max(_SHOWN - len(self.examples), 0)]

    def check(self, max_bad_share: float, records: float | None, finished: bool) -> None:
        """Bad records often lie together, so they are held against all the data where its size is known."""
        whole = records or (self.read if finished else max(self.read, _FEW_READ))
        if self.bad > max(max_bad_share * whole, _FEW_BAD):
            raise DataError(
                f"{self.bad:,} of the {self.read:,} records read so far cannot be decoded, which is over "
                f"max_bad_share={max_bad_share} of the data. Mend it, or raise that option. {self._listed()}"
            )

    def report(self, split: str) -> None:
        if self.bad:
            warnings.warn(f"Skipped {self.bad:,} bad of {self.read:,} {split} records. {self._listed()}", stacklevel=1)

    def describe_cuts(self, split: str, too_long: str, longest: float | None, when: str) -> str:
        is_text = not self.tokens % 1  # Otherwise the lengths are such as seconds.
        ending = 'tokens. For running text, Packing(..., too_long="split") loses none.' if is_text else "in length."
        return (
            f"{'Skipped' if too_long == 'skip' else 'Truncated'} {self.too_long:,} {split} samples that are too "
            f"long for {longest:,}. {when}, that is {_percent(self.too_long, self.samples)} of the "
            f"{self.samples:,} samples, and loses {_percent(self.cut_tokens, self.tokens)} of their {self.tokens:,.0f} "
            + ending
        )

    def _listed(self) -> str:
        return "The first:\n" + "\n".join(self.examples[:_SHOWN])


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if 1000 * part >= whole else "under 0.1%"
