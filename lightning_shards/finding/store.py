"""From a URL (an object, a folder or a glob) to objects, by the same rules as on a disk."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from ..errors import DataError
from ..storage.names import PARQUET_SUFFIXES, format_suffix, glob_filter, is_clutter, natural_key
from ..storage.remote.client import Client, Denied, Missing
from ..storage.remote.file import RemoteFile
from ..storage.remote.replies import Entry
from ..storage.remote.urls import is_web, public_name, split_query
from ..storage.remote.waiting import RequestPool
from ..storage.stored import Origin
from .selection import DELTA_LOG, Selection, delta_error

# A web server that follows a link to a parent folder shows folders without end.
_DEEPEST = 32
# Where requests are rationed, a search that needs more folders than this lists all that lies below its root at once.
_FOLDERS_ONE_BY_ONE = 4

_Place = tuple[str, ...]
"""The names that lead to an entry from where the search began."""
_Found = dict[Entry, _Place]


def find_remote(
    url: str, suffixes: Sequence[str], options: Mapping[str, Any], retry_for: float | None = None
) -> list[RemoteFile]:
    client = Client(url, options, retry_for)
    pool = RequestPool(RemoteFile.concurrency)
    try:
        entries, origin = _select(url, suffixes, _Search(client, pool, suffixes))
        unsized = [entry.url for entry in entries if entry.size is None]
        sized = dict(zip(unsized, pool.map(client.stat, unsized), strict=True))
        return [RemoteFile.listed(sized.get(entry.url, entry), client, origin) for entry in entries]
    finally:
        pool.shutdown(cancel_futures=True)


def _select(url: str, suffixes: Sequence[str], search: "_Search") -> tuple[list[Entry], Origin | None]:
    matches = _in_order(search.matches(url))
    if not matches[0][1] and not matches[0][0].is_folder:
        return [matches[0][0]], None
    root = split_query(public_name(search.root.url))[0].removesuffix("/") + "/"
    selection = Selection(public_name(url), suffixes, root)
    taken: dict[Entry, str] = {}
    others: dict[str, Entry] = {}
    for match, start in matches:
        for entry, place in _in_order(search.walk(match)) if match.is_folder else [(match, ())]:
            path = "/".join(start + place)
            if selection.takes(path) if match.is_folder else selection.takes_match(path):
                taken.setdefault(entry, path)
            else:
                others[path] = entry
    paths = list(taken.values())
    selection.refuse_delta(search.tables, paths)
    if any(format_suffix(path) in PARQUET_SUFFIXES for path in paths) and (table := search.table_above()):
        raise delta_error(table)
    origin = selection.origin(root, paths, lambda path: others[path].size == 0)
    if entries := list(taken or dict.fromkeys(others[path] for path in selection.zips())):
        return entries, origin
    raise selection.no_data()


class _Search:
    def __init__(self, client: Client, pool: RequestPool, suffixes: Sequence[str]) -> None:
        self._client, self._pool, self._suffixes = client, pool, suffixes
        self.root = Entry("")
        self._listed: dict[str, list[tuple[str, Entry]]] = {}
        """What each folder holds, by its URL."""

    @property
    def tables(self) -> list[str]:
        """The Delta tables among the folders that were listed, as paths below the root."""
        found, waiting = [], [("", self.root)]
        while waiting:
            path, folder = waiting.pop()
            folders = [(name, entry) for name, entry in self._listed.get(folder.url, []) if entry.is_folder]
            found += [path for name, _ in folders if name == DELTA_LOG]
            waiting += [(f"{path}{name}/", entry) for name, entry in folders]
        return found

    def table_above(self) -> str | None:
        """The Delta table of which the root is a partition, such as "day=1"."""
        address, query = split_query(self.root.url)
        table = partition = address.removesuffix("/")
        while table.count("/") > 2 and "=" in unquote(table.rpartition("/")[2]):
            table = table.rpartition("/")[0]
        with suppress(Missing, Denied):
            if table != partition and self._client.stat(f"{table}/{DELTA_LOG}{query}").is_folder:
                return public_name(table)
        return None

    def matches(self, url: str) -> _Found:
        address, query = split_query(url)
        scheme, _, rest = address.partition("://")
        parts = rest.removesuffix("/").split("/")
        if not glob.has_magic("/".join(parts[1:])):
            self.root = self._client.stat(url)
            return {self.root: ()}
        # The leading parts that exist are taken literally, brackets and all.
        plain = next(place for place in range(1, len(parts)) if glob.has_magic(parts[place]))
        self.root = Entry(f"{scheme}://{'/'.join(parts[:plain])}{query}", is_folder=True)
        # The Hub's root is looked up even if it is plain, which fixes the commit.
        for end in range(len(parts), plain - self._client.lists_trees, -1):
            if "*" not in (literal := "/".join(parts[:end])):
                with suppress(Missing):
                    self.root, plain = self._client.stat(f"{scheme}://{literal}{query}"), end
                    break
        if plain == len(parts):
            return {self.root: ()}
        pattern = [unquote(part) if is_web(url) else part for part in parts[plain:]]
        found: _Found = {} if self._client.lists_trees and not self.root.commit else {self.root: ()}
        for part in filter(None, pattern):
            found = self._deeper(found, part == pattern[-1]) if part == "**" else self._step(found, part)
        takes = glob_filter(pattern, self._suffixes)
        found = {entry: place for entry, place in found.items() if takes(place)}
        if not found:
            raise Missing(f"The glob {public_name(url)!r} matches no file.")
        return found

    def walk(self, folder: Entry) -> _Found:
        files: _Found = {}
        level: _Found = {folder: ()}
        while level:
            level = {entry: place for entry, place in self._below(level) if not is_clutter(place[-1], self._suffixes)}
            files |= {entry: place for entry, place in level.items() if not entry.is_folder}
        return files

    def _step(self, level: _Found, part: str) -> _Found:
        return {
            entry: place
            for entry, place in self._below(level, missing_ok=True)
            if fnmatchcase(place[-1], part) and (part.startswith(".") or not place[-1].startswith("."))
        }

    def _deeper(self, level: _Found, with_files: bool) -> _Found:
        found = {entry: place for entry, place in level.items() if entry.is_folder}
        while level := self._step(level, "*"):
            found |= {entry: place for entry, place in level.items() if with_files or entry.is_folder}
        return found

    def _below(self, level: _Found, missing_ok: bool = False) -> Iterator[tuple[Entry, _Place]]:
        folders = {entry: place for entry, place in level.items() if entry.is_folder}
        new = sum(folder.url not in self._listed for folder in folders)
        if new and len(self._listed) + new > _FOLDERS_ONE_BY_ONE and self._client.lists_trees:
            self._list_tree()
        for folder, listing in [(folder, self._pool.submit(self._children, folder)) for folder in folders]:
            if len(place := folders[folder]) > _DEEPEST:
                raise DataError(f"{public_name(folder.url)} lies {_DEEPEST} folders deep. Is a link a loop?")
            # Only the glob's root may be absent. A folder that was listed a moment ago must not be passed over.
            with suppress(*[Missing] if missing_ok and not place else []):
                yield from ((entry, (*place, name)) for name, entry in listing.result())

    def _children(self, folder: Entry) -> list[tuple[str, Entry]]:
        """As on a disk, "a//b" lies in the folder "a"."""
        if folder.url not in self._listed:
            self._listed[folder.url] = [
                item
                for name, entry in self._client.children(folder)
                for item in ([(name, entry)] if name else self._children(entry))
            ]
        return self._listed[folder.url]

    def _list_tree(self) -> None:
        tree = self._client.children(self.root, every_depth=True)
        self._listed = {self.root.url: []} | {entry.url: [] for _, entry in tree if entry.is_folder}
        for path, entry in tree:
            parent = entry.url.rpartition("/")[0] if "/" in path else self.root.url
            self._listed[parent].append((path.rpartition("/")[2], entry))


def _in_order(found: _Found) -> list[tuple[Entry, _Place]]:
    return sorted(found.items(), key=lambda item: (natural_key("/".join(item[1])), item[0].is_folder, item[0].url))
