"""Makes the copies of `unpack`, whose content the formats give."""

import io
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from ...base.cancelling import stop_if_unwanted
from ...base.errors import DataError
from ...cache import UNPACKED_COPIES, Store
from ...storage.datafile import DataFile
from ...storage.index_cache import IndexCache
from ...storage.many_files import map_files
from ...storage.remote.file import RemoteFile
from ...storage.stored import StoredFile
from ...storage.unpacked import WITHOUT_COPIES, Content, unpacked
from .indexing import CodecOf, progress_bar, sample_of

_AT_ONCE = 1 << 20


def unpack_files(
    files: list[StoredFile],
    codec_of: CodecOf,
    content_of: Callable[[DataFile], Content | None],
    way_of: Callable[[StoredFile], str],
    cache_dir: Path,
    seek_tables: IndexCache,
    quiet: bool,
) -> list[StoredFile]:
    """Each file's copy, or the file itself if it needs none."""

    def content(file: StoredFile) -> Content | None:
        pieces = content_of(DataFile(file, codec_of(file, sample_of(file)), seek_tables))
        if pieces is not None and isinstance(file, RemoteFile) and not file.entry.version:
            raise DataError(
                f"{file.name} cannot be unpacked: its store gives neither an ETag nor a modification time, so nothing "
                f"would tell when the copy is outdated. Download it, and give the local path. {WITHOUT_COPIES}"
            )
        return None if pieces is None else shown(pieces)

    def shown(pieces: Content) -> Content:
        with closing(pieces):
            for data in pieces:
                stop_if_unwanted()
                bar.update(len(data))
                yield data

    copies = Store(cache_dir, UNPACKED_COPIES)
    with progress_bar("Unpacking", None, quiet) as bar:
        return map_files(lambda file: unpacked(file, way_of(file), copies, lambda: content(file)), files)


def decompressed(file: DataFile) -> Content:
    with file.open() as stream:
        while data := stream.read(_AT_ONCE):
            yield data
    file.stored.verify()


class Written(io.RawIOBase):
    """A file for a library to write to, from which the bytes are taken as they come."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)
