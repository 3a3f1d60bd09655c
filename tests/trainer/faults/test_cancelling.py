"""A run that stops does not wait for what it had begun in the background. That work would never end by itself here."""

import gzip
import json
import signal
import threading
import time

import pytest

from lightning_shards import JsonLines, ShardedDataModule, ShardsError
from lightning_shards.base.errors import DataError
from lightning_shards.cache import INDEXES, EntryKey, Store
from lightning_shards.storage.remote import backends
from lightning_shards.storage.remote.waiting import RequestPool
from tests.ranks import Trains, make_trainer, on_ranks, wait_until
from tests.storage.http_server import Fault, HttpServer

LINES = "".join(json.dumps({"id": number, "text": "x" * 1000}) + "\n" for number in range(2000)).encode()


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def wait_for_the_pools():
    """As Python does before it exits."""
    wait_until(lambda: not any(thread.name.startswith("ThreadPool") for thread in threading.enumerate()))


@pytest.mark.parametrize(
    ("ending", "fault", "options"),
    [
        ("max_steps", Fault(503), {}),
        ("error", Fault(stall_after=0), {}),
        ("Ctrl-C", Fault(503), {}),
        ("max_steps", Fault(503), {"num_workers": 1, "worker_type": "thread"}),
    ],
)
def test_a_run_ends_in_a_stores_outage(tmp_path, monkeypatch, ending, fault, options):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    monkeypatch.setattr(backends, "TIMEOUT", 600)

    def job():
        is_down, has_refused, interrupt = threading.Event(), threading.Event(), press_ctrl_c()

        class Data(ShardedDataModule):
            def transform(self, record, split):
                is_down.set()
                return record

        class Model(Trains):
            def on_train_batch_end(self, *args):
                if self.global_step == 2:
                    assert has_refused.wait(60)
                    if ending == "error":
                        raise ZeroDivisionError
                    if ending == "Ctrl-C":
                        interrupt()

        with HttpServer(tmp_path, delay=0.05) as server:
            server.fault_for = lambda request: is_down.is_set() and (has_refused.set() or fault)
            data = Data(f"{server.url}/a.jsonl", batch_size=2, shuffle_buffer="256KB", **options)
            try:
                make_trainer(max_steps=2).fit(Model(), data)
            except (ZeroDivisionError, SystemExit) as error:
                return type(error).__name__
            finally:
                wait_for_the_pools()

    assert on_ranks(1, job) == [{"max_steps": None, "error": "ZeroDivisionError", "Ctrl-C": "SystemExit"}[ending]]


@pytest.mark.parametrize("ending", ["error", "Ctrl-C"])
@pytest.mark.parametrize("work", ["indexing", "unpacking"])
def test_large_files_are_left_unfinished(tmp_path, monkeypatch, work, ending):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    for name in "ab":
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress(LINES, 0))

    def job():
        has_begun, interrupt = threading.Event(), press_ctrl_c()

        def endless(file, item):
            if file.name.endswith("b.jsonl.gz"):
                has_begun.wait()
                if ending == "error":
                    raise DataError("b is broken")
                interrupt()
            while True:
                has_begun.set()
                time.sleep(0.01)
                yield item

        class Endless(JsonLines):
            def scan(self, file):
                return endless(file, next(super().scan(file)))

            def _unpacked_content(self, file):
                return endless(file, b"{}\n")

        source = Endless(tmp_path / "*.gz", unpack=work == "unpacking")
        with pytest.raises(ShardsError if ending == "error" else KeyboardInterrupt):
            ShardedDataModule(source, cache_dir=tmp_path / "cache").prepare_data()
        wait_for_the_pools()

    on_ranks(1, job)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_a_wait_for_another_jobs_lock_is_cancelled(tmp_path):
    store, key, pool = Store(tmp_path, INDEXES), EntryKey("a"), RequestPool(1)
    with store.lock(key):
        waiting = pool.submit(store.lock(key, "indexing a").__enter__)
        wait_until(waiting.running)
        pool.shutdown(cancel_futures=True)
        assert type(waiting.exception(20)).__name__ == "Unwanted"
