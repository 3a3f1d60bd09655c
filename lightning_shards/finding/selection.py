"""Which of a folder's files are data, and which folders cannot be read as files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..base.errors import DataError
from ..storage.names import (
    EVERY_FILE,
    MEDIA_KINDS,
    PARQUET_SUFFIXES,
    SCIENCE_SUFFIXES,
    ZARR,
    ZARR_METADATA,
    format_suffix,
    is_metadata,
    is_zip,
    shapes_of,
    unzipped_name,
    without_compression,
)
from ..storage.stored import Origin
from .lake_tables import refuse_lake_tables
from .left_out import CLUTTER, OTHER_FORMAT, ZIP, folder_of, looks_like_a_part, reason_for, summed_up
from .walk import Tree, files_below, find_matches
from .zarr_stores import stores_of

_CHUNKS = {
    "Mosaic MDS": (re.compile(r".*\.mds(\.\w+)?"), "streaming.LocalDataset"),
    "LitData": (re.compile(r"chunk-\d+-\d+(\.[\w:]+)?\.bin"), "litdata.StreamingDataset"),
}
_TABLE = re.compile(r"\.(data|tab|psv|[ct]sv[0-9]+)")
_BINARY = re.compile(
    r"\.(jpe?g|png|gif|bmp|webp|tiff?|dcm|nii|wav|flac|mp3|ogg|m4a|mp4|avi|mkv|mov|webm|pdf|xlsx?"
    r"|pth?|ckpt|pkl|pickle|hdf|mat|tfrecords?|mdb|db|sqlite3?|avro|orc)"
)
_MOST_UNKNOWN = 1000


class OnlyMediaError(DataError):
    """A folder has no file of the wanted formats, or none that is named for a split, and has media."""


class Selection:
    """For one path of the user's, which is `written`. Every file that is found passes here."""

    def __init__(self, tree: Tree, written: str, suffixes: Sequence[str]) -> None:
        self._tree, self._start, self._written, self._suffixes = tree, tree.start, written, suffixes
        self._taken_suffixes: set[str] = set()
        self._left_out: list[str] = []
        self._clutter: list[str] = []

    def matches(self) -> list[str]:
        return find_matches(self._tree, self._suffixes, self._clutter)

    def choose(self, matches: list[str]) -> tuple[list[str], Origin]:
        """The paths of the data files among and below the matches, in order. If there are none, those of the zips."""
        tree, taken, zips = self._tree, list[str](), list[str]()
        # As "*/metadata.json" does.
        asks_for_metadata = all(map(is_metadata, matches)) and re.match(r"[^.]*\w", "".join(tree.pattern[-1:]))
        for match in matches:
            # A store is taken whole, since chunks that a glob missed would read as fill values.
            if match.endswith(ZARR_METADATA) and ZARR in self._suffixes and os.path.basename(match) in ZARR_METADATA:
                match = match.removesuffix(os.path.basename(match))
            if tree.is_folder(match):
                files = list(files_below(tree, match, self._suffixes, self._clutter))
                stored = self._in_stores(files)
                taken += tree.in_order([path for path in files if path in stored or self._takes(path, is_match=False)])
                zips += [] if taken else tree.in_order(list(filter(is_zip, files)))
            elif self._takes(match, is_match=True, with_metadata=bool(asks_for_metadata)):
                taken.append(match)
        chosen = list(dict.fromkeys(taken or zips))
        return chosen, self._origin(chosen, only_zips=not taken)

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
                f"a glob: '{folder}/**/{os.path.basename(min(self._left_out))}'."
            )
        counts = Counter(map(format_suffix, others))
        kind = OnlyMediaError if counts.keys() & MEDIA_KINDS.keys() else DataError
        for path in sorted(others, key=lambda path: -counts[format_suffix(path)])[:100]:
            ending = re.sub("[0-9]+", "*", format_suffix(path))
            if advice := advice_on(self._start + path, repr(f"{folder}/**/*{ending}")):
                return kind(f"{text} It holds {self._start}{path}. {advice}")
        return kind(f"{text} For other extensions, use a glob: '{folder}/*', or '{folder}/**/*' for subfolders.")

    def _in_stores(self, paths: list[str]) -> set[str]:
        """All files of a Zarr store are taken, whatever their names."""
        start = self._start
        found = stores_of([start + path for path in paths], start + self._tree.root, self._suffixes)
        self._taken_suffixes.update([ZARR] if found else [])
        return {name.removeprefix(start) for name in found}

    def _takes(self, path: str, is_match: bool, with_metadata: bool = False) -> bool:
        """A file that the glob itself matches may have any extension."""
        suffix, wanted = format_suffix(path), self._suffixes
        if not (is_match or suffix in wanted or not wanted or (wanted == EVERY_FILE and not is_zip(path))):
            self._left_out.append(path)
            return False
        if suffix in (".json", ".txt") and not with_metadata and is_metadata(path):
            self._left_out.append(path)
            return False
        self._taken_suffixes.add(suffix)
        return True

    def _origin(self, chosen: list[str], only_zips: bool) -> Origin:
        """Raises if reading the chosen files would give something else than the folder's data."""
        if not self._taken_suffixes.isdisjoint(PARQUET_SUFFIXES):
            refuse_lake_tables(self._tree, chosen)
        if ".json" in self._suffixes and not only_zips:
            self._refuse_chunks(chosen)
        by_reason = self._by_reason(chosen) if self._left_out else {}
        unknown = sorted(by_reason.pop(None, []), key=lambda name: (not looks_like_a_part(name, self._suffixes), name))
        left_out = summed_up(CLUTTER, {self._start + path for path in self._clutter}) + summed_up(OTHER_FORMAT, unknown)
        media = [path for path in self._left_out if format_suffix(path) in MEDIA_KINDS]
        return Origin(
            self._written,
            self._start + self._tree.root,
            frozenset([".zip"] if only_zips else self._taken_suffixes),
            left_out + tuple(one for reason, names in by_reason.items() for one in summed_up(str(reason), names)),
            tuple(unknown[:_MOST_UNKNOWN]),
            only_zips,
            media=len(media),
            media_folders=frozenset(self._start + folder for folder in set(map(os.path.dirname, media))),
        )

    def _by_reason(self, chosen: list[str]) -> dict[str | None, list[str]]:
        """The names of the files that are left out."""
        # "**/*" matches a file, and also the folder that would leave it out.
        paths = sorted(set(self._left_out).difference(chosen))
        reasons = {path: reason_for(path) for path in paths}
        if zips := list(filter(is_zip, paths)):
            reasons |= _reasons_for_zips(zips, chosen)
        by_reason = defaultdict(list)
        for path, reason in reasons.items():
            if reason or not self._tree.is_empty(path):
                by_reason[reason].append(self._start + path)
        return by_reason

    def _refuse_chunks(self, taken: Sequence[str]) -> None:
        indexed = {os.path.dirname(path) for path in self._left_out if os.path.basename(path) == "index.json"}
        for path in sorted([*self._left_out, *taken]) if indexed else ():
            if (advice := advice_on_chunks(path)) and os.path.dirname(path) in indexed:
                raise DataError(f"{self._written} holds {self._start}{path}. {advice}")


