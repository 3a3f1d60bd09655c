"""Finds the fields whose length is their own, in a sample that is the same in every process and every run."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import Any

import numpy as np

from ..base.generators import THIS_THREAD, borrowed_generators, seed_generators, set_place
from ..batching.sequences import fields_of_other_lengths
from ..contract import IndexedSource
from ..plan import key_of, sample_of_records
from ..reading.fetching import reader_of
from ..reading.stages.runner import Skips, Stage, run_stages
from ..sources.mix import mixture_of
from .planned.opening import Opened

_RECORDS = 64


def fields_with_own_length(opened: Opened, stages: tuple[Stage, ...], skips: Callable[[], Skips]) -> set[str]:
    """It may be called between two records of a step, so it leaves that step's random draws as they were."""
    if not isinstance(opened, IndexedSource) or opened.index.open_ended:
        return set()
    layout, own, seeds = mixture_of(opened), dict(vars(THIS_THREAD)), not getattr(THIS_THREAD, "is_worker", False)
    parts: dict[Any, IndexedSource] = dict(layout.named) if layout else {None: opened}
    try:
        with borrowed_generators() if seeds else nullcontext():
            set_place("fields")
            if seeds:
                seed_generators(key_of("fields"))
            samples = (one for name, part in parts.items() for one in _samples(part, name, stages, skips()))
            return {key for sample in samples for key in fields_of_other_lengths(sample)}
    finally:
        vars(THIS_THREAD).clear()
        vars(THIS_THREAD).update(own)


def _samples(source: IndexedSource, part: str | None, stages: tuple[Stage, ...], skips: Skips) -> Iterator[Any]:
    ids = np.arange(min(source.records, _RECORDS))
    if source.records > _RECORDS:
        ids = sample_of_records(source.counts, source.sizes, source.joined, _RECORDS)[0]
    with closing(reader_of(source, iter([ids]), 0, part)) as reader:
        for raw in reader.read(len(ids), 0) if len(ids) else ():
            if len(chunk := run_stages(stages, raw, skips)):
                yield from chunk.rows.records()
