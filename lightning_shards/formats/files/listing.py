"""The files of a `Files`, in a few arrays, so that millions take little memory and forked workers copy none."""

import hashlib
import threading
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any

import msgspec
import numpy as np

from ...base.errors import BadRecord
from ...contract import KEY_BYTES, Index, IndexedSource, Layout
from ...finding import LOOSE_WORDS, read_whole
from ...plan import Ints, Keys
from ...storage.names import MEDIA_KINDS
from ...storage.stored import StoredFile
from .choice import Chosen, Wanted, packed

_SEARCHED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Found:
    """Files with one root."""

    chosen: Chosen
    stored: Sequence[StoredFile] | None = None
    """None if they are plain local files, which their names are enough for."""

    @cached_property
    def bounds(self) -> Ints:
        """Where the zero bytes stand among the names, after a first -1."""
        text = np.frombuffer(self.chosen.names, np.uint8)
        starts = range(0, len(text), _SEARCHED_AT_ONCE)
        return np.concatenate([[-1], *(np.flatnonzero(text[at : at + _SEARCHED_AT_ONCE] == 0) + at for at in starts)])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def name(self, number: int) -> bytes:
        return self.chosen.names[self.bounds[number] + 1 : self.bounds[number + 1]]

    def file(self, number: int) -> str | StoredFile:
        if self.stored is not None:
            return self.stored[number]
        return self.chosen.root + self.name(number).decode(errors="surrogateescape")

    def only(self, numbers: list[int]) -> "Found":
        names = packed([self.name(number).decode(errors="surrogateescape") for number in numbers])
        ends = list(accumulate(count for _, count in self.chosen.folders))
        folders = (self.chosen.folders[bisect_right(ends, number)][0] for number in numbers)
        counted = [(folder, sum(1 for _ in same)) for folder, same in groupby(folders)]
        stored = self.stored and [self.stored[number] for number in numbers]
        return Found(msgspec.structs.replace(self.chosen, names=names, folders=counted), stored)


@dataclass(frozen=True)
class FileListing(Layout):
    found: tuple[Found, ...]
    most_bytes: int
    doubts_about: Callable[["FileListing"], Iterable[str]]
    classes: tuple[str, ...] | None = None

    file_is_record = True

    @cached_property
    def _firsts(self) -> list[int]:
        return [0, *accumulate(map(len, self.found))]

    @cached_property
    def labels(self) -> Ints | None:
        if self.classes is None:
            return None
        numbers = {name: number for number, name in enumerate(self.classes)}
        folders = [folder for found in self.found for folder in found.chosen.folders]
        labels = np.repeat(np.array([numbers[name] for name, _ in folders], np.int64), [count for _, count in folders])
        labels.flags.writeable = False
        return labels

    @cached_property
    def is_remote(self) -> bool:  # type: ignore[override]
        return any(file.concurrency > 1 for found in self.found for file in found.stored or ())

    def __len__(self) -> int:
        return self._firsts[-1]

    def index(self) -> Index:
        content = hashlib.blake2b(digest_size=8)
        for found in self.found:
            content.update(found.chosen.names)
        facts: dict[str, int | str] = {"files": len(self), "content": content.hexdigest()}
        if self.classes is not None:
            facts["classes"] = (
                f"{len(self.classes)}, {hashlib.blake2b(ascii(self.classes).encode(), digest_size=8).hexdigest()}"
            )
        return Index(counts=[len(self)] * bool(self), fingerprint=facts, random_access=True, details=self)

    def names(self) -> Iterator[bytes]:
        """Below their roots, so they stay the same when the data moves."""
        for found in self.found:
            yield from (found.chosen.names[start + 1 : stop] for start, stop in pairwise(map(int, found.bounds)))

    def file(self, number: int) -> str | StoredFile:
        place = bisect_right(self._firsts, number) - 1
        return self.found[place].file(number - self._firsts[place])

    def path(self, number: int) -> str:
        return file if isinstance(file := self.file(number), str) else file.name

    def file_names(self) -> Iterable[str]:
        return map(self.path, range(len(self)))

    def roots(self) -> Iterable[str]:
        return (found.chosen.root for found in self.found)

    def place(self, data: IndexedSource, number: int) -> tuple[str, str]:
        return self.path(number), ""

    def raw_records(self, numbers: Iterable[int]) -> list[Any]:
        return [RawFile(self, number) for number in numbers]

    def listed_field(self, field: str | int) -> tuple[Sequence[Any], Ints] | None:
        return (self.classes, self.labels) if field == "label" and self.classes and self.labels is not None else None

    def name_hashes(self) -> Keys:
        return np.fromiter(map(zlib.crc32, self.names()), np.uint64, len(self))

    def can_grow(self, data: IndexedSource) -> bool:
        return True

    def as_ranks_see_files(self) -> Iterable[tuple[str, object]]:
        return zip(self.file_names(), self.names(), strict=True)

    def file_keys(self) -> list[bytes]:
        """The order does not depend on a file's content."""
        return [hashlib.blake2b(name, digest_size=KEY_BYTES).digest() for name in self.names()]

    def file_bounds(self, data: IndexedSource) -> Ints:
        return np.arange(len(self) + 1)

    def only(self, data: IndexedSource, files: list[int]) -> IndexedSource:
        return IndexedSource(data.source, data.cache_dir, self.narrowed(files).index())

    def doubts(self, data: IndexedSource) -> list[str]:
        return list(self.doubts_about(self))

    def narrowed(self, numbers: Iterable[int]) -> "FileListing":
        groups = groupby(numbers, lambda number: bisect_right(self._firsts, number) - 1)
        found = (self.found[place].only([number - self._firsts[place] for number in some]) for place, some in groups)
        return replace(self, found=tuple(found))


