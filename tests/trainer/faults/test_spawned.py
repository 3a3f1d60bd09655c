"""Ranks that `multiprocessing` starts save and end as others do, and their parent ends with them."""

import os
import signal

import psutil
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shards import ShardedDataModule
from tests.counting import Counting
from tests.ranks import make_trainer, on_ranks, wait_until, write_records
from tests.trainer.faults.test_failure import RECORDS, assert_resumes, fail, short_waits  # noqa: F401 - a fixture


class Acts(Counting):
    """Unlike `At`, it can be pickled."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 7 and self.global_rank == self.rank:
            self.act(self.trainer)


def terminate(trainer):
    signal.raise_signal(signal.SIGTERM)


def interrupt(trainer):
    signal.raise_signal(signal.SIGINT)


def launch(data, folder, strategy, rank, act):
    del os.environ["LOCAL_RANK"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, saver = Acts(RECORDS), ModelCheckpoint(folder, save_on_exception=True, save_last=True)
    model.rank, model.act = rank, act
    make_trainer(devices=2, strategy=strategy, max_epochs=2, callbacks=[saver]).fit(model, data)


@pytest.fixture
def data(tmp_path):
    return ShardedDataModule(write_records(tmp_path / "train.jsonl", RECORDS), batch_size=4)


@pytest.mark.parametrize(
    ("strategy", "rank", "act", "shown"),
    [
        ("ddp_fork", 1, fail, "ZeroDivisionError: the first error"),
        ("ddp_notebook", 1, terminate, "SIGTERMException\n"),
        pytest.param("ddp_fork", 0, fail, "ZeroDivisionError: the first error", marks=pytest.mark.long),
        pytest.param("ddp_fork", 0, interrupt, "SystemExit: 1\n", marks=pytest.mark.long),
        pytest.param("ddp_spawn", 0, terminate, "SIGTERMException\n", marks=pytest.mark.long),
    ],
)
def test_the_ranks_save_and_the_parent_raises(data, tmp_path, strategy, rank, act, shown):
    (parent,) = on_ranks(1, lambda: launch(data, tmp_path, strategy, rank, act), may_fail=True)
    assert shown in parent.text
    assert_resumes(data, tmp_path)


@pytest.mark.long
def test_the_ranks_save_when_only_their_parent_gets_sigterm(data, tmp_path):
    def terminate_parent(trainer):
        parent = psutil.Process().parent()
        parent.terminate()
        wait_until(lambda: os.getppid() != parent.pid)

    def job():
        if not (parent := os.fork()):
            try:
                launch(data, tmp_path, "ddp_fork", 0, terminate_parent)
            finally:
                os._exit(0)
        os.waitpid(parent, 0)
        wait_until((tmp_path / "last.ckpt").exists)

    on_ranks(1, job)
    assert len(list(tmp_path.glob("epoch=0-step=*.ckpt"))) == 1
    assert_resumes(data, tmp_path)
