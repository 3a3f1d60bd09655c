import errno
import gzip
import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest

from lightning_shards import ShardsError, TextLines
from lightning_shards.cache import tables
from lightning_shards.cache.folder import INDEXES, KINDS, default_cache_dir, files_of
from lightning_shards.contract.indexed import IndexedSource
from lightning_shards.storage import index_cache
from tests.reading import read_all


class Logged(TextLines):
    """Logs each scan to a file, so that those of other processes count too."""

    def scan(self, file):
        with open(Path(file.name).parents[1] / "scans", "a") as log:
            log.write(Path(file.name).name + "\n")
        return super().scan(file)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("one\ntwo\n")
    lines = random.Random(0).randbytes(600_000).hex("\n", 50)
    (tmp_path / "data/b.txt.gz").write_bytes(gzip.compress(lines.encode(), 1))
    return tmp_path / "data"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(autouse=True, params=["shared", "own"])
def entries(request, monkeypatch):
    """Runs each test with the entries of small files and of large ones. Gives how many two files leave."""
    monkeypatch.setattr(tables, "_SAVE_EVERY", float("inf"))
    if request.param == "own":
        monkeypatch.setattr(index_cache, "_OWN_ENTRY_FROM", 0)
    return 1 if request.param == "shared" else 2


def scans(data):
    """The files scanned since the last call."""
    log = data.parent / "scans"
    names = sorted(log.read_text().split()) if log.exists() else []
    log.unlink(missing_ok=True)
    return names


def count_read(indexed):
    return sum(len(next(indexed.read(block, block + 1))) for block in range(len(indexed.counts)))


def contents(folder):
    paths = [Path(file.path) for kind in KINDS for file in files_of(kind, folder)]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def make_read_only(folder, monkeypatch):
    """Mode bits do not bind root, so this acts as a read-only mount does."""
    access, create = os.access, os.open

    def refusing(path, flags, *more, **options):
        if flags & os.O_CREAT and Path(path).is_relative_to(folder):
            raise OSError(errno.EROFS, "Read-only file system")
        return create(path, flags, *more, **options)

    monkeypatch.setattr(os, "open", refusing)
    monkeypatch.setattr(os, "access", lambda path, mode: access(path, mode) and not Path(path).is_relative_to(folder))


def test_a_second_index_scans_nothing_and_nothing_is_written_beside_the_data(data, cache, entries):
    before = sorted(data.iterdir())
    first = IndexedSource(Logged(data), cache)
    assert scans(data) == ["a.txt", "b.txt.gz"]
    saved = contents(cache)
    second = IndexedSource(Logged(data), cache)
    assert scans(data) == []
    assert second.fingerprint() == first.fingerprint()
    assert count_read(second) == 12_002
    assert len(saved) == entries + 1
    assert (sorted(data.iterdir()), contents(cache), contents(default_cache_dir())) == (before, saved, {})


def test_only_a_new_or_changed_file_is_scanned(data, cache):
    IndexedSource(Logged(data), cache), scans(data)
    (data / "c.txt").write_text("three\n")
    assert (IndexedSource(Logged(data), cache).records, scans(data)) == (12_003, ["c.txt"])
    (data / "a.txt").write_text("1\n2\n3\n4\n")
    os.utime(data / "a.txt", ns=(1, 1))
    assert (IndexedSource(Logged(data), cache).records, scans(data)) == (12_005, ["a.txt"])


def test_other_options_have_entries_of_their_own(data, cache):
    for expected in (["a.txt"], []):
        for encoding in ("utf-8", "cp1252"):
            IndexedSource(Logged(data / "a.txt", encoding=encoding), cache)
            assert scans(data) == expected


@pytest.mark.parametrize("name", ["a.txt", "b.txt.gz"])
def test_a_change_during_a_run_is_an_error(data, cache, name):
    indexed = IndexedSource(Logged(data / name), cache)
    (data / name).write_bytes((data / name).read_bytes()[::-1])
    os.utime(data / name, ns=(1, 1))
    with pytest.raises(ShardsError, match=f"{name} has changed"):
        list(indexed.read(len(indexed.counts) - 1, len(indexed.counts)))


