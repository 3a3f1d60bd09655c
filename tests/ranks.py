"""Real ranks for tests: forked processes that meet over gloo on loopback, with a time-out."""

import faulthandler
import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import lightning as L
import torch
import torch._dynamo  # The first optimizer imports it, which would take a second in every rank.
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_shards import ShardedDataModule

TIMEOUT = 90


class Failed:
    """The result of a rank that raised or died."""

    def __init__(self, text):
        self.text = text


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def on_ranks(world_size, function, *, may_fail=False):
    """What `function()` returns on each rank. A hang is a failure."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, str(rank)) for rank in range(world_size)]
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(target=_be_rank, args=(rank, world_size, port, function, results[rank]))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            time.sleep(0.01)
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for rank in hung:
            os.kill(processes[rank].pid, signal.SIGUSR2)
            time.sleep(0.5)
        for process in processes:
            try:  # noqa: SIM105
                os.killpg(process.pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
            process.join()
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else Failed("died") for path in results]
    failures = "\n".join(outcome.text for outcome in outcomes if isinstance(outcome, Failed))
    assert not hung, f"ranks {hung} hung\n{failures}"
    assert may_fail or not failures, failures
    return outcomes


def _be_rank(rank, world_size, port, function, result):
    # If it hangs, this shows where.
    faulthandler.register(signal.SIGUSR2, file=2)
    os.setpgrp()
    os.chdir(result.parent)
    os.environ.update(LOCAL_RANK=str(rank), TEST_WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    try:
        outcome = function()
    except BaseException:
        outcome = Failed(traceback.format_exc())
    result.write_bytes(pickle.dumps(outcome))


def run_command(*command):
    """What a program prints, which may start ranks of its own. A hang is a failure."""
    environment = {**os.environ, "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"PET_MASTER_PORT": environment["MASTER_PORT"]}  # For torchrun.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=150)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    return output


def make_trainer(**options):
    devices = int(os.environ.get("TEST_WORLD_SIZE", 1))
    defaults = {
        "accelerator": "cpu",
        "devices": devices,
        "strategy": "ddp" if devices > 1 else "auto",
        "plugins": [LightningEnvironment()],
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": any(
            isinstance(c, L.pytorch.callbacks.Checkpoint) for c in options.get("callbacks", [])
        ),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**defaults | options)


def without_warnings(function, but="$^"):
    """Fails on any warning but those of Lightning's own use of torch, and those that match `but`."""

    def strict():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", but)
            outcome = function()
        noise = DeprecationWarning, FutureWarning, ResourceWarning
        texts = [str(warning.message) for warning in caught if not issubclass(warning.category, noise)]
        assert not texts, texts
        return outcome

    return strict


def warnings_from(function, *words):
    """The texts of its warnings that hold one of these."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    texts = [str(warning.message) for warning in caught]
    return [text for text in texts if any(word in text for word in words)]


def write_records(path, count, start=0):
    path.write_text("".join(json.dumps({"id": i, "text": f"record {i}"}) + "\n" for i in range(start, start + count)))
    return path


class Noisy(ShardedDataModule):
    def transform(self, record, split):
        return {**record, "noise": torch.rand(()).item()}


class Trains(L.LightningModule):
    """Notes what it is given."""

    def __init__(self, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.estimates = estimates
        self.steps = []

    def training_step(self, batch, batch_idx):
        ids, info = batch["id"].tolist(), self.trainer.datamodule.batch_info(batch_idx)
        noise = batch["noise"].tolist() if "noise" in batch else None
        step = {"epoch": self.current_epoch, "batch_idx": batch_idx, "ids": ids, "noise": noise}
        self.steps.append(step | {"info": info, "logged_as": self.trainer.fit_loop.epoch_loop._batches_that_stepped})
        target = torch.stack([batch["id"].float().sin().mean(), batch.get("noise", torch.zeros(1)).float().mean()])
        return (self.weight - target).square().sum()

    def configure_optimizers(self):
        if self.estimates:
            self.estimate = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Evaluates(Trains):
    def __init__(self, estimates=False):
        super().__init__(estimates)
        self.validations = []

    def on_validation_epoch_start(self):
        self.seen = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        info = self.trainer.datamodule.batch_info(batch_idx, dataloader_idx)
        assert info.ids in (None, batch["id"].tolist())
        self.seen += [] if info.is_padding else [(dataloader_idx, i) for i in batch["id"].tolist()]
        self.log("mean", batch["id"].double().mean(), sync_dist=True, batch_size=info.weight)

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.validations.append({"epoch": self.current_epoch, "step": self.global_step, "seen": self.seen})

    def predict_step(self, batch, batch_idx):
        return batch, self.trainer.datamodule.batch_info(batch_idx)


def ids_of(ranks, epoch=0):
    """The sorted ids that lists of steps hold for an epoch, padding aside."""
    steps = [step for steps in ranks for step in steps if step["epoch"] == epoch and not step["info"].is_padding]
    return sorted(i for step in steps for i in step["ids"])
