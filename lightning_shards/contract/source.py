"""The contract between a source and the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..base.errors import OptionError
from ..plan import Ints
from .arguments import KeepsArguments

# A block's raw records: a list, a NumPy array, a dict of columns or a pyarrow table.
RawBlock = Any

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Index:
    """What `Source.index` returns: how many records a source has, in blocks that are each read whole.

    Record ids count through the blocks in order. The index must be the same in every process, and must pickle.

    Args:
        counts: The number of records in each block. No block may be empty.
        sizes: The bytes that each block takes in memory once read, which is what `shuffle_buffer` counts.
        joined: For each block, True if it is cheap to read only directly after the block before it.
        fingerprint: Named values that change when the data changes, but not when it is moved. A resume compares them.
        buffer_records: For a source without `sizes`: how many records are shuffled together.
        random_access: True if `decode` can fetch a record from its id alone. `decode` then gets ids, `read` is never
            called, and all records are shuffled together.
        concurrency: For slow storage. Above 1, that many `read` calls run at once in threads, ahead of training.
        details: Anything that your `read` and `locate` need.
        advice: A sentence on why blocks are `joined`, and how to avoid it. `plan` shows it if reading is costly.
        open_ended: True if the length is unknown. `counts` is then empty, and `read` starts at block 0 and yields until
            the data ends.
        releases_gil: True if `read` spends its time in native code, and is safe to call from several threads at once.

    Example:
        >>> class Squares(Source):
        ...     def index(self, cache_dir):
        ...         return Index(counts=[4], random_access=True)
        ...     def decode(self, raw):
        ...         return raw**2
        >>> list(ShardedDataModule(Squares(), shuffle=False).loader("train"))
        [tensor([0, 1, 4, 9])]
    """

    counts: Sequence[int] | Ints
    sizes: Sequence[int] | Ints | None = None
    joined: Sequence[bool] | NDArray[np.bool_] | None = None
    fingerprint: Mapping[str, int | str] = field(default_factory=dict)
    buffer_records: int = 10_000
    random_access: bool = False
    concurrency: int = 1
    details: Any = None
    advice: str | None = None
    open_ended: bool = False
    releases_gil: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.fingerprint, Mapping):
            raise OptionError(
                f"Index's fingerprint is a dict of named values, and not a {type(self.fingerprint).__name__}, so that "
                'a resume can say which has changed. Write fingerprint={"version": ..., "rows": ...}.'
            )


class Decoding(NamedTuple):
    """What `decoder` says of a `decode` method."""

    bulk: Callable[[Any, Sequence[Any]], Any] | None = None
    random: bool | Callable[[Any], bool] = True


# By function and not by class, so that nothing said of a `decode` holds for a subclass's override of it.
_DECODINGS: dict[Any, Decoding] = {}


def decoder(
    *, bulk: Callable[[Any, Sequence[Any]], Any] | None = None, random: bool | Callable[[Any], bool] = True
) -> Callable[[_Function], _Function]:
    r"""Decorates the `decode` method of your own source, to make decoding faster.

    It applies only to the method that it decorates. A subclass that overrides `decode` must use it again.

    Args:
        bulk: A function that decodes many raw records at once. It is called as `bulk(source, raws)` in place of
            `decode`, and must give the same records, as a list, an array, a dict of columns or a pyarrow table. After
            an error, it is called on each record alone, to find the bad one.
        random: False promises that decoding draws no random numbers, which saves seeding the generators at each step.
            It may also be a function that says so, given the source.

    Example:
        >>> class Numbers(TextLines):
        ...     @decoder(bulk=lambda source, raws: np.array(raws, np.float32), random=False)
        ...     def decode(self, raw):
        ...         return np.float32(raw)
        >>> _ = Path("numbers.txt").write_text("1.5\n2.5\n")
        >>> list(ShardedDataModule(Numbers("numbers.txt"), shuffle=False).loader("train"))
        [tensor([1.5000, 2.5000])]
    """

    def note(decode: _Function) -> _Function:
        _DECODINGS[decode] = Decoding(bulk, random)
        return decode

    return note


def decoding_of(source: "Source") -> Decoding:
    return _DECODINGS.get(getattr(source.decode, "__func__", None), Decoding())


def decodes_randomly(source: "Source") -> bool:
    random = decoding_of(source).random
    return random(source) if callable(random) else random


class Source(KeepsArguments, ABC):
    """The base class of all sources. Subclass it for data that is not in files, and `FileSource` for a file format.

    Define `index`, which counts the records in blocks, and `read`, which reads any of those blocks. Sharding, shuffling
    and resume then work. The constructor should only store its arguments, because a source is built on every rank and
    pickled for the workers. Test yours with `lightning_shards.testing.check`.

    Example:
        >>> class Pages(Source):
        ...     def index(self, cache_dir):
        ...         return Index(counts=[2, 2])
        ...     def read(self, index, start, stop):
        ...         for page in range(start, stop):
        ...             yield [f"page {page}, top", f"page {page}, bottom"]
        >>> list(ShardedDataModule(Pages(), shuffle=False).loader("train"))
        [['page 0, top', 'page 0, bottom', 'page 1, top', 'page 1, bottom']]
    """

    @abstractmethod
    def index(self, cache_dir: Path) -> Index:
        """Counts the records, and returns an `Index` of their blocks.

        One process on each machine calls it first, and then every rank does. So cache whatever is slow.

        Args:
            cache_dir: The folder in which to cache.
        """

    def read(self, index: Index, start: int, stop: int) -> Iterator[RawBlock]:
        """Yields the raw records of each block, as a list, an array, a dict of columns or a pyarrow table.

        A block must give the same records whatever was read before it. The caller may stop early. Leave costly work on
        single records to `decode`, since some of these records belong to other workers.

        Args:
            index: What `index` returned.
            start: The number of the first block to yield.
            stop: The number of the block to stop before.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read(), or set Index.random_access.")

    @decoder(bulk=lambda source, raws: raws, random=False)
    def decode(self, raw: Any) -> Any:
        """Turns a raw record into the record that the hooks get. By default, nothing changes.

        It runs only in the worker that uses the record. If it raises, the record is bad, and `on_error` applies.

        Args:
            raw: One item or row of a block. With `Index.random_access`, the record's id.
        """
        return raw

    def locate(self, index: Index, block: int, row: int) -> str:
        """Says where a record is stored, such as "data.jsonl, line 7", for errors and `ShardedDataModule.locate`.

        Args:
            index: What `index` returned.
            block: The number of the record's block.
            row: The record's position in that block, from 0.
        """
        return f"{type(self).__name__}, record {int(np.sum(index.counts[:block])) + row}"

    def _made_of(self) -> Iterable["Data"]:
        """The data that it was given to combine or to wrap."""
        return ()

    def _to_open(self, cache_dir: Path) -> "Source":
        """The source that it stands for."""
        return self


# LightningCLI reads anything as an os.PathLike and prints anything as a Path, even a list. So Path comes last.
Paths = str | Sequence[str | Path] | Path
Data = Source | Paths


def given_leaves(data: Data | None) -> list[Data]:
    """The paths and sources in some data that are not made of others. It touches no file."""
    parts = data._made_of() if isinstance(data, Source) else ()
    return [leaf for part in parts for leaf in given_leaves(part)] or ([] if data is None else [data])


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("lightning_shards.")