def test_a_damaged_entry_is_rebuilt(data, cache):
    expected = IndexedSource(Logged(data / "a.txt"), cache).fingerprint()
    scans(data)
    (entry,) = (Path(file.path) for file in files_of(INDEXES, cache))
    sound = entry.read_bytes()
    flips = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(0, len(sound), 11)]
    for damaged in [b"", sound[:10], sound[:-1], sound + b"\0", bytes(len(sound)), *flips]:
        entry.write_bytes(damaged)
        assert IndexedSource(Logged(data / "a.txt"), cache).fingerprint() == expected
        assert (scans(data), entry.read_bytes()) == (["a.txt"], sound)


@pytest.mark.parametrize(
    ("entries", "locked"), [("shared", False), ("own", False), ("own", True)], indirect=["entries"]
)
def test_two_processes_index_at_once(data, cache, locked, monkeypatch):
    if locked:
        monkeypatch.setattr(index_cache, "_LOCK_FROM", 1)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)

    def job():
        barrier.wait(60)
        assert count_read(IndexedSource(Logged(data), cache)) == 12_002

    jobs = [context.Process(target=job, daemon=True) for _ in range(2)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join(60)
        assert process.exitcode == 0
    assert scans(data) == ["a.txt", "b.txt.gz"] or not locked
    assert (count_read(IndexedSource(Logged(data), cache)), scans(data)) == (12_002, [])
    assert not list(cache.rglob("*.tmp"))


def test_a_read_only_cache_is_reused_and_overflows_into_the_users(data, cache, entries, monkeypatch):
    IndexedSource(Logged(data), cache), scans(data)
    saved = contents(cache)
    make_read_only(cache, monkeypatch)
    assert (count_read(IndexedSource(Logged(data), cache)), scans(data)) == (12_002, [])
    assert contents(default_cache_dir()) == {}
    (data / "c.txt.gz").write_bytes((data / "b.txt.gz").read_bytes())
    for expected in (["c.txt.gz"], []):
        assert (count_read(IndexedSource(Logged(data), cache)), scans(data)) == (24_002, expected)
    assert contents(cache) == saved
    assert len(contents(default_cache_dir())) == 2


def test_a_new_cache_is_filled_even_if_the_users_has_the_entries(data, cache, entries):
    IndexedSource(Logged(data), default_cache_dir())
    IndexedSource(Logged(data), cache)
    assert len(contents(cache)) == entries + 1


def test_a_failed_save_warns_and_leaves_no_draft(data, cache, monkeypatch):
    def no_room(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", no_room)
    with pytest.warns(UserWarning, match="No (indexes|seek tables) can be saved.*No space.*cache_dir"):
        assert count_read(IndexedSource(Logged(data), cache)) == 12_002
    assert contents(cache) == {}


def test_the_drafts_of_killed_jobs_are_cleared_and_those_of_live_jobs_kept(data, cache):
    IndexedSource(Logged(data / "a.txt"), cache)
    (drafts,) = cache.glob("index-*/drafts")
    killed, live = drafts / f"{'0' * 32}.killed.tmp", drafts / f"{'0' * 32}.live.tmp"
    killed.touch()
    live.touch()
    os.utime(killed, (time.time() - 7200,) * 2)
    IndexedSource(Logged(data), cache)
    assert list(drafts.iterdir()) == [live]


@pytest.mark.parametrize("unpack", [False, True])
def test_a_file_that_is_rewritten_with_its_size_and_time_is_an_error_whose_cure_works(tmp_path, unpack):
    def write(text):
        time.sleep(0.02)  # A file system's clock ticks slowly.
        path.write_bytes(gzip.compress(text, 0, mtime=0))
        os.utime(path, (1, 1))

    source = TextLines(path := tmp_path / "rewritten.txt.gz", unpack=unpack)
    for _ in range(2):
        write(b"a\nbcd\n")
        assert read_all(source) == ["a", "bcd"]
    write(b"abc\nd\n")
    with pytest.raises(ShardsError, match=r"rewritten\.txt\.gz has been rewritten.*touch"):
        read_all(source)
    path.touch()
    assert read_all(source) == ["abc", "d"]
