"""Warns of what a run may get wrong: the sources' doubts, and those that only the plan shows."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..base.sizes import format_bytes
from ..contract import FileSource, IndexedSource, unpacks, warn_of
from ..plan import Plan, mixing_of
from ..spec.planned.opening import OnRankZero
from ..spec.spec import Spec

_WARN_BELOW = 0.5
_ADVISE_BELOW = 0.8
# A window of so many runs mixes well.
_ENOUGH_RUNS = 128
_LARGE_BLOCK = 512 << 10
# Of a mixture, only those are measured whose windows draw on the fewest places.
_MOST_PARTS = 16


def warn_on_rank_zero(specs: Sequence[Spec]) -> None:
    warn_of(dict.fromkeys(text for spec in specs if spec.rank == 0 for text in _doubts(spec)))


def _doubts(spec: Spec) -> Iterator[str]:
    opened = spec.opened
    if isinstance(opened, OnRankZero):
        return
    yield from opened.doubts()
    yield from mixing_doubts(spec)
    if spec.hooks.transform_batch and isinstance(opened, IndexedSource):
        yield from _column_order_doubts(opened)


def _column_order_doubts(data: IndexedSource) -> Iterator[str]:
    for leaf in data.leaves():
        if two := leaf.layout.column_orders():
            yield (
                f"{two[0]} and {two[1]} have their columns in different orders, so a transform_batch that loops over "
                "the columns would mix them up. Give the source columns=[...], which fixes the order."
            )


class Mixing(NamedTuple):
    share: float
    source: str
    cure: str | None


def mixing_in(spec: Spec, only_curable: bool = False) -> Mixing | None:
    """Of a `Mix`, that of its worst part. None if the data is not shuffled, or its records have no numbers."""
    plans = spec.data.plans() if spec.options.shuffle else []
    parts = [(source, plan, cure) for source, plan in plans if (cure := _cure(source, plan)) or not only_curable]
    found = []
    for source, plan, cure in sorted(parts, key=lambda part: _units_in_a_window(part[1]))[:_MOST_PARTS]:
        share = mixing_of(plan, spec.topology)
        found.append(Mixing(share, source.label, cure if share < _ADVISE_BELOW else None))
    return min(found, key=lambda mixing: mixing.share, default=None)


def mixing_doubts(spec: Spec) -> list[str]:
    mixing = mixing_in(spec, only_curable=True)
    if mixing is None or mixing.share >= _WARN_BELOW:
        return []
    return [
        f"{mixing.source} is shuffled poorly: its mixing is {mixing.share:.0%}. If it is sorted, as by label, a batch "
        f"has that share of the variety that a full shuffle gives. {mixing.cure}"
    ]


def _units_in_a_window(plan: Plan) -> float:
    if plan.runs is None or plan.buffer is None:
        return 0 if plan.buffer else math.inf
    return float(plan.buffer * (~plan.runs.joined).sum() / max(np.diff(plan.runs.offsets) @ plan.runs.weights, 1))


def _cure(source: IndexedSource, plan: Plan) -> str | None:
    """None where nothing in the user's hands would help, as with a file of a few blocks."""
    if plan.runs is None or plan.buffer is None or source.sizes is None:
        return None
    cures = []
    sources = [leaf.core.source for leaf in source.leaves()]
    packed = [one for one in sources if isinstance(one, FileSource) and not unpacks(one)]
    if source.joined.any() and packed:
        cures.append(
            "Its files cannot be entered in the middle, as with one large row group or zstd frame. "
            f"{type(packed[0]).__name__}(..., unpack=True) reads from a copy in the cache that can."
        )
    total = int(source.sizes.sum())
    needed = min(_ENOUGH_RUNS * total // len(plan.runs.joined), total)
    if plan.buffer < needed and not (cures and plan.buffer >= 32 << 20):
        cures.append(f"A reader mixes only {format_bytes(plan.buffer)} of it at a time. Raise shuffle_buffer=.")
        if packed and not source.joined.any() and source.sizes.mean() > _LARGE_BLOCK:
            cures.append(f"Or use {type(packed[0]).__name__}(..., unpack=True), which reads it in smaller pieces.")
    return " ".join(cures) or None
