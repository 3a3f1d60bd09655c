"""From a path on a disk (a file, a folder or a glob) to files."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote

from ..base.errors import DataError
from ..storage.many_files import gc_paused
from ..storage.names import EVERY_FILE, format_suffix, in_natural_order, is_clutter
from ..storage.remote.client import Missing
from ..storage.remote.urls import is_remote, public_name, redact, scheme_of
from ..storage.stored import Origin, StoredFile
from .selection import Selection
from .walk import Children, Tree, files_below, find_matches


@gc_paused()
def find_local(written: str, suffixes: Sequence[str]) -> list[StoredFile]:
    path = absolute(written)
    if os.path.lexists(path) and not os.path.isdir(path):
        return [_stored(path, None)]
    selection = Selection(_DiskTree(path), written, suffixes)
    if not (matches := selection.matches()):
        raise Missing(_nothing_at(written, path))
    names, origin = selection.choose(matches)
    if not names:
        raise selection.no_data()
    names = in_natural_order(names) if origin.only_zips else names
    return [_stored(name, origin) for name in (names if len(matches) == 1 else _each_once(names))]


class EveryFile(NamedTuple):
    root: str
    names: list[str]
    """In no order."""
    folders: list[str]
    """Those that were listed."""
    clutter: list[str]
    links: set[str]
    """The files that are links."""


def find_every_file(path: str) -> EveryFile:
    """For a folder or glob. It stats no file."""
    tree, names, clutter = _DiskTree(path), list[str](), list[str]()
    for match in find_matches(tree, EVERY_FILE, clutter):
        names += files_below(tree, match, EVERY_FILE, clutter) if tree.is_folder(match) else [match]
    names = list(_each_once(names)) if tree.pattern else names
    return EveryFile(tree.root, names, [*tree.subfolders], clutter, tree.links)


def first_suffix_in(folder: str) -> str | None:
    """That of some file at the end of one way down. It lists no folder to its end."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice(entries, 20):
            if not is_clutter(entry.name, EVERY_FILE, entry.is_dir()):
                return first_suffix_in(entry.path) if entry.is_dir() else format_suffix(entry.name)
    return None


class _DiskTree(Tree):
    sep = os.sep

    def __init__(self, path: str) -> None:
        root = path
        while not os.path.isdir(root):
            if root == os.path.dirname(root):
                raise DataError(
                    f"{path} cannot be read: there is no drive or share {root}. Connect it, or fix the path."
                )
            root = os.path.dirname(root)
        self.root = os.path.join(root, "")
        self.pattern = [] if path == root else os.path.relpath(path, root).split(os.sep)
        self.subfolders: dict[str, list[str]] = {}
        """For each folder whose content has decided what was found, the names of its subfolders, if it was listed."""
        self.links: set[str] = set()
        table = _above_partitions(root)
        self._unlisted = {table, table.removesuffix(f"data{os.sep}")}
        """Folders that may be tables, and that are passed without a listing."""
        self._tried: dict[str, Children] = {}
        """What a glob has listed, since the part after `**` asks about the same folders."""

    def children(self, folders: list[str], for_glob: bool) -> list[Children]:
        if not for_glob:
            return [self._list(folder, for_glob) for folder in folders]
        self._tried |= {folder: self._list(folder, for_glob) for folder in folders if folder not in self._tried}
        return [self._tried[folder] for folder in folders]

    def named(self, folders: list[str], name: str, with_files: bool) -> list[str]:
        """Looks the name up, which is quicker than a listing and needs no right to list."""
        paths = []
        for folder in folders:
            self.subfolders.setdefault(folder, [])
            try:
                mode = os.lstat(path := folder + name).st_mode
            except (OSError, ValueError) as error:
                if isinstance(error, PermissionError) and self._may_hold_data(folder):
                    raise _unlistable(folder, error) from error
                continue
            if "=" in name:
                self._unlisted.add(_above_partitions(path))
            # Before the last part, a file may pass as a folder, since nothing will be found in it.
            is_folder = not with_files or stat.S_ISDIR(mode) or (stat.S_ISLNK(mode) and os.path.isdir(path))
            if stat.S_ISLNK(mode):
                self.links.add(path)
            paths.append(path + os.sep if is_folder else path)
        return paths

    def identity(self, folder: str) -> str:
        return os.path.realpath(folder)

    def folders_with(self, name: str) -> list[str]:
        listed = [folder for folder, names in self.subfolders.items() if name in names]
        return sorted(listed + [folder for folder in self._unlisted if os.path.isdir(folder + name)])

    def is_empty(self, file: str) -> bool:
        return not (os.path.isfile(file) and os.path.getsize(file))

    def _list(self, folder: str, for_glob: bool) -> Children:
        held = Children([], [])
        try:
            with os.scandir(os.path.dirname(folder)) as entries:
                for entry in entries:
                    if is_link := entry.is_symlink():
                        self.links.add(entry.path)
                    # isdir is false for a link that loops, where is_dir raises.
                    if os.path.isdir(entry) if is_link else entry.is_dir():
                        held.folders.append((entry.name, entry.path + os.sep))
                    else:
                        held.files.append((entry.name, entry.path))
        except OSError as error:
            if not for_glob or (os.path.isdir(folder) and self._may_hold_data(folder)):
                raise _unlistable(folder, error) from error
        self.subfolders[folder] = [name for name, _ in held.folders]
        return held

    def _may_hold_data(self, folder: str) -> bool:
        """Only root may read the lost+found that many disks have."""
        return not any(is_clutter(name, is_folder=True) for name in folder[len(self.root) :].split(os.sep))


