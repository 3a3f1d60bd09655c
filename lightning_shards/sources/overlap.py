"""Finds the files that an evaluation split has in common with the training data."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from pathlib import Path

from ..errors import ShardsError
from ..finding.disk import absolute
from ..formats.files.listing import FileListing
from ..formats.files.source import Files
from ..formats.text.source import TextLines
from ..storage.remote.urls import is_remote, public_name
from .aligned import Aligned
from .contract.files import FileSource, list_files
from .contract.index_key import index_name
from .contract.source import Source
from .detect import FORMATS, Data, as_source
from .doubts import files_of
from .file_list import FileList
from .indexed import IndexedSource, Subset
from .mix import Mix
from .weighted import Weighted


def files_in_both(
    evaluation: IndexedSource | FileList, training: Callable[[], Data | None], cache_dir: Path
) -> list[str]:
    """Only those that both read in the same way, since other columns or another field are other data."""
    leaves = [evaluation] if isinstance(evaluation, FileList) else evaluation.leaves()
    if any(isinstance(one, Subset) for one in (evaluation, *leaves)):
        return []
    read = {
        (_part_read_by(leaf.source), file.name)
        for leaf in leaves
        if isinstance(leaf.source, FileSource)
        for file in files_of(leaf)
    }
    shared: list[str] = []
    with suppress(ShardsError):
        for listing in (
            one
            for leaf in leaves
            if isinstance(leaf, IndexedSource) and isinstance(one := leaf.index.details, FileListing)
        ):
            shared += _also_trained_on(listing, training(), cache_dir)
    # The training data need not be there for a test.
    with suppress(ShardsError):
        for source in _sources_near(training(), [name for _, name in read]) if read else ():
            way = _part_read_by(source)
            shared += [file.name for file in list_files(source, cache_dir) if (way, file.name) in read]
    return shared


def files_sources(data: object) -> Iterator[Files]:
    """The `Files` that some data is, or is made of."""
    if isinstance(data, Files):
        yield data
    for part in (
        data.parts.values() if isinstance(data, Mix | Aligned) else [data.source] if isinstance(data, Weighted) else ()
    ):
        yield from files_sources(part)


def _also_trained_on(listing: FileListing, training: Data | None, cache_dir: Path) -> Iterator[str]:
    is_paths = training is not None and not isinstance(training, Source)
    roots = [found.chosen.root for found in listing.found]
    for source in [Files(training)] if is_paths else files_sources(training):  # type: ignore[arg-type]
        starts = [_literal_start(path) for path in source.paths]
        if any(root.startswith(start) or start.startswith(root) for root in roots for start in starts):
            paths, theirs = set(map(listing.path, range(len(listing)))), copy(source).index(cache_dir).details
            yield from (path for path in map(theirs.path, range(len(theirs))) if path in paths)


def _part_read_by(source: FileSource) -> str:
    """Any option of a user's own format may choose a part of the file."""
    if type(source) not in FORMATS:
        return index_name(source)
    part = source._chosen_part()  # noqa: SLF001
    return repr(sorted(part, key=repr) if isinstance(part, list | tuple) else part)


def _sources_near(data: Data | None, names: list[str]) -> Iterator[FileSource]:
    """Those whose paths might lead to one of these files. No other folder or store is listed."""
    if isinstance(data, Mix | Aligned):
        for part in data.parts.values():
            yield from _sources_near(part, names)
    elif isinstance(data, FileSource) or not isinstance(data, Source | None):
        starts = tuple(map(_literal_start, (data if isinstance(data, FileSource) else TextLines(data)).paths))
        if any(name.startswith(starts) for name in names):
            source = as_source(data, text_by_default=True)
            if isinstance(source, FileSource):
                yield source


def _literal_start(path: str) -> str:
    name = public_name(path) if is_remote(path) else absolute(path)
    return re.split(r"[*?\[{]", name)[0]
