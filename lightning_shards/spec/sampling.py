"""Runs a fixed sample of a split through the hooks, in this process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import OptionError
from ..base.generators import borrowed_generators, seed_generators, set_place
from ..batching.policy import Policy
from ..contract import IndexedSource
from ..plan import Ints, key_of, sample_of_records
from ..reading.fetching import reader_of
from ..reading.stages.runner import Stage, run_stages
from ..sources.mix import mixture_of
from .spec import Spec

DEFAULT_RECORDS = 10_000
_AT_ONCE, _FILES_AT_ONCE = 512, 32
# The parts of a mixture get so many full samples between them, by weight, and each at least that share of one.
_FULL_SAMPLES, _LEAST_SHARE = 4, 1 / 20
_GROWTH, _MOST_RECORDS = 4, 500_000


@dataclass(frozen=True)
class Measured:
    """What the hooks made of a sample of one source."""

    records: int
    """In the source."""
    sampled: int
    lengths: Ints
    """Of the samples that were kept, before `too_long` is applied."""
    shares: NDArray[Any]
    """The share of the source's records that each of those stands for."""
    ids: Ints
    """Of the records that the hooks kept."""

    def fitted(self, policy: Policy) -> "Measured":
        """What is left for the batches."""
        if policy.longest is None or policy.too_long not in ("truncate", "skip"):
            return self
        stays = self.lengths <= (policy.longest if policy.too_long == "skip" else sys.maxsize)
        return replace(self, lengths=np.minimum(self.lengths[stays], policy.longest), shares=self.shares[stays])

    @property
    def length_per_record(self) -> float:
        """A record that is left out counts as 0."""
        return float(self.lengths @ self.shares)


def measure_parts(
    spec: Spec, records: int | None, sample_length: Callable[[Any], int] | None, needed_by: str, least_kept: int = 0
) -> dict[str | None, Measured]:
    """By part of a mixture, or under None. With no `sample_length`, only `keep` runs, and each length is 1.

    A part of which fewer than `least_kept` samples are left gets a larger sample.
    """
    opened = spec.opened
    if not isinstance(opened, IndexedSource) or opened.index.open_ended:
        cure = "Give the source its length=" if isinstance(opened, IndexedSource) else 'Use sharding="auto"'
        raise OptionError(f"{needed_by} goes by a sample of numbered records, and this data has none. {cure}.")
    spec.fit_first()
    if sample_length is None:
        # Which records are bad depends on the columns that `transform_batch` asks for.
        in_bulk = spec.hooks.transform_batch if spec.options.on_error != "raise" else None
        stages = spec.stages_for(replace(spec.hooks, transform=None, transform_batch=in_bulk), None)
    else:
        measure = replace(spec.measure, sample_length=sample_length, longest=sys.maxsize, too_long="raise")
        stages = spec.stages_for(spec.hooks, measure)
    if (layout := mixture_of(opened)) is None:
        return {None: _measure(spec, stages, opened, None, records)}
    measured: dict[str | None, Measured] = {}
    for (name, part), share in zip(layout.named.items(), layout.shares, strict=True):
        if share:
            scale = min(max(_FULL_SAMPLES * share / sum(layout.shares), _LEAST_SHARE), 1)
            wanted = records and max(int(records * scale), 1)
            measured[name] = _measure(spec, stages, part, name, wanted)
            while wanted and wanted < min(part.records, _MOST_RECORDS):
                if len(measured[name].fitted(spec.collator.policy).lengths) >= least_kept * scale:
                    break
                measured[name] = _measure(spec, stages, part, name, wanted := wanted * _GROWTH)
    return measured


def _measure(
    spec: Spec, stages: tuple[Stage, ...], source: IndexedSource, part: str | None, wanted: int | None
) -> Measured:
    if wanted is None or wanted >= source.records:
        ids, weights = np.arange(source.records), np.ones(source.records)
    else:
        ids, weights = sample_of_records(source.counts, source.sizes, source.joined, wanted)
    if source.weights is not None and spec.hooks.split == "train":
        weights = weights * source.weights.relative()[ids]
    windows: Iterator[Ints] = (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
    at_once = _FILES_AT_ONCE if source.layout.file_is_record else _AT_ONCE
    kept, lengths = [ids[:0]], [ids[:0]]
    with closing(reader_of(source, windows, 0, part)) as reader, borrowed_generators():
        for start in range(0, len(ids), at_once):
            seed_generators(key_of("sample", part, start))
            set_place("sample", part, start)
            for raw in reader.read(min(at_once, len(ids) - start), start):
                if len(chunk := run_stages(stages, raw, spec.skips())):
                    kept.append(chunk.plan_index)
                    lengths.append(np.ones(len(chunk), np.int64) if chunk.lengths is None else chunk.lengths)
    places = np.concatenate(kept)
    return Measured(source.records, len(ids), np.concatenate(lengths), weights[places] / source.records, ids[places])
