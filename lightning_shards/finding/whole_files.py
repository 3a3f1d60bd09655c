"""Reads files whole, and side by side where that helps."""

import errno
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar, overload
from urllib.parse import quote, unquote

from ..base.errors import BadRecord, DataError
from ..base.sizes import format_bytes, parse_bytes
from ..cache import cache_path
from ..storage.names import EVERY_FILE
from ..storage.remote.cache import RemoteCache
from ..storage.remote.client import Client, Missing
from ..storage.remote.file import RemoteFile
from ..storage.remote.urls import is_remote, is_web, public_name, scheme_of, split_query
from ..storage.remote.waiting import RequestPool
from ..storage.stored import StoredFile
from ..storage.zips.member import CorruptMemberError, ZipMember
from .discovery import find_files
from .disk import absolute
from .zips import split_at_zip

T = TypeVar("T")

_LOCAL_THREADS = 8
_DOTS = re.compile(r"(^|/)\.\.?/")
_OF_ONE_FILE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)


def in_background(work: Callable[[], T]) -> Future[T]:
    return _pool_of(os.getpid()).submit(work)


@cache
def _pool_of(process: int) -> RequestPool:
    """A fork has none of its parent's threads."""
    return RequestPool(RemoteFile.concurrency)


@cache
def _lock_of(process: int) -> threading.Lock:
    return threading.Lock()


def read_whole(file: str | StoredFile, most: int, quit: threading.Event, listed_at: int | None = None) -> bytes:
    """A fault of this one file is a `BadRecord`, without its name. One of the disk or store is a `DataError`.

    So is a local file that was written after `listed_at`, in nanoseconds.
    """
    if isinstance(file, RemoteFile | ZipMember):
        _check_size(file.size, most)
        try:
            return (
                file.content() if isinstance(file, ZipMember) else file.fetch(0, file.size, quit) if file.size else b""
            )
        except CorruptMemberError:
            raise BadRecord("this member of the zip is corrupt") from None
    path = file if isinstance(file, str) else file.name
    try:
        # Without the flag, a pipe would wait for a writer.
        with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | _NO_WAIT)) as stream:
            status = os.fstat(stream.fileno())
            _check_size(status.st_size, most)
            # Alone, the first time may be set to the future, and the second also moves for a new link or mode.
            if listed_at is not None and min(status.st_mtime_ns, status.st_ctime_ns) > listed_at:
                raise StoredFile.local(path, status).changed()
            return stream.readall() if status.st_size else b""
    except ValueError as error:
        raise BadRecord(f"it cannot be opened: {error}") from None
    except OSError as error:
        if error.errno in _OF_ONE_FILE:
            raise BadRecord(f"it cannot be opened: {error.strerror}") from None
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise BadRecord(
            f"it has {format_bytes(size)}, and the limit is {format_bytes(most)}. To read it, raise max_record_bytes"
        )


