"""Which of a folder's files are data, on a disk, in a store or in a zip, and which folders cannot be read as files."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ..errors import DataError
from ..storage.names import (
    DATA_SUFFIXES,
    EVERY_FILE,
    MEDIA_KINDS,
    PARQUET_SUFFIXES,
    format_suffix,
    is_metadata,
    is_zip,
    unzipped_name,
)
from ..storage.remote.urls import split_query
from ..storage.stored import Origin
from .advice import advice_on, advice_on_chunks

DELTA_LOG = "_delta_log"
# Such as Makefile, AUTHORS and sha256sums.
_NO_PART = re.compile(r"[A-Z][^0-9]*|(?i:.*sums?)")
_ENDS_IN_STARS = re.compile(r"((^|[/\\])\*+)+[/\\]*$")


class OnlyMediaError(DataError):
    """A folder has no file of the wanted formats, and has images, audio or video."""


def delta_error(table: str) -> DataError:
    return DataError(
        f"{table} is a Delta table, whose folder also holds the rows that were deleted or replaced. Pass its live "
        f"files as a list: Parquet(deltalake.DeltaTable({table!r}).file_uris()). If the table has deletion vectors, "
        "first run REORG TABLE ... APPLY (PURGE) on it."
    )


def folder_of(written: str) -> str:
    """The "data" of "data/" and of "data/**/*", for advice to add a glob to."""
    return _ENDS_IN_STARS.sub("", split_query(written)[0]).rstrip("/") or "."


class Selection:
    """For one path of the user's. It is shown the paths of files that are not clutter; `start` makes them names."""

    def __init__(self, written: str, suffixes: Sequence[str], start: str = "") -> None:
        self._written, self._suffixes, self._start = written, suffixes, start
        self._asks_for_all = _ENDS_IN_STARS.search(split_query(written)[0]) is not None
        self._taken_suffixes: set[str] = set()
        self._left_out: list[str] = []
        self._metadata: list[str] = []
        """Those that are left out for no other reason."""

    def takes(self, path: str) -> bool:
        """For a file that was found in a folder."""
        suffix = format_suffix(path)
        if suffix in self._suffixes or not self._suffixes or (self._suffixes == EVERY_FILE and not is_zip(path)):
            return self._take(path, suffix, with_metadata=False)
        self._left_out.append(path)
        return False

    def takes_match(self, path: str) -> bool:
        """For a file that the glob itself matches, whatever its extension."""
        return self._take(path, format_suffix(path), with_metadata=not self._asks_for_all)

    def zips(self) -> list[str]:
        """Those that were not taken. They stand in for the data where a folder has no other."""
        return [path for path in self._left_out if is_zip(path)]

    def origin(self, root: str, taken: Sequence[str], is_empty: Callable[[str], bool]) -> Origin:
        """Raises if reading the taken files would give something else than the folder's data."""
        if ".json" in self._suffixes:
            self._refuse_chunks(taken)
        if not taken:
            return Origin(self._written, root, frozenset([".zip"]), only_zips=True)
        if self._left_out:
            # "**/*" matches a file, and also the folder that would leave it out.
            self._left_out = list(set(self._left_out).difference(taken))
        parts = [path for path in self._unnamed_parts(taken) if not is_empty(path)]
        zips = [path for path in self.zips() if format_suffix(unzipped_name(path)) in DATA_SUFFIXES]
        suffixes, media = (
            frozenset(self._taken_suffixes),
            sum(format_suffix(path) in MEDIA_KINDS for path in self._left_out),
        )
        return Origin(
            self._written,
            root,
            suffixes,
            self._names(parts),
            self._names(zips),
            self._names(self._metadata),
            False,
            media,
        )

    def refuse_delta(self, tables: Iterable[str], taken: Sequence[str]) -> None:
        """`tables` are the folders that have a `DELTA_LOG`, each with a last slash."""
        for table in sorted(tables):
            if any(path.startswith(table) and format_suffix(path) in PARQUET_SUFFIXES for path in taken):
                raise delta_error((self._start + table).rstrip("/\\"))

    def no_data(self, searched: str | None = None) -> DataError:
        """The error for when nothing was taken. `searched` names the folder, if the user's path stands for several."""
        self._refuse_chunks([])
        wanted = (
            f" with one of the extensions {', '.join(self._suffixes)}"
            if self._suffixes not in ((), [], EVERY_FILE)
            else ""
        )
        searched = searched or self._written
        text, folder = f"{searched} holds no data file{wanted}.", folder_of(searched)
        others = sorted(path for path in self._left_out if not is_metadata(path))
        if self._left_out and not others:
            return DataError(
                f"{text} {self._start}{min(self._left_out)} is left out as metadata. If it is data, name it, or use "
                f"a glob: '{folder}/**/*.json'."
            )
        counts = Counter(map(format_suffix, others))
        kind = OnlyMediaError if counts.keys() & MEDIA_KINDS.keys() else DataError
        for path in sorted(others, key=lambda path: -counts[format_suffix(path)])[:100]:
            ending = re.sub("[0-9]+", "*", format_suffix(path))
            if advice := advice_on(self._start + path, repr(f"{folder}/**/*{ending}")):
                return kind(f"{text} It holds {self._start}{path}. {advice}")
        return kind(f"{text} For other extensions, use a glob: '{folder}/*', or '{folder}/**/*' for subfolders.")

    def _take(self, path: str, suffix: str, with_metadata: bool) -> bool:
        if suffix == ".json" and not with_metadata and is_metadata(path):
            self._left_out.append(path)
            self._metadata.append(path)
            return False
        self._taken_suffixes.add(suffix)
        return True

    def _names(self, paths: list[str]) -> tuple[str, ...]:
        return tuple(sorted(self._start + path for path in paths))

    def _unnamed_parts(self, taken: Sequence[str]) -> list[str]:
        """Hive and Trino write Parquet under any name. Of other formats, a part is numbered, and lies beside others."""
        bare = [
            path
            for path in self._left_out
            if not format_suffix(path) and not _NO_PART.fullmatch(os.path.basename(path))
        ]
        suffix_in = {os.path.dirname(path): format_suffix(path) for path in taken} if bare else {}
        with_parquet = {folder for folder, suffix in suffix_in.items() if suffix in PARQUET_SUFFIXES}

        def may_be_part(folder: str, name: str) -> bool:
            is_numbered = re.search("[0-9]", name) is not None
            return folder in with_parquet or (is_numbered and (folder in suffix_in or bool(with_parquet)))

        return [path for path in bare if may_be_part(*os.path.split(path))]

    def _refuse_chunks(self, taken: Sequence[str]) -> None:
        indexed = {os.path.dirname(path) for path in self._left_out if os.path.basename(path) == "index.json"}
        for path in sorted([*self._left_out, *taken]) if indexed else ():
            if (advice := advice_on_chunks(path)) and os.path.dirname(path) in indexed:
                raise DataError(f"{self._written} holds {self._start}{path}. {advice}")
