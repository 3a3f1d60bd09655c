"""Warns of what a run may get wrong: the sources' doubts, and those that only the plan or the other splits show."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..base.errors import ShardsError
from ..base.sizes import format_bytes
from ..catalog.detect import as_source
from ..contract import (
    Data,
    FileList,
    FileSource,
    IndexedSource,
    PathSource,
    Source,
    Subset,
    file_names_of,
    given_leaves,
    paths_of,
    unpacks,
    warn_of,
    way_of_reading,
)
from ..finding import absolute
from ..plan import Plan, mixing_of
from ..spec.planned.opening import OnRankZero
from ..spec.spec import Spec
from ..storage.remote.urls import is_remote, public_name

_WARN_BELOW = 0.5
_ADVISE_BELOW = 0.8
# A window of so many runs mixes well.
_ENOUGH_RUNS = 128
_LARGE_BLOCK = 512 << 10
# Of a mixture, only those are measured whose windows draw on the fewest places.
_MOST_PARTS = 16
# Gives the training data, if there is any.
TrainingData = Callable[[], Data | None]


def warn_on_rank_zero(specs: Sequence[Spec], training: TrainingData | None = None) -> None:
    warn_of(dict.fromkeys(text for spec in specs if spec.rank == 0 for text in _doubts(spec, training)))


def _doubts(spec: Spec, training: TrainingData | None) -> Iterator[str]:
    opened, split = spec.opened, spec.hooks.split
    if isinstance(opened, OnRankZero):
        return
    yield from opened.doubts()
    yield from mixing_doubts(spec)
    # `keep` may well divide one file between the splits.
    if training is None or split not in ("val", "test") or spec.hooks.keep:
        return
    if shared := files_in_both(opened, training, spec.options.cache_path):
        more = f" and {len(shared) - 1:,} more" if len(shared) > 1 else ""
        yield (
            f"The train and {split} data share {shared[0]}{more}, so the model is scored on records that it trains on. "
            f"Give {split} files of its own, or hold a share of train out with {split}=0.1."
        )


def files_in_both(
    evaluation: IndexedSource | FileList, training: Callable[[], Data | None], cache_dir: Path
) -> list[str]:
    """Only those that both read in the same way, since other columns or another field are other data."""
    if isinstance(evaluation, FileList):
        roots = [file.name for file in evaluation.files]
        readers: list[tuple[Source, Callable[[], Iterable[str]]]] = [(evaluation.source, roots.copy)]
    elif any(isinstance(one, Subset) for one in (evaluation, *evaluation.layout.parts().values())):
        return []
    else:
        roots = [root for leaf in evaluation.leaves() for root in leaf.layout.roots()]
        readers = [(leaf.core.source, leaf.layout.file_names) for leaf in evaluation.leaves()]
    shared: list[str] = []
    # The training data need not be there for a test.
    with suppress(ShardsError):
        for source in _sources_near(training(), roots, cache_dir) if roots else ():
            way = way_of_reading(source)
            read = {name for other, names in readers if way_of_reading(other) == way for name in names()}
            shared += filter(read.__contains__, file_names_of(source, cache_dir) if read else ())
    return shared


def _sources_near(data: Data | None, roots: list[str], cache_dir: Path) -> Iterator[Source]:
    """Those whose paths might lead to one of these files. No other folder or store is listed."""
    for leaf in given_leaves(data):
        if isinstance(leaf, PathSource) or not isinstance(leaf, Source):
            starts = tuple(map(_literal_start, leaf.paths if isinstance(leaf, PathSource) else paths_of(leaf, "train")))
            if any(root.startswith(starts) or any(start.startswith(root) for start in starts) for root in roots):
                yield as_source(leaf, cache_dir, text_by_default=True)


def _literal_start(path: str) -> str:
    name = public_name(path) if is_remote(path) else absolute(path)
    return re.split(r"[*?\[{]", name)[0]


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