@overload
def read_files(paths: str | os.PathLike[str], **options: Any) -> bytes: ...
@overload
def read_files(paths: Iterable[str | os.PathLike[str]], **options: Any) -> list[bytes]: ...
def read_files(  # type: ignore[misc]
    paths: Any,
    *,
    root: str | os.PathLike[str] | None = None,
    max_record_bytes: int | str = "256MB",
    storage_options: Mapping[str, Any] | None = None,
    remote_cache: int | str | None = None,
    retry_for: float | None = None,
    cache_dir: str | Path | None = None,
) -> Any:
    """Reads whole files in parallel. Call it in a hook, when records hold the paths of images or audio.

    An object in a store costs two requests, and with `remote_cache` one from then on.

    Args:
        paths: One path or URL, or several. They are not treated as globs.
        root: The folder, zip or URL that relative paths start from. None means the current folder. A zip's outer
            folder is part of the path, as in "corpus.zip/corpus".
        max_record_bytes: The size of the largest file to accept.
        storage_options: For URLs: credentials and other arguments of the file system. See `FileSource`.
        remote_cache: For URLs: how much of what is downloaded to keep on disk. See `FileSource`.
        retry_for: For URLs: for how many seconds to retry a failing request. See `FileSource`.
        cache_dir: The folder for `remote_cache`. None means the user's cache folder, not the DataModule's `cache_dir`.

    Returns:
        A list with each file's bytes, in the order of `paths`. For a single path, just its bytes.

    Raises:
        BadRecord: If a file is missing or too large. `on_error` can then leave the record out, except in `collate`.

    Example:
        >>> Path("clips").mkdir()
        >>> _ = Path("clips/a.wav").write_bytes(b"first"), Path("clips/b.wav").write_bytes(b"second")
        >>> read_files(["b.wav", "a.wav"], root="clips")
        [b'second', b'first']
    """
    is_one = isinstance(paths, str | os.PathLike)
    names = [paths] if is_one else list(paths)
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise BadRecord(f"read_files takes paths, and got {name!r:.100}")
    folder = cache_path(cache_dir)
    kept = None if remote_cache is None else RemoteCache.under(folder, parse_bytes(remote_cache, "remote_cache"))
    start, quit = None if root is None else os.fspath(root), threading.Event()
    most, options = parse_bytes(max_record_bytes, "max_record_bytes"), dict(storage_options or {})

    def find(place: str) -> str | StoredFile:
        outer, inner = split_at_zip(place) or (place, None)
        if inner is None or (not is_remote(outer) and os.path.isdir(absolute(outer))):
            return _look_up(place, options, retry_for, kept) if is_remote(place) else absolute(place)
        with _lock_of(os.getpid()):
            members = _members_of(_Zip(outer, options, retry_for, folder, kept))
        if (member := members.get(posixpath.normpath(inner))) is None:
            raise BadRecord("the zip has no such file")
        return member

    def read(name: str) -> bytes:
        try:
            return read_whole(find(place := _joined(start, name)), most, quit)
        except BadRecord as error:
            raise BadRecord(f"{public_name(place)}: {error}") from None

    jobs = [partial(read, os.fspath(name)) for name in names]
    if len(jobs) < 2:
        found = [job() for job in jobs]
        return found[0] if is_one else found
    # On a disk, handing each file to a thread would take longer than reading it.
    is_far = is_remote(start or "") or any(is_remote(os.fspath(name)) for name in names)
    each = 1 if is_far else -(-len(jobs) // _LOCAL_THREADS)
    futures = [in_background(partial(_run_all, jobs[first : first + each])) for first in range(0, len(jobs), each)]
    try:
        return [data for future in futures for data in future.result()]
    finally:
        quit.set()
        for future in futures:
            future.cancel()


def _run_all(jobs: list[partial[bytes]]) -> list[bytes]:
    return [job() for job in jobs]


def _joined(root: str | None, name: str) -> str:
    if root is None or scheme_of(name) or (os.path.isabs(name) and not is_remote(root)):
        return name
    if not is_remote(root):
        return os.path.join(absolute(root), name)
    address, query = split_query(root)
    # A store takes ".." as part of a key. It may lead out of the root's folders, but not out of the bucket or host.
    name = posixpath.normpath(name.lstrip("/")) if _DOTS.search(name) else name.lstrip("/")
    while name.startswith("../") and public_name(address).rstrip("/").count("/") > 2:
        address, name = address.rstrip("/").rpartition("/")[0], name[3:]
    return f"{address.removesuffix('/')}/{quote(name) if is_web(root) else name}{query}"


def _look_up(url: str, options: Mapping[str, Any], retry_for: float | None, kept: RemoteCache | None) -> RemoteFile:
    client = Client(url, options, retry_for)
    try:
        entry = client.stat(url)
    except Missing:
        raise BadRecord("there is no such object") from None
    if entry.is_folder:
        raise BadRecord("it is a folder")
    return replace(RemoteFile.listed(entry, client), cache=kept)


@dataclass(frozen=True)
class _Zip:
    path: str
    options: Mapping[str, Any] = field(compare=False)
    retry_for: float | None
    cache_dir: Path
    kept: RemoteCache | None = field(compare=False)


@lru_cache(256)
def _members_of(archive: _Zip) -> dict[str, StoredFile]:
    access = archive.options, archive.retry_for
    files = find_files([archive.path], EVERY_FILE, *access, cache_dir=archive.cache_dir, remote_cache=archive.kept)
    return {path_in_zip(file)[1]: file for file in files if isinstance(file, ZipMember)}


def path_in_zip(member: ZipMember) -> tuple[str, str]:
    """The name of its zip, and its path in that."""
    archive = split_query(member.archive.file.name)[0]
    path = split_query(member.name)[0][len(archive) + 1 :]
    return archive, unquote(path) if is_web(archive) else path
