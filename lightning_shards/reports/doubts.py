"""Warns of what a run may get wrong: the sources' doubts, and those that only the plan or the other splits show."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..base.errors import ShardsError
from ..catalog.detect import as_source
from ..contract import (
    Data,
    FileList,
    IndexedSource,
    PathSource,
    Source,
    Subset,
    file_names_of,
    given_leaves,
    paths_of,
    warn_of,
    way_of_reading,
)
from ..finding import absolute
from ..spec.planned.opening import OnRankZero
from ..spec.spec import Spec
from ..storage.remote.urls import is_remote, public_name
from .mixing import of_a_small_buffer

# Gives the training data, if there is any.
TrainingData = Callable[[], Data | None]


def warn_on_rank_zero(specs: Sequence[Spec], training: TrainingData | None = None) -> None:
    warn_of(dict.fromkeys(text for spec in specs if spec.rank == 0 for text in _doubts(spec, training)))


def _doubts(spec: Spec, training: TrainingData | None) -> Iterator[str]:
    opened, split = spec.opened, spec.hooks.split
    if isinstance(opened, OnRankZero):
        return
    yield from opened.doubts()
    yield from of_a_small_buffer(spec)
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
