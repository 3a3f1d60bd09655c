"""Warns of what a run may get wrong: the sources' doubts, and those that only the plan or the other splits show."""

from collections.abc import Callable, Iterator, Sequence

from ..contract import Data, IndexedSource, warn_of
from ..spec.planned.opening import OnRankZero
from ..spec.spec import Spec
from .mixing import mixing_doubts
from .overlap import files_in_both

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
    if spec.hooks.transform_batch and isinstance(opened, IndexedSource):
        yield from _column_order_doubts(opened)
    # `keep` may well divide one file between the splits.
    if training is None or split not in ("val", "test") or spec.hooks.keep:
        return
    if shared := files_in_both(opened, training, spec.options.cache_path):
        more = f" and {len(shared) - 1:,} more" if len(shared) > 1 else ""
        yield (
            f"The train and {split} data share {shared[0]}{more}, so the model is scored on records that it trains on. "
            f"Give {split} files of its own, or hold a share of train out with {split}=0.1."
        )


def _column_order_doubts(data: IndexedSource) -> Iterator[str]:
    for leaf in data.leaves():
        if two := leaf.layout.column_orders():
            yield (
                f"{two[0]} and {two[1]} have their columns in different orders, so a transform_batch that loops over "
                "the columns would mix them up. Give the source columns=[...], which fixes the order."
            )
