"""Which of a folder's files are data, and which folders cannot be read as files."""

import os
import re
from collections import Counter
from collections.abc import Sequence

from ..base.errors import DataError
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
from .walk import Tree, files_below

_CHUNKS = {
    "Mosaic MDS": (re.compile(r".*\.mds(\.\w+)?"), "streaming.LocalDataset"),
    "LitData": (re.compile(r"chunk-\d+-\d+(\.[\w:]+)?\.bin"), "litdata.StreamingDataset"),
}
_TABLE = re.compile(r"\.(data|tab|psv|[ct]sv[0-9]+)")
_BINARY = re.compile(
    r"\.(jpe?g|png|gif|bmp|webp|tiff?|dcm|nii|wav|flac|mp3|ogg|m4a|mp4|avi|mkv|mov|webm|pdf|xlsx?"
    r"|pth?|ckpt|safetensors|pkl|pickle|h5|hdf5?|nc|mat|tfrecords?|mdb|db|sqlite3?|avro|orc)"
)
# Such as Makefile, AUTHORS and sha256sums.
_NO_PART = re.compile(r"[A-Z][^0-9]*|(?i:.*sums?)")
_ENDS_IN_STARS = re.compile(r"((^|[/\\])\*+)+[/\\]*$")


class OnlyMediaError(DataError):
    """A folder has no file of the wanted formats, and has images, audio or video."""


def folder_of(written: str) -> str:
    """The "data" of "data/" and of "data/**/*", for advice to add a glob to."""
    return _ENDS_IN_STARS.sub("", split_query(written)[0]).rstrip("/") or "."


class Selection:
    """For one path of the user's, which is `written`. Every file that is found passes here, except clutter."""

    def __init__(self, tree: Tree, written: str, suffixes: Sequence[str]) -> None:
        self._tree, self._start, self._written, self._suffixes = tree, tree.start, written, suffixes
        self._asks_for_all = _ENDS_IN_STARS.search(split_query(written)[0]) is not None
        self._taken_suffixes: set[str] = set()
        self._left_out: list[str] = []
        self._metadata: list[str] = []
        """Those that are left out for no other reason."""

    def choose(self, matches: list[str]) -> tuple[list[str], Origin]:
        """The paths of the data files among and below the matches, in order. If there are none, those of the zips."""
        tree, taken, zips = self._tree, list[str](), list[str]()
        for match in matches:
            if tree.is_folder(match):
                files = list(files_below(tree, match, self._suffixes))
                taken += tree.in_order([path for path in files if self._takes(path, is_match=False)])
                zips += [] if taken else tree.in_order(list(filter(is_zip, files)))
            elif self._takes(match, is_match=True):
                taken.append(match)
        return list(dict.fromkeys(taken or zips)), self._origin(taken)

    def no_data(self, searched: str | None = None) -> DataError:
        """The error for when nothing was taken. `searched` names the folder, if the user's path stands for several."""
        self._refuse_chunks([])
        takes_any = not self._suffixes or self._suffixes == EVERY_FILE
        wanted = "" if takes_any else f" with one of the extensions {', '.join(self._suffixes)}"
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

    def _takes(self, path: str, is_match: bool) -> bool:
        """A file that the glob itself matches may have any extension."""
        suffix, wanted = format_suffix(path), self._suffixes
        if not (is_match or suffix in wanted or not wanted or (wanted == EVERY_FILE and not is_zip(path))):
            self._left_out.append(path)
            return False
        if suffix == ".json" and (self._asks_for_all or not is_match) and is_metadata(path):
            self._left_out.append(path)
            self._metadata.append(path)
            return False
        self._taken_suffixes.add(suffix)
        return True

    def _origin(self, taken: Sequence[str]) -> Origin:
        """Raises if reading the taken files would give something else than the folder's data."""
        self._refuse_delta(taken)
        if ".json" in self._suffixes:
            self._refuse_chunks(taken)
        root = self._start + self._tree.root
        if not taken:
            return Origin(self._written, root, frozenset([".zip"]), only_zips=True)
        if self._left_out:
            # "**/*" matches a file, and also the folder that would leave it out.
            self._left_out = list(set(self._left_out).difference(taken))
        zips = [path for path in self._left_out if is_zip(path) and format_suffix(unzipped_name(path)) in DATA_SUFFIXES]
        return Origin(
            self._written,
            root,
            frozenset(self._taken_suffixes),
            unnamed_parts=self._names([path for path in self._unnamed_parts(taken) if not self._tree.is_empty(path)]),
            other_zips=self._names(zips),
            metadata=self._names(self._metadata),
            media=sum(format_suffix(path) in MEDIA_KINDS for path in self._left_out),
        )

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

    def _refuse_delta(self, taken: Sequence[str]) -> None:
        if self._taken_suffixes.isdisjoint(PARQUET_SUFFIXES):
            return
        for folder in self._tree.folders_with("_delta_log"):
            inside = (path for path in taken if (self._start + path).startswith(folder))
            if any(format_suffix(path) in PARQUET_SUFFIXES for path in inside):
                table = folder.rstrip("/\\")
                raise DataError(
                    f"{table} is a Delta table, whose folder also holds the rows that were deleted or replaced. Pass "
                    f"its live files as a list: Parquet(deltalake.DeltaTable({table!r}).file_uris()). If the table has "
                    "deletion vectors, first run REORG TABLE ... APPLY (PURGE) on it."
                )

    def _refuse_chunks(self, taken: Sequence[str]) -> None:
        indexed = {os.path.dirname(path) for path in self._left_out if os.path.basename(path) == "index.json"}
        for path in sorted([*self._left_out, *taken]) if indexed else ():
            if (advice := advice_on_chunks(path)) and os.path.dirname(path) in indexed:
                raise DataError(f"{self._written} holds {self._start}{path}. {advice}")


def advice_on_chunks(name: str) -> str | None:
    """For a file of another loader's own format."""
    if ".mds" not in name and not name.endswith(".bin"):
        return None
    base = re.split(r"[/\\]", name)[-1]
    for kind, (pattern, dataset) in _CHUNKS.items():
        if pattern.fullmatch(base):
            return (
                f"It is in the {kind} format, which only its own library reads. Open the folder with that, and "
                f"wrap the dataset: FromDataset({dataset}(...))."
            )
    return None


def advice_on(name: str, path: str = "path") -> str | None:
    """How to read such files, if the name tells. `path` is the code that stands for them."""
    suffix = format_suffix(name)
    if _TABLE.fullmatch(suffix):
        delimiter = {".ts": r', delimiter="\t"', ".ta": r', delimiter="\t"', ".ps": ', delimiter="|"'}
        return f"If it is a table, use Csv({path}{delimiter.get(suffix[:3], '')})."
    if suffix == ".zip" and ".zip/" in name.lower():
        return "A zip inside a zip cannot be read in place. Unzip the outer one, and give the folder."
    if _BINARY.fullmatch(suffix):
        return (
            f"To get each {suffix} file as a record of bytes, use Files({path}). Or load them in a torch Dataset, "
            "and wrap it in FromDataset(...)."
        )
    if suffix in (".bin", ".idx") and not advice_on_chunks(name):
        return f"If it holds tokens, use Tokens({path if suffix == '.bin' else 'folder'}, length)."
    return advice_on_chunks(name)
