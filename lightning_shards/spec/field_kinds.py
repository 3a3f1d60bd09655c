"""Finds the lengths of the fields in a sample that is the same in every process and every run."""

from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from typing import Any

import numpy as np

from ..base.generators import THIS_THREAD, borrowed_generators, seed_generators, set_place
from ..batching.fields import Shape, shape_of
from ..contract import IndexedSource
from ..plan import key_of, sample_of_records
from ..reading.fetching import reader_of
from ..reading.stages.runner import SkipsBad, Stage, run_stages
from ..sources.mix import mixture_of
from .planned.opening import Opened

# More are tried if `keep` leaves too few.
_RECORDS, _ENOUGH = (64, 1024, 16384), 16


def sampled_shapes(opened: Opened, stages: tuple[Stage, ...]) -> list[Shape]:
    """It may be called between two records of a step, so it leaves that step's random draws as they were."""
    if not isinstance(opened, IndexedSource) or opened.index.open_ended:
        return []
    layout, own, seeds = mixture_of(opened), dict(vars(THIS_THREAD)), not getattr(THIS_THREAD, "is_worker", False)
    parts: dict[Any, IndexedSource] = dict(layout.named) if layout else {None: opened}
    try:
        with borrowed_generators() if seeds else nullcontext():
            set_place("fields")
            if seeds:
                seed_generators(key_of("fields"))
            return [shape for name, part in parts.items() for shape in _shapes(part, name, stages)]
    finally:
        vars(THIS_THREAD).clear()
        vars(THIS_THREAD).update(own)


def _shapes(source: IndexedSource, part: str | None, stages: tuple[Stage, ...]) -> list[Shape]:
    for count in _RECORDS:
        shapes = [shape_of(one) for one in _samples(source, part, stages, count) if isinstance(one, Mapping)]
        if len(shapes) >= _ENOUGH or count >= source.records:
            break
    return shapes


def _samples(source: IndexedSource, part: str | None, stages: tuple[Stage, ...], count: int) -> Iterator[Any]:
    """A bad record is left for its own step to report."""
    ids = np.arange(min(source.records, count))
    if source.records > count:
        ids = sample_of_records(source.counts, source.sizes, source.joined, count)[0]
    with closing(reader_of(source, iter([ids]), 0, part)) as reader:
        for raw in reader.read(len(ids), 0) if len(ids) else ():
            if len(chunk := run_stages(stages, raw, SkipsBad())):
                yield from chunk.rows.records()
