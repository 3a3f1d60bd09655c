"""Tables: entries that each hold many small named values, which would be too many to have an entry each.

A table is the number of its buckets, the offset of each and of the end, and the buckets. A bucket is a compressed
MessagePack map, and a name's hash tells its bucket. So a look-up reads a few pages, however large the table is.

A save rewrites the whole table. So that the time stays linear, new values wait in a backlog until there are enough of
them for the table's size. The backlog is the process's, since a reader may add one value after another, and what is
left of it is saved at exit.
"""

import os
import struct
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from multiprocessing.util import Finalize

import msgspec
from isal import isal_zlib

from .checksums import EntryReader
from .store import EntryKey, Store

_PER_BUCKET = 32
# In seconds: how often the backlogs are looked at while values come in.
_SAVE_EVERY = 2.0
# A table is saved if it has at most so many values, and so many more for each new one.
_SMALL, _PER_NEW_VALUE = 256, 4
# Or else once so many seconds for each of its values have passed, which is many times what a save takes.
_SECONDS_PER_VALUE = 0.0002
# Tables share so many locks, so that each does not need a second file.
_LOCKS = 256

_NUMBER, _SPAN = struct.Struct("<Q"), struct.Struct("<QQ")
_BUCKET = msgspec.msgpack.Decoder(dict[str, bytes])


@dataclass
class _Backlog:
    store: Store
    key: EntryKey
    values: dict[str, bytes] = field(default_factory=dict)
    stored: int = 0
    """How many values the table had when this process last saved it."""
    saved_at: float = 0.0

    def is_due(self) -> bool:
        is_worth_it = self.stored <= _SMALL + _PER_NEW_VALUE * len(self.values)
        return is_worth_it or time.monotonic() - self.saved_at >= self.stored * _SECONDS_PER_VALUE

    def save(self) -> None:
        # Without the lock, a job may lose another's values, which then are made again.
        with self.store.lock(EntryKey(f"table {_hash(self.key.name) % _LOCKS}")):
            values: dict[str, bytes] = {}
            sources = list(self.values)
            with suppress(OSError), closing(self.store.open(self.key)) as table:
                # Its mode stands for the sources of the values that it has.
                sources.append(table.path)
                for number in range(_bucket_count(table)):
                    values |= _bucket(table, number)
            values |= self.values
            self.store.put(self.key, _encode(values), sources)
        self.values, self.stored, self.saved_at = {}, len(values), time.monotonic()


class _Backlogs:
    """Those of one process, by the store's folder and the key."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.of: dict[tuple[str, EntryKey], _Backlog] = {}
        self.looked_at = time.monotonic()
        # Unlike atexit, this also runs in the workers that multiprocessing starts.
        Finalize(None, self._save_the_rest, exitpriority=0)

    def _save_the_rest(self) -> None:
        for backlog in list(self.of.values()):
            # A temporary cache folder is gone by now, and must not come back.
            if backlog.values and os.path.isdir(backlog.store.folder):
                backlog.save()


# By process id, since a child inherits its parent's, perhaps with the lock held.
_BACKLOGS: dict[int, _Backlogs] = {}


def look_up(store: Store, key: EntryKey, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """The values that the table has for these names. What is damaged counts as absent."""
    backlog = _backlogs().of.get((store.folder, key))
    unsaved, others = backlog.values if backlog else {}, []
    for name in names:
        if name in unsaved:
            yield name, unsaved[name]
        else:
            others.append(name)
    with suppress(OSError), closing(store.open(key)) as table:
        for number, wanted in sorted(_by_bucket(others, _bucket_count(table)).items()):
            bucket = _bucket(table, number)
            yield from ((name, bucket[name]) for name in wanted if name in bucket)


def add(store: Store, key: EntryKey, name: str, value: bytes) -> None:
    """The name is the path or URL of the value's source. Call `save_due` after the last one."""
    backlogs = _backlogs()
    with backlogs.lock:
        backlogs.of.setdefault((store.folder, key), _Backlog(store, key)).values[name] = value
    if time.monotonic() - backlogs.looked_at >= _SAVE_EVERY:
        save_due()


def save_due() -> None:
    backlogs = _backlogs()
    with backlogs.lock:
        for backlog in backlogs.of.values():
            if backlog.values and backlog.is_due():
                backlog.save()
        backlogs.of = {place: backlog for place, backlog in backlogs.of.items() if backlog.stored > _SMALL}
        backlogs.looked_at = time.monotonic()


def _backlogs() -> _Backlogs:
    return _BACKLOGS.get(os.getpid()) or _BACKLOGS.setdefault(os.getpid(), _Backlogs())


def _encode(values: dict[str, bytes]) -> bytes:
    count = len(values) // _PER_BUCKET + 1
    names = _by_bucket(values, count)
    maps = ({name: values[name] for name in names[number]} for number in range(count))
    buckets = [isal_zlib.compress(msgspec.msgpack.encode(one), 1) for one in maps]
    offsets = accumulate(map(len, buckets), initial=_NUMBER.size * (count + 2))
    return b"".join([*map(_NUMBER.pack, (count, *offsets)), *buckets])


def _bucket_count(table: EntryReader) -> int:
    return _NUMBER.unpack(table.read(0, _NUMBER.size))[0]


def _bucket(table: EntryReader, number: int) -> dict[str, bytes]:
    try:
        start, end = _SPAN.unpack(table.read(_NUMBER.size * (1 + number), _SPAN.size))
        return _BUCKET.decode(isal_zlib.decompress(table.read(start, end - start)))
    except OSError:
        return {}


def _by_bucket(names: Iterable[str], count: int) -> dict[int, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[_hash(name) % count].append(name)
    return found


def _hash(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogatepass"))
