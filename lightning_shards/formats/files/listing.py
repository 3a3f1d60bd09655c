"""The files of a `Files`, in a few arrays, so that millions take little memory and forked workers copy none."""

import hashlib
import os
import threading
import zlib
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any

import msgspec
import numpy as np

from ...base.errors import BadRecord
from ...contract import KEY_BYTES, Index, IndexedSource, Layout
from ...finding import identity_of, read_whole
from ...plan import Ints, Keys
from ...storage.stored import LeftOut, StoredFile
from .choice import Chosen, packed, unpacked
from .folder_cache import real_path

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

    def paths(self) -> list[str]:
        if self.stored is not None:
            return [file.name for file in self.stored]
        return [self.chosen.root + name for name in unpacked(self.chosen.names)]

    def identities(self) -> Iterable[Hashable]:
        """The same for a file by whichever link it was reached."""
        if self.stored is not None:
            return (os.path.realpath(file.name) if file.inode else identity_of(file) for file in self.stored)
        both = unpacked(self.chosen.links)
        links = dict(zip(both[::2], both[1::2], strict=True))
        return (real_path(path, links) for path in self.paths())

    def may_share_with(self, other: "Found") -> bool:
        """False for two local folders that lie apart, and whose links do."""
        if self.stored is not None or other.stored is not None:
            return True
        starts = sorted((start, side) for side, one in enumerate((self, other)) for start in one.real_starts())
        outer, its_side = "\0", 0
        for start, side in starts:
            if not start.startswith(outer):
                outer, its_side = start, side
            elif side != its_side:
                return True
        return False

    def real_starts(self) -> list[str]:
        return [self.chosen.root, *unpacked(self.chosen.links)[1::2]]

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
    listed_at: int
    """In nanoseconds. A local file that is written later has changed under the run."""
    classes: tuple[str, ...] | None = None
    for_evaluation: tuple[LeftOut, ...] = ()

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

    def left_out(self) -> list[LeftOut]:
        return [*self.for_evaluation, *(one for found in self.found for one in found.chosen.left_out)]

    def place(self, data: IndexedSource, number: int) -> tuple[str, str]:
        return self.path(number), ""

    def raw_records(self, numbers: Iterable[int]) -> list[Any]:
        return [RawFile(self, number) for number in numbers]

    def listed_field(self, field: str | int) -> tuple[Sequence[Any], Ints] | None:
        return (self.classes, self.labels) if field == "label" and self.classes and self.labels is not None else None

    def name_hashes(self) -> Keys:
        return np.fromiter(map(zlib.crc32, self.names()), np.uint64, len(self))

    def identity(self, data: IndexedSource) -> Any:
        versions = hashlib.blake2b(digest_size=16)
        for file in map(self.file, range(len(self))):
            if not isinstance(file, str):
                versions.update(ascii([file.name, file.size, file.version]).encode())
                continue
            with suppress(OSError):  # The reader names a file that is gone.
                versions.update(ascii([file, (status := os.stat(file)).st_size, status.st_mtime_ns]).encode())
        return data.label, data.fingerprint(), self.most_bytes, versions.hexdigest()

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
            self.content = read_whole(
                self.listing.file(self.number), self.listing.most_bytes, quit, self.listing.listed_at
            )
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
