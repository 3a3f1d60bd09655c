"""The one walk through folders and the one glob matcher, for a disk, a store and a zip."""

import fnmatch
import glob
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import ClassVar, NamedTuple

from ..storage.names import EVERY_FILE, in_natural_order, is_clutter


class Children(NamedTuple):
    """The name and the path of each thing in a folder."""

    folders: list[tuple[str, str]]
    files: list[tuple[str, str]]


class Tree(ABC):
    """The files and folders that one path of the user's may lead to. It only lists them, and chooses none.

    A folder's path ends with `sep`, or is empty at the top. So a file and a folder may have one name, as in a bucket.
    """

    root: str
    """The folder that the user wrote out. Leading folders that exist are taken literally, brackets and all."""
    pattern: Sequence[str]
    """The glob that follows the root, split at its slashes. It is empty if the user means the root itself."""
    start = ""
    """Makes a file's name when put before its path."""

    sep: ClassVar[str] = "/"
    ignores_case: ClassVar[bool] = os.name == "nt"
    folders_at_once: ClassVar[int] = 1
    """How many folders `children` is worth asking about in one call. With 1, a walk goes depth first."""
    never_clutter: ClassVar[tuple[str, ...]] = ()
    """Names of folders that a walk enters although they look like clutter."""

    @abstractmethod
    def children(self, folders: list[str], for_glob: bool) -> Iterable[Children]:
        """What each folder holds. A glob also tries folders that need not exist, or need not be readable."""

    @abstractmethod
    def folders_with(self, name: str) -> Iterable[str]:
        """The full names of the folders that hold a folder of this name, at least of those above what was found."""

    @abstractmethod
    def is_empty(self, file: str) -> bool: ...

    def named(self, folders: list[str], name: str, with_files: bool) -> list[str]:
        """The paths of what has this name in these folders."""
        return _matching(self, folders, lambda other: other == name, with_files)

    def identity(self, folder: str) -> str:
        """The same for all paths that lead to one folder."""
        return folder

    def in_order(self, paths: list[str]) -> list[str]:
        """The natural order, in which a folder's last slash does not count."""
        folders = {path[:-1]: path for path in paths if path.endswith(self.sep)}
        return [folders.get(path, path) for path in in_natural_order([path.removesuffix(self.sep) for path in paths])]

    def is_folder(self, path: str) -> bool:
        return not path or path.endswith(self.sep)


def files_below(tree: Tree, folder: str, suffixes: Sequence[str], clutter: list[str]) -> Iterator[str]:
    """The paths of the files at any depth, in no order. Each real folder is entered once. It adds to `clutter`."""

    def enters(name: str) -> bool:
        return name in tree.never_clutter or not is_clutter(name, suffixes, is_folder=True)

    for _, held in _descend(tree, [folder], enters, for_glob=False):
        files = [path for name, path in held.files if not is_clutter(name, suffixes)]
        if len(files) < len(held.files):
            clutter += {path for _, path in held.files}.difference(files)
        clutter += [path for name, path in held.folders if not enters(name)]
        yield from files


def find_matches(tree: Tree, suffixes: Sequence[str], clutter: list[str]) -> list[str]:
    """The files and folders that the tree's pattern matches, in order, but for those that it adds to `clutter`.

    It matches as Python's `glob` does, which reads only disks, and hides that a folder cannot be listed.
    """
    level = [tree.root]
    if not tree.pattern:
        return level
    for number, part in enumerate(tree.pattern, 1):
        with_files = number == len(tree.pattern)
        if part == "**":
            level = list(_at_any_depth(tree, level, with_files))
        elif glob.has_magic(part):
            not_hidden = r"(?!\.)" if _is_visible(part) else ""
            regex = re.compile(not_hidden + fnmatch.translate(part), re.IGNORECASE if tree.ignores_case else 0)
            level = _matching(tree, level, regex.match, with_files)
        else:
            level = tree.named(level, part, with_files)
    matches = _without_clutter(tree, level, suffixes)
    if len(matches) < len(level):
        clutter += set(level).difference(matches, [tree.root])
    return tree.in_order(matches)


def _descend(
    tree: Tree, folders: list[str], enters: Callable[[str], bool], for_glob: bool
) -> Iterator[tuple[str, Children]]:
    """These folders and those below them, each with what it holds. A glob follows every link, as Python's does."""
    waiting, seen = folders[::-1], set()
    while waiting:
        batch = []
        for _ in range(min(len(waiting), tree.folders_at_once)):
            folder = waiting.pop()
            if (identity := folder if for_glob else tree.identity(folder)) not in seen:
                seen.add(identity)
                batch.append(folder)
        for folder, held in zip(batch, tree.children(batch, for_glob), strict=True):
            yield folder, held
            # This order decides by which of several links a folder is read, and so the names of its files.
            waiting += [path for name, path in sorted(held.folders, reverse=True) if enters(name)]


def _at_any_depth(tree: Tree, folders: list[str], with_files: bool) -> Iterator[str]:
    starts = set(folders)
    for folder, held in _descend(tree, folders, _is_visible, for_glob=True):
        # What the part before has named may be no folder, and then it holds nothing.
        if held.folders or held.files or folder not in starts:
            yield folder
        if with_files:
            yield from [path for name, path in held.files if _is_visible(name)]


def _matching(tree: Tree, folders: list[str], fits: Callable[[str], object], with_files: bool) -> list[str]:
    found = []
    for held in tree.children(folders, for_glob=True):
        found += [path for name, path in (held.folders + held.files if with_files else held.folders) if fits(name)]
    return found


def _is_visible(name: str) -> bool:
    return not name.startswith(".")


def _without_clutter(tree: Tree, matches: list[str], suffixes: Sequence[str]) -> list[str]:
    """A pattern passes over clutter that it does not name. One for Markdown asks for documents, READMEs among them."""
    starts = (re.split(r"[*?\[]", part)[0] for part in tree.pattern)
    stems = tuple(stem for stem in starts if is_clutter(stem) or is_clutter(stem, is_folder=True))
    takes_notes = tree.pattern[-1].endswith((".md", ".rst")) and suffixes != EVERY_FILE

    @cache
    def may_enter(folder: str) -> bool:
        return all(name.startswith(stems) or not is_clutter(name, suffixes, True) for name in folder.split(tree.sep))

    def is_wanted(path: str) -> bool:
        folder, _, name = path.removeprefix(tree.root).rpartition(tree.sep)
        return may_enter(folder) and (takes_notes or name.startswith(stems) or not is_clutter(name, suffixes))

    return [path for path in matches if path != tree.root and is_wanted(path)]
