"""Holds shards that are named "-00002-of-00004" to what their names say."""

import re
from collections import defaultdict
from fnmatch import fnmatch
from typing import NamedTuple

from ..base.errors import DataError
from ..storage.names import without_compression
from ..storage.remote.urls import split_query

_NUMBERED = re.compile(r"(?<![0-9])([0-9]+)[-_]of[-_]([0-9]+)(?=[^/\\]*$)")
_HASH = re.compile(r"[-_.][0-9a-f]{8,}")
_BY_HAND = "To read just the files that are there, give a list of them."


class _Shard(NamedTuple):
    number: int
    total: int
    name: str


def refuse_broken_series(names: list[str], written: str) -> None:
    """`written` is the folder or glob that gave the names."""
    text = "\0".join(names)
    if "-of-" not in text and "_of_" not in text:
        return
    series: dict[tuple[str, str], dict[str, _Shard]] = defaultdict(dict)
    for name in (split_query(name)[0] for name in names):
        if match := _NUMBERED.search(plain := without_compression(name)):
            kind = plain[: match.start()], _HASH.sub("", plain[match.end() :])
            series[kind][plain] = _Shard(int(match[1]), int(match[2]), name)
    for shards in series.values():
        _refuse_two_writes(list(shards.values()), written)
        _refuse_gap(list(shards.values()), written)


def _refuse_two_writes(shards: list[_Shard], written: str) -> None:
    by_number: dict[int, _Shard] = {}
    for shard in shards:
        other = shards[0] if shard.total != shards[0].total else by_number.setdefault(shard.number, shard)
        if other != shard:
            raise DataError(
                f"{written} holds {other.name} and {shard.name}, which are shards of two writes of one data set, so "
                f"records would be seen twice. Delete the older ones, or choose with a glob. {_BY_HAND}"
            )


def _refuse_gap(shards: list[_Shard], written: str) -> None:
    numbers, (_, total, example) = {shard.number for shard in shards}, shards[0]
    if len(numbers) >= total:
        return
    first = int(total in numbers and 0 not in numbers)
    lacking = next(number for number in range(first, first + total) if number not in numbers)
    name = _NUMBERED.sub(lambda match: str(lacking).zfill(len(match[1])) + match[0][len(match[1]) :], example, 1)
    # A glob such as "train-0000[0-3]-*" chooses some shards on purpose.
    pattern = "*" + re.split(r"[/\\]", split_query(written)[0])[-1]
    if fnmatch(name, pattern) or not fnmatch(example, pattern):
        raise DataError(
            f"{written} has {len(numbers):,} of {total:,} shards: beside {example}, it lacks {name}. Copy or download "
            f"the rest. {_BY_HAND}"
        )
