"""Finds the files that an evaluation split has in common with the training data."""

import re
from collections.abc import Callable, Iterable, Iterator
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
    way_of_reading,
)
from ..finding import absolute
from ..storage.remote.urls import is_remote, public_name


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
