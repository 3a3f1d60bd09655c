"""Matches a glob as Python's `glob` does, which reads only disks, and hides that a folder cannot be listed."""

import fnmatch
import glob
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..storage.names import glob_filter

Place = tuple[str, ...]
"""The names that lead to a file or folder from where the search began."""


class Children(NamedTuple):
    folders: list[str]
    files: list[str]


def find_matches(
    pattern: Sequence[str],
    children: Callable[[Place], Children],
    exists: Callable[[Place], bool],
    suffixes: Sequence[str],
) -> list[Place]:
    """The files and folders that a glob matches, in no order. It is split at its slashes."""
    level: list[Place] = [()]
    for number, part in enumerate(pattern, 1):
        is_last = number == len(pattern)
        if part == "**":
            level = list(dict.fromkeys(found for place in level for found in _at_any_depth(place, children, is_last)))
        elif glob.has_magic(part):
            level = [(*place, name) for place in level for name in _matching(part, children(place), is_last)]
        else:
            level = [(*place, part) for place in level if exists((*place, part))]
    return list(filter(glob_filter(pattern, suffixes), level))


def _matching(part: str, children: Children, with_files: bool) -> list[str]:
    names = fnmatch.filter(children.folders + children.files if with_files else children.folders, part)
    return names if part.startswith(".") else [name for name in names if not name.startswith(".")]


def _at_any_depth(start: Place, children: Callable[[Place], Children], with_files: bool) -> Iterator[Place]:
    waiting = [start]
    while waiting:
        place = waiting.pop()
        folders, files = children(place)
        # A file that the part before has named is no folder to search.
        if folders or files or place != start:
            yield place
        if with_files:
            yield from [(*place, name) for name in files if not name.startswith(".")]
        waiting += [(*place, name) for name in folders if not name.startswith(".")]
