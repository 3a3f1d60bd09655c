"""From a URL (an object, a folder or a glob) to objects."""

import glob
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from ..base.errors import DataError
from ..storage.names import natural_key
from ..storage.remote.client import Client, Denied, Missing
from ..storage.remote.file import RemoteFile
from ..storage.remote.replies import Entry
from ..storage.remote.urls import is_web, public_name, split_query
from ..storage.remote.waiting import RequestPool
from .selection import Selection
from .walk import Children, Tree

# A web server that follows a link to a parent folder shows folders without end.
_DEEPEST = 32
# Where requests are rationed, a search that needs more folders than this lists all that lies below its root at once.
_FOLDERS_ONE_BY_ONE = 4


def find_remote(
    url: str, suffixes: Sequence[str], options: Mapping[str, Any], retry_for: float | None = None
) -> list[RemoteFile]:
    client, pool = Client(url, options, retry_for), RequestPool(RemoteFile.concurrency)
    try:
        top, pattern = _split_at_glob(url, client)
        entries, origin = [top], None
        if top.is_folder or pattern:
            tree = _StoreTree(client, pool, top, pattern)
            # On the Hub, a root that was not found has no commit.
            is_there = top.is_folder and (top.commit or not client.lists_trees)
            selection = Selection(tree, public_name(url), suffixes)
            if not is_there or not (matches := selection.matches()):
                raise Missing(f"The glob {public_name(url)!r} matches no file.")
            paths, origin = selection.choose(matches)
            if not (entries := [tree.entries[path] for path in paths]):
                raise selection.no_data()
        unsized = [entry.url for entry in entries if entry.size is None]
        sized = dict(zip(unsized, pool.map(client.stat, unsized), strict=True))
        return [RemoteFile.listed(sized.get(entry.url, entry), client, origin) for entry in entries]
    finally:
        pool.shutdown(cancel_futures=True)


def _split_at_glob(url: str, client: Client) -> tuple[Entry, list[str]]:
    """The object or folder that the URL writes out, and the parts of the glob that follows."""
    address, query = split_query(url)
    scheme, _, rest = address.partition("://")
    parts = rest.removesuffix("/").split("/")
    if not glob.has_magic("/".join(parts[1:])):
        return client.stat(url), []
    plain = next(place for place in range(1, len(parts)) if glob.has_magic(parts[place]))
    top = Entry(f"{scheme}://{'/'.join(parts[:plain])}{query}", is_folder=True)
    # The Hub's root is looked up even if it is plain, which fixes the commit.
    for end in range(len(parts), plain - client.lists_trees, -1):
        if "*" not in (literal := "/".join(parts[:end])):
            with suppress(Missing):
                top, plain = client.stat(f"{scheme}://{literal}{query}"), end
                break
    return top, [unquote(part) if is_web(url) else part for part in parts[plain:] if part]


class _StoreTree(Tree):
    """Its paths start below the root, and keep the double slashes that a key may have."""

    ignores_case = False
    folders_at_once = sys.maxsize

    def __init__(self, client: Client, pool: RequestPool, top: Entry, pattern: list[str]) -> None:
        self._client, self._pool, self._top = client, pool, top
        self.root, self.pattern = "", pattern
        self.start = split_query(public_name(top.url))[0].removesuffix("/") + "/"
        self.entries = {"": top}
        """By path."""
        self._listed: dict[str, Children] = {}

    def children(self, folders: list[str], for_glob: bool) -> list[Children]:
        new = [folder for folder in folders if folder not in self._listed]
        for folder in new:
            if folder.count("/") > _DEEPEST:
                name = public_name(self.entries[folder].url)
                raise DataError(f"{name} lies {_DEEPEST} folders deep. Is a link a loop?")
        if new and len(self._listed) + len(new) > _FOLDERS_ONE_BY_ONE and self._client.lists_trees:
            self._list_all()
        else:
            # Only a glob's root may be absent. A folder that was listed a moment ago must not be passed over.
            with suppress(*[Missing] if for_glob and new == [self.root] else []):
                self._listed |= zip(new, self._pool.map(self._list, new), strict=True)
        return [self._listed.get(folder) or Children([], []) for folder in folders]

    def folders_with(self, name: str) -> Iterator[str]:
        yield from sorted(self.start + folder for folder, held in self._listed.items() if name in dict(held.folders))
        # The root may be a partition, such as "day=1", of a table that was not listed.
        address, query = split_query(self._top.url)
        table = partition = address.removesuffix("/")
        while table.count("/") > 2 and "=" in unquote(table.rpartition("/")[2]):
            table = table.rpartition("/")[0]
        with suppress(Missing, Denied):
            if table != partition and self._client.stat(f"{table}/{name}{query}").is_folder:
                yield f"{public_name(table)}/"

    def is_empty(self, file: str) -> bool:
        return self.entries[file].size == 0

    def in_order(self, paths: list[str]) -> list[str]:
        """That of a copy on a disk, where double slashes are single ones."""

        def key(path: str) -> tuple[Any, ...]:
            return natural_key(re.sub("//+", "/", path).strip("/")), self.is_folder(path), self.entries[path].url

        return sorted(paths, key=key)

    def _list(self, folder: str) -> Children:
        held, parents = Children([], []), [folder]
        for parent in parents:
            for name, entry in self._client.children(self.entries[parent]):
                if name:
                    self._add(held, name, parent + name, entry)
                else:
                    # As on a disk, "a//b" lies in the folder "a".
                    self.entries[f"{parent}/"] = entry
                    parents.append(f"{parent}/")
        return held

    def _list_all(self) -> None:
        below = self._client.children(self._top, every_depth=True)
        folders = [self.root, *(f"{path}/" for path, entry in below if entry.is_folder)]
        self._listed = {folder: Children([], []) for folder in folders}
        for path, entry in below:
            name = path.rpartition("/")[2]
            self._add(self._listed[path.removesuffix(name)], name, path, entry)

    def _add(self, held: Children, name: str, path: str, entry: Entry) -> None:
        path += "/" if entry.is_folder else ""
        self.entries[path] = entry
        (held.folders if entry.is_folder else held.files).append((name, path))