@dataclass(slots=True)
class RawFile:
    """The raw record of a `Files`. A reader fetches it beforehand, or else decoding does."""

    listing: FileListing = field(repr=False)
    number: int
    content: bytes | BadRecord | None = None

    def fetch(self, quit: threading.Event) -> int:
        """Gives its size."""
        try:
            self.content = read_whole(self.listing.file(self.number), self.listing.most_bytes, quit)
        except BadRecord as error:
            self.content = error
            return 0
        return len(self.content)

    def record(self) -> dict[str, Any]:
        if self.content is None:
            self.fetch(threading.Event())
        if isinstance(self.content, BadRecord):
            raise self.content
        record, labels = {"path": self.listing.path(self.number), "bytes": self.content}, self.listing.labels
        return record if labels is None else {**record, "label": int(labels[self.number])}


def doubts_about_listing(label: str, wanted: Wanted, has_given_classes: bool, listing: FileListing) -> Iterator[str]:
    chosen = [found.chosen for found in listing.found]
    for one in chosen:
        yield from _of_folders(one, wanted, has_given_classes)
    if listing.classes and len(listing.classes) == 1 and not has_given_classes:
        yield (
            f"{label} has the one class {listing.classes[0]!r}, so every label is 0. Give the folder that has a "
            "subfolder for each class."
        )
    taken = sum((Counter(one.taken) for one in chosen), Counter())
    left_out = sum((Counter(one.left_out) for one in chosen), Counter())
    is_mixed = len({MEDIA_KINDS.get(suffix, suffix) for suffix in taken}) > 1
    if wanted.patterns is None and (is_mixed or ".zip" in left_out or left_out.total() > 3 * taken.total()):
        passed = f", and leaves out {counted(left_out)}" * bool(left_out)
        yield f"{label} takes {counted(taken)}{passed}. To choose, pass match=[extensions], or name the zips."


def _of_folders(chosen: Chosen, wanted: Wanted, has_given_classes: bool) -> Iterator[str]:
    if (splits := several_splits(name for name, _ in chosen.folders)) and not has_given_classes:
        kind = "classes" if wanted.by_folder else "one split"
        yield (
            f"{chosen.root} has the folders {' and '.join(splits)}, which are taken as {kind}. Give one of "
            "them, or pass the source as splits_from=."
        )
    if chosen.outside_folders:
        more = " and others" * (len(chosen.outside_folders) > 1)
        yield f"{chosen.root}{chosen.outside_folders[0]}{more} lie in no class's folder, and are left out."
    if chosen.unused_folders and wanted.by_folder and wanted.patterns is None and not has_given_classes:
        yield (
            f"{chosen.root}{chosen.unused_folders[0]} is no class, since it has no media file of its own. To keep its "
            "label, give classes=. For other extensions, give match=."
        )


def several_splits(folders: Iterable[str]) -> list[str]:
    """A folder for each split that they are named for, if that is more than one."""
    splits = {LOOSE_WORDS[name.lower()]: name for name in folders if name.lower() in LOOSE_WORDS}
    return list(splits.values()) if len(splits) > 1 else []


def counted(suffixes: Counter[str]) -> str:
    return ", ".join(f"{count:,} {suffix or 'with no extension'}" for suffix, count in suffixes.most_common(5))
