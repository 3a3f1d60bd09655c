"""Whatever goes wrong on one rank or worker, the job ends, shows the first error, and resumes exactly."""

import logging
import os
import signal
import threading
import time

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_shards import ShardedDataModule
from lightning_shards.trainer.faults import failure_notices
from tests.counting import Counting
from tests.ranks import Failed, make_trainer, on_ranks, wait_until, write_records

RECORDS = 160
RIGHT = {"counts other than 1": {}, "global_step": 40, "scheduler steps": [40, 2]}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(failure_notices, "MEET_WITHIN", 0.5)


@pytest.fixture
def train(tmp_path):
    return write_records(tmp_path / "train.jsonl", RECORDS)


class At(L.Callback):
    """Calls `act(trainer)` in one hook of one step, on some ranks."""

    def __init__(self, ranks, act, hook="on_train_batch_start", step=7):
        def reach(trainer, *args, **kwargs):
            if trainer.global_rank in ranks and trainer.global_step == step:
                act(trainer)

        setattr(self, hook, reach)


def fail(trainer):
    raise ZeroDivisionError("the first error")


def fit(data, folder, *callbacks, model=Counting, resumes=False, every=None, **options):
    saver = ModelCheckpoint(folder, save_on_exception=True, save_last=True, every_n_train_steps=every)
    model = model(RECORDS)
    trainer = make_trainer(max_epochs=2, callbacks=[saver, *callbacks], **options)
    trainer.fit(model, data, ckpt_path=folder / "last.ckpt" if resumes else None, weights_only=True)
    return model.outcome()


def assert_resumes(data, folder):
    assert on_ranks(2, lambda: fit(data, folder, resumes=True)) == [RIGHT, RIGHT]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("ranks", "hook"),
    [
        ([0], "on_train_batch_start"),
        ([1], "on_train_batch_end"),
        ([0, 1], "on_before_backward"),
        pytest.param([1], "on_train_batch_start", marks=pytest.mark.long),
        pytest.param([0], "on_train_batch_end", marks=pytest.mark.long),
        pytest.param([0], "on_before_optimizer_step", marks=pytest.mark.long),
        pytest.param([1], "on_before_optimizer_step", marks=pytest.mark.long),
    ],
)
def test_an_error_in_a_hook(train, tmp_path, ranks, hook):
    data = ShardedDataModule(train, batch_size=4)
    for outcome in on_ranks(2, lambda: fit(data, tmp_path, At(ranks, fail, hook)), may_fail=True):
        assert "ZeroDivisionError: the first error" in outcome.text
    assert_resumes(data, tmp_path)


def test_a_bad_line_and_a_resume_that_skips_it(train, tmp_path):
    train.write_text(train.read_text().replace('{"id": 100,', '{"id"; 100,'))
    data = ShardedDataModule(train, batch_size=4, shuffle=False)
    for outcome in on_ranks(2, lambda: fit(data, tmp_path), may_fail=True):
        assert "train.jsonl" in outcome.text and "line 101" in outcome.text
    data.on_error = "skip"
    for outcome in on_ranks(2, lambda: fit(data, tmp_path, resumes=True)):
        assert outcome == RIGHT | {"counts other than 1": {(0, 100): 0, (1, 100): 0}}


class KillsItsWorker(ShardedDataModule):
    deadly = 100

    def transform(self, record, split):
        if record["id"] == self.deadly:
            os.kill(os.getpid(), signal.SIGKILL)
        # Large enough to travel alone, so that earlier batches are trained on first.
        return {"id": record["id"], "pixels": torch.zeros(100_000)}


def test_a_killed_worker(train, tmp_path):
    data = KillsItsWorker(train, batch_size=4, num_workers=2, shuffle=False)
    for outcome in on_ranks(2, lambda: fit(data, tmp_path), may_fail=True):
        assert "was killed by SIGKILL" in outcome.text
    data.deadly = None
    assert_resumes(data, tmp_path)


class Tokens(ShardedDataModule):
    def transform(self, record, split):
        return {"id": record["id"] % RECORDS, "tokens": torch.zeros(self.length, dtype=torch.int64)}


@pytest.mark.parametrize(("killed", "length"), [(0, 128), (1, 2048)])
def test_the_workers_of_a_killed_rank_exit_and_the_other_rank_ends(tmp_path, killed, length):
    data = Tokens(write_records(tmp_path / "train.jsonl", 20_000), batch_size=32, num_workers=2, prefetch_factor=8)
    data.length = length

    def die(trainer):
        (tmp_path / "workers").write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
        time.sleep(0.3)  # The workers fill their pipes.
        os.kill(os.getpid(), signal.SIGKILL)

    def job():
        try:
            fit(data, tmp_path, At([killed], die))
        except RuntimeError:
            workers = [int(pid) for pid in (tmp_path / "workers").read_text().split()]
            wait_until(lambda: all(map(has_ended, workers)))
            return len(workers), psutil.Process().children()

    outcomes = on_ranks(2, job, may_fail=True)
    assert outcomes[killed].text == "died"
    assert outcomes[1 - killed] == (2, [])


