"""Takes each file of a folder once, though it may be there as a link or a compressed copy too."""

import hashlib
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from ..base.cancelling import stop_if_unwanted
from ..base.errors import DataError
from ..cache import LISTINGS, EntryKey, Store
from ..storage.compression.codecs import detect_codec
from ..storage.datafile import DataFile
from ..storage.index_cache import IndexCache
from ..storage.names import without_compression
from ..storage.remote.urls import is_web, split_query
from ..storage.stored import StoredFile
from ..storage.zips.member import GzipMember, ZipMember

_ZIP_FOLDER = re.compile(r"([^/\\]*)\.zip/", re.IGNORECASE)
# What Kaggle, browsers and file managers add to the name of a copy: "a/a.csv", "a (1).csv" and "a - Copy.csv".
_COPY_MARK = re.compile(r"(?:(?<=[/\\])([^/\\]++)[/\\](?=\1\.)| ?\([0-9]+\)(?=\.)| (?:- C|c)opy(?=\.))(?=[^/\\]*$)")
_OTHER_FORMS = {".jsonl": ".json", ".ndjson": ".json", ".tsv": ".csv"}
_SNAPSHOT = re.compile(r"(.*--[^/\\]*[/\\]|.*(?=snapshots.[0-9a-f]{40}))snapshots[/\\][^/\\]+(?=[/\\])")


def identity_of(file: StoredFile) -> Hashable:
    """The same by whichever link the file was reached."""
    if isinstance(file, ZipMember | GzipMember):
        return identity_of(file.archive.file), file.entry.header_at
    return (file.inode, file.size, file.version, file.touched) if file.inode else file.name


def copies_among(files: list[StoredFile], written: str, cache_dir: Path) -> set[str]:
    """The names of those that repeat another. Files that are named like copies, and differ, are an error."""
    copies = set(_links(files))
    copies.update(_renamed_copies([file for file in files if file.name not in copies] if copies else files, cache_dir))
    names = [file.name for file in files if file.name not in copies]
    text = "\0".join([*names, ""])
    if "snapshots" in text:
        refuse_snapshots(names, written)
    # Files of one extension, outside zips, are the common case, and none of them is named like another's copy.
    if text.count(os.path.splitext(names[0])[1] + "\0") == len(names) and ".zip/" not in text.lower():
        return copies
    by_name = {file.name: file for file in files}
    for kept, other in _twins(names):
        if _digest(by_name[kept], cache_dir) != _digest(by_name[other], cache_dir):
            raise DataError(
                f"{written} holds both {kept} and {other}, which are named like copies of one file, and differ. "
                "Delete the one that is out of date, or choose with a glob. To read both, give a list of the files."
            )
        copies.add(other)
    return copies


def refuse_snapshots(names: Iterable[str], written: str) -> None:
    """A hub's cache keeps a snapshot of each revision that was downloaded."""
    firsts: dict[str, str] = {}
    for name in names:
        if (match := _SNAPSHOT.match(name)) and (first := firsts.setdefault(match[1], match[0])) != match[0]:
            raise DataError(
                f"{written} holds several revisions of one data set, among them {first} and {name}. Give the folder "
                "of one snapshot."
            )


def _links(files: list[StoredFile]) -> Iterator[str]:
    if len({file.inode for file in files}) == len(files) or not files[0].inode:
        return
    seen = set()
    # The file goes before its links, so that a new link changes neither names nor order.
    for file in sorted(files, key=lambda file: os.path.islink(file.name)):
        if (identity := identity_of(file)) in seen:
            yield file.name
        seen.add(identity)


def _renamed_copies(files: list[StoredFile], cache_dir: Path) -> Iterator[str]:
    """One that differs is just another file."""
    first = files[0].name
    by_name = {unquote(file.name): file for file in files} if is_web(first) else {file.name: file for file in files}
    slash = "/" if "://" in first else os.sep
    for name, file in by_name.items():
        folder, _, own = name.rpartition(slash)
        # The pattern takes several times as long.
        if ")." not in own and "opy." not in own and not folder.endswith(own.partition(".")[0]):
            continue
        plain = by_name.get(_COPY_MARK.sub("", name), file)
        if plain is not file and plain.size == file.size and _digest(plain, cache_dir) == _digest(file, cache_dir):
            yield file.name


def _twins(names: list[str]) -> Iterator[tuple[str, str]]:
    """Each name that seems to be a copy, after that of the plainest file of its kind."""
    plain: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (".zip/" in name.lower(), len(name))):
        stem, suffix = os.path.splitext(without_compression(split_query(name)[0]))
        own = stem + _OTHER_FORMS.get(suffix.lower(), suffix.lower())
        # A zip is unpacked beside itself, or into a folder of its name.
        places = own, _ZIP_FOLDER.sub("", own, 1), _ZIP_FOLDER.sub(r"\1/", own, 1)
        if first := next((plain[place] for place in places if place in plain), None):
            yield first, name
        else:
            plain[own] = name


def _digest(file: StoredFile, cache_dir: Path) -> bytes:
    """Of the decompressed content. It is cached, since it takes a whole read."""
    store, key = Store(cache_dir, LISTINGS), EntryKey(ascii(["content", file.name]), f"{file.size} {file.version}")
    if known := store.get(key):
        return known
    with file.open(0, 16) as stream:
        codec = detect_codec(stream.read(16))
    digest = hashlib.blake2b()
    with DataFile(file, codec, IndexCache(cache_dir, "copies")).open(0, file.size) as stream:
        while data := stream.read(1 << 20):
            stop_if_unwanted()
            digest.update(data)
    file.check()
    store.put(key, digest.digest(), [file.name])
    return digest.digest()
