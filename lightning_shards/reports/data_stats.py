"""What the hooks and `batching` make of a split: how much is kept, how long it is, and how many steps it takes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..base.checks import check_count
from ..base.errors import OptionError
from ..batching.policy import Policy
from ..batching.sequences import default_sample_length
from ..plan import bit_lengths
from ..spec.estimates import rows_of, with_estimates
from ..spec.sampling import Measured, measure_parts
from ..spec.spec import Spec
from .tables import Facts, Table, as_html, as_text

_BAR = 40
_FIGURES = ("kept_share", "total_length", "mean_length", "histogram", "too_long_share", "cut_share")


@dataclass(frozen=True)
class DataStats:
    """What `ShardedDataModule.stats` returns, for one pass over the data. Print it for a table, or read its fields.

    Lengths are what `sample_length` gives, plus any separator that `Packing` adds.
    """

    split: str
    """The name of the split, or of the part of a `Mix`."""
    records: int
    """The records in one pass, before any is left out."""
    sampled: int
    """How many records were run through the hooks to get these figures."""
    kept_share: float
    """The share of the records that are neither bad nor left out by `keep`."""
    total_length: int | None
    """The lengths of all kept samples together, before `too_long` cuts any. None if samples have no length."""
    mean_length: float | None
    """The mean length of a kept sample. None if samples have no length."""
    histogram: tuple[tuple[int, int, float], ...]
    """For each range of lengths: its lower end, its upper end, and the share of the samples that are in it."""
    too_long_share: float
    """The share of the samples that are longer than `batching` allows."""
    cut_share: float
    """The share of `total_length` that is lost with `too_long="truncate"` or "skip"."""
    estimated: tuple[str, ...]
    """The names of the fields that are estimates. The others are exact, if the hooks draw no random numbers."""
    steps: int | None = None
    """The batches that each rank gets in one pass. None for a part of a `Mix`."""
    world_size: int = 1
    """The number of ranks that `steps` is for."""
    parts: dict[str, "DataStats"] = field(default_factory=dict)
    """For a `Mix`: the same figures for each part, by name, counting the records that the part gives to a pass."""
    _too_long: str = field(default="", repr=False)

    def __str__(self) -> str:
        return as_text(self._facts(), self._histogram(), self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._facts(), self._histogram(), self._parts())

    def _about(self, name: str) -> str:
        return "about " * (name in self.estimated)

    def _facts(self) -> Facts:
        about = self._about("kept_share")
        sample = f'{self.sampled:,} records. A figure after "about" is an estimate' if about else "all records"
        facts = [
            ("split", self.split),
            ("records", f"{self.records:,}"),
            ("sample", sample),
            ("kept", f"{about}{self.kept_share:.1%}"),
        ]
        if self.total_length is None:
            facts.append(("total length", "unknown: the samples have no length. Override `sample_length`"))
        else:
            facts.append(("total length", f"{about}{self.total_length:,}, or {self.mean_length:,.1f} a sample"))
        if self._too_long:
            loss = f", which loses {about}{self.cut_share:.1%} of the length" * bool(self.cut_share)
            facts.append(("too long", f"{about}{self.too_long_share:.1%} of the samples {self._too_long}{loss}"))
        ranks = f" on each of {self.world_size} ranks" * (self.world_size > 1)
        return [*facts, *([] if self.steps is None else [("steps", f"{self._about('steps')}{self.steps:,}{ranks}")])]

    def _histogram(self) -> Table:
        most = max((share for _, _, share in self.histogram), default=0)
        rows = [
            (f"{low:,} to {high:,}" if low < high else f"{low:,}", f"{share:.1%}", "#" * round(_BAR * share / most))
            for low, high, share in self.histogram
        ]
        heading = "estimated " * ("histogram" in self.estimated) + "share of samples"
        return [("length", heading, ""), *rows] if rows else []

    def _parts(self) -> Table:
        left = {name: (part.total_length or 0) * (1 - part.cut_share) for name, part in self.parts.items()}
        rows = [
            (
                name,
                f"{part.records:,}",
                "estimates" if part.estimated else "exact",
                f"{part.kept_share:.1%}",
                *(
                    ("", "", "", "")
                    if part.total_length is None
                    else (
                        f"{part.mean_length:,.1f}",
                        f"{part.total_length:,}",
                        f"{part.cut_share:.1%}",
                        f"{left[name] / (sum(left.values()) or 1):.1%}",
                    )
                ),
            )
            for name, part in self.parts.items()
        ]
        heading = "part", "records", "figures", "kept", "mean length", "total length", "cut", "share of the length"
        return [heading, *rows] if rows else []


def stats_of(spec: Spec, records: int | None) -> DataStats:
    if records is not None:
        check_count("records", records, 1)
    spec = with_estimates(replace(spec, options=replace(spec.options, steps_per_epoch=None)))
    measured = measure_parts(spec, records, _sample_length(spec), "stats")
    policy, drawn, split = spec.collator.policy, spec.data.drawn_per_pass(), spec.hooks.split
    parts = {name: (part, drawn[name]) for name, part in measured.items()}
    whole = _stats(f"{split} ({split.name})" if split.name else str(split), list(parts.values()), policy)
    steps = spec.steps_for(rows_of(spec, measured)) if spec.steps is None else spec.steps
    # How well samples fit together depends on their order.
    is_exact = spec.steps is not None or not (whole.estimated or (spec.options.batches_by_length and not policy.splits))
    treated = {"raise": "refused", "truncate": "truncated", "skip": "skipped", "split": "split"}[policy.too_long]
    return replace(
        whole,
        steps=steps,
        world_size=spec.world_size,
        estimated=whole.estimated + ("steps",) * (not is_exact),
        parts={name: _stats(name, [part], policy) for name, part in parts.items() if name is not None},
        _too_long=f"are over {policy.longest:,}, and are {treated}" if policy.longest else "",
    )


def _sample_length(spec: Spec) -> Callable[[Any], int]:
    """Where nothing needs a length, a sample without one counts as -1."""

    def if_any(sample: Any) -> int:
        try:
            return default_sample_length(sample)
        except OptionError:
            return -1

    return spec.measure.sample_length if spec.options.batching or spec.hooks.sample_length else if_any


def _stats(name: str, parts: list[tuple[Measured, int]], policy: Policy) -> DataStats:
    """Of sources that each give so many records."""
    records = sum(drawn for _, drawn in parts)
    lengths = np.concatenate([part.lengths for part, _ in parts]).astype(float)
    weights = np.concatenate([part.shares * drawn for part, drawn in parts])
    kept, total, has_lengths = float(weights.sum()), float(lengths @ weights), bool(lengths.min(initial=0) >= 0)
    left = sum(part.fitted(policy).length_per_record * drawn for part, drawn in parts)
    is_exact = all(part.sampled == part.records and not drawn % part.records for part, drawn in parts)
    # Bins end at powers of two, as limits on length mostly do.
    bins = (
        np.bincount(bit_lengths(np.maximum(np.ceil(lengths) - 1, 0)), weights) if has_lengths and kept else np.zeros(0)
    )
    histogram = [
        (2 ** (number - 1) + 1 if number else 0, 2**number, float(bins[number] / kept))
        for number in range(int(np.argmax(bins > 0)) if len(bins) else 0, len(bins))
    ]
    return DataStats(
        split=name,
        records=records,
        sampled=sum(part.sampled for part, _ in parts),
        kept_share=round(kept / max(records, 1), 9),
        total_length=round(total) if has_lengths else None,
        mean_length=(total / kept if kept else 0.0) if has_lengths else None,
        histogram=tuple(histogram),
        too_long_share=float(weights[lengths > policy.longest].sum() / kept) if policy.longest and kept else 0.0,
        cut_share=round(abs(1 - left / total), 9) if has_lengths and total else 0.0,
        estimated=() if is_exact else _FIGURES,
    )
