"""What a file's name tells, wherever the file lies: its format, its place in the order, and whether it is data."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from .compression.codecs import SUFFIXES as COMPRESSION_SUFFIXES
from .remote.urls import split_query

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".text", ".csv", ".tsv")
BINARY_SUFFIXES = (*PARQUET_SUFFIXES, ".arrow", ".feather", ".npy", ".npz", ".tar")
DATA_SUFFIXES = TEXT_SUFFIXES + BINARY_SUFFIXES
EVERY_FILE = ("*",)
"""In place of suffixes, where a file is a record: every file but zips, which are folders."""
MEDIA_KINDS = {
    suffix: kind
    for kind, suffixes in {
        "image": ".jpg .jpeg .jpe .jfif .png .gif .bmp .webp .avif .heic .jp2 .exr .tif .tiff .ppm .pgm .dcm .nii",
        "audio": ".wav .flac .mp3 .ogg .opus .m4a .aac .aif .aiff .sph .wma",
        "video": ".mp4 .m4v .avi .mkv .mov .webm .mpg .mpeg .wmv .flv",
    }.items()
    for suffix in suffixes.split()
}

# As Hugging Face, Mosaic, LitData, Kaggle, Frictionless and Croissant write them beside the data.
_METADATA = (
    "config.json",
    "croissant.json",
    "datapackage.json",
    "dataset-metadata.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "index.json",
    "state.json",
)
_NOT_DATA = re.compile(
    r"[._].*|.*\.crc|(readme|license|licence|notice|changelog)(\.(md|txt|rst))?|thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)
# Cameras and video sites start names with "_", so where a file is a record that is no sign.
_NO_RECORD = re.compile(
    r"\..*|.*\.crc|(readme|license|licence|notice|changelog)(\.(md|txt|rst))?|(eh)?thumbs\.db|desktop\.ini|icon\r|_success"
    r"|__macosx|__pycache__|@eadir|lost\+found|\$recycle\.bin|system volume information|.*:zone\.identifier",
    re.IGNORECASE | re.DOTALL,
)
_NUMBER = re.compile("[0-9]+")
_ONE_DIGIT = str.maketrans("123456789", "0" * 9)
_SHORT_FORMS = {".tgz": ".tar", ".tbz": ".tar", ".tbz2": ".tar", ".txz": ".tar", ".tzst": ".tar"}


def format_suffix(name: str) -> str:
    """The extension that tells the format: ".jsonl" for "A.JSONL.gz" and for "https://host/a.jsonl?v=1.2"."""
    path = split_query(name)[0] if "://" in name else name
    dot = path.find(".", path.rfind("/") + 1)
    # With the character before the dot, since a name that starts with one has no extension.
    return _suffix_of(path[max(dot - 1, 0) :]) if dot >= 0 else ""


@lru_cache(1024)
def _suffix_of(ending: str) -> str:
    stem, suffix = os.path.splitext(ending.lower())
    if suffix in COMPRESSION_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return _SHORT_FORMS.get(suffix, suffix)


def is_zip(name: str) -> bool:
    return split_query(name)[0].lower().endswith(".zip") if "?" in name else name[-4:].lower() == ".zip"


def without_compression(name: str) -> str:
    """The "a.jsonl" of "a.jsonl.gz", and the "a.tar" of "a.tgz"."""
    stem, dot, ending = name.rpartition(".")
    suffix = (dot + ending).lower()
    if suffix in _SHORT_FORMS:
        return stem + _SHORT_FORMS[suffix]
    return stem if suffix in COMPRESSION_SUFFIXES else name


def unzipped_name(name: str) -> str:
    """The "a.csv" of "folder/a.csv.zip"."""
    return re.split(r"[/\\]", split_query(name)[0])[-1][: -len(".zip")]


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts "part-2" before "part-10"."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def in_natural_order(paths: list[str]) -> list[str]:
    """Sorts local paths as `natural_key` does. Its keys are strings, which compare several times faster than lists."""
    if len(paths) < 2:
        return paths
    paths = sorted(paths)
    # Shards are mostly numbered to one width, and then they are in order.
    if len(set(shapes_of(paths))) == 1:
        return paths
    start = os.path.commonprefix([paths[0], paths[-1]]).rfind(os.sep) + 1  # noqa: RUF071 - cut at a slash
    return sorted(paths, key=lambda path: _NUMBER.sub(_sortable, path[start:]))


def shapes_of(paths: list[str]) -> list[str]:
    """Each path with "0" for every digit."""
    return "\0".join(paths).translate(_ONE_DIGIT).split("\0")


def _sortable(number: re.Match[str]) -> str:
    """A zero byte, which no path has, ends the text before the number. Then longer numbers come later."""
    digits = number[0].lstrip("0")
    return f"\0{chr(len(digits))}{digits}"


def compressed_twins(paths: Iterable[str]) -> list[tuple[str, str]]:
    """The pairs that differ only by a compression's extension, as "1.jsonl" and "1.jsonl.gz" do."""
    first: dict[str, str] = {}
    return [(one, path) for path in paths if (one := first.setdefault(without_compression(path), path)) != path]


def is_clutter(name: str, suffixes: Sequence[str] = ()) -> bool:
    """Whether a file or folder is of the kind that tools leave among the data of these suffixes."""
    return (_NO_RECORD if suffixes == EVERY_FILE else _NOT_DATA).fullmatch(name) is not None


def is_metadata(path: str) -> bool:
    """Whether a file has a name under which well-known tools describe a data set."""
    return path.endswith(_METADATA) and os.path.basename(path) in _METADATA
