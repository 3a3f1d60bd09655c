"""Outages, throttling and servers that barely send: how long they are waited for, and what ends the wait."""

import socket
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import pytest

from lightning_shards import Arrays, Csv, JsonLines, Parquet, ShardsError, Tar, TextLines
from lightning_shards.finding.discovery import find_files
from lightning_shards.storage.remote import backends, replies, waiting
from lightning_shards.storage.remote.waiting import RequestPool
from tests.reading import indexed_of, read_all
from tests.storage.http_server import Fault
from tests.storage.stores import jsonl, on

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be read at the moment")
every_store = on("http", "s3", "gs", "az", "hf")

RECORDS, JSONL = jsonl(100)


def source_of(store, **options):
    return JsonLines(store.put("a.jsonl", JSONL), storage_options=store.options, **options)


def first_block(indexed):
    return list(indexed.read(0, 1))


@every_store
def test_an_outage_of_two_minutes_is_waited_out_with_a_warning_each_minute(store, clock):
    indexed = indexed_of(source_of(store))
    expected = first_block(indexed)
    store.server.fault_for = lambda request: clock.now < 120 and Fault(503)
    with pytest.warns(UserWarning, match=r"a\.jsonl cannot be read at the moment.*HTTP 503.*retry_for") as warned:
        assert first_block(indexed) == expected
    assert len(warned) == 2
    assert 120 <= clock.now <= 140


@every_store
@pytest.mark.parametrize(("retry_for", "waited"), [(None, 600), (0, 0), (45.5, 45.5)])
def test_retry_for_bounds_the_wait_and_no_library_retries_by_itself(store, clock, retry_for, waited):
    source = source_of(store, retry_for=retry_for)
    indexed = indexed_of(source)
    store.server.fault_for = lambda request: Fault(503)
    for attempt in [lambda: first_block(indexed), lambda: indexed_of(source)]:
        store.server.requests.clear()
        clock.pauses.clear()
        with pytest.raises(ShardsError, match=rf"a\.jsonl cannot be read.*HTTP 503.*than {waited} s.*retry_for"):
            attempt()
        assert sum(clock.pauses) == pytest.approx(waited)
        assert len(store.server.requests) == len(clock.pauses) + 1


@pytest.mark.parametrize(("retry_for", "waited"), [(None, 30), (100, 100)])
def test_a_store_that_has_never_answered_is_given_less_time_by_default(clock, retry_for, waited):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ShardsError, match="Check the URL, the server and the network"):
            find_files([f"http://127.0.0.1:{deaf.getsockname()[1]}/a.jsonl"], (), {}, retry_for)
    assert clock.now == pytest.approx(waited)


@every_store
def test_retry_after_is_honoured(store, clock):
    source = source_of(store)
    store.server.faults.append(Fault(429, headers={"Retry-After": "60"}))
    indexed = indexed_of(source)
    store.server.faults.append(Fault(503, headers={"retry-after": "60"}))
    first_block(indexed)
    assert list(map(int, clock.pauses)) == [60, 60]


