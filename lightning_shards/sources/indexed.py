"""A source together with its index: the form in which the rest of the package holds data."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, printable
from ..formats.files.listing import FileListing, RawFile
from ..plan.hashing import Ints
from ..plan.ranges import find, offsets_of
from ..plan.schedule import ENDLESS
from ..plan.weights import Weights
from .contract.indexing import FileLayout
from .contract.source import Index, Source
from .conversion import as_block


@dataclass(frozen=True)
class MadeOf:
    """The base of the `details` of a source that is made of others."""

    parts: dict[str, "IndexedSource"]


@dataclass(frozen=True)
class WithWeights:
    """The `details` of a `Weighted`. Once it is indexed, it is its source with some weights."""

    source: "IndexedSource"
    weights: Weights


class IndexedSource:
    def __init__(self, source: Source, cache_dir: Path, index: Index | None = None, first_id: int = 0) -> None:
        self.first_id = first_id
        """The id, within the split, of its first record. Only the parts of a mixture have another than 0."""
        self.source, self.label = source, repr(source)
        index = index or source.index(cache_dir)
        self.weights: Weights | None = None
        if isinstance(index.details, WithWeights):
            self.source, self.weights = index.details.source.source, index.details.weights
            index = replace(index, details=index.details.source.index.details)
        self.index: Index = index
        self.counts = np.asarray(index.counts, np.int64)
        self.sizes = None if index.sizes is None else np.asarray(index.sizes, np.int64)
        self.joined = np.zeros(len(self.counts), bool) if index.joined is None else np.array(index.joined, bool)
        self.joined[:1] = False
        lengths = {len(array) for array in (self.counts, self.sizes, self.joined) if array is not None}
        if len(lengths) > 1 or self.counts.min(initial=1) < 1:
            raise DataError(
                f"{type(source).__name__}.index() must give each block at least one record, "
                "and as many sizes and joined flags as counts."
            )
        self.offsets = offsets_of(self.counts)
        self.records = int(self.offsets[-1])
        self._layout: str | None = None

    def fingerprint(self) -> dict[str, int | str]:
        if self._layout is None:
            layout = hashlib.blake2b(digest_size=8)
            for array in (self.counts, self.sizes, self.joined):
                if array is not None:
                    layout.update(array.astype("<i8").data)
            self._layout = layout.hexdigest()
        facts = {name: value if type(value) is int else str(value) for name, value in self.index.fingerprint.items()}
        return {"records": self.records, **facts, "blocks": self._layout}

    def parts(self) -> list["IndexedSource"]:
        """The sources that this one is made of."""
        details = self.index.details
        return list(details.parts.values()) if isinstance(details, MadeOf) else []

    def leaves(self) -> list["IndexedSource"]:
        """The sources in it that are not made of others."""
        return [leaf for part in self.parts() for leaf in part.leaves()] or [self]

    def raw_records(self, numbers: Iterable[int]) -> list[Any]:
        """With random access: what `decode` takes."""
        listing = self.index.details
        return [RawFile(listing, number) for number in numbers] if isinstance(listing, FileListing) else list(numbers)

    def blocks_of(self, ids: Ints) -> Ints:
        return find(self.offsets, ids)

    def locate(self, record_id: int) -> str:
        record = record_id - self.first_id
        block = int(self.blocks_of(np.array([record]))[0])
        return printable(self.source.locate(self.index, block, record - int(self.offsets[block])))

    def file_of(self, block: int) -> str:
        """Names what a block is read from, without reading."""
        layout = self.index.details
        return layout.files[layout.file_of(block)].name if isinstance(layout, FileLayout) else self.label

    def unit_end(self, block: int) -> int:
        """The first later block that can be reached by seeking."""
        later = self.joined[block + 1 :]
        end = int(later.argmin()) if len(later) else 0
        return block + 1 + (end if len(later) and not later[end] else len(later))

    def read(self, start: int, stop: int) -> Generator[Any, None, None]:
        """`Source.read`, held to the index."""
        blocks = iter(self.source.read(self.index, start, stop))
        try:
            for block in range(start, stop):
                records = self._block(next(blocks, ()))
                if len(records) != self.counts[block]:
                    raise DataError(
                        f"{self.source!r} gave {len(records)} records for block {block}, where its index has "
                        f"{self.counts[block]}. The data has changed, or the source counts and reads differently."
                    )
                yield records
        finally:
            getattr(blocks, "close", tuple)()

    def read_to_the_end(self) -> Iterator[Any]:
        """The blocks of an open-ended source."""
        return filter(len, map(self._block, self.source.read(self.index, 0, ENDLESS)))

    def _block(self, raw: Any) -> Any:
        try:
            return as_block(raw)
        except ValueError as error:
            raise DataError(f"{self.label} gave a block that is {error}.") from None


class Subset(IndexedSource):
    """Some records of a source, as the plan sees them. A reader reads the `whole`, at the ids that `ids` gives."""

    def __init__(
        self, whole: IndexedSource, listed: Ints, leaves_out: bool, alike: Callable[[IndexedSource], "Subset"]
    ) -> None:
        """It has the listed ids, which ascend, or with `leaves_out` all the others. `alike` chooses from other data."""
        vars(self).update(vars(whole))
        self.whole, self.listed, self.alike, self._leaves_out = whole, listed, alike, leaves_out
        self._digest = hashlib.blake2b(listed.astype("<i8").data, digest_size=8).hexdigest()
        counts = np.diff(listed.searchsorted(whole.offsets))
        # How many records stay before each that is left out.
        self._before = listed - np.arange(len(listed)) if leaves_out else listed
        counts = whole.counts - counts if leaves_out else counts
        blocks = np.flatnonzero(counts)
        # A block's size stays, since it is read whole.
        self.counts, self.sizes = counts[blocks], None if whole.sizes is None else whole.sizes[blocks]
        self.joined = np.diff(np.cumsum(~whole.joined)[blocks], prepend=0) == 0
        self.offsets = offsets_of(self.counts)
        self.records = int(self.offsets[-1])
        # What is held out has each record once.
        self.weights = whole.weights.of(self.ids(np.arange(self.records))) if whole.weights and leaves_out else None

    def ids(self, numbers: Ints) -> Ints:
        return numbers + self._before.searchsorted(numbers, "right") if self._leaves_out else self.listed[numbers]

    def below(self, ids: Ints) -> Ints:
        """How many of its records have a lower id in the whole."""
        listed: Ints = self.listed.searchsorted(ids)
        return ids - listed if self._leaves_out else listed

    def fingerprint(self) -> dict[str, int | str]:
        return {**self.whole.fingerprint(), "holdout": f"{self.records} records, {self._digest}"}
