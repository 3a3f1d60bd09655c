"""Programs that never chose workers, and use what a fork inherits badly."""

import os
import socket
import socketserver
import sqlite3
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from lightning_shards import FromDataset, ShardedDataModule
from tests.ranks import on_ranks, run_command, warnings_from

pytestmark = pytest.mark.usefixtures("eager_workers")
RECORDS = 300


def through(function, **options):
    """What it gives for each record, how many workers there were, and the warnings about them."""

    class Calls(ShardedDataModule):
        def transform(self, record, split):
            return function(record)

    loader = Calls(FromDataset(range(RECORDS)), batch_size=2, shuffle=False, **options).loader("train")
    batches = []
    told = warnings_from(lambda: batches.extend(loader), "Workers would")
    return [int(value) for batch in batches for value in batch], len(loader.stream.worker_pids()), told


WITH_WORKERS = list(range(RECORDS)), 3, []


def assert_without_workers(outcome, why):
    values, workers, (warning,) = outcome
    assert (values, workers) == (list(range(RECORDS)), 0) and why in warning


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as connection:
        connection.execute("pragma synchronous = off")
        connection.execute("create table rows (id integer primary key, padding)")
        connection.executemany("insert into rows values (?, ?)", [(i, "x" * 3000) for i in range(RECORDS)])
        connection.execute("pragma shrink_memory")
        yield connection


def test_an_open_sqlite_connection(database):
    assert through(lambda i: database.execute("select id from rows where id = ?", [i]).fetchone()[0]) == WITH_WORKERS


def test_a_hook_that_writes_to_sqlite_does_so_from_the_rank_alone(database):
    assert_without_workers(
        through(lambda i: database.execute("update rows set padding = random() where id = ?", [i]) and i), "Error"
    )
    assert database.execute("select count(*) from rows where length(padding) < 99").fetchone() == (RECORDS,)
    assert database.execute("pragma integrity_check").fetchone() == ("ok",)


def test_an_open_h5py_file(tmp_path):
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "x", data=np.repeat(np.arange(RECORDS), 500).reshape(-1, 500), chunks=(1, 500), compression=1
        )
    with h5py.File(tmp_path / "a.h5") as file:
        assert through(lambda i: file["x"][i, -1]) == WITH_WORKERS


def test_an_open_zip_whose_offset_forks_would_share(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(RECORDS):
            archive.writestr(str(number), str(number).ljust(50_000))
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert through(lambda i: int(archive.read(str(i)))) == WITH_WORKERS


def test_each_worker_has_an_offset_of_its_own(tmp_path):
    (tmp_path / "a").write_bytes(bytes(1000))
    with open(tmp_path / "a", "rb", buffering=0) as file:
        assert through(file.seek) == WITH_WORKERS and file.tell() < 20


def test_a_connection_is_not_shared():
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                self.wfile.write(line)

    with socketserver.TCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with socket.create_connection(server.server_address) as client:
            assert_without_workers(through(lambda i: client.sendall(b"%d\n" % i) or int(client.recv(99))), "OSError")


def test_a_program_that_the_hook_talks_to_is_not_shared():
    with subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
        assert_without_workers(
            through(lambda i: cat.stdin.write(b"%d\n" % i) and int(cat.stdout.readline())), "OSError"
        )


def test_a_hook_that_writes_to_an_open_file_loses_no_line(tmp_path):
    with open(tmp_path / "log", "w") as log:
        assert through(lambda i: print(i, file=log) or i)[:2] == (list(range(RECORDS)), 0)
    assert (tmp_path / "log").read_text().split() == list(map(str, range(RECORDS)))


def test_pyav_that_the_rank_has_used():
    def scaled(number):
        import av

        frame = av.VideoFrame.from_ndarray(np.full((256, 256, 3), 7, np.uint8), format="rgb24")
        return number + frame.to_ndarray(width=128, height=128, threads=2).mean().round() - 7

    assert on_ranks(1, lambda: through(scaled)) == [WITH_WORKERS]


def test_opencv_that_the_rank_has_used():
    def rank():
        import cv2

        cv2.setNumThreads(2)
        return through(
            lambda i: i + int(cv2.resize(cv2.blur(np.ones((600, 600), np.uint8), (3, 3)), (900, 900)).min()) - 1
        )

    assert on_ranks(1, rank) == [WITH_WORKERS]


def test_torch_whose_threads_the_rank_has_used():
    def rank():
        torch.set_num_threads(2)
        return through(lambda i: int(torch.full((1 << 17,), i).max()))

    # The rank is a fork too, and OpenMP would wait for any threads that earlier tests have started for this one.
    assert on_ranks(1, lambda: ThreadPoolExecutor(1).submit(rank).result()) == [WITH_WORKERS]


EAGER = """
from lightning_shards.workers import auto, pace
auto._PERIOD = auto._LEAST_LOST = 0
auto.Auto._review_crew = lambda *_: None
pace.most_workers = pace.workers_needed = pace.gain = lambda *_: 2
"""


@pytest.mark.parametrize("setting", ["", "true"])
def test_a_fast_tokenizer_that_the_rank_has_used(setting, capfd):
    def rank():
        os.environ.update({"TOKENIZERS_PARALLELISM": setting} if setting else {})
        from tokenizers import Tokenizer, models

        tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(RECORDS)}, "0"))
        outcome = through(lambda i: tokenizer.encode_batch([str(i)] * 20)[-1].ids[0])
        return outcome, os.environ.get("TOKENIZERS_PARALLELISM", "")

    assert on_ranks(1, rank) == [(WITH_WORKERS, setting)] and "forked" not in capfd.readouterr().err


