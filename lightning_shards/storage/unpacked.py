"""The copies that `unpack=True` keeps in the cache. A reader sees a whole copy or none."""

import glob
import hashlib
import os
import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import filelock

from ..errors import DataError
from .sizes import format_bytes
from .stored import StoredFile

FOLDER = "unpacked-v1"
COPY_NAME = r"[0-9a-f]{32}-[0-9a-f]{16}\.copy"
DRAFT_NAME = COPY_NAME + r"\.[0-9a-f]{32}\.draft"

Content = Generator[bytes, None, None]


@dataclass(frozen=True)
class UnpackedFile(StoredFile):
    """It has the name of the user's file, which is the one that a message should give."""

    path: str
    packed: StoredFile = field(repr=False, compare=False)

    def open(self, offset: int = 0, size: int | None = None) -> BinaryIO:
        try:
            file = open(self.path, "rb")  # noqa: SIM115 - the caller closes it
        except OSError as error:
            self.check()
            raise DataError(
                f"The unpacked copy of {self.name} cannot be opened ({self.path}: {error.strerror}). If the cache was "
                "cleared, start again or resume, which makes a new copy."
            ) from error
        file.seek(offset)
        return file

    def check(self) -> None:
        self.packed.check()


def unpacked(file: StoredFile, way: str, cache_dir: Path, content_of: Callable[[], Content | None]) -> StoredFile:
    """The file's copy, or the file itself if `content_of` gives None. `way` is all else that the copy depends on."""
    stem = os.path.join(cache_dir.absolute(), FOLDER, _hash([file.name, way], 16))
    path = f"{stem}-{_hash([file.size, file.version], 8)}.copy"
    if not os.path.exists(path):
        if (content := content_of()) is None:
            return file
        with closing(content):
            _make_once(file, stem, path, content)
    return UnpackedFile(file.name, os.path.getsize(path), f"{file.version} unpacked", path, file, origin=file.origin)


def _make_once(file: StoredFile, stem: str, path: str, content: Content) -> None:
    with ExitStack() as stack:
        # The system frees the lock of a job that is killed. Without locks, each process makes a copy of its own.
        with suppress(OSError, NotImplementedError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            stack.enter_context(filelock.FileLock(f"{stem}.lock"))
            # The copies of earlier versions, and the drafts of jobs that were killed.
            for other in set(glob.glob(f"{glob.escape(stem)}-*")) - {path}:
                os.unlink(other)
        if not os.path.exists(path):
            _write(file, path, content)


def _write(file: StoredFile, path: str, content: Content) -> None:
    draft, written = f"{path}.{uuid.uuid4().hex}.draft", 0
    try:
        with open(draft, "xb") as output:
            for data in content:
                written += output.write(data)
            # After a power cut, a copy that is too short would lose records in silence.
            output.flush()
            os.fsync(output.fileno())
        file.check()
        with suppress(OSError):
            os.chmod(draft, os.stat(os.path.dirname(path)).st_mode & 0o666)
        os.replace(draft, path)
    except OSError as error:
        raise DataError(
            f"{file.name} cannot be unpacked into {os.path.dirname(path)}: {error.strerror or error}, after "
            f"{format_bytes(written)}. Make room, set cache_dir to a folder that has it, or do without unpack=True."
        ) from error
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _hash(facts: list[object], size: int) -> str:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=size).hexdigest()
