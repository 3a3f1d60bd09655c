"""Any stream that every process can make again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DataError, OptionError
from ..base.generators import THIS_THREAD, borrowed_generators, restore_generators, save_generators, seed_generators
from ..base.torch_internals import without_worker_info
from ..contract import Index, Source

_BLOCK = 256


class FromIterable(Source):
    """Reads any stream that can be started again, such as a generator. A record is one item of `factory()`.

    Every worker of every rank runs the whole stream and keeps only its own items. So do not shard the stream yourself,
    and leave costly work to `transform`.

    Args:
        factory: A function without arguments that returns the stream. It must give the same items in the same order, at
            every call and in every process.
        length: The number of items. A wrong number is an error, but only at the end of the first pass. With None, the
            loader has no length, and the ranks check at each step whether the data has ended.
        buffer_records: How many items are shuffled together. It takes the place of `shuffle_buffer`.

    Example:
        >>> def squares():
        ...     yield from (number**2 for number in range(4))
        >>> list(ShardedDataModule(FromIterable(squares, length=4), shuffle=False).loader("train"))
        [tensor([0, 1, 4, 9])]
    """

    def __init__(
        self, factory: Callable[[], Iterable[Any]], length: int | None = None, *, buffer_records: int = 10_000
    ) -> None:
        if not callable(factory):
            raise OptionError(
                f"FromIterable takes a function that makes the stream anew, not a {type(factory).__name__}: "
                "FromIterable(make_items), without calling it."
            )
        if (length or 0) < 0 or buffer_records < 1:
            raise OptionError(f"FromIterable got {length=} and {buffer_records=}. Both count items.")
        self.factory, self.length, self.buffer_records = factory, length, buffer_records

    def index(self, cache_dir: Path) -> Index:
        if self.length is None:
            return Index([], buffer_records=self.buffer_records, open_ended=True)
        counts = np.diff(np.arange(0, self.length, _BLOCK), append=self.length)
        return Index(counts, joined=np.ones(len(counts), bool), buffer_records=self.buffer_records)

    def read(self, index: Index, start: int, stop: int) -> Iterator[Sequence[Any]]:
        blocks, seen = self._blocks(), 0
        if index.open_ended:
            yield from blocks
            return
        for block in range(stop):
            records = next(blocks, [])
            seen += len(records)
            if len(records) != index.counts[block] or (block == len(index.counts) - 1 and next(blocks, None)):
                gave = f"only {seen:,}" if len(records) < index.counts[block] else "more"
                raise DataError(f"{self!r} was given length={self.length:,}, but gave {gave}. Correct the length.")
            if block >= start:
                yield records

    def locate(self, index: Index, block: int, row: int) -> str:
        return f"{self!r}, item {block * _BLOCK + row}"

    def _blocks(self) -> Iterator[list[Any]]:
        isolation = _Isolation()
        with isolation.running():
            items = iter(self.factory())
        while True:
            with isolation.running():
                block = list(islice(items, _BLOCK))
            if not block:
                return
            yield block

    def __repr__(self) -> str:
        return f"FromIterable({getattr(self.factory, '__name__', type(self.factory).__name__)})"


class _Isolation:
    """Lets a stream behave as it would in a process of its own, so that all readers get the same items."""

    def __init__(self) -> None:
        self._generators: tuple[Any, ...] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        # A stream that shards itself by get_worker_info() would be sharded twice, and lose items.
        with without_worker_info():
            if getattr(THIS_THREAD, "is_worker", False):
                yield
                return
            # A stream that seeds the global generators must not see the hooks reseed them between two items.
            with borrowed_generators():
                if self._generators is None:
                    seed_generators(0)
                else:
                    restore_generators(self._generators)
                yield
                self._generators = save_generators()
