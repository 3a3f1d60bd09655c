"""The files of a local folder or glob. They are listed again only if one of the folders has changed."""

import os
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from ...base.errors import DataError
from ...cache import LISTINGS, EntryKey, Store
from ...finding import EveryFile, current_listings, find_every_file, refuse_snapshots, summed_up
from ...finding.left_out import CLUTTER, COPY
from ...storage.many_files import gc_paused
from ...storage.names import EVERY_FILE, format_suffix, in_natural_order, is_clutter, is_zip
from .choice import Chosen, Wanted, choose, packed

_MOST_LINKS = 10_000
# A folder that changes again within so many nanoseconds may keep its time. Some file systems count in 2 seconds.
_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000


class _Entry(msgspec.Struct):
    times: dict[bytes, int]
    """Of each folder that was looked into. Adding, removing or renaming a file changes it."""
    chosen: Chosen


def list_folder(path: str, wanted: Wanted, cache_dir: Path) -> Chosen | None:
    """None if it has no files other than zips."""
    listings = current_listings()
    known = listings.on_disk if listings else {}
    if (path, wanted) not in known:
        store, key = Store(cache_dir, LISTINGS), EntryKey(ascii([path, wanted]))
        known[path, wanted] = _cached(store, key) or _list(path, wanted, store, key)
    chosen: Chosen | None = known[path, wanted]
    return chosen


def _cached(store: Store, key: EntryKey) -> Chosen | None:
    with suppress(msgspec.DecodeError):
        entry = msgspec.msgpack.decode(store.get(key) or b"", type=_Entry)
        if all(_time_of(folder) == then for folder, then in entry.times.items()):
            return entry.chosen
    return None


@gc_paused()
def _list(path: str, wanted: Wanted, store: Store, key: EntryKey) -> Chosen | None:
    began = time.time_ns()
    every = find_every_file(path)
    root, links = every.root, _real_paths(every)
    copies = _links_to_others(every, links, wanted.by_folder)
    found = [name for name in every.names if name not in copies] if copies else every.names
    names = [name[len(root) :].replace(os.sep, "/") for name in in_natural_order(found)]
    if all(map(is_zip, names)):
        return None
    refuse_snapshots(sorted(every.folders), path)
    chosen = choose(root, names, wanted, subfolders=_subfolders(root) if os.path.isdir(path) else ())[0]
    # Such a link may be a whole class, on a disk that is not mounted.
    for name in islice((name for name in every.links if format_suffix(name) in chosen.other_suffixes), _MOST_LINKS):
        if not os.path.exists(name) and not is_clutter(os.path.basename(name), EVERY_FILE):
            raise DataError(f"{name} is a link that leads nowhere. Mount or restore what it stood for, or delete it.")
    times = {folder: _time_of(folder) for folder in map(os.fsencode, every.folders)}
    chosen = msgspec.structs.replace(
        chosen,
        left_out=[*summed_up(CLUTTER, set(every.clutter)), *summed_up(COPY, copies), *chosen.left_out],
        links=packed([name for pair in links.items() for name in pair]),
        newest=max(times.values(), default=0),
    )
    if all(then + (_TICK if then % 10**9 else _COARSE_TICK) < began for then in times.values()):
        # A folder whose name is not UTF-8 is listed again each time.
        with suppress(UnicodeError):
            store.put(key, msgspec.msgpack.encode(_Entry(times, chosen)), map(os.fsdecode, times))
    return chosen


def _real_paths(every: EveryFile) -> dict[str, str]:
    """Of the files that are links, and of the folders that are reached through one."""
    folders = {folder: os.path.join(os.path.realpath(folder), "") for folder in every.folders}
    files = {name: os.path.realpath(name) for name in (every.links.intersection(every.names) if every.links else ())}
    return {folder: real for folder, real in folders.items() if real != folder} | files


def real_path(name: str, links: dict[str, str]) -> str:
    start = name.rfind(os.sep) + 1
    return links.get(name) or links.get(name[:start], name[:start]) + name[start:]


def _links_to_others(every: EveryFile, links: dict[str, str], by_folder: bool) -> set[str]:
    """A link in another class is another record. So are two links to a file elsewhere, as caches make them."""
    if not every.links:
        return set()

    def record(name: str) -> tuple[str, str]:
        first, slash, _ = name[len(every.root) :].partition(os.sep)
        return real_path(name, links), first if by_folder and slash else ""

    own = {record(name) for name in every.names if name not in every.links}
    return {name for name in every.links.intersection(every.names) if record(name) in own}


def _subfolders(root: str) -> list[str]:
    with os.scandir(root) as entries:
        return [
            one.name
            for one in entries
            if not is_clutter(one.name, EVERY_FILE, is_folder=True)
            and (os.path.isdir(one) if one.is_symlink() else one.is_dir())
        ]


def _time_of(folder: bytes) -> int:
    """Tools that copy set the time of modification back, which they cannot do with that of the last change."""
    try:
        status = os.stat(folder)
    except OSError:
        return 0
    return max(status.st_ctime_ns, status.st_mtime_ns if os.name == "nt" else 0)
