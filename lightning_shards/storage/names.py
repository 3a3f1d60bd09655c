"""What a file's name tells, wherever the file lies: its format, its place in the order, and whether it is data."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache

from .compression.codecs import SUFFIXES as COMPRESSION_SUFFIXES
from .remote.urls import split_query

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".text", ".csv", ".tsv")
ZARR = ".zarr"
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
SCIENCE_SUFFIXES = (".h5", ".hdf5", ".nc", ZARR, ".safetensors")
BINARY_SUFFIXES = (
    *PARQUET_SUFFIXES,
    ".arrow",
    ".arrows",
    ".feather",
    ".ipc",
    ".npy",
    ".npz",
    *SCIENCE_SUFFIXES,
    ".tar",
)
DATA_SUFFIXES = TEXT_SUFFIXES + BINARY_SUFFIXES
EVERY_FILE = ("*",)
"""In place of suffixes, where a file is a record: every file but zips, which are folders."""
MEDIA_KINDS = {
    suffix: kind
    for kind, suffixes in {
        "image": ".jpg .jpeg .jpe .jfif .png .apng .gif .bmp .webp .avif .heic .heif .jxl .jp2 .j2k .exr .hdr "
        ".tif .tiff .tga .pcx .qoi .ppm .pgm .pbm .pnm .dng .cr2 .nef .arw .dcm .dicom .nii",
        "audio": ".wav .wave .flac .mp3 .mp2 .ogg .oga .opus .m4a .aac .ac3 .aif .aiff .aifc .au .amr .caf "
        ".mka .sph .wma",
        "video": ".mp4 .m4v .avi .mkv .mov .webm .mpg .mpeg .wmv .flv .3gp .ogv .mts .m2ts",
    }.items()
    for suffix in suffixes.split()
}

# As Hugging Face, Mosaic, LitData, Kaggle, Frictionless, Croissant and img2dataset write them beside the data, and
# the text files of a tokenizer and of pip.
_METADATA = re.compile(
    r"(_*(config|croissant|datapackage|dataset[-_](metadata|dict|infos?)|index|state|meta|metadata|info|schema|stats"
    r"|statistics)|_manifest|[0-9]+_stats)\.json|(requirements|vocab|merges)\.txt"
)
_NOTES = (
    r"(readme([-_. ][a-z_. -]+(?=\.(md|txt|rst)$))?|(licen[cs]e|notice|changelog|copying|citation)"
    r"([-_]([a-z]{2}|mit|apache|data|code))?|(md5|sha[0-9]*|check)sums?|md5)(\.(md|txt|rst))?"
)
_CLUTTER_FILE = re.compile(
    rf"\..*|.*\.crc|{_NOTES}|(eh)?thumbs\.db|desktop\.ini|icon\r|_success|.*:zone\.identifier",
    re.IGNORECASE | re.DOTALL,
)
_SYSTEM_FOLDERS = r"\..*|__macosx|__pycache__|@eadir|lost\+found|\$recycle\.bin|system volume information"
_NO_CLASS = re.compile(_SYSTEM_FOLDERS, re.IGNORECASE | re.DOTALL)
# Cameras and video sites start names with "_" too, so that alone is no sign.
_CLUTTER_FOLDER = re.compile(
    rf"{_SYSTEM_FOLDERS}|_+(temporary|te?mp|delta_log|change_data|spark_metadata|symlink_format_manifest|impala_insert"
    r"|metadata|logs?|checkpoints?|staging|cache|old|backup|archive|trash)([-_.].*)?",
    re.IGNORECASE | re.DOTALL,
)
_MARKER = re.compile(r"_[^.]*")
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


def is_clutter(name: str, suffixes: Sequence[str] = (), is_folder: bool = False) -> bool:
    """Whether a file or folder is of the kind that tools and authors leave among the data of these suffixes."""
    if is_folder:
        return (_NO_CLASS if suffixes == EVERY_FILE else _CLUTTER_FOLDER).fullmatch(name) is not None
    if name[:1] == "_" and suffixes != EVERY_FILE and _MARKER.fullmatch(name):
        return True
    return _CLUTTER_FILE.fullmatch(name) is not None and not (name in ZARR_METADATA and ZARR in suffixes)


def is_metadata(path: str) -> bool:
    """Whether a file has a name under which well-known tools describe a data set."""
    return path.endswith((".json", ".txt")) and _METADATA.fullmatch(os.path.basename(path)) is not None
