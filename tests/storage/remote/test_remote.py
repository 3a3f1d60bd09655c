import gzip
import io
import multiprocessing
import pickle
import random
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_shards import JsonLines, ShardsError
from lightning_shards.finding.discovery import find_files
from lightning_shards.reading.blocks import BlockReader
from lightning_shards.storage.remote import backends, connections
from lightning_shards.storage.remote import file as remote
from tests.reading import indexed_of, read_all
from tests.storage.http_server import Fault
from tests.storage.stores import jsonl, on

BYTES = random.Random(0).randbytes(300_000)
RECORDS, JSONL = jsonl(500)


def read(file, offset=0, size=None):
    with file.open(offset, size) as stream:
        return stream.read(-1 if size is None else size)


@pytest.fixture
def small_requests(monkeypatch):
    for name, size in {"_SMALLEST_REQUEST": 2000, "_LARGEST_REQUEST": 16_000, "PAGE": 1000}.items():
        monkeypatch.setattr(remote, name, size)


@on("http", "s3", "memory")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_same_bytes_give_the_same_records_blocks_and_fingerprint(store, tmp_path, pack):
    data = pack(JSONL)
    (tmp_path / "a.jsonl").write_bytes(data)
    source = JsonLines(store.put("b.jsonl", data), storage_options=store.options)
    assert read_all(source) == RECORDS
    here, there = indexed_of(tmp_path / "a.jsonl"), indexed_of(source)
    assert there.fingerprint() == here.fingerprint()
    assert there.index.details.table.tolist() == here.index.details.table.tolist()


@on("http", "s3", "gs", "az")
def test_a_block_costs_one_request_for_its_own_bytes(store):
    indexed = indexed_of(JsonLines(store.put("a.jsonl", JSONL), storage_options=store.options))
    store.server.requests.clear()
    assert len(list(BlockReader(indexed).read([0, 2, 4]))) == 3
    assert len(store.server.requests) == 3
    assert store.server.sent == indexed.sizes[[0, 2, 4]].sum()


@on("http", "memory")
def test_it_behaves_as_a_local_file_does(store, small_requests):
    file, rng = store.file("a", BYTES), random.Random(1)
    for _ in range(15):
        offset, local = rng.randrange(len(BYTES)), io.BytesIO(BYTES)
        local.seek(offset)
        with file.open(offset, rng.choice([None, 0, 10, 40_000, 10**9])) as stream:
            for _ in range(8):
                hop, size = rng.randrange(3000), rng.choice([0, 1, 5000, 70_000])
                move = rng.choice([(0, 1), (hop, 1), (-hop, 2), (hop, 2), (hop * 90, 0)])
                assert stream.seek(*move) == local.seek(*move)
                assert (stream.read(size), stream.readline()) == (local.read(size), local.readline())
                assert stream.tell() == local.tell()


def test_archive_and_parquet_readers_work_through_it(store):
    zipped, tarred, parquet = io.BytesIO(), io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("member", BYTES)
    with tarfile.open(fileobj=tarred, mode="w") as archive:
        info = tarfile.TarInfo("member")
        info.size = len(BYTES)
        archive.addfile(info, io.BytesIO(BYTES))
    pq.write_table(pa.Table.from_pylist(RECORDS), parquet, row_group_size=100)
    with store.file("a.zip", zipped.getvalue()).open() as stream, zipfile.ZipFile(stream) as archive:
        assert archive.read("member") == BYTES
    with store.file("a.tar", tarred.getvalue()).open() as stream, tarfile.open(fileobj=stream) as archive:
        assert archive.extractfile("member").read() == BYTES
    with store.file("a.parquet", parquet.getvalue()).open() as stream:
        assert pq.ParquetFile(stream).read().to_pylist() == RECORDS


def test_a_long_read_runs_a_bounded_way_ahead_and_fetches_each_byte_once(store, small_requests):
    with store.file("a", BYTES).open() as stream:
        assert stream.read(100_000) == BYTES[:100_000]
        for _, future in list(stream.raw._ahead):
            future.result()
        assert 100_000 + 16_000 < store.server.sent <= 100_000 + 4 * 16_000
        assert stream.read() == BYTES[100_000:]
    assert store.server.sent == len(BYTES)
    assert max(request.sent for request in store.server.requests) <= 16_000


@on("http", "s3", "gs", "az")
def test_a_cut_reply_is_continued_at_the_byte_where_it_broke(store):
    file = store.file("a", BYTES)
    cuts = 10
    store.server.faults.extend([Fault(cut_after=1000)] * cuts)
    assert read(file, 500, 50_000) == BYTES[500:50_500]
    starts = [request.range[0] for request in store.server.requests]
    assert starts == sorted(starts)
    # A busy client may learn of a cut before it has taken the last bytes, and then asks for them again.
    assert set(starts) <= set(range(500, 501 + 1000 * cuts, 1000))
    assert starts[-1] > 500


@on("http", "s3", "gs", "az", "hf")
def test_an_epoch_is_whole_despite_503s_and_cuts(store):
    source = JsonLines(store.put("data/a.jsonl", JSONL).removesuffix("a.jsonl"), storage_options=store.options)
    store.server.faults.extend([Fault(503), Fault(500), Fault(cut_after=7), None, None] * 5)
    assert read_all(source) == RECORDS
    assert not store.server.faults


