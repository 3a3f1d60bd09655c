"""Pre-emption: SIGTERM, SLURM's requeue and Ctrl-C."""

import os
import random
import signal
import threading
import time
from datetime import timedelta

import psutil
import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_shards import PredictionWriter, ShardedDataModule
from tests.counting import Counting
from tests.ranks import make_trainer, on_ranks, write_records
from tests.trainer.faults.test_failure import RECORDS, RIGHT, At, assert_resumes, fail, fit


@pytest.fixture
def data(tmp_path):
    train, val = write_records(tmp_path / "train.jsonl", RECORDS), write_records(tmp_path / "val.jsonl", 20)
    return ShardedDataModule(train, val, batch_size=4, num_workers=1)


def sends(signum, delay=0.0):
    """To the rank and then its workers, as a scheduler or a terminal does, at whatever line the rank is."""

    def send():
        rank = psutil.Process()
        for process in [rank, *rank.children()]:
            process.send_signal(signum)

    return lambda trainer: threading.Timer(delay, send).start() if delay else send()


class Slow(Counting):
    def training_step(self, batch, batch_idx):
        time.sleep(0.01)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("ranks", [[1], [0, 1]], ids=["one rank", "both"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))])
def test_sigterm_saves_and_ends(data, tmp_path, ranks, seed):
    def job():
        step = random.Random(seed).randrange(1, 25)
        delay = random.Random(f"{seed} {os.environ['LOCAL_RANK']}").uniform(0.001, 0.05)
        fit(data, tmp_path, At(ranks, sends(signal.SIGTERM, delay), step=step), model=Slow)

    for outcome in on_ranks(2, job, may_fail=True):
        assert outcome.text.endswith("SIGTERMException\n")
    assert_resumes(data, tmp_path)


def test_ctrl_c_saves_and_ends(data, tmp_path):
    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fit(data, tmp_path, At([0, 1], sends(signal.SIGINT, 0.005)), model=Slow)

    for outcome in on_ranks(2, job, may_fail=True):
        assert "KeyboardInterrupt" in outcome.text and outcome.text.endswith("SystemExit: 1\n")
    assert_resumes(data, tmp_path)


@pytest.mark.parametrize("moment", ["inside", "after"])
def test_ctrl_c_at_an_update_trains_that_batch_once(data, tmp_path, moment):
    class Interrupted(Counting):
        def interrupt(self, *args):
            if self.global_step in (7, 8) and self.counts.sum() == 8 * 4:
                signal.raise_signal(signal.SIGINT)

        def on_train_start(self):
            if moment == "inside":
                self.trainer.optimizers[0].register_step_post_hook(self.interrupt)

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            if moment == "after":
                self.interrupt()

    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(SystemExit):
            fit(data, tmp_path, model=Interrupted)
        return fit(data, tmp_path, resumes=True)

    assert on_ranks(1, job) == [{"counts other than 1": {}, "global_step": 80, "scheduler steps": [80, 2]}]


