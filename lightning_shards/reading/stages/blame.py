"""Names the cause of an error in a hook that takes many records: one record if it can, and else the chunk."""

from collections.abc import Callable
from itertools import groupby

import numpy as np

from ...contract import Chunk
from ...plan import Ints

_WITNESSES = 8
_FILES_SHOWN, _RECORDS_SHOWN = 5, 3


def record_at_fault(chunk: Chunk, call: Callable[[Chunk], object], error: Exception) -> int | None:
    """Calls the hook again on fewer and fewer records. None unless one record is seen to cause the error."""
    if isinstance(error, MemoryError):
        return None

    def outcome(some: Ints) -> type[Exception] | None:
        try:
            call(chunk.take(some))
        except Exception as again:
            return type(again)
        return None

    everyone = suspects = np.arange(len(chunk))
    while len(suspects) > 1:
        failing = next((half for half in np.array_split(suspects, 2) if outcome(half) is type(error)), None)
        if failing is None:
            break
        suspects = failing
    if len(suspects) == 1:
        # A mistake in the hook fails on any record, so another record must pass for this one to be at fault.
        others = np.delete(everyone, suspects)
        witnesses = others[:: -(-len(others) // _WITNESSES) or 1]
        passes = not len(others) or any(outcome(witness) is None for witness in witnesses[:, None])
        return int(suspects[0]) if passes else None
    # A record that differs from the rest, say in length, fails only beside another: in a pair, or with a pair.
    cured_without = [row for row in suspects.tolist()[:3] if outcome(np.delete(everyone, row)) is None]
    return cured_without[0] if len(cured_without) == 1 and len(suspects) <= 3 else None


def describe_records(chunk: Chunk) -> str:
    """The chunk's files, and its rows in each."""
    source = chunk.source
    assert source is not None
    ids = np.unique(chunk.ids)
    files = map(source.file_of, source.blocks_of(ids - source.first_id).tolist())
    by_file = [(name, [i for _, i in some]) for name, some in groupby(zip(files, ids.tolist(), strict=True), _first)]
    lines = []
    for name, some in by_file[:_FILES_SHOWN]:
        shown = some if len(some) <= _RECORDS_SHOWN else [some[0], some[-1]]
        first, *later = map(source.locate, shown)
        places = [first, *(place.removeprefix(f"{name}, ") for place in later)]
        lines.append(", ".join(places) if shown is some else f"{places[0]} to {places[1]} ({len(some):,} of them)")
    if len(by_file) > _FILES_SHOWN:
        lines.append(f"and others in {len(by_file) - _FILES_SHOWN:,} more files")
    return f"these {len(chunk):,} records: {'; '.join(lines)}"


def _first(pair: tuple[str, int]) -> str:
    return pair[0]
