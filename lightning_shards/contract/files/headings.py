"""The columns that each file of a table has, and what gives all files one order and one type for each."""

import json
import re
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...storage.datafile import DataFile

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
TEXT = "text"


class Heading(NamedTuple):
    """What `scan` has seen of a file's records."""

    types: dict[str, str]
    """By column, in order: NumPy's name for a type of numbers, `TEXT`, or empty. A bare array's one column is ""."""
    row: list[int] | None
    """Only of a bare array: the shape of a record."""

    def __str__(self) -> str:
        if self.row is None:
            return f"the columns {list(self.types)!r:.300}"
        return f"rows of shape {tuple(self.row)}"


class Fit(NamedTuple):
    """What a format does to the records of one file."""

    order: Sequence[str]
    """These columns come first."""
    left_out: Sequence[str]
    types: dict[str, str]
    """Those to widen."""

    def names(self, own: Iterable[str]) -> list[str]:
        kept = dict.fromkeys(name for name in own if name not in self.left_out)
        return list(dict.fromkeys(name for name in self.order if name in kept) | kept)


def note_columns(
    file: DataFile, names: Iterable[str], types: Iterable[str] | None = None, row: Sequence[int] | None = None
) -> None:
    """Compressed, since a table may have thousands of columns, and as many files."""
    columns = dict.fromkeys(names, "") if types is None else dict(zip(names, types, strict=True))
    file.findings["columns"] = _packed(json.dumps([columns, row]))


def heading_of(noted: bytes) -> Heading:
    return Heading(*json.loads(zlib.decompress(noted)))


def by_heading(files: Iterable[DataFile]) -> list[tuple[Heading, list[DataFile]]]:
    """In the order in which the headings first come. Most sources have one."""
    groups: dict[bytes | None, list[DataFile]] = {}
    for file in files:
        groups.setdefault(file.findings.get("columns"), []).append(file)
    return [(heading_of(noted), group) for noted, group in groups.items() if noted]


def is_pandas_index(name: str) -> bool:
    return bool(_PANDAS_INDEX.fullmatch(name))


def fit_files(groups: list[tuple[Heading, list[DataFile]]], order: Sequence[str], are_chosen: bool) -> None:
    """Gives a `fit` to each file that needs one. Columns that `are_chosen` keep their order, and all stay."""
    ordered = dict.fromkeys([*order, *(name for heading, _ in groups for name in heading.types)])
    places = {name: place for place, name in enumerate(ordered)}
    widest = _widest_types([heading for heading, _ in groups]) if len(groups) > 1 else {}
    for heading, files in groups:
        own = list(heading.types)
        known = [] if are_chosen else sorted(own, key=places.__getitem__)
        fit = Fit(
            order=known if known != own else [],
            left_out=[] if are_chosen else list(filter(is_pandas_index, own)),
            types={name: widest[name] for name, kind in heading.types.items() if widest.get(name, kind) != kind},
        )
        needed = fit if any(fit) else None
        for file in files:
            file.fit = needed


def _widest_types(headings: list[Heading]) -> dict[str, str]:
    """Of the columns that hold numbers in all files that have them."""
    found: dict[str, set[str]] = {}
    for heading in headings:
        for name, kind in heading.types.items():
            found.setdefault(name, set()).add(kind)
    widest = {}
    for name, kinds in found.items():
        if len(kinds) > 1 and kinds.isdisjoint(("", TEXT)):
            wide = np.result_type(*kinds)
            # NumPy would join uint64 and a signed type as floats.
            if wide.kind != "f" or any(np.dtype(kind).kind == "f" for kind in kinds):
                widest[name] = wide.name
    return widest


@lru_cache(16)
def _packed(text: str) -> bytes:
    return zlib.compress(text.encode(), 1)
