"""DataMonitor's verdict on 8 planted cases, on 2 ranks, and its cost in a step of 10 ms. It is laid out for 2 cores."""

import json
import logging
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from ranks import on_ranks

from lightning_shards import DataMonitor, Files, ShardedDataModule

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.http_server import HttpServer

STEPS, BATCH = 200, 8


class Model(L.LightningModule):
    def __init__(self, seconds):
        super().__init__()
        self.weight, self.seconds = torch.nn.Parameter(torch.zeros(1)), seconds

    def training_step(self, batch, batch_idx):
        time.sleep(self.seconds[self.global_rank])
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Decodes(ShardedDataModule):
    def transform(self, record, split):
        compute(0.002)
        return record


class Waits(ShardedDataModule):
    def transform(self, record, split):
        time.sleep(0.002)
        return record


class Collates(ShardedDataModule):
    def keep(self, record, split):
        return True

    def collate(self, samples, split):
        compute(0.01)
        return len(samples)


class ByTheByte(ShardedDataModule):
    def transform(self, record, split):
        compute(len(record["text"]) * 2e-7)
        return record["id"]


class Timed(DataMonitor):
    """Adds up the time in the monitor's hooks, which a difference of two runs would drown in noise."""

    spent = 0.0

    def timed(name):
        def hook(self, *arguments):
            began = time.perf_counter()
            getattr(DataMonitor, name)(self, *arguments)
            self.spent += time.perf_counter() - began

        return hook

    on_train_batch_start, on_before_backward = timed("on_train_batch_start"), timed("on_before_backward")
    on_train_batch_end = timed("on_train_batch_end")


def fit(data, seconds, folder):
    def rank(number):
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        torch.set_num_threads(1)
        monitor, logger = Timed(), CSVLogger(folder, version=0)
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=[monitor], logger=logger, **quiet)
        trainer.fit(Model(seconds), data)
        return monitor.verdict, monitor.spent

    return on_ranks(2, rank)


def cost_of_timing(path):
    """What timing the stages and each record adds to a step of 32 records, without workers."""

    class Passes(ShardedDataModule):
        def transform(self, record, split):
            return record["id"]

    def a_step(is_timed):
        loader = Passes(path, batch_size=32, cache_dir=path.parent).loader("train")
        loader.stream.stats.is_timed, began = is_timed, time.perf_counter()
        steps = sum(1 for _ in range(5) for _ in loader)
        return (time.perf_counter() - began) / steps

    return median(a_step(True) - a_step(False) for _ in range(9))


def write(path, huge=None):
    records = ({"id": i, "text": "x" * (5_000_000 if i == huge else 100)} for i in range(2 * STEPS * BATCH))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def main():
    with tempfile.TemporaryDirectory() as temporary, HttpServer(folder := Path(temporary)) as server:
        path, huge = write(folder / "data.jsonl"), write(folder / "huge.jsonl", huge=1000)
        (folder / "files").mkdir()
        for number in range(STEPS * BATCH):
            (folder / "files" / f"{number}.jpg").write_bytes(b"x" * 100)
        server.delay = 0.4
        options, quick = {"batch_size": BATCH, "num_workers": 1, "cache_dir": folder}, (0.005, 0.005)
        slow_store = ShardedDataModule(Files(f"{server.url}/files/"), **options)
        cases = {
            "slow store": (slow_store, quick, "Storage is slow"),
            "slow decoding in a hook": (Decodes(path, **options), quick, "The transform is slow, and computes"),
            "a hook that waits": (Waits(path, **options), quick, "The transform is slow, and waits"),
            "slow collate": (Collates(path, **options), quick, "Collation is slow"),
            "one huge record": (ByTheByte(huge, shuffle=False, **options), quick, "huge.jsonl, line 1001"),
            "one slow rank": (ShardedDataModule(path, **options), (0.005, 0.015), "Rank 1 is slow"),
            "too many workers": (Decodes(path, **options | {"num_workers": 4}), quick, "more workers than cores"),
            "none": (ShardedDataModule(path, **options), (0.01, 0.01), ""),
        }
        for name, (data, seconds, expected) in cases.items():
            (verdict, spent), (_, other) = fit(data, seconds, folder)
            cause = verdict.partition("Cause: ")[2].partition("\n")[0]
            is_right = expected in cause if expected else not cause
            print(f"{name}: {'right' if is_right else 'WRONG'}\n  " + verdict.replace("\n", "\n  "), flush=True)
        hooks, timing = max(spent, other) / STEPS, cost_of_timing(path)
        print(f"\nIts hooks take {hooks * 1e6:.0f} us of a step, and the timers {timing * 1e6:.0f} us: ", end="")
        print(f"{(hooks + timing) / 0.01:.2%} of 10 ms.")


if __name__ == "__main__":
    main()
