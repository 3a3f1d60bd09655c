"""Finds the files that a format reads, and accounts for those that it leaves out."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar, Self

from ...base.errors import DataError
from ...finding import (
    WholeZips,
    accounted_for,
    by_path,
    find_files,
    paths_below,
    refuse_empty_shards,
    refuse_unknown,
    remembered,
    several_splits,
)
from ...storage.remote.cache import RemoteCache
from ...storage.stored import Origin, StoredFile
from .paths import PathSource

# A few pictures beside some tables only illustrate them.
_MEDIA_TO_A_FILE = 10


class ListedSource(PathSource):
    """The half of `FileSource` that needs no file to be scanned."""

    suffixes: ClassVar[tuple[str, ...]]
    _only_files: list[StoredFile] | None = None
    """In place of those that the paths name."""
    _is_detected = False
    """True if the user gave only paths, and the extensions chose the format."""

    @abstractmethod
    def _whole_zips(self) -> WholeZips:
        """Which zips are files, and not folders."""

    def _after_listing(self, files: list[StoredFile]) -> list[StoredFile]:
        """The files to read, given all that the paths name. Every process calls it before it indexes or reads any."""
        return files

    def _list_files(self, cache_dir: Path) -> list[StoredFile]:
        """Those that are not empty."""
        if self._only_files is not None:
            return self._only_files
        found = self._found_files(cache_dir)
        refuse_empty_shards(found)
        for origin, some in by_path(found):
            self._refuse_other_data(origin, some)
        return accounted_for(found, self._evaluation_files, self._after_listing, cache_dir)

    def _found_files(self, cache_dir: Path) -> list[StoredFile]:
        kept = None if self._remote_cache is None else RemoteCache.under(cache_dir, self._remote_cache)
        asked, zips = (self.paths, self.suffixes, self._storage_options, self._retry_for), self._whole_zips()
        return remembered(
            (asked, zips, cache_dir, self._remote_cache),
            lambda: find_files(*asked, cache_dir=cache_dir, remote_cache=kept, whole_zips=zips),
        )

    def _refuse_other_data(self, origin: Origin, files: list[StoredFile]) -> None:
        name, written = type(self).__name__, origin.written
        refuse_unknown(origin, files[0].name, self.suffixes, name, is_named=not self._is_detected)
        if self._is_detected and origin.media > _MEDIA_TO_A_FILE * len(files):
            raise DataError(
                f"{written} holds {files[0].name} and {origin.media:,} media files, and either may be the records. "
                f"Name the source: Files({written!r}) for the media, or {name}({written!r})."
            )

    def _file_names(self, cache_dir: Path) -> Iterable[str]:
        return (file.name for file in self._list_files(cache_dir))

    def _named_outright(self, cache_dir: Path) -> tuple[set[str], int]:
        files = self._found_files(cache_dir)
        return {file.name for file in files if file.origin is None}, len(files)

    def _several_splits(self, cache_dir: Path) -> Iterator[tuple[str, dict[str, str]]]:
        files, taken = self._found_files(cache_dir), self._evaluation_files
        for origin, some in by_path([file for file in files if file.name not in taken] if taken else files):
            if found := several_splits(paths_below(origin.root, some)):
                yield origin.written, found

    def _only(self, files: list[StoredFile]) -> Self:
        some = copy.copy(self)
        some._only_files = files
        return some
