"""From a URL (an object, a folder or a glob) to objects, by the same rules as on a disk."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import Any
from urllib.parse import unquote

from ...errors import DataError
from ..names import format_suffix, glob_takes, is_clutter, natural_key, no_data_in
from .backends import Entry
from .client import Client, Missing
from .file import RemoteFile
from .urls import is_web, public_name, split_query

# A web server that follows a link to a parent folder shows folders without end.
_DEEPEST = 32

_Found = dict[tuple[str, ...], Entry]
"""By the names that lead to each from where the search began."""


def find_remote(
    url: str, suffixes: Sequence[str], options: Mapping[str, Any], retry_for: float | None = None
) -> list[RemoteFile]:
    client = Client(url, options)
    pool = ThreadPoolExecutor(RemoteFile.concurrency)
    try:
        search, found = _Search(client, pool), {}
        for place, match in _in_order(search.matches(url)):
            if not match.is_folder:
                found[place] = match
                continue
            for below, entry in _in_order(search.walk(match)):
                if not suffixes or format_suffix(below[-1]) in suffixes:
                    found[place + below] = entry
        if not found:
            raise DataError(no_data_in(public_name(url), suffixes))
        entries = list(found.values())
        unsized = [entry.url for entry in entries if entry.size is None]
        sized = dict(zip(unsized, pool.map(client.stat, unsized), strict=True))
        return [RemoteFile.listed(sized.get(entry.url, entry), client) for entry in entries]
    finally:
        pool.shutdown(cancel_futures=True)


class _Search:
    def __init__(self, client: Client, pool: ThreadPoolExecutor) -> None:
        self._client, self._pool = client, pool
        self._children = cache(client.children)

    def matches(self, url: str) -> _Found:
        address, query = split_query(url)
        scheme, _, rest = address.partition("://")
        parts = rest.removesuffix("/").split("/")
        if not glob.has_magic("/".join(parts[1:])):
            return {(): self._client.stat(url)}
        # The leading parts that exist are taken literally, brackets and all.
        plain = next(place for place in range(1, len(parts)) if glob.has_magic(parts[place]))
        root = Entry(f"{scheme}://{'/'.join(parts[:plain])}{query}", is_folder=True)
        for end in range(len(parts), plain, -1):
            if "*" not in (literal := "/".join(parts[:end])):
                with suppress(Missing):
                    root, plain = self._client.stat(f"{scheme}://{literal}{query}"), end
                    break
        if plain == len(parts):
            return {(): root}
        pattern = [unquote(part) if is_web(url) else part for part in parts[plain:]]
        found: _Found = {(): root}
        for part in pattern:
            found = self._deeper(found, part == pattern[-1]) if part == "**" else self._step(found, part)
        found = {place: entry for place, entry in found.items() if place and glob_takes(pattern, place)}
        if not found:
            raise DataError(f"The glob {public_name(url)!r} matches no file.")
        return found

    def walk(self, folder: Entry) -> _Found:
        files: _Found = {}
        level: _Found = {(): folder}
        while level:
            level = {place: entry for place, entry in self._below(level) if not is_clutter(place[-1])}
            files |= {place: entry for place, entry in level.items() if not entry.is_folder}
        return files

    def _step(self, level: _Found, part: str) -> _Found:
        return {
            place: entry
            for place, entry in self._below(level, missing_ok=True)
            if fnmatchcase(place[-1], part) and (part.startswith(".") or not place[-1].startswith("."))
        }

    def _deeper(self, level: _Found, with_files: bool) -> _Found:
        found = {place: entry for place, entry in level.items() if entry.is_folder}
        while level := self._step(level, "*"):
            found |= {place: entry for place, entry in level.items() if with_files or entry.is_folder}
        return found

    def _below(self, level: _Found, missing_ok: bool = False) -> Iterator[tuple[tuple[str, ...], Entry]]:
        folders = {place: entry.url for place, entry in level.items() if entry.is_folder}
        for place, listing in [(place, self._pool.submit(self._children, url)) for place, url in folders.items()]:
            if len(place) > _DEEPEST:
                raise DataError(f"{public_name(folders[place])} lies {_DEEPEST} folders deep. Is a link a loop?")
            # Only the glob's root may be absent. A folder that was listed a moment ago must not be passed over.
            with suppress(*[Missing] if missing_ok and not place else []):
                yield from (((*place, name), entry) for name, entry in listing.result().items())


def _in_order(found: _Found) -> list[tuple[tuple[str, ...], Entry]]:
    return sorted(found.items(), key=lambda item: natural_key("/".join(item[0])))