def test_a_pause_may_be_asked_for_in_other_ways(store, clock, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    ways = [
        ("Retry-After", formatdate(1e9 + 90, usegmt=True)),
        ("RateLimit", '"api";r=0;t=55'),
        ("Retry-After", "soon"),
    ]
    store.server.faults.extend(Fault(429, headers=dict([way])) for way in ways)
    assert read_all(source_of(store)) == RECORDS
    assert list(map(int, clock.pauses)) == [90, 55, 0]


def test_a_pause_beyond_retry_for_is_an_error_at_once(store, clock):
    store.server.faults.append(Fault(429, headers={"Retry-After": "3600"}))
    with pytest.raises(ShardsError, match=r"HTTP 429.*asks for a pause of 3600 s.*retry_for"):
        indexed_of(source_of(store))
    assert not clock.pauses


@every_store
@pytest.mark.parametrize("what", ["head", "body"])
def test_a_server_that_trickles_is_tried_again_and_then_an_error(store, clock, monkeypatch, what):
    (file,) = find_files([store.put("a", JSONL)], (), store.options, 0.1)
    monkeypatch.setattr(backends, "TIMEOUT", 0.15)
    store.server.fault_for = lambda request: Fault(trickle=what)
    with pytest.raises(ShardsError, match=r"/a cannot be read: 2 attempts.*less than 16 KB in 0\.15 s"):
        file.fetch(0, file.size, threading.Event())
    monkeypatch.setattr(backends, "TIMEOUT", 30)
    store.server.fault_for = lambda request: None
    assert file.fetch(0, file.size, threading.Event()) == JSONL


@on("s3", "gs", "az", "hf")
def test_a_listing_that_trickles_is_an_error(store, monkeypatch):
    store.put("data/a", JSONL)
    monkeypatch.setattr(backends, "TIMEOUT", 0.15)
    store.server.fault_for = lambda request: Fault(trickle="body")
    with pytest.raises(ShardsError, match="less than 16 KB"):
        find_files([f"{store.url}/data/*"], (), store.options, 0)


def test_a_reply_may_take_any_time_while_it_makes_progress(store, monkeypatch):
    (file,) = find_files([store.put("a", JSONL)], (), {}, 0)
    monkeypatch.setattr(backends, "TIMEOUT", 1)
    monkeypatch.setattr(replies, "LEAST_PROGRESS", 1)
    store.server.faults.append(Fault(trickle="body"))
    # The server holds back the last byte of what was asked for, and takes over a second for the rest.
    got = []
    with pytest.raises(ShardsError):
        file.client.read(file.entry, 0, 70, got.append, False, threading.Event())
    assert b"".join(got) == JSONL[:69]


def test_only_real_progress_starts_the_time_anew(store, clock):
    (file,) = find_files([store.put("a", bytes(400_000))], (), {}, 1)
    store.server.fault_for = lambda request: Fault(cut_after=1)
    with pytest.raises(ShardsError, match="attempts in 1 s"):
        file.fetch(0, file.size, threading.Event())
    store.server.fault_for = lambda request: Fault(cut_after=30_000)
    assert file.fetch(0, file.size, threading.Event()) == bytes(400_000)


@pytest.fixture
def paused(store, monkeypatch):
    """Is set once a request waits for its next attempt."""
    event, pause = threading.Event(), waiting.pause
    monkeypatch.setattr(waiting, "pause", lambda *given: event.set() or pause(*given))
    return event


COME_BACK_LATER = Fault(503, headers={"Retry-After": "500"})


def test_closing_a_stream_ends_its_wait(store, paused):
    stream = store.file("a", JSONL).open().detach()
    store.server.faults.append(COME_BACK_LATER)
    with RequestPool(1) as pool:
        reading = pool.submit(stream.read, 10)
        paused.wait()
        stream.close()
        assert "was closed" in str(reading.exception())


def test_cancelling_a_pool_ends_the_waits_of_what_its_tasks_began(store, paused):
    indexed = indexed_of(source_of(store))
    store.server.faults.append(COME_BACK_LATER)
    with RequestPool(1) as outer, RequestPool(1) as inner:
        reading = outer.submit(lambda: inner.submit(first_block, indexed).result())
        paused.wait()
        outer.shutdown(cancel_futures=True)
        assert "was closed" in str(reading.exception())
        store.server.faults.append(Fault(503))
        assert inner.submit(first_block, indexed).result()


@pytest.mark.parametrize("stage", ["listing", "indexing"])
def test_one_files_error_ends_the_waits_for_the_others(store, paused, stage):
    def fault_for(request):
        if stage == "listing" or request.range != (0, 1):
            return COME_BACK_LATER if "b" in request.path else paused.wait() and Fault(403)

    store.server.fault_for = fault_for
    with pytest.raises(ShardsError, match=r"a\.jsonl cannot be read: HTTP 403"):
        indexed_of(JsonLines([store.put("a.jsonl", JSONL), store.put("b.jsonl", JSONL)]))


def test_a_wait_does_not_keep_the_process_from_ending():
    code = (
        "from lightning_shards.storage.remote.waiting import ThreadPoolExecutor, pause;"
        "ThreadPoolExecutor().submit(pause, 500, None)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 0


@pytest.mark.parametrize("kind", [JsonLines, TextLines, Csv, Parquet, Arrays, Tar])
def test_every_file_source_takes_and_checks_retry_for(kind):
    assert kind("a", retry_for=float("inf")).scan_options() == kind("a").scan_options()
    for wrong in [-1, "60", True, float("nan")]:
        with pytest.raises(ShardsError, match="retry_for takes a number of seconds"):
            kind("a", retry_for=wrong)


def test_retry_for_changes_neither_the_index_nor_the_fingerprint(store):
    url = store.put("a.jsonl", JSONL)
    fingerprint = indexed_of(JsonLines(url)).fingerprint()
    store.server.requests.clear()
    assert indexed_of(JsonLines(url, retry_for=5)).fingerprint() == fingerprint
    assert store.server.sent == 1