def _above_partitions(path: str) -> str:
    """The "table/" of "table/year=1/day=2"."""
    while "=" in os.path.basename(path):
        path = os.path.dirname(path)
    return os.path.join(path, "")


def _unlistable(folder: str, error: OSError) -> DataError:
    return DataError(
        f"{os.path.dirname(folder)} cannot be listed: {error.strerror}. Make it readable, or give paths that do not "
        "lead into it."
    )


def _each_once(names: list[str]) -> Iterable[str]:
    """By the real folder, since links may lead into one folder by several ways."""
    found: dict[tuple[str, str], str] = {}
    real = cache(os.path.realpath)
    for name in names:
        folder, base = os.path.split(name)
        found.setdefault((real(folder), base), name)
    return found.values()


def absolute(written: str) -> str:
    if scheme_of(written):
        # Path.as_uri() escapes a name, and people who type one do not.
        written = re.sub(r"^localhost(?=/)", "", written.partition("://")[2])
        written = written if os.path.lexists(written) else unquote(written)
    return os.path.abspath(os.path.expanduser(written))


def may_overlap(paths: Iterable[str], others: Iterable[str]) -> bool:
    """Whether both might lead to one file. On a disk, a link may lead anywhere."""

    def starts(some: Iterable[str]) -> set[str]:
        return {re.split(r"[*?\[{]", public_name(path))[0] if is_remote(path) else "\0" for path in some}

    ours, theirs = tuple(starts(paths)), tuple(starts(others))
    return any(one.startswith(theirs) for one in ours) or any(one.startswith(ours) for one in theirs)


def _stored(path: str, origin: Origin | None) -> StoredFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    return StoredFile.local(path, status, origin)


def _nothing_at(written: str, path: str) -> str:
    if re.match(r"\w\w+:/[^/]", written):
        return f"{redact(written)} is a URL that has lost a slash, as it does in a pathlib.Path. Pass it as a str."
    if re.fullmatch(r"(\w+\.)+[A-Z][a-z]\w*", written) or "class_path" in written:
        # The text of a whole config may hold storage_options.
        shown = redact(written.partition("storage_options")[0])
        return (
            f"{shown!r} was taken as a path, and there is no such file. If it is a source's class path in a "
            "config, the class or one of its init_args is missing or misspelled: the parser then takes it as text."
        )
    is_like_text = not os.path.isabs(written) and re.search(r"\s|^[^./\\*]*[.]?$", written)
    cure = " A string is always a path. To pass records, wrap their list: FromDataset([...])." if is_like_text else ""
    if re.fullmatch(r"[A-Z]\w+\(.*\)", written):
        return (
            f"{redact(written)!r} was taken as a path, and there is no such file. If it is the text that a checkpoint "
            "keeps of a source, pass the source again: load_from_checkpoint(path, train=...)."
        )
    if "://" in written and not scheme_of(written):
        shown = redact(written)
        return f"{shown!r} was taken as a path, since it does not start with a protocol, and does not exist.{cure}"
    if glob.has_magic(written):
        return f"The glob {written!r} matches no file (looked for {path}).{cure}"
    if os.path.isfile(f"{path}.bin"):
        return f"{written} does not exist. Megatron takes a prefix, but here give the file: {written}.bin."
    return f"{written} does not exist (looked for {path}).{cure}"
