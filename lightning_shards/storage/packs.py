"""The packs of one format, which hold the index entries of its small files.

A pack is never changed. Each save adds one, so jobs that write at once cannot lose each other's entries. Then, if a
pack has no more entries than all later ones together, it is merged with them, and only each name's latest entry is
kept. So n entries lie in about log2(n) packs, each entry is rewritten about as often, and at most half are outdated.
"""

import heapq
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from operator import itemgetter
from typing import NamedTuple

import filelock
import msgspec

from .cache_folder import Draft
from .pack_file import PACK_VERSION, NamedValue, find_in_pack, read_pack, write_pack

PACK_NAME = re.compile(r"([0-9]+)-([0-9]+)-[0-9a-f]{32}\.pack")
# A merge holds each of its packs open.
_MOST_MERGED = 64


class _Pack(NamedTuple):
    number: int
    """Later packs have higher numbers. Two that were written at once may have the same."""
    entries: int
    path: str


class Packs:
    def __init__(self, cache_folder: str, format_hash: str) -> None:
        self._cache_folder, self._subfolder = cache_folder, f"packs-v{PACK_VERSION}/{format_hash}"
        self._folder = f"{cache_folder}/{self._subfolder}"

    def find(self, names: Iterable[str], take: Callable[[str, msgspec.Raw], bool]) -> None:
        """Offers `take` each name's entries, the latest first, until it returns true."""
        missing = sorted(names)
        searched: set[_Pack] = set()
        look_again = True
        while missing and look_again:
            look_again = False
            for pack in reversed([pack for pack in self._listed() if pack not in searched]):
                searched.add(pack)
                try:
                    taken = {name for name, body in find_in_pack(pack.path, missing) if take(name, body)}
                except OSError:
                    # If another job has merged it meanwhile, its entries are now in a pack that was not listed.
                    look_again = True
                    continue
                missing = [name for name in missing if name not in taken]
                if not missing:
                    return

    def add(self, bodies: Mapping[str, bytes]) -> bool:
        """False if they cannot be saved."""
        number = max((pack.number for pack in self._listed()), default=0) + 1
        if not self._write(number, ((name, msgspec.Raw(bodies[name])) for name in sorted(bodies))):
            return False
        if _to_merge(self._listed()):
            with suppress(OSError), ExitStack() as stack:
                # One job merges, and the others go on without waiting. The lock only saves work.
                try:
                    stack.enter_context(filelock.FileLock(f"{self._folder}/merge.lock", timeout=0))
                except filelock.Timeout:
                    return True
                except (OSError, NotImplementedError):
                    pass
                self._merge()
        return True

    def _merge(self) -> None:
        packs = _to_merge(self._listed())
        while len(packs) > 1:
            packs, latest = packs[:-_MOST_MERGED], packs[-_MOST_MERGED:]
            merged = self._write(latest[-1].number, _latest_entries(latest))
            if merged is None:
                return
            for pack in latest:
                with suppress(OSError):
                    os.unlink(pack.path)
            packs.append(merged)

    def _write(self, number: int, entries: Iterable[NamedValue]) -> _Pack | None:
        with closing(Draft(self._cache_folder)) as draft:
            count = write_pack(entries, draft.write)
            name = f"{number}-{count}-{uuid.uuid4().hex}.pack"
            return _Pack(number, count, f"{self._folder}/{name}") if draft.rename(f"{self._subfolder}/{name}") else None

    def _listed(self) -> list[_Pack]:
        """The earliest first."""
        try:
            matches = filter(None, map(PACK_NAME.fullmatch, os.listdir(self._folder)))
        except OSError:
            return []
        return sorted(_Pack(int(match[1]), int(match[2]), f"{self._folder}/{match[0]}") for match in matches)


def _to_merge(packs: list[_Pack]) -> list[_Pack]:
    """The earliest pack that the later ones outnumber, and those."""
    later = sum(pack.entries for pack in packs)
    for place, pack in enumerate(packs[:-1]):
        later -= pack.entries
        if pack.entries <= later:
            removable = list(filter(_can_remove, packs[place:]))
            return packs[place:] if removable == packs[place:] else _to_merge(removable)
    return []


def _can_remove(pack: _Pack) -> bool:
    """In a folder with the sticky bit, another user's pack stays, and so would be merged again at every save."""
    try:
        sticky = os.stat(os.path.dirname(pack.path)).st_mode & stat.S_ISVTX
        return os.access(pack.path, os.R_OK) and (not sticky or os.stat(pack.path).st_uid == os.geteuid())
    except OSError:
        return False


def _latest_entries(packs: list[_Pack]) -> Iterator[NamedValue]:
    previous = None
    # Of equal names, the merge gives the one from its first argument first.
    for entry in heapq.merge(*(read_pack(pack.path) for pack in reversed(packs)), key=itemgetter(0)):
        if entry[0] != previous:
            previous = entry[0]
            yield entry