def test_slurm_requeues_once_and_the_next_job_goes_on_from_there(data, tmp_path, monkeypatch):
    """Lightning's own SLURM code runs, with a script in place of `scontrol`."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def job(*callbacks):
        rank = os.environ["LOCAL_RANK"]
        os.environ.update(SLURM_JOB_ID="77", SLURM_JOB_NAME="job", SLURM_NODELIST="127.0.0.1", SLURM_NODEID="0")
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_PROCID=rank, SLURM_LOCALID=rank)
        model, options = Slow(RECORDS), {"plugins": [SLURMEnvironment()], "default_root_dir": tmp_path}
        trainer = make_trainer(max_epochs=2, callbacks=list(callbacks), **options)
        trainer.fit(model, data)
        return model.outcome(), os.path.basename(trainer.ckpt_path or "")

    class Later(At):
        pass

    class Last(At):
        pass

    warned = At([0], sends(signal.SIGUSR1, 0.003), step=7), Later([1], sends(signal.SIGUSR1), step=12)
    ended = on_ranks(2, lambda: job(*warned, Last([0, 1], sends(signal.SIGTERM), step=15)), may_fail=True)
    assert all(outcome.text.endswith("SIGTERMException\n") for outcome in ended)
    assert (tmp_path / "calls").read_text() == "requeue 77\n"
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert on_ranks(2, job) == [(RIGHT, "hpc_ckpt_1.ckpt")] * 2


def test_sigterm_in_the_last_step_saves_and_ends(data, tmp_path):
    def job():
        fit(data, tmp_path, At([1], sends(signal.SIGTERM), step=RIGHT["global_step"] - 1))

    for outcome in on_ranks(2, job, may_fail=True):
        assert outcome.text.endswith("SIGTERMException\n")
    assert on_ranks(2, lambda: fit(data, tmp_path, resumes=True)) == [RIGHT] * 2


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return True


@pytest.mark.parametrize(
    ("stage", "size", "ranks", "kind"),
    [
        ("predict", 1, [0], ShardedDataModule),
        ("predict", 2, [1], ShardedDataModule),
        ("predict", 2, [0], Keeps),
        pytest.param("predict", 2, [0, 1], Keeps, marks=pytest.mark.long),
        pytest.param("validate", 2, [1], Keeps, marks=pytest.mark.long),
        pytest.param("test", 2, [0], ShardedDataModule, marks=pytest.mark.long),
    ],
)
def test_sigterm_outside_fit_stops_after_the_step(data, tmp_path, stage, size, ranks, kind):
    class Terminated(Counting):
        def predict_step(self, batch, batch_idx):
            if batch_idx == 3 and self.global_rank in ranks:
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.05)
            self.last = batch_idx
            return batch["id"]

        validation_step = test_step = predict_step

    def job():
        model, trainer = Terminated(RECORDS), make_trainer(callbacks=[PredictionWriter(tmp_path / "out.jsonl")])
        with pytest.raises(SystemExit) as stop:
            getattr(trainer, stage)(model, datamodule=kind(None, many, many, many, batch_size=1))
        return stop.typename, stop.value.code, model.last

    many = write_records(tmp_path / "many.jsonl", 2000)
    for rank, (name, code, last) in enumerate(on_ranks(size, job)):
        assert (name, code) == ("SIGTERMException", None)
        assert last == 3 if ranks == [rank] else last < 999
    assert not (tmp_path / "out.jsonl").exists()


class Timed(Counting):
    """For rank 1 alone, an hour passes in steps 4 and 11."""

    validated = ()

    def on_train_batch_end(self, *args):
        if self.global_rank == 1 and self.global_step in (4, 11) and not self.trainer.ckpt_path:
            self.trainer._last_val_time -= 3600

    def validation_step(self, batch, batch_idx):
        self.log("mean", batch["id"].float().mean(), sync_dist=True)

    def on_validation_end(self):
        self.validated += (self.global_step,)

    def outcome(self):
        return super().outcome(), self.validated, self.trainer.fit_loop.epoch_loop._batches_that_stepped


BY_THE_CLOCK = {"model": Timed, "val_check_interval": timedelta(hours=1), "num_sanity_val_steps": 0}


def test_ranks_validate_together_when_one_clock_says_so(data, tmp_path):
    assert on_ranks(2, lambda: fit(data, tmp_path, **BY_THE_CLOCK)) == [(RIGHT, (5, 12), 40)] * 2


@pytest.mark.long
def test_a_validation_by_the_clock_that_was_cut_short_runs_after_the_resume(data, tmp_path):
    stop = At([0, 1], fail, "on_validation_batch_end", step=5)
    on_ranks(2, lambda: fit(data, tmp_path, stop, **BY_THE_CLOCK), may_fail=True)
    assert on_ranks(2, lambda: fit(data, tmp_path, resumes=True, **BY_THE_CLOCK)) == [(RIGHT, (5,), 40)] * 2
