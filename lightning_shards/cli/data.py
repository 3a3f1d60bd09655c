"""From the arguments to a source, and from its blocks to records."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import OptionError, cause_of
from ..cache import cache_path
from ..catalog.detect import as_source
from ..catalog.registry import FORMATS, options_of
from ..contract import Chunk, IndexedSource, Source
from ..contract.rows import Rows
from ..reading.stages.decode import Decode, to_records
from ..reading.stages.runner import Skips, run_stages
from ..storage.names import format_suffix
from .arguments import RECORDS, SOURCE_OPTIONS, flag_of


class Bad(NamedTuple):
    """Stands in for a record that cannot be decoded."""

    cause: str


def cache_of(args: Namespace) -> Path:
    return cache_path(args.cache_dir)


def source_of(args: Namespace) -> Source:
    options = {name: getattr(args, name) for name in SOURCE_OPTIONS if getattr(args, name) is not None}
    chosen = args.format or RECORDS.get(args.records) or ("tokens" if args.length else None)
    if chosen == "tokens" and not args.length:
        raise OptionError("--format tokens needs --length, the number of tokens in a record.")
    if chosen is None:
        if args.storage_options is not None:
            raise OptionError(f"--storage-options needs --format, which is one of {', '.join(FORMATS)}.")
        # A bare .npz file is refused, with the advice to choose its columns.
        is_npz = args.columns and all(format_suffix(path) == ".npz" for path in args.data)
        kind = FORMATS["arrays"] if is_npz else type(as_source(args.data, cache_of(args)))
        chosen = next(name for name, source in FORMATS.items() if source is kind)
    for name in options:
        if chosen not in (takers := [its for its, kind in FORMATS.items() if name in options_of(kind)]):
            raise OptionError(
                f"{flag_of(name)} is for {', '.join(takers)}, and the format is {chosen}. "
                "Leave it out, or choose with --format."
            )
    return FORMATS[chosen](args.data, **options)


def files_of(indexed: IndexedSource) -> Iterator[tuple[str, int, int]]:
    """Each file that has records: its name, its first block, and the block after its last."""
    start = 0
    for name, blocks in groupby(range(len(indexed.counts)), indexed.file_of):
        stop = start + sum(1 for _ in blocks)
        yield name, start, stop
        start = stop


def decode(indexed: IndexedSource, first: int, raws: Rows) -> list[Any]:
    """By the stage that training runs, with `Bad` for each record that fails. `first` is the number of the first."""
    rows, listed = np.arange(len(raws)), _Listed()
    good = iter(run_stages([Decode(to_records)], Chunk(raws, first + rows, rows, None, indexed), listed).rows.records())
    return [listed.found.get(row) or next(good) for row in range(len(raws))]


def location_of(indexed: IndexedSource, number: int) -> str:
    """As it is, where `locate` would make it printable."""
    return indexed.source.locate(indexed.index, *indexed.block_and_row(number))


class _Listed(Skips):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Bad] = {}

    def bad(self, chunk: Chunk, row: int, error: Exception) -> None:
        if isinstance(error, MemoryError):
            raise error
        self.found[int(chunk.plan_index[row])] = Bad(cause_of(error))
