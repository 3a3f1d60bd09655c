"""From a zip, or a path or glob within it, to members."""

import glob
import os
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

from ..base.errors import DataError
from ..storage.names import TEXT_SUFFIXES, format_suffix, is_zip, unzipped_name, without_compression
from ..storage.remote.client import Missing
from ..storage.remote.urls import is_web, scheme_of, split_query
from ..storage.stored import Origin, StoredFile
from ..storage.zips.directory import ZipDirectory
from ..storage.zips.member import READ_WHOLE, Archive, ZipMember
from .selection import Selection, advice_on
from .walk import Children, Tree, files_below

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
        self._tree = _ZipTree(directory, inner, self._start)
        self._selection = Selection(self._tree, written, suffixes)

    def has_arrays(self) -> bool:
        return any(path.endswith(".npy") and not path.rpartition("/")[2].startswith("._") for path in self._directory)

    def files(self) -> list[StoredFile]:
        tree, outer = self._tree, self._archive.file.origin
        if not tree.pattern and (named := tree.root[:-1]) in self._directory:
            return [self._member(named, outer)]
        paths, origin = self._selection.choose(self._matches())
        origin = origin._replace(root=outer.root if outer else self._start + self._spelled(tree.root))
        if outer:
            origin = origin._replace(left_out=outer.left_out + origin.left_out, unknown=outer.unknown + origin.unknown)
        return [] if origin.only_zips else [self._member(path, origin) for path in paths]

    def only_file(self, any_extension: bool) -> list[StoredFile]:
        """The zip of one file stands for it, as a path does. For when `files` gives none."""
        paths, file = list(files_below(self._tree, "", self._suffixes, [])), self._archive.file
        if len(paths) != 1:
            return []
        # In "a.csv.zip", the member is "-" if it came from a pipe, and "a.csv.zip" if an old pandas wrote it.
        if format_suffix(name := unzipped_name(file.name)) in self._suffixes:
            return [self._member(paths[0], file.origin, unquote(name) if self._is_web else name)]
        return [self._member(paths[0], file.origin)] if any_extension else []

    def nothing_found(self) -> DataError:
        root, pattern = self._tree.root, self._tree.pattern
        if self._matches():
            return self._selection.no_data(None if root or pattern else self._start[:-1])
        (held,) = self._tree.children([root], for_glob=True)
        names = sorted(path.removeprefix(root) for _, path in held.folders + held.files)
        holds = ", ".join(map(repr, names[:5])) + (" and more" if names[5:] else "")
        fault = "matches no file" if glob.has_magic("/".join(pattern)) else "does not exist"
        return Missing(f"{self._written} {fault}. {self._start}{root} holds {holds or 'nothing'}.")

    def _matches(self) -> list[str]:
        # These are no files of the folder that was zipped, so not even a glob with their extension asks for them.
        added = f"{self._tree.root}__MACOSX/"
        matches = [path for path in self._selection.matches() if not f"{path}/".startswith(added)]
        # Of a file and a folder with one name, a glob means the file.
        return [file if (file := path.removesuffix("/")) in self._directory else path for path in matches]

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


class _ZipTree(Tree):
    never_clutter = ("..",)

    def __init__(self, directory: ZipDirectory, inner: str, start: str) -> None:
        self._directory, self.start = directory, start
        self._held = {"": Children([], [])}
        for path in directory:
            name = path.rpartition("/")[2]
            folder = path.removesuffix(name)
            if folder not in self._held:
                self._add(folder)
            self._held[folder].files.append((name, path))
        self.root, self.pattern = "", [part for part in inner.split("/") if part not in ("", ".")]
        for part in list(self.pattern):
            if self.root + part not in directory and f"{self.root}{part}/" not in self._held:
                break
            self.root, self.pattern = f"{self.root}{part}/", self.pattern[1:]

    def children(self, folders: list[str], for_glob: bool) -> list[Children]:
        return [self._held.get(folder) or Children([], []) for folder in folders]

    def folders_with(self, name: str) -> list[str]:
        return sorted(self.start + folder for folder in self._held if f"{folder}{name}/" in self._held)

    def is_empty(self, file: str) -> bool:
        return not self._directory[file].size

    def _add(self, folder: str) -> None:
        """A zip need not list its folders, so they follow from the paths of its files."""
        parent = ""
        for name in folder.split("/")[:-1]:
            if (path := f"{parent}{name}/") not in self._held:
                self._held[path] = Children([], [])
                self._held[parent].folders.append((name, path))
            parent = path
