"""Any stream that every process can make again."""

import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DataError, OptionError
from ..base.generators import THIS_THREAD, borrowed_generators, restore_generators, save_generators, seed_generators
from ..base.torch_internals import without_worker_info
from ..contract import Index, IndexedSource, Source
from .glimpses import ITEMS, Fields, Glimpse, GlimpsedLayout, differs, fields_of, glimpse_of, glimpsed
from .sortedness import SortWatch

TO_SHUFFLE_A_STREAM = (
    "A stream is shuffled only within buffer_records items. Raise that to its length, or use a source that can shuffle "
    "it all: Shared(factory), FromDataset(dataset), or files."
)
_BLOCK = 256


@dataclass(frozen=True)
class _StreamLayout(GlimpsedLayout):
    is_shuffled: bool = False

    def for_shuffle(self, data: IndexedSource, buffer: int) -> IndexedSource:
        return IndexedSource(data.source, data.cache_dir, replace(data.index, details=replace(self, is_shuffled=True)))


class FromIterable(Source):
    """Reads any stream that can be started again, such as a generator. A record is one item of `factory()`.

    Every worker of every rank runs the whole stream and keeps only its own items. So do not shard the stream yourself,
    and leave costly work to `transform`. A stream may use the global generators, or seed them: all readers then get the
    same items, but thread workers are refused. Inside the stream, `get_worker_info()` returns None.

    Args:
        factory: A function without arguments that returns the stream. It must give the same items in the same order, at
            every call and in every process. Only its first items are compared, as in `FromDataset`, and a difference is
            an error.
        length: The number of items. A wrong number is an error, but only at the end of the first pass. With None, the
            loader has no length, and the ranks check at each step whether the data has ended.
        buffer_records: How many items are shuffled together. It takes the place of `shuffle_buffer`. A longer stream
            that turns out to be sorted by a label gives a warning.

    Example:
        >>> def squares():
        ...     yield from (number**2 for number in range(4))
        >>> list(ShardedDataModule(FromIterable(squares, length=4), shuffle=False).loader("train"))
        [tensor([0, 1, 4, 9])]
    """

    _needs_global_generators = False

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
        layout = _StreamLayout(glimpsed(self, self._look).seen)
        shared: dict[str, Any] = {"buffer_records": self.buffer_records, "details": layout}
        if self.length is None:
            return Index([], open_ended=True, **shared)
        counts = np.diff(np.arange(0, self.length, _BLOCK), append=self.length)
        return Index(counts, joined=np.ones(len(counts), bool), **shared)

    def read(self, index: Index, start: int, stop: int) -> Iterator[Sequence[Any]]:
        blocks, seen = self._blocks(), 0
        if isinstance(index.details, _StreamLayout) and index.details.is_shuffled:
            blocks = self._watched(blocks)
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

    def _look(self) -> dict[str, Glimpse]:
        """Readers give a stream the same global generators, so it may depend on those, and on nothing else."""
        (first, left), (again, other_left) = self._start(0), self._start(1 << 32 | 2)
        is_seeded_within = any(a == b for a, b in zip(left, other_left, strict=True))
        is_drawn = _are_others(first, again)
        self._needs_global_generators = is_drawn or is_seeded_within
        if is_drawn and _are_others(first, again := self._start(0)[0]):
            raise DataError(
                f"{self!r} gave other items, or another order, when it was started again. Every reader starts it and "
                "keeps only its own share, so records would be lost and repeated. Make the stream anew at each call, "
                "give its shuffle a fixed seed, and leave augmentation to `transform`."
            )
        return {"the first items": glimpse_of(first, again)}

    def _start(self, seed: int) -> tuple[list[Fields], list[float]]:
        """The first items, and a draw from each global generator after them."""
        seen = []
        with _Isolation(seed).running():
            # An error is the reader's to report, at its place.
            with suppress(Exception):
                for item in islice(self.factory(), ITEMS):
                    seen.append(fields_of(item))
            return seen, _next_draws()

    def _blocks(self) -> Iterator[list[Any]]:
        if self._needs_global_generators and getattr(THIS_THREAD, "is_worker", False):
            raise OptionError(
                f"{self!r} depends on the global random generators, which threads share, so workers would get other "
                'items. Use worker_type="process", or a generator of its own, such as random.Random(0).'
            )
        isolation = _Isolation()
        with isolation.running():
            items = iter(self.factory())
        while True:
            with isolation.running():
                block = list(islice(items, _BLOCK))
            if not block:
                return
            yield block

    def _watched(self, blocks: Iterator[list[Any]]) -> Iterator[list[Any]]:
        watch = SortWatch(self.buffer_records)
        for block in blocks:
            if field := watch.sorted_by(block):
                warnings.warn(
                    f"The items of {self!r} are sorted by {field}, and there are more than buffer_records="
                    f"{self.buffer_records:,}, so a batch has few of the values. {TO_SHUFFLE_A_STREAM}",
                    stacklevel=1,
                )
            yield block

    def __repr__(self) -> str:
        return f"FromIterable({getattr(self.factory, '__name__', type(self.factory).__name__)})"


def _are_others(one: list[Fields], other: list[Fields]) -> bool:
    return len(one) != len(other) or differs(glimpse_of(one), glimpse_of(other))


def _next_draws() -> list[float]:
    torch = sys.modules.get("torch")
    return [random.random(), np.random.random(), *([torch.randint(1 << 62, (), device="cpu").item()] if torch else [])]


class _Isolation:
    """Lets a stream behave as it would in a process of its own, so that all readers get the same items."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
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
                    seed_generators(self._seed)
                else:
                    restore_generators(self._generators)
                yield
                self._generators = save_generators()
