"""From a path on a disk (a file, a folder or a glob) to files."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from urllib.parse import unquote

from ..errors import DataError
from ..storage.gc_pause import gc_paused
from ..storage.names import EVERY_FILE, format_suffix, in_natural_order, is_clutter
from ..storage.remote.client import Missing
from ..storage.remote.urls import redact, scheme_of
from ..storage.stored import Origin, StoredFile
from .globbing import Children, Place, find_matches
from .selection import DELTA_LOG, Selection


@gc_paused()
def find_local(written: str, suffixes: Sequence[str]) -> list[StoredFile]:
    path = absolute(written)
    if os.path.lexists(path) and not os.path.isdir(path):
        return [_stored(path, None)]
    search = _DiskSearch(path, suffixes)
    matches = search.matches()
    if not matches:
        raise Missing(_nothing_at(written, path))
    selection, names = Selection(written, suffixes), []
    for match in matches:
        if os.path.isdir(match):
            names += in_natural_order(list(filter(selection.takes, search.walk(match))))
        elif selection.takes_match(match):
            names.append(match)
    selection.refuse_delta(search.tables, names)
    origin = selection.origin(os.path.join(search.root, ""), names, _is_empty)
    if not (names := names or in_natural_order(selection.zips())):
        raise selection.no_data()
    return [_stored(name, origin) for name in (names if len(matches) == 1 else _each_once(names))]


def find_every_file(path: str) -> tuple[str, list[str], list[str]]:
    """For a folder or glob: its root, its files in no order, and the folders that were listed. It stats no file."""
    search, names = _DiskSearch(path, EVERY_FILE), list[str]()
    for match in search.matches():
        names += search.walk(match) if match == search.root or os.path.isdir(match) else [match]
    return os.path.join(search.root, ""), list(_each_once(names)) if path != search.root else names, [*search.folders]


def first_suffix_in(folder: str) -> str | None:
    """That of some file at the end of one way down. It lists no folder to its end."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice(entries, 20):
            if not is_clutter(entry.name):
                return first_suffix_in(entry.path) if entry.is_dir() else format_suffix(entry.name)
    return None


class _DiskSearch:
    def __init__(self, path: str, suffixes: Sequence[str] = ()) -> None:
        self._suffixes = suffixes
        self.folders: set[str] = set()
        """Those whose content has decided what was found."""
        # The leading folders that exist are taken literally, brackets and all.
        self._path = self.root = path
        while not os.path.isdir(self.root):
            if self.root == os.path.dirname(self.root):
                raise DataError(
                    f"{path} cannot be read: there is no drive or share {self.root}. Connect it, or fix the path."
                )
            self.root = os.path.dirname(self.root)
        self.tables: set[str] = set()
        """The Delta tables that were met, or of which the root is a partition."""
        self._look_for_table(self.root)

    def matches(self) -> list[str]:
        if self._path == self.root:
            return [self.root]
        pattern, start = os.path.relpath(self._path, self.root).split(os.sep), os.path.join(self.root, "")
        places = find_matches(pattern, cache(self._children), self._exists, self._suffixes)
        return in_natural_order([start + os.sep.join(place) for place in places])

    def walk(self, folder: str) -> Iterator[str]:
        def refuse(error: OSError) -> None:
            raise _unlistable(error.filename, error) from error

        visited = set()
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            if (real := os.path.realpath(parent)) in visited:
                folders.clear()
                continue
            visited.add(real)
            self.folders.add(parent)
            self._note_table(parent, folders)
            folders[:] = sorted(name for name in folders if not is_clutter(name, self._suffixes))
            start = os.path.join(parent, "")
            yield from [start + name for name in names if not is_clutter(name, self._suffixes)]

    def _children(self, place: Place) -> Children:
        folder, found = os.path.join(self.root, *place), Children([], [])
        self.folders.add(folder)
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    # isdir is false for a link that loops, where is_dir raises.
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (found.folders if is_folder else found.files).append(entry.name)
        except OSError as error:
            if os.path.isdir(folder) and _may_hold_data(place):
                raise _unlistable(folder, error) from error
        self._note_table(folder, found.folders)
        return found

    def _exists(self, place: Place) -> bool:
        self.folders.add(os.path.join(self.root, *place[:-1]))
        try:
            os.lstat(path := os.path.join(self.root, *place))
        except PermissionError as error:
            if _may_hold_data(place[:-1]):
                raise _unlistable(os.path.dirname(path), error) from error
            return False
        except (OSError, ValueError):
            return False
        if "=" in place[-1]:
            self._look_for_table(path)
        return True

    def _look_for_table(self, folder: str) -> None:
        """For a folder that is not listed, and may be a table or its partition."""
        while "=" in os.path.basename(folder):
            folder = os.path.dirname(folder)
        self._note_table(folder, [DELTA_LOG] if os.path.isdir(os.path.join(folder, DELTA_LOG)) else [])

    def _note_table(self, folder: str, folders: list[str]) -> None:
        if DELTA_LOG in folders:
            self.tables.add(os.path.join(folder, ""))


def _may_hold_data(place: Place) -> bool:
    """Only root may read the lost+found that many disks have."""
    return not any(name == "lost+found" or is_clutter(name) for name in place)


def _unlistable(folder: str, error: OSError) -> DataError:
    return DataError(
        f"{folder} cannot be listed: {error.strerror}. Make it readable, or give paths that do not lead into it."
    )


def _is_empty(path: str) -> bool:
    return not (os.path.isfile(path) and os.path.getsize(path))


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
