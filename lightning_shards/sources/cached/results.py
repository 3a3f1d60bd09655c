"""The results of one function on one source, as entries of the cache.

Each entry has a fixed stretch of ids, so any process can make any entry, and one that is missing or damaged is made
again when it is read. Their names hold a digest of the data, the function's traits and a sample of its results.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import DataError, OptionError
from ...base.generators import borrowed_generators, seed_generators
from ...cache import RESULTS, EntryKey, ItemReader, ItemWriter, Store
from ...contract import IndexedSource, Rows, concat
from ...plan import find, key_of, sample_of_records
from .computing import Computing
from .filling import fill
from .groups import as_item, rows_of_item
from .traits import traits_of

_SAMPLED = 64
# Many entries share the work evenly, and lose little in a kill. Large data gets more, of about so many bytes of it.
_ENTRIES, _FEWEST_RECORDS, _MOST_BYTES, _SIZE_IF_UNKNOWN = 256, 32, 16 << 20, 4096
# Results that are so many times the size of their records would overfill the shuffle buffer.
_MOST_GROWTH = 8


class Sampled(NamedTuple):
    """Of the function, on the sample."""

    digests: list[str]
    size: float
    """In bytes, of an average result."""
    seconds: float
    """For an average record."""


class Results:
    def __init__(self, data: IndexedSource, function: Callable[[Any], Any], version: object, label: str) -> None:
        self.data, self.label, self._function, self._version = data, label, function, version
        self.store, self._can_save, self._is_filled = Store(data.cache_dir, RESULTS), True, False
        self._size = _SIZE_IF_UNKNOWN if data.sizes is None else max(int(data.sizes.sum()) / max(data.records, 1), 1)
        self.per_entry = max(int(min(max(data.records / _ENTRIES, _FEWEST_RECORDS), _MOST_BYTES / self._size)), 1)
        self.entries = -(-data.records // self.per_entry)

    # What they are.

    @cached_property
    def stamp(self) -> str:
        facts = self._identity(), self._version, traits_of(self._function), self.per_entry, self.sample.digests
        return hashlib.blake2b(ascii(facts).encode(), digest_size=16).hexdigest()

    @cached_property
    def sample(self) -> Sampled:
        return self.try_out()

    @cached_property
    def go_by_id(self) -> bool:
        """Whether each is fetched when its step comes, and not with its block."""
        return self.data.index.random_access or self.sample.size > _MOST_GROWTH * self._size + 64

    def try_out(self, seed: int = 0) -> Sampled:
        digests, sizes, seconds = [], [0], [0.0]
        with closing(self.computing()) as computing, borrowed_generators():
            seed_generators(key_of("sample", seed))
            for number in self._sampled_ids:
                began, result = perf_counter(), computing.result(number)
                seconds.append(perf_counter() - began)
                computing.write(writer := ItemWriter(lambda data: sizes.append(len(data))), number, [result])
                digests.append(writer.finish())
        return Sampled(digests, sum(sizes) / max(len(digests), 1), float(np.median(seconds)))

    def check_repeats(self) -> None:
        for number, first, second in zip(self._sampled_ids, self.sample.digests, self.try_out(1).digests, strict=True):
            if first != second:
                raise OptionError(
                    f"{self.data.locate(number)}: {self.label} gets another result each time, and would keep one for "
                    "all epochs. Move what is random to `transform`, and put a model in eval mode."
                )

    def computing(self) -> Computing:
        return Computing(self.data, self._function, self.label)

    def key(self, entry: int | str) -> EntryKey:
        return EntryKey(f"{self.stamp} {entry}")

    @cached_property
    def _sampled_ids(self) -> list[int]:
        data = self.data
        if data.records <= _SAMPLED:
            return list(range(data.records))
        ids: list[int] = sample_of_records(data.counts, data.sizes, data.joined, _SAMPLED).ids.tolist()
        return ids

    def _identity(self) -> Any:
        """Data in no file shows a change only in its records."""
        return self.data.identity() or (self._digest_of_records() if self._version is None else self.data.fingerprint())

    def _digest_of_records(self) -> str:
        writer = ItemWriter(len)
        with closing(Computing(self.data, lambda record: record, self.label)) as computing, borrowed_generators():
            try:
                for first, records in computing.groups(0, self.data.records):
                    computing.write(writer, first, records)
            except DataError as error:
                raise OptionError(
                    f"{self.label} cannot tell whether its data has changed, since that is in no file and its records "
                    "are not plain values. Give it version=1, and raise that whenever the data changes."
                ) from error
        return writer.finish()

    # Writing.

    def fill(self, cores: float) -> None:
        if not self._is_filled:
            # What was asked of the function during set-up may no longer hold.
            for name in "sample", "stamp", "go_by_id":
                vars(self).pop(name, None)
            fill(self, cores)
            self._is_filled = True

    def has(self, entry: int) -> bool:
        with suppress(OSError), closing(self.store.open(self.key(entry))):
            return True
        return False

    def make(self, entry: int, computing: Computing) -> bool:
        """For the holder of its lock. False if it cannot be saved."""
        key, first = self.key(entry), entry * self.per_entry
        stop, firsts = min(first + self.per_entry, self.data.records), []
        self.store.remove_drafts(key)
        with closing(self.store.draft(key)) as draft, borrowed_generators():
            writer = ItemWriter(draft.write)
            for number, results in computing.groups(first, stop, *[1] * self.go_by_id):
                computing.write(writer, number, results)
                firsts.append(number)
            writer.add(np.array([] if self.go_by_id else [*firsts, stop], np.int64))
            writer.finish()
            self._can_save = draft.publish(self._files_of(first, stop))
        return self._can_save

    def _files_of(self, first: int, stop: int) -> set[str]:
        data = self.data
        if data.layout.file_is_record:
            return {data.place(number)[0] or "" for number in range(first, stop)}
        low, high = data.blocks_of(np.array([first, stop - 1])).tolist()
        return {data.layout.file_of(block) or "" for block in range(low, high + 1)}

    # Reading.

    def read(self, spans: Iterator[tuple[int, int]]) -> Iterator[Rows]:
        """The results from each first id up to each stop."""
        with closing(_Reading(self)) as reading:
            for first, stop in spans:
                pieces = []
                while first < stop:
                    pieces.append(reading.some(first, stop))
                    first += len(pieces[-1])
                yield concat(pieces)

    def mend(self, entry: int, computing: Computing) -> None:
        if self._can_save:
            with self.store.lock(self.key(entry), f"computing {self.label}"):
                # Another reader may have met it too.
                if self.store.get(self.key(entry)) is None:
                    self.make(entry, computing)


class _Reading:
    def __init__(self, results: Results) -> None:
        self._results, self._computing = results, results.computing()
        self._entry: int | None = None
        self._close: Callable[[], object] = tuple

    def some(self, first: int, stop: int) -> Rows:
        """From the first id on, and at least that."""
        results = self._results
        for attempt in range(2):
            try:
                start, item = self._item_with(first)
                break
            except OSError:
                self._entry = None
                if not attempt:
                    results.mend(first // results.per_entry, self._computing)
        else:
            start, computed = next(self._computing.groups(first, stop))
            item = as_item(computed)
        rows = rows_of_item(item, lambda row: self._computing.result(start + row))
        is_whole = start == first and start + len(rows) <= stop
        return rows if is_whole else rows.slice(first - start, min(stop - start, len(rows)))

    def close(self) -> None:
        self._close()
        self._computing.close()

    def _item_with(self, number: int) -> tuple[int, list[Any]]:
        results = self._results
        entry, place = divmod(number, results.per_entry)
        if entry != self._entry:
            self._close()
            opened = results.store.open(results.key(entry))
            self._close = opened.close
            self._items = ItemReader(opened.read, opened.size)
            self._firsts, self._entry = None if results.go_by_id else self._items.read(self._items.count - 1), entry
        if self._firsts is not None:
            number = int(self._firsts[place := int(find(self._firsts, np.array(number)))])
        return number, self._items.read(place)