@pytest.mark.parametrize(
    ("fault", "requests", "cause"),
    [
        (Fault(403), 1, "HTTP 403.*credentials"),
        (Fault(400), 1, "HTTP 400"),
        (Fault(404), 1, "has changed"),
    ],
)
def test_a_final_reply_is_not_asked_for_again_and_the_error_names_the_object(store, fault, requests, cause):
    file = store.file("a.bin", BYTES)
    store.server.faults.extend([fault] * 50)
    with pytest.raises(ShardsError, match=rf"{store.url}/a\.bin .*{cause}"):
        read(file, 0, 100)
    assert len(store.server.requests) == requests


@on("http", "s3")
def test_a_server_that_falls_silent_is_asked_again(store, monkeypatch):
    monkeypatch.setattr(backends, "TIMEOUT", 0.3)
    if store.options:
        store.options["config_kwargs"] = {"read_timeout": 0.3}
    file = store.file("a", BYTES)
    store.server.faults.append(Fault(stall_after=1000))
    assert read(file, 0, 5000) == BYTES[:5000]
    assert store.server.requests[-1].range == (1000, 5000)


def test_slow_replies_are_waited_for(store):
    store.server.delay = 0.02
    assert read_all(store.put("a.jsonl", JSONL)) == RECORDS


def test_a_server_that_ignores_ranges_serves_small_files_and_is_named_for_large_ones(store, monkeypatch):
    store.server.ranges = False
    url = store.put("a.jsonl", JSONL)
    store.server.faults.extend([None, None, Fault(cut_after=9000)])
    assert read_all(url) == RECORDS
    monkeypatch.setattr(remote, "_SKIP_UP_TO", 1000)
    with pytest.raises(ShardsError, match=r"a\.jsonl: its server ignores Range.*remote_cache"):
        read_all(url)


@on("http", "s3", "gs", "az", "memory")
@pytest.mark.parametrize("changed", [JSONL.replace(b"x", b"y"), JSONL[: JSONL.index(b"\n") + 1]], ids=["same", "less"])
def test_a_changed_object_is_an_error_during_a_run_and_indexed_again_by_the_next(store, changed):
    source = JsonLines(store.put("a.jsonl", JSONL), storage_options=store.options)
    indexed = indexed_of(source)
    store.put("a.jsonl", changed)
    with pytest.raises(ShardsError, match=r"a\.jsonl has changed"):
        list(indexed.read(2, 3))
    assert indexed_of(source).fingerprint() != indexed.fingerprint()


@on("s3")
def test_an_async_store_with_no_code_of_its_own_is_read_and_watched(store, monkeypatch):
    monkeypatch.delitem(connections._BACKENDS, "s3")
    store.options["default_fill_cache"] = False  # Options of its own, for a connection of its own.
    store.put("data/a", BYTES)
    (file,) = find_files([f"{store.url}/data"], (), store.options)
    store.server.requests.clear()
    assert read(file, 10, 20) == BYTES[10:30]
    assert [request.range for request in store.server.requests] == [(10, 30), None]
    store.put("data/a", BYTES[::-1])
    with pytest.raises(ShardsError, match="data/a has changed"):
        read(file, 10, 20)


def test_without_a_version_no_index_or_cached_byte_is_trusted(store):
    store.server.validators = False
    for data, records in [(b"1\n23\n", [1, 23]), (b"4567\n", [4567])]:
        with pytest.warns(UserWarning, match="neither an ETag"):
            assert read_all(JsonLines(store.put("a.jsonl", data), remote_cache="1MB")) == records


def test_urls_that_differ_only_in_their_query_are_different_files(store):
    url = store.put("a.jsonl", b"1\n")
    assert read_all([f"{url}?id=1", f"{url}?id=2"]) == [1, 1]


@on("http", "s3")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_parent_and_child_both_go_on_after_a_fork(store, small_requests):
    file = store.file("a", BYTES[:120_000])
    with file.open() as stream:
        stream.read(60_000)

        def go_on():
            assert stream.read() == BYTES[60_000:120_000]
            assert read(file, 7, 900) == BYTES[7:907]

        child = multiprocessing.get_context("fork").Process(target=go_on, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        go_on()


@on("http", "s3", "gs", "az", "hf", "memory")
def test_a_pickled_file_serves_many_threads(store):
    file = pickle.loads(pickle.dumps(store.file("a", BYTES)))
    with ThreadPoolExecutor(file.concurrency) as pool:
        assert b"".join(pool.map(lambda at: read(file, at, 10_000), range(0, len(BYTES), 10_000))) == BYTES


def test_reading_leaves_the_global_generator_alone(store):
    file, before = store.file("a", BYTES), random.getstate()
    store.server.faults.append(Fault(503))
    assert read(file, 0, 10) == BYTES[:10]
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("gs://bucket/a.jsonl", "pip install gcsfs"),
        ("hf://datasets/a/b.jsonl", "pip install huggingface_hub"),
        ("nosuch://bucket/a.jsonl", "nosuch:// is not a protocol"),
        ("simplecache::memory://a.jsonl", "chained.*remote_cache"),
    ],
)
def test_a_url_that_cannot_be_served_says_what_to_do(monkeypatch, url, message):
    for scheme, package in {"gs": "gcsfs", "hf": "huggingface_hub"}.items():
        monkeypatch.setitem(sys.modules, package, None)
        monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(ShardsError, match=message):
        find_files([url], ())


def test_the_options_are_checked_and_do_not_enter_the_index():
    plain = JsonLines("a.jsonl").scan_options()
    assert JsonLines("a.jsonl", storage_options={"anon": True}, remote_cache="1GB", retry_for=5).scan_options() == plain
    for options in [{"storage_options": "anon"}, {"remote_cache": True}, {"remote_cache": "/tmp/cache"}]:
        with pytest.raises(ShardsError, match=next(iter(options))):
            JsonLines("a.jsonl", **options)