def _reasons_for_zips(zips: list[str], chosen: list[str]) -> dict[str, str | None]:
    """Beside "part-1.csv", a "part-1.csv.zip" is where that came from, and a "part-2.zip" may be more data."""
    names = {os.path.basename(without_compression(path)) for path in chosen}
    stems = {name.partition(".")[0] for name in names}
    shapes = set(shapes_of(list(stems)))

    def reason(path: str) -> str | None:
        if (inner := unzipped_name(path)) in names or inner in stems:
            return ZIP
        return None if shapes_of([inner])[0] in shapes else reason_for(path)

    return {path: reason(path) for path in zips}


def is_known_binary(name: str) -> bool:
    return _BINARY.fullmatch(format_suffix(name)) is not None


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
    if suffix in SCIENCE_SUFFIXES:
        return f"To read the rows of its arrays, use Arrays({path}). To get each file as bytes, use Files({path})."
    if _BINARY.fullmatch(suffix):
        return (
            f"To get each {suffix} file as a record of bytes, use Files({path}). Or load them in a torch Dataset, "
            "and wrap it in FromDataset(...)."
        )
    if suffix in (".bin", ".idx") and not advice_on_chunks(name):
        return f"If it holds tokens, use Tokens({path if suffix == '.bin' else 'folder'}, length)."
    return advice_on_chunks(name)
