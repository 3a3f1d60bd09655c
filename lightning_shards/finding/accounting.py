"""What a format does with the files of each folder or glob, before it reads any. A named file passes as it is."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from urllib.parse import unquote

from ..storage.remote.urls import is_web, split_query
from ..storage.stored import Origin, StoredFile
from .copies import copies_among
from .left_out import COPY, EVALUATION, SIDE_FILE, summed_up
from .numbered import refuse_broken_series


def by_path(files: list[StoredFile]) -> Iterator[tuple[Origin, list[StoredFile]]]:
    """The files that each folder or glob gave, though each zip among them has an origin of its own."""
    runs = [(origin, list(some)) for origin, some in groupby(files, attrgetter("origin")) if origin]
    for _, same in groupby(runs, lambda run: (run[0].written, run[0].root)):
        origins, lists = zip(*same, strict=True)
        yield origins[0], [file for some in lists for file in some]


def paths_below(root: str, files: list[StoredFile]) -> list[str]:
    """As they would be on a disk, with slashes."""
    start = len(root)
    if "://" not in root:
        return [file.name[start:].replace(os.sep, "/") for file in files]
    paths = [split_query(file.name)[0][start:] for file in files]
    return list(map(unquote, paths)) if is_web(root) else paths


def accounted_for(
    found: list[StoredFile],
    evaluation: Collection[str],
    choose: Callable[[list[StoredFile]], list[StoredFile]],
    cache_dir: Path,
) -> list[StoredFile]:
    """Those to read. `choose` is the format's own say, and gets no empty file."""
    paths = list(by_path(found))
    copies = {name for origin, some in paths for name in copies_among(some, origin.written, cache_dir)}
    offered = [file for file in found if file.size and file.name not in copies and file.name not in evaluation]
    files = choose(offered)
    spare = {file.name for file in offered} - {file.name for file in files} if len(files) < len(offered) else set()
    for origin, some in paths:
        refuse_broken_series([file.name for file in some if file.name not in spare], origin.written)
    left_out = summed_up(COPY, copies) + summed_up(EVALUATION, evaluation) + summed_up(SIDE_FILE, spare)
    for place, file in enumerate(files if left_out else ()):
        if file.origin:
            noted = replace(file, origin=file.origin._replace(left_out=file.origin.left_out + left_out))
            return [*files[:place], noted, *files[place + 1 :]]
    return files
