"""From what the user wrote (paths, globs, folders, braces, zips, URLs) to a list of files in natural order."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..base.errors import DataError
from ..cache import default_cache_dir
from ..storage.index_cache import IndexCache
from ..storage.names import BINARY_SUFFIXES, format_suffix, is_zip, without_compression
from ..storage.remote.cache import RemoteCache
from ..storage.remote.client import Missing
from ..storage.remote.file import RemoteFile
from ..storage.remote.urls import is_remote, public_name, split_query
from ..storage.remote.waiting import RequestPool
from ..storage.stored import StoredFile
from ..storage.unpacked import UnpackedFile
from ..storage.zips.member import Archive
from .braces import expand_braces, has_braces
from .disk import absolute, find_local
from .listings import Listings, current_listings
from .zarr_stores import with_stores_joined
from .zips import ZipSearch, split_at_zip

# So many URLs are asked about before the first answer is looked at, so a wrong range fails soon.
_ASKED_AT_ONCE = 4096

WholeZips = Literal["none", "of arrays", "all"]
"""Which of the zips that a path names, or a glob matches, are files and not folders."""


def find_files(
    paths: Sequence[str],
    suffixes: Sequence[str],
    storage_options: Mapping[str, Any] | None = None,
    retry_for: float | None = None,
    *,
    cache_dir: Path | None = None,
    remote_cache: RemoteCache | None = None,
    whole_zips: WholeZips = "none",
) -> list[StoredFile]:
    """The files that these paths and URLs name. The order of the paths is kept.

    Of a folder's files, those with one of the `suffixes` are taken (all, if no suffixes are given). A zip is a folder,
    unless zips are among those or `whole_zips` says otherwise. While some `Listings` are in use, what they know is not
    listed again.
    """
    listings, pool = current_listings() or Listings(), RequestPool(RemoteFile.concurrency)
    tables = IndexCache(cache_dir or default_cache_dir(), "members of zips")
    finder = _Finder(suffixes, storage_options or {}, retry_for, remote_cache, whole_zips, tables, listings, pool)
    try:
        files = [file for file in finder.find(paths) if file.name not in listings.left_out]
    finally:
        pool.shutdown(cancel_futures=True)
    seen: set[str] = set()
    for file in files:
        if file.name in seen:
            raise DataError(f"{file.name} is named twice, so its records would be seen twice. Name it once.")
        seen.add(file.name)
    return files


def file_beside(
    file: StoredFile, suffix: str, storage_options: Mapping[str, Any], retry_for: float | None
) -> StoredFile | None:
    """The one whose name differs only in its extension."""
    file = file.packed if isinstance(file, UnpackedFile) else file
    address, query = split_query(file.entry.url) if isinstance(file, RemoteFile) else (file.name, "")
    path = os.path.splitext(without_compression(address))[0] + suffix
    if type(file) is StoredFile:
        return StoredFile.local(path, os.stat(path)) if os.path.isfile(path) else None
    try:
        return find_files([path + query], (suffix,), storage_options, retry_for)[0]
    except Missing:
        return None


def refuse_empty_shards(files: Sequence[StoredFile]) -> None:
    """Only plain text is valid with no bytes."""
    empty = [file.name for file in files if not file.size and _cannot_be_empty(file.name)]
    if empty:
        # Hadoop marks a folder, such as "table.parquet", with an empty object of its name.
        parents = {file.name.rpartition("/")[0] for file in files}
        folders = {parent[: slash.start()] for parent in parents for slash in re.finditer("/|$", parent)}
        empty = [name for name in empty if name not in folders]
    if empty:
        more = f" The same goes for {len(empty) - 1:,} more." if empty[1:] else ""
        raise DataError(
            f"{empty[0]} has 0 bytes, and no file of its kind has. A download or a job probably failed: fetch or "
            f"write it again, or delete it.{more}"
        )


def _cannot_be_empty(name: str) -> bool:
    address = split_query(name)[0]
    return format_suffix(name) in (*BINARY_SUFFIXES, ".zip") or without_compression(address) != address


@dataclass
class _Finder:
    suffixes: Sequence[str]
    options: Mapping[str, Any]
    retry_for: float | None
    remote_cache: RemoteCache | None
    whole_zips: WholeZips
    seek_tables: IndexCache
    listings: Listings
    pool: RequestPool

    def find(self, paths: Sequence[str], expands: bool = True) -> list[StoredFile]:
        """A path is first taken as it is, since a name may hold braces, and a folder's may end in ".zip"."""
        files: list[StoredFile] = []
        for path, found in self._listed(paths, expands):
            if found:
                files += with_stores_joined(self._with_zips_opened(path, found), self.suffixes)
            elif expands and has_braces(path):
                files += self.find(expand_braces(path), expands=False)
            else:
                files += with_stores_joined(self._inside_zips(path), self.suffixes)
        return files

    def _listed(self, paths: Sequence[str], expands: bool) -> Iterator[tuple[str, list[StoredFile]]]:
        def look_at(path: str) -> list[StoredFile]:
            found = self._list(path, self.suffixes, (expands and has_braces(path)) or split_at_zip(path) is not None)
            # Here, so that the zips of a list are read side by side.
            if len(found) == 1 and self._opens(found[0]):
                self.listings.directory(found[0])
            return found

        for start in range(0, len(paths), _ASKED_AT_ONCE):
            some = paths[start : start + _ASKED_AT_ONCE]
            asked = {path: self.pool.submit(look_at, path) for path in dict.fromkeys(some) if is_remote(path)}
            yield from ((path, asked[path].result() if path in asked else look_at(path)) for path in some)

    def _list(self, path: str, suffixes: Sequence[str], missing_ok: bool) -> list[StoredFile]:
        if is_remote(path):
            found = self.listings.remote(path, suffixes, self.options, self.retry_for, missing_ok)
            return [replace(file, cache=self.remote_cache) if self.remote_cache else file for file in found]
        try:
            return self.listings.local(absolute(path), suffixes, partial(find_local, path, suffixes))
        except Missing:
            if missing_ok:
                return []
            raise

    def _opens(self, file: StoredFile) -> bool:
        if not is_zip(file.name) or not self.suffixes or ".zip" in self.suffixes:
            return False
        return self.whole_zips != "all" or not _is_asked_for(file)

    def _with_zips_opened(self, path: str, files: list[StoredFile]) -> list[StoredFile]:
        if files[0].origin and ".zip" not in files[0].origin.suffixes:
            return files
        if not (zips := [file for file in files if self._opens(file)]):
            return files
        searches, is_asked_for = self._searches(path, zips, ""), _is_asked_for(zips[0])
        if is_asked_for and self.whole_zips == "of arrays":
            searches = {name: search for name, search in searches.items() if not search.has_arrays()}
        found: list[StoredFile] = []
        for file in files:
            if (search := searches.get(file.name)) is None:
                found.append(file)
            elif members := search.files() or search.only_file(any_extension=is_asked_for):
                found += members
            elif is_asked_for:
                raise search.nothing_found()
        if not found:
            raise next(iter(searches.values())).nothing_found()
        return found

    def _inside_zips(self, path: str) -> list[StoredFile]:
        outer, inner = split_at_zip(path) or (path, "")
        zips = [file for file in self._list(outer, (".zip",), False) if is_zip(file.name)]
        # A folder may have the name of a zip, and other zips in it.
        named = [file for file in zips if file.origin is None or not file.origin.root.lower().endswith(".zip/")]
        searches = self._searches(path, named, inner).values()
        if found := [file for search in searches for file in search.files()]:
            return found
        raise next((search.nothing_found() for search in searches), Missing(f"{_shown(path)} does not exist."))

    def _searches(self, path: str, zips: list[StoredFile], inner: str) -> dict[str, ZipSearch]:
        directories = (self.pool.map if len(zips) > 1 and is_remote(path) else map)(self.listings.directory, zips)
        return {
            file.name: ZipSearch(Archive(file, self.seek_tables), directory, _shown(path), inner, self.suffixes)
            for file, directory in zip(zips, directories, strict=True)
            if directory is not None
        }


def _is_asked_for(file: StoredFile) -> bool:
    return file.origin is None or not file.origin.only_zips


def _shown(path: str) -> str:
    return public_name(path) if is_remote(path) else path
