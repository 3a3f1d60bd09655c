"""A source together with its index: the form in which the rest of the package holds data."""

import copy
import hashlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..base.errors import DataError, printable
from ..plan import ENDLESS, FileShapes, IdSet, Ints, Weights, find, narrowed, offsets_of
from ..storage.stored import StoredFile
from .arguments import storable
from .conversion import as_block, rows_of
from .layout import Layout
from .rows import Records, Rows
from .source import Index, Source, is_built_in

# Records with random access, which may each be a whole file.
_AT_ONCE = 32


class Stored(Protocol):
    """A wrapper's records, which it keeps in the cache and reads from there."""

    def fill(self, cores: float) -> None: ...


@dataclass(frozen=True)
class Wrapped:
    """The `details` of a source that has the records of another, in the same places."""

    inner: "IndexedSource"
    alike: Callable[["IndexedSource"], "IndexedSource"]
    """Wraps other data in the same way."""
    keeps_raw: bool
    """Whether its raw records are those of the inner source."""
    keeps_records: bool
    """Whether its decoded records are, too."""
    weights: Weights | None
    stored: Stored | None = None


def _as_ints(values: Any) -> Ints:
    """An index with millions of blocks may have `narrowed` them."""
    return values if getattr(values, "dtype", None) == np.int32 else np.asarray(values, np.int64)


