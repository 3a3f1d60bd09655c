"""Injects faults at random moments into a job of 2 ranks x 2 workers, and resumes it after each.

The model's weights count each record's gradients in each epoch, so a record that was lost or repeated shows at the
end. A job has ended when its last process is gone. For a bad line, the clock runs from the start of `fit`. The
seed fixes the faults and their delays; the line that each one meets depends on timing. The exit code is 1 if anything
is wrong.

With `--launcher none`, nothing ends a rank from outside, as under a bare `srun`. With `--launcher lightning`, the job
is a script whose rank 0 starts rank 1, which costs the imports each time. Faults "under ddp_fork" have that launcher.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import av
import lightning as L
import psutil
import torch
import torch._dynamo  # The first optimizer imports it, which would take a second in every job.
from data import print_header, print_row
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from lightning_shards import JsonLines, ShardedDataModule

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.http_server import Fault, HttpServer

RECORDS, BAD_LINES, MOST_EPOCHS = 4000, [1234, 3210], 64
RANKS, WORKERS, ACCUMULATE = 2, 2, 2
MUST_END_WITHIN = 30
HOOKS = [
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
]
# What ends a job, and what its output must then show.
ENDINGS = {
    "error in a hook": "ZeroDivisionError",
    "bad line": "train.jsonl, line",
    "killed worker": "killed by SIGKILL",
    "killed rank": "",
    "SIGTERM": "SIGTERM",
    "Ctrl-C": "KeyboardInterrupt",
    "out of memory": "OutOfMemoryError",
    "error in a file": "ZeroDivisionError",
}
# Each is an ending, and what is special about the job.
FAULTS = {
    **{ending: (ending, None) for ending in list(ENDINGS)[:6]},
    "out of memory at different layers": ("out of memory", None),
    "SIGTERM with validation by the clock": ("SIGTERM", "clock"),
    "error under ddp_fork": ("error in a hook", "fork"),
    "SIGTERM under ddp_fork": ("SIGTERM", "fork"),
    "SIGTERM in predict": ("SIGTERM", "predict"),
    "error in an outage": ("error in a hook", "outage"),
    "Ctrl-C in an outage": ("Ctrl-C", "outage"),
    "error while indexing": ("error in a file", "indexing"),
    "Ctrl-C while indexing": ("Ctrl-C", "indexing"),
    "SIGTERM with PyAV in workers": ("SIGTERM", "PyAV"),
}


class Endless(JsonLines):
    """As files that are too large to wait for."""

    def scan(self, file):
        block, folder = next(super().scan(file)), Path(file.name).parent
        for rank in range(RANKS):
            (folder / f"began {rank}").touch()
        while not (file.name.endswith("b.jsonl") and (folder / "broken").exists()):
            time.sleep(0.05)
            yield block
        raise ZeroDivisionError


class Images(ShardedDataModule):
    uses_pyav = False

    def transform(self, record, split):
        if self.uses_pyav:
            av.VideoFrame(64, 64, "gray").reformat(32, 32, threads=2)
        return {"id": record["id"], "pixels": torch.zeros(1 << 15)}  # A batch goes through shared memory.


class Counts(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(MOST_EPOCHS, RECORDS))
        self.layers = torch.nn.ParameterList(torch.ones(1000) for _ in range(4))
        self.steps_to_run_out = -1

    def training_step(self, batch, batch_idx):
        is_real = not self.trainer.datamodule.batch_info(batch_idx).is_padding
        loss = -self.counts[self.current_epoch, batch["id"]].sum() * RANKS * ACCUMULATE * is_real
        reduces = (batch_idx + 1) % ACCUMULATE == 0
        self.steps_to_run_out -= reduces
        for number, layer in enumerate(self.layers):
            loss = loss + 0 * layer.sum()
            if self.steps_to_run_out == 0 and number == 2 * self.global_rank:
                loss.register_hook(self.run_out)
        return loss

    def run_out(self, gradient):
        raise torch.OutOfMemoryError

    def predict_step(self, batch):
        time.sleep(0.25)  # All of them take longer than a job may take to end.

    def validation_step(self, batch):
        self.log("mean", batch["id"].float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Obeys(L.Callback):
    """Says when training has begun, and raises in a hook once a file tells it to."""

    def __init__(self, folder):
        def check(hook):
            def run(trainer, *args, **kwargs):
                if not (started := folder / f"rank {trainer.global_rank}").is_symlink():
                    started.symlink_to(str(os.getpid()))
                if (folder / f"raise {trainer.global_rank} {hook}").exists():
                    (folder / "raised").touch()
                    raise ZeroDivisionError
                if (folder / "outage").exists():
                    time.sleep(0.02)  # The fault comes while the window in hand lasts, and the next is being fetched.

            return run

        for hook in [*HOOKS, "on_predict_batch_start"]:
            setattr(self, hook, check(hook))
        self.on_fit_start = lambda trainer, module: (folder / f"began {trainer.global_rank}").touch()
        self.on_predict_start = self.on_fit_start
        self.on_exception = lambda trainer, *_: trainer.model and (folder / "on_exception").touch()


def train(folder):
    """One rank of the job in this folder. The data and the checkpoints are in its parent."""
    options, root = json.loads((folder / "options").read_text()), folder.parent
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    special, path = options.get("special"), root / "train.jsonl"
    data = Images(path, root / "val.jsonl", predict=path, batch_size=8, num_workers=WORKERS, cache_dir=root)
    data.on_error, data.shuffle_buffer = options["on_error"], "256KB"
    if special == "outage":
        data.train, data.num_workers = f"{options['url']}/train.jsonl", 0
    elif special == "indexing":
        data.val = Endless([shutil.copy(path, folder / name) for name in ("a.jsonl", "b.jsonl")])
    elif special == "PyAV":
        data.uses_pyav = True
        data.transform({"id": 0}, "train")
    saver = ModelCheckpoint(root, every_n_train_steps=10, save_last=True, save_top_k=0, save_on_exception=True)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=DDPStrategy(start_method="fork" if special == "fork" else "popen", bucket_cap_mb=0.001),
        val_check_interval=timedelta(seconds=0.2) if special == "clock" else None,
        max_epochs=options["epochs"],
        accumulate_grad_batches=ACCUMULATE,
        callbacks=[Obeys(folder), saver],
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
    )
    model = Counts()
    model.steps_to_run_out = options.get("steps_to_run_out", -1)
    if special == "predict":
        return trainer.predict(model, data, return_predictions=False)
    trainer.fit(model, data, ckpt_path="last")
    if trainer.is_global_zero:
        torch.save(model.counts.detach(), root / "counts")


def forked_rank(folder, rank, environment):
    os.setsid()
    os.environ.update(environment, **{} if rank is None else {"LOCAL_RANK": str(rank)})
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    train(folder)


def serve(server, root):
    """The store is down while the folder of a job has a file that says so."""

    def fault_for(request):
        for outage in root.glob("*/outage"):
            outage.with_name("refused").touch()
            return Fault(503)

    server.fault_for = fault_for
    server.serve_forever()


class Job:
    def __init__(self, folder, launcher, **options):
        self.folder = folder
        folder.mkdir()
        (folder / "options").write_text(json.dumps(options))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        if launcher == "lightning":
            with open(folder / "log", "a") as log:
                command, environment = [sys.executable, __file__, "--job", folder], os.environ | environment
                self._started = [
                    subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
                ]
        else:
            fork = multiprocessing.get_context("fork")
            ranks = [None] if options.get("special") == "fork" else range(RANKS)
            self._started = [fork.Process(target=forked_rank, args=(folder, rank, environment)) for rank in ranks]
            for process in self._started:
                process.start()

    def processes(self):
        """All that live, orphans too."""
        sessions, found = {process.pid for process in self._started}, []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if (process.pid in sessions or os.getsid(process.pid) in sessions) and process.status() != "zombie":
                    found.append(process)
        return found

    def rank(self, number):
        return psutil.Process(int(os.readlink(self.folder / f"rank {number}")))

    def wait(self, seconds, condition=lambda: False):
        deadline = time.monotonic() + seconds
        while self.processes() and not condition() and time.monotonic() < deadline:
            time.sleep(0.02)

    def inject(self, fault, chance):
        rank, hook, worker = chance.randrange(RANKS), chance.choice(HOOKS), chance.randrange(WORKERS)
        to_all = fault == "Ctrl-C" or (fault == "SIGTERM" and chance.random() < 0.5)
        # A bad line may have ended the job first.
        with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
            if fault == "error in a hook":
                (self.folder / f"raise {rank} {hook}").touch()
            elif fault == "killed worker":
                ranks = [self.rank(number) for number in range(RANKS)]
                [child for child in ranks[rank].children() if child not in ranks][worker].kill()
            elif fault == "killed rank":
                self.rank(rank).kill()
            elif fault == "error in a file":
                (self.folder / "broken").touch()
            else:
                for process in self.processes() if to_all else [self.rank(rank)]:
                    process.send_signal(signal.SIGTERM if fault == "SIGTERM" else signal.SIGINT)

    def kill(self):
        """Returns how many processes were left."""
        left = self.processes()
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return len(left)


def write_data(root):
    lines = ["{" if number in BAD_LINES else json.dumps({"id": number, "text": "x" * 500}) for number in range(RECORDS)]
    (root / "train.jsonl").write_text("\n".join(lines))
    (root / "val.jsonl").write_text("\n".join(lines[:100]))


def one_fault(folder, launcher, url, name, chance):
    """The seconds until the job had ended, or None if it never met the fault, and what was wrong."""
    fault, special = FAULTS[name]
    # Past a bad line, a job can only go with "skip". The two settings form their batches in different ways.
    on_error = "raise" if fault == "bad line" or (name in ENDINGS and chance.random() < 0.4) else "skip"
    options = {"steps_to_run_out": chance.randrange(3, 20)} if fault == "out of memory" else {}
    job = Job(folder, launcher, on_error=on_error, epochs=MOST_EPOCHS, special=special, url=url, **options)
    try:
        job.wait(120, lambda: len(list(folder.glob("began *"))) == RANKS)
        began = time.monotonic()
        if fault not in ("bad line", "out of memory"):
            job.wait(120, lambda: special == "indexing" or len(list(folder.glob("rank *"))) == RANKS)
            time.sleep(chance.uniform(0, 1.5))
            if special == "outage":
                (folder / "outage").touch()
                job.wait(120, (folder / "refused").exists)
            began = time.monotonic()
            job.inject(fault, chance)
            if special == "outage" and fault == "error in a hook":
                job.wait(5, (folder / "raised").exists)
                if not (folder / "raised").exists():
                    return None, 0  # The ranks already wait for the store, as they should, and reach no hook.
        if fault == "killed worker":
            job.wait(10)
            if len(job.processes()) == RANKS * (1 + 2 * WORKERS):
                return None, 0  # It was idle, and was replaced with the others at the next epoch's start.
        job.wait(2 * MUST_END_WITHIN)
        seconds = time.monotonic() - began
    finally:
        left = job.kill()
        (folder / "outage").unlink(missing_ok=True)
    log = (folder / "log").read_text()
    met_bad_line = fault != "bad line" and on_error == "raise" and ENDINGS["bad line"] in log
    problems = [f"{left} processes were left"] * bool(left) + [f"it took {seconds:.0f} s"] * (seconds > MUST_END_WITHIN)
    problems += ["the error is not shown"] * (ENDINGS[fault] not in log and not met_bad_line)
    problems += ["no rank called on_exception"] * (special == "fork" and not (folder / "on_exception").exists())
    problems += ["the checkpoint was refused"] * ("ResumeError" in log)
    if problems:
        print(f"Job {folder.name}, {name}: {', '.join(problems)}.\n{log}", file=sys.stderr)
    return None if met_bad_line else seconds, len(problems)


def soak(root, url, options):
    chance, seconds, problems = random.Random(options.seed), defaultdict(list), 0
    kinds = options.only or list(FAULTS)
    rounds = [chance.sample(kinds, len(kinds)) for _ in range(options.faults)]
    faults = [fault for each in rounds for fault in each][: options.faults]
    shared_before, jobs = set(os.listdir("/dev/shm")), 0
    for fault in faults:
        took = None
        while took is None:
            jobs += 1
            its_chance = random.Random(f"{options.seed} {jobs}")
            took, wrong = one_fault(root / str(jobs), options.launcher, url, fault, its_chance)
            problems += wrong
        seconds[fault].append(took)
        print(f"{sum(map(len, seconds.values()))}: {fault}, {took:.1f} s", file=sys.stderr)
    epochs = torch.load(root / "last.ckpt")["epoch"] + 2 if (root / "last.ckpt").exists() else 1
    last = Job(root / "last", options.launcher, on_error="skip", epochs=epochs)
    last.wait(300)
    problems += last.kill()
    expected = torch.zeros(MOST_EPOCHS, RECORDS)
    expected[:epochs], expected[:, BAD_LINES] = 1, 0
    counts, shared = torch.load(root / "counts"), set(os.listdir("/dev/shm")) - shared_before
    lost, repeated = int((counts < expected).sum()), int((counts > expected).sum())

    print_header("Fault", "Jobs", "Median seconds to end", "Longest")
    for fault, times in sorted(seconds.items()):
        print_row(fault, len(times), f"{sorted(times)[len(times) // 2]:.1f}", f"{max(times):.1f}")
    print(f"\n{jobs - len(faults)} more jobs never met their fault. Problems in jobs: {problems}.")
    print(f"In {epochs} epochs, records lost: {lost}, repeated: {repeated}. Files left in /dev/shm: {len(shared)}.")
    return problems + lost + repeated + len(shared) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--launcher", choices=["none", "lightning"], default="none", help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="FAULT", help="of: %(choices)s")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return train(options.job)
    with tempfile.TemporaryDirectory() as name:
        write_data(root := Path(name))
        # In a process of its own, since this one forks.
        server = HttpServer(root)
        multiprocessing.get_context("fork").Process(target=serve, args=(server, root), daemon=True).start()
        sys.exit(not soak(root, server.url, options))


if __name__ == "__main__":
    main()
