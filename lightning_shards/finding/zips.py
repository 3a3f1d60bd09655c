"""From a zip, or a path or glob within it, to members, by the same rules as in a folder."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import quote, unquote

from ..errors import DataError
from ..storage.names import (
    TEXT_SUFFIXES,
    format_suffix,
    in_natural_order,
    is_clutter,
    is_zip,
    unzipped_name,
    without_compression,
)
from ..storage.remote.client import Missing
from ..storage.remote.urls import is_web, scheme_of, split_query
from ..storage.stored import Origin, StoredFile
from ..storage.zips.directory import ZipDirectory
from ..storage.zips.member import READ_WHOLE, Archive, ZipMember
from .advice import advice_on
from .globbing import Children, Place, find_matches
from .selection import DELTA_LOG, Selection

_INTO_ZIP = re.compile(rf"(.*?\.zip)[/{re.escape(os.sep)}]+([^/].*)", re.IGNORECASE | re.DOTALL)
# The formats that read a file from front to back, and so can plan their blocks around its seek points.
_STREAMED = {*TEXT_SUFFIXES, ".tar"}


def split_at_zip(path: str) -> tuple[str, str] | None:
    """The "data.zip" and the "train/*.csv" of "data.zip/train/*.csv"."""
    if ".zip" not in path.lower():
        return None
    address, query = split_query(path)
    # A host's name may end in ".zip" too.
    host = re.match(r"[^/]*//[^/]*", address) if scheme_of(address) else None
    start = host[0] if host else ""
    if not (match := _INTO_ZIP.fullmatch(address, len(start))):
        return None
    inner = match[2].replace(os.sep, "/")
    return start + match[1] + query, unquote(inner) if is_web(path) else inner


class ZipSearch:
    """Looks for `inner`, which is empty for the whole zip. `written` is the user's path, with no secret in it."""

    def __init__(
        self, archive: Archive, directory: ZipDirectory, written: str, inner: str, suffixes: Sequence[str]
    ) -> None:
        self._archive, self._directory, self._written, self._suffixes = archive, directory, written, suffixes
        address, self._query = split_query(archive.file.name)
        self._start, self._is_web = f"{address}/", is_web(address)
        self._streams = bool(suffixes) and _STREAMED.issuperset(suffixes)
        self._selection = Selection(written, suffixes, self._start)
        self._tree = _tree_of(directory)
        # The leading folders that exist are taken literally, brackets and all.
        parts = tuple(part for part in inner.split("/") if part not in ("", "."))
        plain = next(end for end in range(len(parts), -1, -1) if self._exists(parts[:end]))
        self._root, self._pattern = parts[:plain], parts[plain:]

    def has_arrays(self) -> bool:
        return any(path.endswith(".npy") and not path.rpartition("/")[2].startswith("._") for path in self._directory)

    def files(self) -> list[StoredFile]:
        outer = self._archive.file.origin
        if not self._pattern and (named := "/".join(self._root)) in self._directory:
            return [self._member(named, outer)]
        paths = []
        for match in self._matches():
            if match not in self._directory:
                paths += in_natural_order(list(filter(self._selection.takes, self._walk(match))))
            elif self._selection.takes_match(match):
                paths.append(match)
        tables = [_folder(place) for place, children in self._tree.items() if DELTA_LOG in children.folders]
        self._selection.refuse_delta(tables, paths)
        root = outer.root if outer else self._start + self._spelled(_folder(self._root))
        origin = self._selection.origin(root, paths, lambda path: not self._directory[path].size)
        return [self._member(path, origin) for path in dict.fromkeys(paths)]

    def only_file(self, any_extension: bool) -> list[StoredFile]:
        """The zip of one file stands for it, as a path does. For when `files` gives none."""
        paths, file = list(self._walk("")), self._archive.file
        if len(paths) != 1:
            return []
        # In "a.csv.zip", the member is "-" if it came from a pipe, and "a.csv.zip" if an old pandas wrote it.
        if format_suffix(name := unzipped_name(file.name)) in self._suffixes:
            return [self._member(paths[0], file.origin, unquote(name) if self._is_web else name)]
        return [self._member(paths[0], file.origin)] if any_extension else []

    def nothing_found(self) -> DataError:
        if self._matches():
            return self._selection.no_data(None if self._root or self._pattern else self._start[:-1])
        folders, files = self._children(self._root)
        names = sorted([*(f"{name}/" for name in folders), *files])
        holds = ", ".join(map(repr, names[:5])) + (" and more" if names[5:] else "")
        fault = "matches no file" if glob.has_magic("/".join(self._pattern)) else "does not exist"
        return Missing(f"{self._written} {fault}. {self._start}{_folder(self._root)} holds {holds or 'nothing'}.")

    def _matches(self) -> list[str]:
        root = self._root
        if not self._pattern:
            return ["/".join(root)]
        places = find_matches(
            self._pattern,
            lambda place: self._children(root + place),
            lambda place: self._exists(root + place),
            self._suffixes,
        )
        # These are no files of the folder that was zipped, so not even a glob with their extension asks for them.
        return in_natural_order(["/".join(root + place) for place in places if place[0] != "__MACOSX"])

    def _walk(self, folder: str) -> Iterator[str]:
        waiting = [tuple(folder.split("/")) if folder else ()]
        while waiting:
            folders, files = self._children(place := waiting.pop())
            start = _folder(place)
            yield from [start + name for name in files if not is_clutter(name, self._suffixes)]
            waiting += [(*place, name) for name in folders if name == ".." or not is_clutter(name, self._suffixes)]

    def _children(self, place: Place) -> Children:
        return self._tree.get(place) or Children([], [])

    def _exists(self, place: Place) -> bool:
        return not place or place in self._tree or "/".join(place) in self._directory

    def _spelled(self, path: str) -> str:
        return quote(path) if self._is_web else path

    def _member(self, path: str, origin: Origin | None, named: str | None = None) -> StoredFile:
        entry, path = self._directory[path], named or path
        name = self._start + self._spelled(path) + self._query
        if is_zip(path) and self._suffixes and ".zip" not in self._suffixes:
            raise DataError(f"{name} cannot be read. {advice_on(name)}")
        if entry.fault:
            raise DataError(f"{name} {entry.fault}, so it cannot be read in place. Unzip it, and give the folder.")
        version = f"{self._archive.file.version} {entry.crc:x}"
        member = ZipMember(name, entry.size, version, self._archive, entry, origin=origin)
        is_streamed = self._streams and entry.deflated and entry.size > READ_WHOLE
        return member.as_gzip() if is_streamed and without_compression(path) == path else member


def _folder(place: Place) -> str:
    return "".join(f"{name}/" for name in place)


def _tree_of(directory: ZipDirectory) -> dict[Place, Children]:
    files = defaultdict(list)
    for path in directory:
        folder, _, name = path.rpartition("/")
        files[folder].append(name)
    tree = {tuple(folder.split("/")) if folder else (): Children([], names) for folder, names in files.items()}
    for place in list(tree):
        # Each folder is entered in its parent, up to one that is in the tree and so has its own turn.
        while place:
            is_known = place[:-1] in tree
            tree.setdefault(place[:-1], Children([], [])).folders.append(place[-1])
            place = () if is_known else place[:-1]
    return tree
