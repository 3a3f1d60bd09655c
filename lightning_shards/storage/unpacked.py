"""The copies that `unpack` keeps in the cache. Each part of a copy is checked when it is read."""

import errno
import io
import os
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from ..base.errors import DataError
from ..base.sizes import format_bytes
from ..cache import EntryKey, EntryReader, Store
from .stored import Seekable, StoredFile

Content = Generator[bytes, None, None]

WITHOUT_COPIES = "unpack=False on the source does without a copy, and accepts that sorted data shuffles poorly."

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class UnpackedFile(StoredFile):
    """It has the name of the user's file, which is the one that a message should give."""

    path: str
    packed: StoredFile = field(repr=False, compare=False)
    store: Store = field(repr=False, compare=False)
    key: EntryKey = field(repr=False, compare=False)

    def open(self, offset: int = 0, size: int | None = None) -> BinaryIO:
        try:
            entry = self.store.open(self.key)
        except OSError:
            self.check()
            raise DataError(
                f"The unpacked copy of {self.name} is gone or cut ({self.path}). If the cache was cleared or damaged, "
                "start again or resume, which makes a new copy."
            ) from None
        return cast(BinaryIO, io.BufferedReader(_CopyStream(self.name, entry, offset)))

    def check(self) -> None:
        self.packed.check()


def unpacked(file: StoredFile, way: str, store: Store, content_of: Callable[[], Content | None]) -> StoredFile:
    """The file's copy, or the file itself if `content_of` gives None. `way` is all else that the copy depends on."""
    key = EntryKey(f"{file.name}\0{way}", f"{file.size} {file.version}")
    with suppress(OSError):
        return _copy_of(file, store, key)
    if (content := content_of()) is None:
        return file
    # Without locks, each process makes a copy of its own.
    with closing(content), store.lock(key, f"unpacking {file.name}") as is_alone:
        if is_alone:
            store.remove_drafts(key)
        with suppress(OSError):
            return _copy_of(file, store, key)
        return _make(file, store, key, content)


def _copy_of(file: StoredFile, store: Store, key: EntryKey) -> UnpackedFile:
    with closing(store.open(key)) as entry:
        version = f"{file.version} unpacked"
        return UnpackedFile(file.name, entry.size, version, entry.path, file, store, key, origin=file.origin)


def _make(file: StoredFile, store: Store, key: EntryKey, content: Content) -> UnpackedFile:
    written = 0
    try:
        # The copy of an earlier version goes first, so that the disk need not hold both.
        store.remove(key)
        with closing(store.draft(key)) as draft:
            for data in content:
                draft.write(data)
                written += len(data)
            file.check()
            draft.publish([file.name])
        return _copy_of(file, store, key)
    except OSError as error:
        if error.errno in _NO_ROOM:
            cure = f", after {format_bytes(written)}. Make room, or set cache_dir to a folder that has it"
        else:
            cure = ". Set cache_dir to a folder that can be written"
        raise DataError(
            f"{file.name} cannot be unpacked into {store.folder}: {error.strerror or error}{cure}. {WITHOUT_COPIES}"
        ) from error


class _CopyStream(Seekable):
    """It has no descriptor to give, since a read from that would go unchecked."""

    def __init__(self, name: str, entry: EntryReader, offset: int) -> None:
        super().__init__(entry.size, offset)
        self._name, self._entry = name, entry

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._entry.read(self._at, len(buffer))
        except OSError as error:
            raise self._damaged() from error
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        self._entry.close()
        super().close()

    def _damaged(self) -> DataError:
        cure = "Delete it, and start"
        with suppress(OSError):
            os.unlink(self._entry.path)
            cure = "It has been removed. Start"
        return DataError(
            f"The unpacked copy of {self._name} is damaged near byte {self._at:,} ({self._entry.path}). {cure} again "
            "or resume, which makes a new copy."
        )