class IndexedSource:
    """It answers questions about the data, from its `layout`. A wrapper has the answers of what it wraps."""

    def __init__(self, source: Source, cache_dir: Path, index: Index | None = None, first_id: int = 0) -> None:
        self.first_id = first_id
        """The id, within the split, of its first record. Only the parts of a mixture have another than 0."""
        self.source, self.label, self.cache_dir = source, repr(source), cache_dir
        self.index = index = index or source.index(cache_dir)
        details = index.details
        self._wrapped = details if isinstance(details, Wrapped) else None
        self.weights: Weights | None = self._wrapped.weights if self._wrapped else None
        self.layout: Layout = (
            self._wrapped.inner.layout if self._wrapped else details if isinstance(details, Layout) else Layout()
        )
        self.counts = _as_ints(index.counts)
        self.sizes = None if index.sizes is None else _as_ints(index.sizes)
        self.joined = np.zeros(len(self.counts), bool) if index.joined is None else np.asarray(index.joined, bool)
        if self.joined[:1].any():
            self.joined = np.append(False, self.joined[1:])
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

    # What it is made of.

    @property
    def core(self) -> "IndexedSource":
        """The source inside all wrappers."""
        return self._wrapped.inner.core if self._wrapped else self

    @property
    def whole(self) -> "IndexedSource":
        """With the records that a holdout takes."""
        return self

    def without_weights(self) -> "IndexedSource":
        plain = copy.copy(self)
        plain.weights = None
        return plain

    def leaves(self) -> list["IndexedSource"]:
        """The sources in it that are not made of several others."""
        return [leaf for part in self.layout.parts().values() for leaf in part.leaves()] or [self]

    def is_built_in(self) -> bool:
        """Whether no code of the user's has a say in its records."""
        inside = [self._wrapped.inner] if self._wrapped else self.layout.parts().values()
        return is_built_in(type(self.source)) and all(one.is_built_in() for one in inside)

    def stored(self) -> list[Stored]:
        """What it reads in place of its data, or of some parts of that."""
        if self._wrapped:
            return [self._wrapped.stored] if self._wrapped.stored else self._wrapped.inner.stored()
        return [one for part in self.layout.parts().values() for one in part.stored()]

    def before_stored(self) -> "IndexedSource":
        """The data from which its stored records were made, or else itself."""
        wrapped = self._wrapped
        if not (wrapped and (wrapped.stored or wrapped.keeps_records) and self.stored()):
            return self
        inner = copy.copy(wrapped.inner.before_stored())
        inner.first_id = self.first_id
        return inner

    def keeps_records(self) -> bool:
        """Whether they are those of the `core`."""
        return self._wrapped is None or (self._wrapped.keeps_records and self._wrapped.inner.keeps_records())

    # `Layout` says what these mean.

    def stored_files(self) -> list[StoredFile]:
        return self.layout.stored_files()

    def place(self, number: int) -> tuple[str | None, str]:
        return self.layout.place(self.core, number)

    def units(self) -> FileShapes | None:
        return self.layout.units(self.core)

    def doubts(self) -> list[str]:
        return list(dict.fromkeys(self.layout.doubts(self.core)))

    def can_grow(self) -> bool:
        """Weights are for all records together, so they rule it out."""
        return self.whole.weights is None and self.layout.can_grow(self.core)

    def only(self, files: list[int]) -> "IndexedSource":
        wrapped = self._wrapped
        return wrapped.alike(wrapped.inner.only(files)) if wrapped else self.layout.only(self, files)

    def with_core(self, core: "IndexedSource", same_records: bool = True) -> "IndexedSource":
        """The same wrappers around another form of its `core`. A holdout of other records is drawn anew."""
        wrapped = self._wrapped
        other = wrapped.alike(wrapped.inner.with_core(core)) if wrapped else core
        other.first_id = self.first_id
        return other

    def identity(self) -> Any:
        if self._wrapped is None:
            return self.layout.identity(self)
        inner = self._wrapped.inner.identity()
        return (storable(self.source), inner) if inner and not self._wrapped.stored else None

    def picked(self, ids: Ints, on_open: Callable[[str], None]) -> Iterator[Rows] | None:
        if self._wrapped is None:
            return self.layout.picked(self, ids, on_open)
        return self._wrapped.inner.picked(ids, on_open) if self._wrapped.keeps_raw else None

    # Blocks.

    def blocks_of(self, ids: Ints) -> Ints:
        return find(self.offsets, ids)

    def block_and_row(self, number: int) -> tuple[int, int]:
        block = int(self.blocks_of(np.array([number]))[0])
        return block, number - int(self.offsets[block])

    def locate(self, record_id: int) -> str:
        return printable(self.source.locate(self.index, *self.block_and_row(record_id - self.first_id)))

    def file_of(self, block: int) -> str:
        """Names what a block is read from, without reading."""
        return self.layout.file_of(block) or self.label

    def unit_counts(self) -> Ints:
        """The records in each stretch of blocks that can be reached by seeking."""
        return np.diff(self.offsets[np.append(np.flatnonzero(~self.joined), len(self.joined))])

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
                        f"{self.counts[block]}. The data has changed, or the source counts and reads differently. If a "
                        "file was rewritten with its old time, run `touch` on it, or `lightning-shards cache clear`."
                    )
                yield records
        finally:
            getattr(blocks, "close", tuple)()

    def raw_rows(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, Rows]]:
        """Of these blocks, or with random access all, in order and in pieces. Each comes with its first number."""
        if self.index.random_access:
            for first in range(0, self.records, _AT_ONCE):
                yield first, Records(self.layout.raw_records(range(first, min(first + _AT_ONCE, self.records))))
        else:
            with closing(self.read(start, len(self.counts) if stop is None else stop)) as blocks:
                yield from zip(map(int, self.offsets[start:]), map(rows_of, blocks), strict=False)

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
        self, whole: IndexedSource, listed: IdSet, leaves_out: bool, alike: Callable[[IndexedSource], "Subset"]
    ) -> None:
        """It has the listed ids, or with `leaves_out` all the others. `alike` chooses from other data."""
        vars(self).update(vars(whole))
        self._whole, self.listed, self._alike, self._leaves_out = whole, listed, alike, leaves_out
        counts = np.diff(listed.below(whole.offsets))
        counts = whole.counts - counts if leaves_out else counts
        blocks = slice(None) if counts.all() else np.flatnonzero(counts)
        # A block's size stays, since it is read whole.
        self.counts, self.sizes = narrowed(counts[blocks]), None if whole.sizes is None else whole.sizes[blocks]
        self.joined = np.diff(np.cumsum(~whole.joined)[blocks], prepend=0) == 0
        self.offsets = offsets_of(self.counts)
        self.records = int(self.offsets[-1])
        # What is held out has each record once.
        self.weights = whole.weights.of(self.ids(np.arange(self.records))) if whole.weights and leaves_out else None

    @property
    def whole(self) -> IndexedSource:
        return self._whole

    @property
    def core(self) -> IndexedSource:
        return self._whole.core

    def only(self, files: list[int]) -> "Subset":
        return self._alike(self._whole.only(files))

    def with_core(self, core: IndexedSource, same_records: bool = True) -> "Subset":
        whole = self._whole.with_core(core)
        return Subset(whole, self.listed, self._leaves_out, self._alike) if same_records else self._alike(whole)

    def ids(self, numbers: Ints) -> Ints:
        return self.listed.others_at(numbers) if self._leaves_out else self.listed.at(numbers)

    def below(self, ids: Ints) -> Ints:
        """How many of its records have a lower id in the whole."""
        listed = self.listed.below(ids)
        return ids - listed if self._leaves_out else listed

    def fingerprint(self) -> dict[str, int | str]:
        return {**self.whole.fingerprint(), "holdout": f"{self.records} records, {self.listed.digest}"}
