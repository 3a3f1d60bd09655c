"""From a record's id to where it is stored."""

import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from ..base.errors import OptionError
from ..contract import IndexedSource
from ..sources.mix import mixture_of


class Location(str):
    """What `ShardedDataModule.locate` returns for a record: a string such as "/data/a.jsonl, line 7", with attributes.

    For `Aligned`, the string names every part, and the attributes describe the first part that has files.
    """

    file: str | None
    """The file's path or URL. None for data that is not in files."""
    line: int | None
    """In a text file, the line on which the record starts, from 1. Otherwise None."""
    row: int | None
    """In Parquet, Arrow, NumPy and token files, the record's row, from 0. Otherwise None."""
    part: str | None
    """In a `Mix`, the name of the record's part. Otherwise None."""

    def __new__(cls, text: str, file: str | None = None, place: str = "", part: str | None = None) -> Self:
        self = super().__new__(cls, text)
        kind, number = match.groups() if (match := re.match("(line|row) ([0-9]+)", place)) else (None, "")
        self.file, self.part = file, part
        self.line, self.row = (int(number) if kind == name else None for name in ("line", "row"))
        return self


def locations_in(data: IndexedSource, ids: Iterable[Any]) -> list[Location]:
    if not isinstance(ids, Iterable):
        raise OptionError(f"locate takes a list of ids, such as batch_info(batch_idx).ids, not {ids!r}.")
    mix = mixture_of(data)
    named: Mapping[Any, IndexedSource] = mix.named if mix else {None: data}
    # A holdout's ids are those of the whole source.
    parts = [(name, part.whole) for name, part in named.items()]
    ends = np.array([part.first_id + part.records for _, part in parts])
    found = []
    for record_id in map(operator.index, ids):
        if record_id < 0 or (record_id >= ends[-1] and not data.index.open_ended):
            raise OptionError(f"{data.label} has no record {record_id}. Its ids go from 0 to {ends[-1] - 1}.")
        name, part = parts[min(int(ends.searchsorted(record_id, "right")), len(parts) - 1)]
        found.append(Location(part.locate(record_id), *part.place(record_id - part.first_id), name))
    return found
