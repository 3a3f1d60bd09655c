"""Why a file of a folder is not read. It is a known side file, or else an error names it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..base.errors import DataError
from ..storage.names import DATA_SUFFIXES, MEDIA_KINDS, format_suffix, is_metadata, is_zip, unzipped_name
from ..storage.remote.urls import split_query
from ..storage.stored import LeftOut, Origin, StoredFile

CLUTTER = "hidden, a note or a tool's own"
METADATA = "metadata"
SIDE_FILE = "a side file"
OTHER_FORMAT = "of another format"
ZIP = "a zip beside other data"
COPY = "the same as another file"
EVALUATION = "validation or test data"
NO_SPLIT = "named for no split"
NO_MATCH = "not chosen by match"
NO_CLASS = "in no class"
NO_RECORDS = "a folder with no records"

_SHOWN = 10
_SIDE_SUFFIXES = frozenset(
    f".{ending}"
    for endings in (
        "md rst html htm pdf doc docx rtf odt ppt pptx tex bib cff svg ico eps css names",  # Documents
        "py pyc ipynb sh bat ps1 r rmd m js c h cpp java pl sql do",  # Code
        "yaml yml toml ini cfg conf xml xsd dtd log out err lock pid url dvc metadata meta schema",  # Settings and logs
        "md5 sha1 sha256 sha512 sig asc torrent idx index gzi tbi vocab model",  # Checksums, indexes and tokenizers
        "bak backup orig old swp tmp temp part partial done ok success complete",  # Spare, unfinished, or markers
    )
    for ending in endings.split()
)
# Names with no extension: AUTHORS, Makefile, Hadoop's markers, and what a hub's cache keeps beside its snapshots.
_NO_PART = re.compile(
    r"(.*/)?((?!.*(DATA|TRAIN|TEST|VAL|DEV|PART))[A-Z_-]+|[A-Z][a-z]+file|_[^/]*|(?i:notes?|todo|version|manifest)"
    r"|blobs/[^/]+|refs/.+)"
)
_ENDS_IN_STARS = re.compile(r"((^|[/\\])\*+)+[/\\]*$")


def folder_of(written: str) -> str:
    """The "data" of "data/" and of "data/**/*", for advice to add a glob to."""
    return _ENDS_IN_STARS.sub("", split_query(written)[0]).rstrip("/") or "."


def reason_for(path: str) -> str | None:
    """Why a file that lacks the wanted extensions is no data. None if it may well be."""
    suffix = format_suffix(path)
    if suffix in DATA_SUFFIXES or suffix in MEDIA_KINDS:
        return METADATA if is_metadata(path) else OTHER_FORMAT
    if is_zip(path):
        return None if format_suffix(unzipped_name(path)) in DATA_SUFFIXES else ZIP
    if suffix in _SIDE_SUFFIXES or path.endswith("~") or (not suffix and _NO_PART.fullmatch(path.replace(os.sep, "/"))):
        return SIDE_FILE
    return None


def summed_up(reason: str, names: Iterable[str]) -> tuple[LeftOut, ...]:
    """By extension, so that one table is not lost among a million pictures."""
    by_suffix = defaultdict(list)
    for name in names:
        by_suffix[format_suffix(name)].append(name)
    return tuple(LeftOut(reason, len(some), tuple(sorted(some)[:_SHOWN])) for some in by_suffix.values())


def left_out_of(files: Iterable[StoredFile]) -> list[LeftOut]:
    origins = {id(file.origin): file.origin for file in files if file.origin}
    return list(dict.fromkeys(one for origin in origins.values() for one in origin.left_out))


def looks_like_a_part(name: str, suffixes: Sequence[str]) -> bool:
    """As "part-1", "b.csv.zip" and "e.jsonl.1" do."""
    endings = os.path.basename(name).lower().split(".")[1:]
    return (
        endings == ["zip"]
        or not format_suffix(name)
        or any(f".{ending.rstrip('0123456789')}" in suffixes for ending in endings)
    )


def refuse_unknown(origin: Origin, example: str, suffixes: Sequence[str], source: str, is_named: bool) -> None:
    """A user who names the source has said that files of other formats are no data. `example` is a file that is."""
    for name in origin.unknown:
        if looks_like_a_part(name, suffixes):
            folder, ending = folder_of(origin.written), os.path.splitext(split_query(example)[0])[1]
            cure = "unpack or rename it" if format_suffix(name) else f"use {source}({folder + '/**/*'!r})"
            raise DataError(
                f"{name} may be data like the other files of {origin.written}, but lacks their extension. If it is, "
                f"{cure}. If not, use {folder + '/**/*' + ending!r}."
            )
    if origin.unknown and not is_named:
        raise DataError(
            f"{origin.unknown[0]} is of another format than the data in {origin.written}, and is no known side file. "
            f"If it is data, convert it. If not, name the source, which takes only its own format: {source}(folder)."
        )
