"""The packed indexes of small files. What holds for all entries is in test_index_cache.py."""

import multiprocessing
import os
import signal
import threading
import time

import pytest

from lightning_shards import ShardsError
from lightning_shards.sources.contract.file_list import FileList
from lightning_shards.sources.contract.indexed import IndexedSource
from lightning_shards.storage import cache_folder, file_threads, index_cache, pack_file, packs
from lightning_shards.storage.cache_folder import default_cache_dir
from lightning_shards.storage.stored import StoredFile
from tests.storage.test_index_cache import Logged, contents, make_read_only, scans

FILES = 40
NAMES = sorted(f"{number}.txt" for number in range(FILES))
LINES = [f"{number} {line}\n".encode() for number in range(FILES) for line in range(1 + number % 3)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(pack_file, "_PAGE_BYTES", 1500)
    monkeypatch.setattr(index_cache, "_SAVE_EVERY", float("inf"))
    (folder := tmp_path / "data").mkdir()
    for number in range(FILES):
        (folder / f"{number}.txt").write_text("".join(f"{number} {line}\n" for line in range(1 + number % 3)))
    return folder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def lines(data, cache):
    indexed = IndexedSource(Logged(data), cache)
    return [line for block in indexed.read(0, len(indexed.counts)) for line in block]


def index_each(data, cache, numbers):
    """As a reader does with sharding="files"."""
    files = FileList(Logged(data), cache)
    for number in numbers:
        assert files.indexed([number]).records == 1 + number % 3


def exit_codes(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job, daemon=True) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_many_small_files_share_one_small_cache_file(data, cache):
    assert (lines(data, cache), scans(data)) == (LINES, NAMES)
    ((packed, _),) = (saved := contents(cache)).values()
    assert len(packed) < 300 * FILES
    assert (lines(data, cache), scans(data)) == (LINES, [])
    index_each(data, cache, range(FILES))
    assert (scans(data), contents(cache)) == ([], saved)


def test_changed_added_and_removed_files_are_seen(data, cache):
    lines(data, cache), scans(data)
    status = (data / "1.txt").stat()
    (data / "1.txt").write_text("same size\n"[: status.st_size - 1] + "\n")
    os.utime(data / "1.txt", ns=(1, 1))
    status = (data / "2.txt").stat()
    (data / "2.txt").write_text("same time\n")
    os.utime(data / "2.txt", ns=(1, status.st_mtime_ns))
    (data / "0.txt").unlink()
    (data / "99.txt").write_text("new\n")
    expected = [b"same si\n", b"same time\n", *LINES[6:], b"new\n"]
    for scanned in (["1.txt", "2.txt", "99.txt"], []):
        assert (lines(data, cache), scans(data)) == (expected, scanned)


def test_outdated_entries_do_not_pile_up(data, cache):
    for version in range(6):
        for path in data.iterdir():
            os.utime(path, ns=(version, version))
        assert [(lines(data, cache), scans(data)) for _ in range(2)] == [(LINES, NAMES), (LINES, [])]
    assert sum(len(list(pack_file.read_pack(str(path)))) for path in cache.rglob("*.pack")) == FILES


def test_files_indexed_one_by_one_end_up_in_few_packs(data, cache):
    index_each(data, cache, range(FILES))
    assert len(list(cache.rglob("*.pack"))) <= FILES.bit_length()
    assert (scans(data), lines(data, cache), scans(data)) == (NAMES, LINES, [])


def test_damage_costs_a_scan_and_never_gives_other_records(data, cache):
    lines(data, cache), scans(data)
    (pack,) = cache.rglob("*.pack")
    sound = pack.read_bytes()
    places = [0, *range(30, len(sound), len(sound) // 12), len(sound) - 8, len(sound) - 1]
    flips = [sound[:at] + bytes([sound[at] ^ 0x81]) + sound[at + 1 :] for at in places]
    later_version = sound.replace(b"pack 1\n", b"pack 2\n")
    scanned = []
    for number, damaged in enumerate([b"", sound[:30], sound[:-1], bytes(len(sound)), later_version, *flips]):
        for path in cache.rglob("*.pack"):
            path.unlink()
        pack.write_bytes(damaged)
        os.utime(pack, (number, number))
        assert lines(data, cache) == LINES
        scanned.append(len(scans(data)))
        assert (lines(data, cache), scans(data)) == (LINES, [])
    assert 0 < min(scanned) < FILES / 2, "a damaged page costs only its own entries"


@pytest.mark.parametrize("locks", [True, False])
def test_jobs_that_write_and_merge_at_once_lose_no_entry(data, cache, locks, monkeypatch):
    def no_locks(*_, **__):
        raise NotImplementedError

    if not locks:
        monkeypatch.setattr(packs.filelock, "FileLock", no_locks)
    barrier = multiprocessing.get_context("fork").Barrier(4)

    def job(rank):
        return lambda: (barrier.wait(60), index_each(data, cache, range(rank, FILES, 4)))

    assert exit_codes(*map(job, range(4))) == [0] * 4
    assert (scans(data), lines(data, cache), scans(data)) == (NAMES, LINES, [])
    assert not list(cache.rglob("*.tmp"))


def test_a_reader_finds_entries_that_were_merged_after_it_listed_the_packs(data, cache, monkeypatch):
    index_each(data, cache, [0])
    find = packs.find_in_pack

    def merge_first(path, names):
        monkeypatch.setattr(packs, "find_in_pack", find)
        index_each(data, cache, [1])
        assert not os.path.exists(path)
        return find(path, names)

    monkeypatch.setattr(packs, "find_in_pack", merge_first)
    index_each(data, cache, [0])
    assert scans(data) == ["0.txt", "1.txt"]


@pytest.mark.parametrize(
    ("owner", "step", "calls"),
    [(cache_folder.Draft, "write", 1), (cache_folder.Draft, "write", 4), (os, "replace", 1), (os, "unlink", 2)],
    ids=["in a save", "in a merge", "before a merged pack is in place", "between the removals"],
)
def test_a_job_killed_while_it_writes_leaves_a_sound_cache(data, cache, owner, step, calls, monkeypatch):
    # With one page, a pack takes three writes.
    monkeypatch.setattr(pack_file, "_PAGE_BYTES", 1 << 20)
    index_each(data, cache, range(16))

    def job():
        real, left = getattr(owner, step), iter(range(calls, -1, -1))
        setattr(owner, step, lambda *given: real(*given) if next(left) else os.kill(os.getpid(), signal.SIGKILL))
        lines(data, cache)

    assert exit_codes(job) == [-signal.SIGKILL]
    scans(data)
    assert (lines(data, cache), len(scans(data))) == (LINES, FILES - 16 if (step, calls) == ("write", 1) else 0)
    (data / "99.txt").write_text("new\n")
    assert [(lines(data, cache)[:-1], scans(data)) for _ in range(2)] == [(LINES, ["99.txt"]), (LINES, [])]


@pytest.mark.parametrize("killed", [True, False])
def test_a_job_that_ends_early_keeps_its_work(data, cache, killed, monkeypatch):
    def stop_at_the_last(self, file):
        if file.name.endswith("/39.txt"):
            if killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ShardsError("a bad file")
        return scan(self, file)

    scan, stop_at_the_last.__module__ = Logged.scan, Logged.__module__
    with monkeypatch.context() as patch:
        patch.setattr(Logged, "scan", stop_at_the_last)
        patch.setattr(file_threads, "_SLOW_SECONDS", float("inf"))
        patch.setattr(index_cache, "_SAVE_EVERY", 0 if killed else float("inf"))
        assert exit_codes(lambda: lines(data, cache)) == [-signal.SIGKILL if killed else 1]
    scans(data)
    assert (lines(data, cache), scans(data)) == (LINES, ["39.txt"])


@pytest.mark.parametrize("read_only", [False, True])
def test_old_entries_serve_and_are_packed_once(data, cache, read_only, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index_cache, "_OWN_ENTRY_FROM", 0)
        lines(data, cache), scans(data)
    old = contents(cache)
    if read_only:
        make_read_only(cache, monkeypatch)
    assert (lines(data, cache), scans(data)) == (LINES, [])
    saved = contents(cache) | contents(default_cache_dir())
    assert [path.suffix for path in saved.keys() - old.keys()] == [".pack"] and old.items() <= saved.items()
    assert (lines(data, cache), scans(data)) == (LINES, [])
    assert contents(cache) | contents(default_cache_dir()) == saved


def test_a_pack_that_is_another_users_is_not_merged_over_and_over(data, cache, monkeypatch):
    index_each(data, cache, [0])
    (theirs,) = cache.rglob("*.pack")
    theirs.parent.chmod(0o1777)
    monkeypatch.setattr(os, "geteuid", lambda: theirs.stat().st_uid + 1)
    index_each(data, cache, [1])
    assert theirs.exists() and len(list(cache.rglob("*.pack"))) == 2


@pytest.mark.parametrize("slow", [False, True])
def test_tiny_files_go_to_threads_only_if_they_are_slow(slow, monkeypatch):
    def work(file):
        time.sleep(0.0001)
        return file.name, threading.current_thread() is threading.main_thread()

    monkeypatch.setattr(file_threads, "_SLOW_SECONDS", 0 if slow else float("inf"))
    files = [StoredFile(str(number), file_threads.TINY if number == 3 else 1, "") for number in range(FILES)]
    names, inline = zip(*file_threads.map_files(work, files), strict=True)
    assert list(names) == [file.name for file in files]
    assert (inline[0], inline[3], inline[-1]) == (True, False, not slow)
