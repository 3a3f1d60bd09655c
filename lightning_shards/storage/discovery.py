"""From what the user wrote (paths, globs, folders, URLs) to a list of files in natural order."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

from ..errors import DataError
from .listings import Listings, current_listings
from .names import format_suffix, glob_takes, in_natural_order, is_clutter, no_data_in
from .remote.file import RemoteFile
from .remote.urls import redact, scheme_of
from .remote.waiting import RequestPool
from .stored import StoredFile


def find_files(
    paths: Sequence[str],
    suffixes: Sequence[str],
    storage_options: Mapping[str, Any] | None = None,
    retry_for: float | None = None,
) -> list[StoredFile]:
    """The files that these paths and URLs name. The order of the paths is kept.

    Of a folder's files, those with one of the `suffixes` are taken (all, if no suffixes are given). While some
    `Listings` are in use, what they know is not listed again.
    """
    listings = current_listings() or Listings()
    pool = RequestPool(RemoteFile.concurrency)
    try:
        urls = dict.fromkeys(path for path in paths if scheme_of(path) not in (None, "file", "local"))
        remote = {url: pool.submit(listings.remote, url, suffixes, storage_options or {}, retry_for) for url in urls}
        files: list[StoredFile] = []
        for path in paths:
            if path in remote:
                files += remote[path].result()
            else:
                files += listings.local(_absolute(path), suffixes, partial(_find_local, path, suffixes))
    finally:
        pool.shutdown(cancel_futures=True)
    seen: set[str] = set()
    for file in files:
        if file.name in seen:
            raise DataError(f"{file.name} is named twice, so its records would be seen twice. Name it once.")
        seen.add(file.name)
    return files


def _find_local(written: str, suffixes: Sequence[str]) -> list[StoredFile]:
    path = _absolute(written)
    matches = [path] if os.path.lexists(path) else in_natural_order(_glob(path))
    if not matches:
        raise DataError(_nothing_at(written, path))
    names = []
    for match in matches:
        if os.path.isdir(match):
            names += in_natural_order(
                [name for name in _walk(match) if not suffixes or format_suffix(name) in suffixes]
            )
        else:
            names.append(match)
    if not names:
        raise DataError(no_data_in(written, suffixes))
    return [_stored(name) for name in (names if len(matches) == 1 else _each_once(names))]


def _each_once(names: list[str]) -> Iterable[str]:
    """By the real folder, since links may lead into one folder by several ways."""
    found: dict[tuple[str, str], str] = {}
    real = cache(os.path.realpath)
    for name in names:
        folder, base = os.path.split(name)
        found.setdefault((real(folder), base), name)
    return found.values()


def _absolute(written: str) -> str:
    if scheme_of(written):
        # Path.as_uri() escapes a name, and people who type one do not.
        written = re.sub(r"^localhost(?=/)", "", written.partition("://")[2])
        written = written if os.path.lexists(written) else unquote(written)
    return os.path.abspath(os.path.expanduser(written))


def _glob(pattern: str) -> list[str]:
    # The leading folders that exist are taken literally, brackets and all.
    root = os.path.dirname(pattern)
    while not os.path.isdir(root):
        if root == os.path.dirname(root):
            raise DataError(
                f"{pattern} cannot be read: there is no drive or share {root}. Connect it, or fix the path."
            )
        root = os.path.dirname(root)
    rest = os.path.relpath(pattern, root)
    matches = glob.glob(rest, root_dir=root, recursive=True)
    matches = [match for match in matches if glob_takes(rest.split(os.sep), match.split(os.sep))]
    return [os.path.normpath(os.path.join(root, match)) for match in matches]


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}.") from error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        start = os.path.join(parent, "")
        yield from [start + name for name in names if not is_clutter(name)]


def _stored(path: str) -> StoredFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    return StoredFile.local(path, status)


def _nothing_at(written: str, path: str) -> str:
    if re.match(r"\w\w+:/[^/]", written):
        return f"{redact(written)} is a URL that has lost a slash, as it does in a pathlib.Path. Pass it as a str."
    if re.fullmatch(r"(\w+\.)+[A-Z][a-z]\w*", written) or "class_path" in written:
        # The text of a whole config may hold storage_options.
        shown = redact(written.partition("storage_options")[0])
        return (
            f"{shown!r} was taken as a path, and there is no such file. If it is a source's class path in a "
            "config, the class or one of its init_args is missing or misspelled: the parser then takes it as text."
        )
    if "://" in written and not scheme_of(written):
        return f"{redact(written)!r} was taken as a path, since it does not start with a protocol, and does not exist."
    if glob.has_magic(written):
        return f"The glob {written!r} matches no file (looked for {path})."
    return f"{written} does not exist (looked for {path})."
