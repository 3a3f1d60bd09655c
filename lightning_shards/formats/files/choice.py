"""Which of the files below one root are records, and the class folder of each."""

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec

from ...storage.names import MEDIA_KINDS, format_suffix

_SHOWN = 5


class Wanted(NamedTuple):
    patterns: tuple[str, ...] | None
    by_folder: bool


class Chosen(msgspec.Struct, frozen=True):
    """It is cached, so it holds no object for each file."""

    root: str
    names: bytes
    """Below the root, with "/" between folders. Each ends with a zero byte."""
    folders: list[tuple[str, int]]
    """The first folders, or "" for none, each with the number of its files in a row."""
    taken: dict[str, int]
    """By suffix, as is the next."""
    left_out: dict[str, int]
    outside_folders: list[str]
    """Files that have no class, and are left out."""
    unused_folders: list[str]
    """First folders of which no file is taken."""


def patterns_of(match: Sequence[str]) -> tuple[str, ...]:
    """An extension stands for the names that end in it."""
    return tuple(
        one if glob.has_magic(one) or not re.fullmatch(r"(\.\w+)+|\w+", one) else f"*.{one.lstrip('.')}"
        for one in match
    )


def choose(
    root: str, names: list[str], wanted: Wanted, is_zip: bool = False, subfolders: Iterable[str] = ()
) -> tuple[Chosen, list[int]]:
    """With the numbers of the names that are taken. `subfolders` are the root's, which may be empty."""
    suffixes = list(map(format_suffix, names))
    numbers, outside = _wanted_among(names, suffixes, wanted.patterns), []
    # Names are as they would be in a folder of classes, since a holdout and a resume go by them.
    while (
        is_zip
        and len({names[n].partition("/")[0] for n in numbers}) == 1
        and any(names[n].count("/") > 1 for n in numbers)
    ):
        outer = names[numbers[0]].partition("/")[0] + "/"
        root, names = root + outer, [name.removeprefix(outer) if name.startswith(outer) else "" for name in names]
    subfolders = {*subfolders, *(name[:slash] for name in names if (slash := name.find("/")) > 0)}
    if wanted.by_folder and not any("/" in names[number] for number in numbers):
        root, own = re.fullmatch(r"(.*[/\\]|)([^/\\]*)[/\\]*", root.rstrip("/\\")).groups()  # type: ignore[union-attr]
        own = own[: -len(".zip")] if own.lower().endswith(".zip") and is_zip else own
        names, subfolders = [f"{own}/{name}" for name in names], set()
    elif wanted.by_folder:
        outside = [names[number] for number in numbers if "/" not in names[number]]
        numbers = [number for number in numbers if "/" in names[number]]
    taken = Counter(suffixes[number] for number in numbers)
    firsts = (name[: max(name.find("/"), 0)] for name in map(names.__getitem__, numbers))
    folders = [(folder, sum(1 for _ in same)) for folder, same in groupby(firsts)]
    unused = sorted(subfolders.difference(folder for folder, _ in folders))
    left_out = dict(Counter(suffixes) - taken)
    text = packed([names[number] for number in numbers])
    return Chosen(root, text, folders, dict(taken), left_out, outside[:_SHOWN], unused[:_SHOWN]), numbers


def _wanted_among(names: list[str], suffixes: list[str], patterns: Sequence[str] | None) -> list[int]:
    """With no pattern, media files go before all others. A zip is never a record."""
    if patterns is None:
        media = [number for number, suffix in enumerate(suffixes) if suffix in MEDIA_KINDS]
        return media or [number for number, suffix in enumerate(suffixes) if suffix != ".zip"]
    by_name = _matcher(one for one in patterns if "/" not in one)
    by_path = _matcher(f"*/{one}" for one in patterns if "/" in one)
    matching = (n for n, name in enumerate(names) if by_name(name.rpartition("/")[2]) or by_path(f"/{name}"))
    return [number for number in matching if suffixes[number] != ".zip"]


def _matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)", re.IGNORECASE).match


def packed(names: list[str]) -> bytes:
    return "\0".join([*names, ""]).encode(errors="surrogateescape")
