"""The tables that hold the indexes of small files. What holds for all entries is in test_index_cache.py."""

import multiprocessing
import os
import signal
import threading
import time
from types import SimpleNamespace

import filelock
import pytest

from lightning_shards import ShardsError
from lightning_shards.cache import checksums, tables
from lightning_shards.cache.store import Draft
from lightning_shards.contract.files.file_list import FileList
from lightning_shards.contract.indexed import IndexedSource
from lightning_shards.storage import many_files as file_threads
from lightning_shards.storage.stored import StoredFile
from tests.cache.test_index_cache import Logged, contents, scans

FILES = 40
NAMES = sorted(f"{number}.txt" for number in range(FILES))
LINES = [f"{number} {line}\n".encode() for number in range(FILES) for line in range(1 + number % 3)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_PER_BUCKET", 4)
    monkeypatch.setattr(tables, "_SAVE_EVERY", float("inf"))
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


def test_each_folder_has_one_table_however_its_files_were_indexed(data, cache):
    for version in range(2):
        for path in data.iterdir():
            os.utime(path, ns=(version, version))
        index_each(data, cache, range(FILES))
        assert (scans(data), lines(data, cache), scans(data), len(contents(cache))) == (NAMES, LINES, [], 1)
    (data / "more").mkdir()
    (data / "more/a.txt").write_text("new\n")
    assert (len(lines(data, cache)), len(contents(cache))) == (len(LINES) + 1, 2)


def test_files_indexed_one_by_one_cost_linear_writing_and_all_are_saved_at_exit(data, cache, monkeypatch):
    monkeypatch.setattr(tables, "_SMALL", 0)
    monkeypatch.setattr(tables, "_SECONDS_PER_VALUE", float("inf"))
    written, encode = [], tables._encode
    monkeypatch.setattr(tables, "_encode", lambda values: written.append(len(values)) or encode(values))

    def job():
        index_each(data, cache, [*range(FILES), *range(FILES)])
        assert written[-1] < FILES and sum(written) < 5 * FILES

    assert exit_codes(job) == [0]
    assert (scans(data), lines(data, cache), scans(data)) == (NAMES, LINES, [])


def test_a_look_up_reads_one_bucket(data, cache, monkeypatch):
    lines(data, cache)
    read, bucket = [], tables._bucket
    monkeypatch.setattr(tables, "_bucket", lambda table, number: read.append(number) or bucket(table, number))
    index_each(data, cache, [7])
    assert len(read) == 1


def test_a_damaged_page_costs_only_its_own_indexes(data, cache, monkeypatch):
    monkeypatch.setattr(checksums, "_PAGE", 256)
    lines(data, cache), scans(data)
    ((table, (sound, _)),) = contents(cache).items()
    table.write_bytes(sound[:1000] + bytes([sound[1000] ^ 1]) + sound[1001:])
    assert lines(data, cache) == LINES and 0 < len(scans(data)) < FILES
    assert (lines(data, cache), scans(data)) == (LINES, [])


@pytest.mark.parametrize("locks", [True, False])
def test_jobs_that_write_at_once_get_no_wrong_index_and_with_locks_lose_none(data, cache, locks, monkeypatch):
    def no_locks(*_, **__):
        raise NotImplementedError

    if not locks:
        monkeypatch.setattr(filelock, "FileLock", no_locks)
    barrier = multiprocessing.get_context("fork").Barrier(4)

    def job(rank):
        return lambda: (barrier.wait(60), index_each(data, cache, range(rank, FILES, 4)))

    assert exit_codes(*map(job, range(4))) == [0] * 4
    assert (scans(data), lines(data, cache)) == (NAMES, LINES)
    assert not (locks and scans(data))
    assert not list(cache.rglob("*.tmp"))


@pytest.mark.parametrize(("owner", "step"), [(Draft, "publish"), (os, "replace")])
def test_a_job_killed_while_it_writes_leaves_the_earlier_table(data, cache, owner, step):
    index_each(data, cache, range(16))

    def job():
        setattr(owner, step, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        lines(data, cache)

    assert exit_codes(job) == [-signal.SIGKILL]
    scans(data)
    assert [(lines(data, cache), len(scans(data))) for _ in range(2)] == [(LINES, FILES - 16), (LINES, 0)]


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
        patch.setattr(tables, "_SAVE_EVERY", 0 if killed else float("inf"))
        assert exit_codes(lambda: lines(data, cache)) == [-signal.SIGKILL if killed else 1]
    scans(data)
    assert (lines(data, cache), scans(data)) == (LINES, ["39.txt"])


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


def test_after_a_slow_moment_tiny_files_come_back_from_the_threads(monkeypatch):
    clock = [0.0]

    def work(file):
        clock[0] += 100 <= int(file.name) < 120
        return threading.current_thread() is threading.main_thread()

    monkeypatch.setattr(file_threads, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    inline = file_threads.map_files(work, [StoredFile(str(number), 10, "") for number in range(20_000)])
    assert 0 < inline.count(False) < 4096
