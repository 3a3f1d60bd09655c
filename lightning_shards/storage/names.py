"""What a file's name tells, wherever the file lies: its format, its place in the order, and whether it is data."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache

from .compression.codecs import SUFFIXES as COMPRESSION_SUFFIXES
from .remote.urls import split_query

_NOT_DATA = re.compile(
    r"[._].*|.*\.crc|(readme|license|licence|notice|changelog)(\.(md|txt|rst))?|thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)
_NUMBER = re.compile("[0-9]+")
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


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts "part-2" before "part-10"."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def in_natural_order(paths: list[str]) -> list[str]:
    """Sorts local paths as `natural_key` does. Its keys are strings, which compare several times faster than lists."""
    if len(paths) < 2:
        return paths
    paths = sorted(paths)
    start = os.path.commonprefix([paths[0], paths[-1]]).rfind(os.sep) + 1  # noqa: RUF071 - cut at a slash
    return sorted(paths, key=lambda path: _NUMBER.sub(_sortable, path[start:]))


def _sortable(number: re.Match[str]) -> str:
    """A zero byte, which no path has, ends the text before the number. Then longer numbers come later."""
    digits = number[0].lstrip("0")
    return f"\0{chr(len(digits))}{digits}"


def is_clutter(name: str) -> bool:
    """Whether a file or folder is of the kind that tools leave among data."""
    return _NOT_DATA.fullmatch(name) is not None


def glob_takes(pattern: Sequence[str], match: Sequence[str]) -> bool:
    """Whether a glob's match is data. Both are split at their slashes.

    A pattern that ends in a wildcard asks for everything, as a folder does, and so passes over the clutter that
    it does not name. One that spells out an extension asks for those files, whatever their names.
    """
    if not pattern[-1].endswith("*"):
        return True
    stems = [stem for part in pattern if is_clutter(stem := re.split(r"[*?\[]", part)[0])]
    return all(name.startswith(tuple(stems)) or not is_clutter(name) for name in match)


def no_data_in(written: str, suffixes: Sequence[str]) -> str:
    wanted = f" with one of the extensions {', '.join(suffixes)}" if suffixes else ""
    return f"{written} holds no data file{wanted}. For other extensions, use a glob: '{written.rstrip('/')}/*'."