def test_a_hook_that_uses_cuda(monkeypatch):
    """With a stand-in that fails in a fork as CUDA does. tests/test_gpu.py has the real one."""
    rank = os.getpid()

    def cuda(tensor):
        if os.getpid() != rank:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return tensor

    monkeypatch.setattr(torch.Tensor, "cuda", cuda)
    assert_without_workers(through(lambda i: torch.tensor(i).cuda()), "CUDA")


def test_a_process_that_may_have_no_children(monkeypatch):
    import multiprocessing

    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert_without_workers(through(int), "daemonic")


def test_a_program_that_does_not_want_forks():
    assert_without_workers(through(int, multiprocessing_context="spawn"), "Give num_workers a number")


def test_large_batches_need_no_dev_shm(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    monkeypatch.setattr("multiprocessing.RawArray", full)

    class Large(ShardedDataModule):
        def collate(self, samples, split):
            return torch.full((1 << 18,), samples[0])

    loader, before = Large(FromDataset(range(60)), batch_size=1, shuffle=False).loader("train"), os.listdir("/dev/shm")
    assert [int(batch[-1]) for batch in loader] == list(range(60)) and len(loader.stream.worker_pids()) == 3
    assert not [name for name in set(os.listdir("/dev/shm")) - set(before) if str(os.getpid()) in name]


@pytest.mark.long
def test_ddp_spawn(tmp_path):
    (tmp_path / "train.py").write_text(f"""{EAGER}
import lightning as L, torch
from lightning_shards import FromDataset, ShardedDataModule

class Sums(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.total = torch.nn.Parameter(torch.zeros(1)), 0
    def training_step(self, batch, batch_idx):
        self.total += batch.sum()
        return self.weight.sum()
    def on_train_end(self):
        workers = len(self.trainer.train_dataloader.stream.worker_pids())
        self.print("total", int(self.all_gather(self.total).sum()), "workers", workers)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

class Doubled(ShardedDataModule):
    def transform(self, record, split):
        return 2 * record

if __name__ == "__main__":
    options = dict(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", **options)
    trainer.fit(Sums(), Doubled(FromDataset(range(200)), batch_size=2))
""")
    assert "total 39800 workers 2" in run_command(sys.executable, tmp_path / "train.py")


def test_a_class_that_a_notebook_defines(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    for name in "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    code = f"""{EAGER}
from typing import NamedTuple
from lightning_shards import FromDataset, ShardedDataModule

class Pair(NamedTuple):
    x: int
    y: int

class Pairs(ShardedDataModule):
    def transform(self, record, split):
        if record == 150:
            print("a hook may print")
        return Pair(record, -record)

loader = Pairs(FromDataset(range(200)), batch_size=2).loader("train")
assert sum(int(batch.y.sum()) for batch in loader) == -19900 and len(loader.stream.worker_pids()) == 2
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    NotebookClient(notebook, timeout=90, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[0].execution_count == 1
