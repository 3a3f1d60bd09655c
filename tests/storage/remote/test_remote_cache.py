import gzip
import multiprocessing
import os
import random
import signal
from dataclasses import replace

import pytest

from lightning_shards import JsonLines
from lightning_shards.cache.folder import default_cache_dir
from lightning_shards.reading.blocks import BlockReader
from lightning_shards.storage.remote import file as remote
from lightning_shards.storage.remote.cache import PAGE, RemoteCache
from lightning_shards.storage.stored import StoredFile
from tests.reading import indexed_of, read_all
from tests.storage.stores import jsonl, on

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

RECORDS, JSONL = jsonl(2000, width=400)
FILE = StoredFile("memory://a", 100 * PAGE, "1")


def page(number):
    return bytes([number]) * PAGE


def used(cache):
    return sum(page.size for page in cache.store.entries())


def in_children(*jobs):
    children = [multiprocessing.get_context("fork").Process(target=job, daemon=True) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    return [child.exitcode for child in children]


@on("http", "s3")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_second_pass_downloads_nothing(store, pack):
    url = store.put("a.jsonl", pack(JSONL))
    # Indexed beforehand, so that it is the first pass that fills the cache.
    indexed_of(JsonLines(url, storage_options=store.options))
    indexed = indexed_of(JsonLines(url, storage_options=store.options, remote_cache="10MB"))
    blocks, passes = list(range(len(indexed.counts))), []
    for _ in range(2):
        store.server.requests.clear()
        lines = [line for block in BlockReader(indexed).read(blocks) for line in block]
        assert b"".join(lines) == JSONL
        passes.append(len(store.server.requests))
    assert passes[0] > 0
    assert passes[1] == 0


def test_one_process_reads_what_another_downloaded(store):
    source = JsonLines(store.put("a.jsonl", JSONL), remote_cache="10MB")
    assert in_children(lambda: read_all(source)) == [0]
    store.server.requests.clear()
    assert read_all(source) == RECORDS
    assert [request.range for request in store.server.requests] == [(0, 1)]


@pytest.mark.parametrize("limit", [10, 2 * PAGE + 100])
def test_a_cache_smaller_than_the_data_keeps_its_limit(store, limit):
    assert read_all(JsonLines(store.put("a.jsonl", JSONL), remote_cache=limit)) == RECORDS
    assert used(RemoteCache.under(default_cache_dir(), limit)) <= limit


def test_a_changed_object_is_not_served_from_the_cache(store):
    for number in (1, 2):
        assert read_all(JsonLines(store.put("a.jsonl", b"%d\n" % number), remote_cache="1MB")) == [number]


def test_with_a_cache_a_server_that_ignores_ranges_sends_a_file_once(store, monkeypatch):
    monkeypatch.setattr(remote, "_SKIP_UP_TO", 1000)
    store.server.ranges = False
    assert read_all(JsonLines(store.put("a.jsonl", JSONL), remote_cache="10MB")) == RECORDS
    # The listing, the request that finds out, and the download.
    assert len(store.server.requests) == 3


def test_the_least_recently_used_page_goes_first(tmp_path):
    cache = RemoteCache.under(tmp_path, int(3.5 * PAGE))
    cache.put(FILE, {number: page(number) for number in range(3)})
    assert cache.get(FILE, 0) == page(0)
    cache.put(FILE, {3: page(3)})
    assert [cache.get(FILE, number) is not None for number in range(4)] == [True, False, True, True]


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_page_is_a_miss(tmp_path, spoil):
    cache = RemoteCache.under(tmp_path, 10 * PAGE)
    cache.put(FILE, {1: page(1)})
    for path in [*tmp_path.glob("*/??/*"), *tmp_path.glob("*/total")]:
        path.write_bytes(spoil(path.read_bytes()))
    assert cache.get(FILE, 1) is None
    cache.put(FILE, {1: page(1)})
    assert cache.get(FILE, 1) == page(1)


def test_a_killed_writer_leaves_no_lock_and_no_page(tmp_path):
    cache = RemoteCache.under(tmp_path, int(2.5 * PAGE))

    def die_before_renaming():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cache.put(FILE, {0: page(0)})

    assert in_children(die_before_renaming) == [-signal.SIGKILL]
    assert cache.get(FILE, 0) is None
    cache.put(FILE, {1: page(1), 2: page(2)})
    assert [cache.get(FILE, 1), cache.get(FILE, 2)] == [page(1), page(2)]
    assert used(cache) <= cache.limit


def test_processes_that_evict_each_others_pages_read_the_right_bytes(store, tmp_path):
    data = random.Random(0).randbytes(8 * PAGE + 5)
    file = replace(store.file("a", data), cache=RemoteCache.under(tmp_path / "cache", 3 * PAGE))

    def job(seed):
        for offset in random.Random(seed).sample(range(len(data)), 25):
            with file.open(offset, PAGE) as stream:
                assert stream.read(PAGE) == data[offset : offset + PAGE]

    assert in_children(*[lambda seed=seed: job(seed) for seed in range(3)]) == [0, 0, 0]
    assert 0 < used(file.cache) <= 3 * PAGE


def test_a_cache_that_cannot_be_written_warns_and_reading_goes_on(store, tmp_path, monkeypatch):
    (tmp_path / "taken").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "taken"))
    file = replace(store.file("a", b"data"), cache=RemoteCache.under(tmp_path / "taken", PAGE))
    with pytest.warns(UserWarning, match="No remote pages can be saved"), file.open() as stream:
        assert stream.read() == b"data"
