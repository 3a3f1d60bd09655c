"""The contract between a source and the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...arguments import KeepsArguments
from ...plan.hashing import Ints

# A block's raw records: a list, a NumPy array, a dict of columns or a pyarrow table.
RawBlock = Any

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Index:
    """What a source holds: records, in blocks that are read whole. Records are numbered through the blocks.

    It must be the same in every process, and it is pickled into workers.
    """

    counts: Sequence[int] | Ints
    """The number of records in each block. None may be 0."""
    sizes: Sequence[int] | Ints | None = None
    """The bytes that each block takes in memory once read. Without them, `buffer_records` bounds memory."""
    joined: Sequence[bool] | NDArray[np.bool_] | None = None
    """True for a block that is cheap to read only just after the one before it."""
    fingerprint: Mapping[str, int | str] = field(default_factory=dict)
    """Facts that change with the data but not with its location. A resume compares them, by name."""
    buffer_records: int = 10_000
    """For a source without `sizes`: how many records one reader mixes at a time."""
    random_access: bool = False
    """True if a record's number is all that `decode` needs. Then `read` is never called."""
    concurrency: int = 1
    """Above 1, that many `read` calls run at once in threads, and a window is read ahead."""
    details: Any = None
    """Whatever `read` and `locate` need."""
    advice: str | None = None
    """Why blocks are `joined`, and the cure. `plan` shows it where they make reading costly."""
    open_ended: bool = False
    """True if the length is unknown. Then `counts` is empty, and `read` starts at 0 and yields until the data ends."""
    releases_gil: bool = False
    """True if `read` spends its time in native code, and can run in several threads at once."""


class Decoding(NamedTuple):
    """What `decoder` says of a `decode` method."""

    bulk: Callable[[Any, Sequence[Any]], Any] | None = None
    random: bool = True


# By function and not by class, so that nothing said of a `decode` holds for a subclass's override of it.
_DECODINGS: dict[Any, Decoding] = {}


def decoder(
    *, bulk: Callable[[Any, Sequence[Any]], Any] | None = None, random: bool = True
) -> Callable[[_Function], _Function]:
    """Decorates a source's `decode`, to make it faster. A subclass that overrides `decode` starts afresh.

    Args:
        bulk: Called as `bulk(source, raws)` in place of `decode` for each record. It returns the records as a list,
            an array, a dict of columns or a pyarrow table. After an error it is called for each record alone.
        random: False promises that decoding draws no random numbers, so the generators are not seeded for it.

    Example:
        class Numbers(TextLines):
            @decoder(bulk=lambda source, raws: np.array(raws, np.float32), random=False)
            def decode(self, raw):
                return np.float32(raw)
    """

    def note(decode: _Function) -> _Function:
        _DECODINGS[decode] = Decoding(bulk, random)
        return decode

    return note


def decoding_of(source: "Source") -> Decoding:
    return _DECODINGS.get(getattr(source.decode, "__func__", None), Decoding())


class Source(KeepsArguments, ABC):
    """Where records come from. For a file format, subclass `FileSource`, which is less work.

    The constructor should only keep its arguments: a source is built on every rank, and pickled.
    """

    @abstractmethod
    def index(self, cache_dir: Path) -> Index:
        """Counts the records. One process per node calls this first, then all do: cache what is slow."""

    def read(self, index: Index, start: int, stop: int) -> Iterator[RawBlock]:
        """Yields each block from `start` up to `stop`: a list of raw records, an array, a dict of columns or a table.

        The caller may stop early. Leave costly work per record to `decode`: some of these records are other readers'.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read(), or set Index.random_access.")

    @decoder(bulk=lambda source, raws: raws, random=False)
    def decode(self, raw: Any) -> Any:
        """Turns a raw record into a record, on the one reader that owns it. Raises if it is bad."""
        return raw

    def locate(self, index: Index, block: int, row: int) -> str:
        """Names a record for an error message, such as "data.jsonl, line 7"."""
        return f"{type(self).__name__}, record {int(np.sum(index.counts[:block])) + row}"
