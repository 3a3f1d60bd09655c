"""Trains real models on one GPU, in bf16, and gives each loader's share of the ceiling.

The ceiling is the same Trainer on batches that already lie on the GPU. Without a GPU, the step only sleeps. It needs
torchvision, transformers and torchcodec on a GPU, and downloads GPT-2's tokenizer unless $TOKENIZER names its file.
"""

import argparse
import gc
import logging
import os
import tempfile
import time
import warnings
from contextlib import closing, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import lightning as L
import psutil
import torch

from .jobs import HAS_GPU, JOBS

DEVICE = "cuda" if HAS_GPU else "cpu"
COLUMNS = "{:18} {:24} {:>20} {:>8} {:>8} {:>9} {:>9} {:>8} {:>9}"


class Figures(NamedTuple):
    steps_per_second: float
    loading_ms: float
    """CPU time of the training thread between two steps."""
    elsewhere_ms: float
    """CPU time of its process's other threads for each step, which bounds how long they hold the GIL."""
    workers: int
    gpu_share: float


class Clock(L.Callback):
    def __init__(self, warm, seconds):
        self.warm, self.seconds, self.steps, self.between = warm, seconds, 0, 0.0
        self.first = self.start = self.figures = self.ended = None

    def on_train_batch_start(self, *_):
        self.between += time.thread_time() - self.ended if self.start else 0

    def on_train_batch_end(self, trainer, *_):
        now = time.perf_counter()
        self.first, self.steps = self.first or now, self.steps + bool(self.start)
        if not self.start and now - self.first > self.warm:
            self.start = self.readings()
        elif self.start and not self.figures and now - self.start[0] > self.seconds:
            seconds, elsewhere = (end - start for end, start in zip(self.readings(), self.start, strict=True))
            stream = getattr(trainer.train_dataloader, "stream", None)
            workers, share = (len(stream.worker_pids()), stream._chain.workers.tasks.gpu_share) if stream else (0, 0)
            each = 1000 / self.steps
            self.figures = Figures(self.steps / seconds, self.between * each, elsewhere * each, workers, share)
            trainer.should_stop = True
        self.ended = time.thread_time()

    @staticmethod
    def readings():
        if HAS_GPU:
            torch.cuda.synchronize()
        return time.perf_counter(), time.process_time() - time.thread_time()


class Resident:
    def __init__(self, data):
        data.num_workers = 0
        with closing(data.loader("train", device=DEVICE)) as loader:
            self.batches = list(islice(loader, 2))

    def __iter__(self):
        return cycle(self.batches)


@contextmanager
def limited_to(cores):
    def allow(some):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, some)

    before = os.sched_getaffinity(0)
    allow(sorted(before)[:cores])
    try:
        yield
    finally:
        allow(before)


def measure(model, data, warm, seconds):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    clock, precision = Clock(warm, seconds), "bf16-mixed" if HAS_GPU else "32-true"
    trainer = L.Trainer(
        accelerator=DEVICE, devices=1, precision=precision, benchmark=True, max_epochs=-1, callbacks=[clock], **quiet
    )
    trainer.fit(model, data)
    model.trainer = trainer = data = None
    gc.collect()
    return clock.figures


def main():
    parser = argparse.ArgumentParser("make bench-gpu", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--loaders", nargs="+", help="only those with these names")
    parser.add_argument("--rounds", type=int, default=3, help="the figures are their medians (%(default)s)")
    parser.add_argument("--warm", type=float, default=6, help="seconds of training before the clock (%(default)s)")
    parser.add_argument("--seconds", type=float, default=4, help="on the clock (%(default)s)")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "lightning-shards-bench-gpu"))
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning[.]")
    # Files are made before CUDA starts, since that forks.
    jobs = {name: JOBS[name](options.folder) for name in options.jobs}
    print(
        torch.cuda.get_device_name() if HAS_GPU else "No GPU: the steps sleep.",
        f"{os.cpu_count()} cores, torch {torch.__version__}",
    )
    print(COLUMNS.format("job", "loader", "a second", "share", "step ms", "between", "elsewhere", "workers", "on GPU"))
    for name, job in jobs.items():
        model, resident = job.model(), Resident(job.loaders["ours"]())
        loaders = {key: make for key, make in job.loaders.items() if key in (options.loaders or job.loaders)}
        rounds = {key: [] for key in ("ceiling", *loaders)}
        with limited_to(job.cores):
            for _ in range(options.rounds):
                rounds["ceiling"].append(measure(model, resident, options.warm / 6, options.seconds / 2))
                for key, make in loaders.items():
                    rounds[key].append(measure(model, make(), options.warm, options.seconds))
        ceiling = median(one.steps_per_second for one in rounds["ceiling"])
        for key, figures in rounds.items():
            rate, between, elsewhere, workers, share = map(median, zip(*figures, strict=True))
            times = (f"{value:.2f}" for value in (rate / ceiling, 1000 / rate, between, elsewhere))
            print(
                COLUMNS.format(
                    name, key, f"{rate * job.per_step:,.0f} {job.unit}", *times, f"{workers:g}", f"{share:.0%}"
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