def test_a_rank_that_no_broken_connection_wakes_is_ended(train, tmp_path, monkeypatch):
    """As in a collective of NCCL's."""
    monkeypatch.setattr(failure_notices, "END_AFTER", 1.0)
    data = ShardedDataModule(train, batch_size=4)

    def act(trainer):
        return threading.Event().wait() if trainer.global_rank else fail(trainer)

    def job():
        logging.getLogger("lightning_shards").addHandler(logging.FileHandler(tmp_path / "log"))
        fit(data, tmp_path, At([0, 1], act))

    assert on_ranks(2, job, may_fail=True)[1].text == "died"
    log = (tmp_path / "log").read_text()
    assert "Rank 0 has failed: ZeroDivisionError" in log and "Rank 1 ends, because the job cannot go on" in log
    assert_resumes(data, tmp_path)


def test_a_rank_zero_that_stays_in_its_collective_says_that_it_saves_nothing(train, tmp_path, monkeypatch):
    """As under NCCL. The last checkpoint of the interval serves."""
    monkeypatch.setattr(failure_notices, "END_AFTER", 1.0)
    data = ShardedDataModule(train, batch_size=4)

    def act(trainer):
        return fail(trainer) if trainer.global_rank else threading.Event().wait()

    def job():
        logging.getLogger("lightning_shards").addHandler(logging.FileHandler(tmp_path / "log"))
        fit(data, tmp_path, At([0, 1], act), every=5)

    assert on_ranks(2, job, may_fail=True)[0].text == "died"
    assert "and saves no checkpoint. Rank 1 failed first: ZeroDivisionError" in (tmp_path / "log").read_text()
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 5
    assert_resumes(data, tmp_path)


class Layers(Counting):
    """Each rank runs out of memory at another layer of one backward pass."""

    def __init__(self, records):
        super().__init__(records)
        self.layers = torch.nn.ParameterList(torch.ones(1000) for _ in range(4))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        for number, layer in enumerate(self.layers):
            loss = loss + 0 * layer.sum()
            if self.global_step == 7 and number == 2 * self.global_rank and not self.trainer.ckpt_path:
                loss.register_hook(self.run_out)
        return loss

    def run_out(self, gradient):
        raise torch.OutOfMemoryError("out of memory")


def test_errors_at_different_layers_of_one_backward_pass(train, tmp_path):
    def job(resumes=False):
        return fit(data, tmp_path, model=Layers, resumes=resumes, strategy=DDPStrategy(bucket_cap_mb=0.001))

    data = ShardedDataModule(train, batch_size=4)
    for outcome in on_ranks(2, job, may_fail=True):
        assert "OutOfMemoryError" in outcome.text and "During handling" not in outcome.text
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 7
    assert on_ranks(2, lambda: job(resumes=True)) == [RIGHT, RIGHT]


class InParts(Counting):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD, lr=1.0)


@pytest.mark.parametrize("ranks", [[0], [0, 1]])
def test_a_checkpoint_that_needs_all_ranks_is_saved_only_if_all_stop_together(train, tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(failure_notices, "MEET_WITHIN", 0.5 if ranks == [0] else 30)
    data = ShardedDataModule(train, batch_size=4)
    for outcome in on_ranks(2, lambda: fit(data, tmp_path, At(ranks, fail), model=InParts), may_fail=True):
        assert "the first error" in outcome.text
    assert (tmp_path / "last.ckpt").exists() == (ranks == [0, 1])


def test_an_error_inside_the_optimizer_leaves_no_checkpoint_and_says_why(train, tmp_path, caplog):
    class Overflows(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            if self.param_groups[0]["params"][0].sum() > 20:
                raise OverflowError

    class Model(Counting):
        def configure_optimizers(self):
            return Overflows(self.parameters(), lr=1.0)

    with pytest.raises(OverflowError):
        fit(ShardedDataModule(train, batch_size=4), tmp_path, model=Model)
    assert not list(tmp_path.glob("*.ckpt"))
    assert "No checkpoint is saved for this exception: the optimizer was stopped" in caplog.text


def test_an_error_in_one_ranks_setup_ends_the_other(train, tmp_path):
    class Fails(ShardedDataModule):
        def setup(self, stage):
            if self.trainer.global_rank == 1:
                fail(self.trainer)
            super().setup(stage)

    for outcome in on_ranks(2, lambda: fit(Fails(train), tmp_path), may_fail=True):
        assert isinstance(outcome, Failed) and "the first error" in outcome.text
