"""Which of the files below one root are records, and the class folder of each."""

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec

from ...finding import read_name, several_splits, summed_up
from ...finding.left_out import NO_RECORDS
from ...storage.names import MEDIA_KINDS, format_suffix, is_metadata
from ...storage.stored import LeftOut
from .accounting import account_for

_ARCHIVES = {".tar", ".7z", ".rar"}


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
    other_suffixes: dict[str, int]
    """How many files of each are not taken."""
    left_out: list[LeftOut]
    fault: str
    """The text of an error, if the taken files may not be the folder's data."""
    splits: dict[str, str]
    """What `several_splits` gives for the names."""
    links: bytes = b""
    """Packed like the names: each file or folder that is reached through a link, and then its real path."""
    newest: int = 0
    """When a folder last changed, by the clock of its disk."""


def patterns_of(match: Sequence[str]) -> tuple[str, ...]:
    """An extension stands for the names that end in it."""
    return tuple(
        one if glob.has_magic(one) or not re.fullmatch(r"(\.\w+)+|\w+", one) else f"*.{one.lstrip('.')}"
        for one in match
    )


def choose(
    root: str,
    names: list[str],
    wanted: Wanted,
    is_zip: bool = False,
    subfolders: Iterable[str] = (),
    are_named: bool = False,
) -> tuple[Chosen, list[int]]:
    """With the numbers of the names that are taken. `subfolders` are the root's, which may be empty."""
    suffixes = list(map(format_suffix, names))
    takes_archives, patterns = wanted.patterns is not None, wanted.patterns or (("*",) if are_named else None)
    numbers, outside = _wanted_among(names, suffixes, patterns), []
    # Names are as they would be in a folder of classes, since a holdout and a resume go by them.
    while (
        is_zip
        and len({names[n].partition("/")[0] for n in numbers}) == 1
        and any(names[n].count("/") > 1 for n in numbers)
    ):
        outer = names[numbers[0]].partition("/")[0] + "/"
        root, names = root + outer, [name.removeprefix(outer) if name.startswith(outer) else "" for name in names]
    subfolders = {*subfolders, *(name[:slash] for name in names if (slash := name.find("/")) > 0)}
    unwanted = sorted(set(range(len(names))).difference(numbers)) if len(numbers) < len(names) else []
    if wanted.by_folder and not any("/" in names[number] for number in numbers):
        root, own = re.fullmatch(r"(.*[/\\]|)([^/\\]*)[/\\]*", root.rstrip("/\\")).groups()  # type: ignore[union-attr]
        own = own[: -len(".zip")] if own.lower().endswith(".zip") and is_zip else own
        names, subfolders = [name and f"{own}/{name}" for name in names], set()
    elif wanted.by_folder:
        outside = [names[number] for number in numbers if "/" not in names[number]]
        numbers = [number for number in numbers if "/" in names[number]]
    taken, others = [names[number] for number in numbers], [names[number] for number in unwanted if names[number]]
    folders = [
        (folder, sum(1 for _ in same)) for folder, same in groupby(name[: max(name.find("/"), 0)] for name in taken)
    ]
    left_out, fault = account_for(root, taken, others, outside, is_matched=wanted.patterns is not None)
    if wanted.by_folder:
        left_out += summed_up(NO_RECORDS, (f"{root}{name}/" for name in subfolders.difference(dict(folders))))
        fault = fault or _split_among_classes(root, taken, dict(folders).keys())
    if taken and not takes_archives and _ARCHIVES.issuperset(suffixes[number] for number in numbers):
        fault = (
            f"{root}{taken[0]} is an archive, and would be one record. Unpack it and give the folder, or give a zip, "
            'which is read in place. For WebDataset shards use Tar(...). If each archive is a record, pass match="*".'
        )
    other_suffixes = dict(Counter(suffixes[number] for number in unwanted))
    splits = several_splits(taken, are_records=True)
    return Chosen(root, packed(taken), folders, other_suffixes, left_out, fault, splits), numbers


def _split_among_classes(root: str, taken: list[str], classes: Collection[str]) -> str:
    """Such as the "test" of "cat/", "dog/" and "test/cat/"."""
    starts = tuple(f"{name}/" for name in classes if read_name(name).split)
    for name in taken if starts else ():
        if name.startswith(starts) and name.count("/") > 1 and name.split("/")[1] in classes:
            return f"{root}{name} is in a split's folder, which would be a class. Move it, or list the class folders."
    return ""


def _wanted_among(names: list[str], suffixes: list[str], patterns: Sequence[str] | None) -> list[int]:
    """With no pattern, media files go before all others. A zip is never a record."""
    if patterns is None:
        media = [number for number, suffix in enumerate(suffixes) if suffix in MEDIA_KINDS]
        return media or [
            number for number, suffix in enumerate(suffixes) if suffix != ".zip" and not is_metadata(names[number])
        ]
    by_name = _matcher(one for one in patterns if "/" not in one)
    by_path = _matcher(f"*/{one}" for one in patterns if "/" in one)
    matching = (n for n, name in enumerate(names) if by_name(name.rpartition("/")[2]) or by_path(f"/{name}"))
    return [number for number in matching if suffixes[number] != ".zip"]


def _matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)", re.IGNORECASE).match


def unpacked(text: bytes) -> list[str]:
    return text.decode(errors="surrogateescape").split("\0")[:-1]


def packed(names: list[str]) -> bytes:
    return "\0".join([*names, ""]).encode(errors="surrogateescape")
