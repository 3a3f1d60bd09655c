"""How well a plan's batches mix, and what would make that better."""

import math
from typing import NamedTuple

import numpy as np

from ..base.sizes import format_bytes, parse_bytes
from ..contract import FileSource, IndexedSource, unpacks
from ..plan import Plan, mixing_of
from ..sources.from_iterable import TO_SHUFFLE_A_STREAM
from ..spec.options import Options
from ..spec.spec import Spec

_WARN_BELOW = 0.5
_ADVISE_BELOW = 0.8
# A window of so many runs mixes well.
_ENOUGH_RUNS = 128
_LARGE_BLOCK = 512 << 10
# Of a mixture, only those are measured whose windows draw on the fewest places.
_MOST_PARTS = 16


class Mixing(NamedTuple):
    share: float
    source: str
    cure: str | None


def mixing_in(spec: Spec) -> Mixing | None:
    """Of a `Mix`, that of its worst part. None if the data is not shuffled, or its records have no numbers."""
    return _worst(spec, spec.data.plans()) if spec.options.shuffle else None


def of_a_small_buffer(spec: Spec) -> list[str]:
    """The warning for a user who has lowered `shuffle_buffer` too far."""
    options = spec.options
    if not options.shuffle or options.buffer_bytes >= parse_bytes(Options.shuffle_buffer, "shuffle_buffer"):
        return []
    mixing = _worst(spec, [(source, plan) for source, plan in spec.data.plans() if _lacks_buffer(source, plan)])
    if mixing is None or mixing.share >= _WARN_BELOW:
        return []
    return [
        f"{mixing.source} is shuffled poorly: its mixing is {mixing.share:.0%}. If it is sorted, as by label, a batch "
        f"has that share of the variety that a full shuffle gives. {mixing.cure}"
    ]


def _worst(spec: Spec, parts: list[tuple[IndexedSource, Plan]]) -> Mixing | None:
    found = []
    for source, plan in sorted(parts, key=lambda part: _units_in_a_window(part[1]))[:_MOST_PARTS]:
        share = mixing_of(plan, spec.topology)
        found.append(Mixing(share, source.label, _cure(source, plan) if share < _ADVISE_BELOW else None))
    return min(found, key=lambda mixing: mixing.share, default=None)


def _units_in_a_window(plan: Plan) -> float:
    if plan.runs is None or plan.buffer is None:
        return 0 if plan.buffer else math.inf
    return float(plan.buffer * (~plan.runs.joined).sum() / max(np.diff(plan.runs.offsets) @ plan.runs.weights, 1))


def _lacks_buffer(source: IndexedSource, plan: Plan) -> bool:
    if plan.runs is None or plan.buffer is None or source.sizes is None:
        return False
    total = int(source.sizes.sum())
    return plan.buffer < min(_ENOUGH_RUNS * total // len(plan.runs.joined), total)


def _cure(source: IndexedSource, plan: Plan) -> str | None:
    """None where nothing in the user's hands would help, as with a file of a few blocks."""
    if plan.buffer is None:
        return None
    if source.sizes is None:
        return TO_SHUFFLE_A_STREAM
    cures = []
    sources = [leaf.core.source for leaf in source.leaves()]
    packed = [one for one in sources if isinstance(one, FileSource) and not unpacks(one)]
    if _lacks_buffer(source, plan):
        cures.append(f"A reader mixes only {format_bytes(plan.buffer)} of it at a time. Raise shuffle_buffer=.")
    if packed and (source.joined.any() or source.sizes.mean() > _LARGE_BLOCK):
        cures.append(
            "Its files are read in large pieces, as with large row groups or one zstd frame. "
            f"{type(packed[0]).__name__}(..., unpack=True) reads smaller ones, from a copy in the cache."
        )
    return " ".join(cures) or None
