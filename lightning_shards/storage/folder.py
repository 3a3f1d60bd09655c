"""A folder whose files together are one piece of data, as those of a Zarr store are."""

import hashlib
import io
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, BinaryIO, cast

from .names import ZARR, format_suffix
from .stored import Origin, Seekable, StoredFile


@dataclass(frozen=True)
class StoredFolder(StoredFile):
    """Its bytes are those of its members end to end, so it is sampled and fingerprinted like any file."""

    members: Mapping[str, StoredFile] = field(repr=False, compare=False)
    """By their paths in it, with slashes."""

    @classmethod
    def of(cls, name: str, members: Mapping[str, StoredFile], origin: Origin | None) -> "StoredFolder":
        members = dict(sorted(members.items()))
        versions = ascii([(path, file.size, file.version) for path, file in members.items()])
        version = hashlib.blake2b(versions.encode(), digest_size=16).hexdigest()
        return cls(name, sum(file.size for file in members.values()), version, members, origin=origin)

    @property
    def concurrency(self) -> int:  # type: ignore[override]
        return next(iter(self.members.values())).concurrency

    def open(self, offset: int = 0, size: int | None = None) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(_EndToEnd(list(self.members.values()), offset), 1))

    def check(self) -> None:
        """Nothing is left to do: `read_range` checks each member that is read."""


def suffix_of(file: StoredFile) -> str:
    """The extension that tells its format, which a Zarr store need not have."""
    return ZARR if isinstance(file, StoredFolder) else format_suffix(file.name)


def read_range(file: StoredFile, start: int, stop: int) -> bytes:
    """Raises if the file is no longer the listed one."""
    with file.open(start, stop - start) as stream:
        data = stream.read(stop - start)
    file.check()
    return data


class _EndToEnd(Seekable):
    def __init__(self, files: list[StoredFile], offset: int) -> None:
        self._files, self._starts = files, [0, *accumulate(file.size for file in files)]
        super().__init__(self._starts[-1], offset)

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        number = bisect_right(self._starts, self._at) - 1
        file, start = self._files[number], self._at - self._starts[number]
        data = read_range(file, start, min(start + len(buffer), file.size))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
