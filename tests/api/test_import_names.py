"""Programs that `import pytorch_lightning`."""

import json
import shutil
import sys

import pytest
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_shards.pytorch_lightning import DataMonitor, PredictionWriter, ShardedDataModule
from tests.counting import Counting, CountsRecords
from tests.ranks import make_trainer, on_ranks, without_warnings, write_records

RECORDS = 77
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class OldName(CountsRecords, pl.LightningModule):
    fails_at = None

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.fails_at:
            raise ZeroDivisionError

    def predict_step(self, batch):
        return batch["id"] * 2


@pytest.fixture
def train(tmp_path):
    return write_records(tmp_path / "train.jsonl", RECORDS)


def test_fit_resume_and_predict_on_two_ranks(train, tmp_path):
    data = ShardedDataModule(train, train, predict=train, batch_size=4, num_workers=1)

    def trainer(*callbacks):
        options = {"devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()], "max_epochs": 2}
        return pl.Trainer(callbacks=[DataMonitor(), *callbacks], **options, **QUIET)

    def rank():
        stopped, model = OldName(RECORDS), OldName(RECORDS)
        stopped.fails_at = 13
        saver = pl.callbacks.ModelCheckpoint(tmp_path / "saved", save_on_exception=True, save_last=True)
        with pytest.raises(ZeroDivisionError):
            trainer(saver).fit(stopped, data)
        trainer().fit(model, data, ckpt_path=tmp_path / "saved" / "last.ckpt")
        outcome = model.outcome()
        trainer(PredictionWriter(tmp_path / "out.jsonl")).predict(model, data, return_predictions=False)
        return outcome

    assert on_ranks(2, rank) == [{"counts other than 1": {}, "global_step": 20, "scheduler steps": [20, 2]}] * 2
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in rows] == [2 * i for i in range(RECORDS)]


def test_its_lightning_cli(train, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    trainer = {**QUIET, "max_epochs": 2, "enable_checkpointing": False}
    config = {
        "model": {"records": RECORDS},
        "data": {"train": str(train), "val": str(shutil.copy(train, train.with_name("val.jsonl")))},
        "trainer": trainer,
    }

    def rank():
        return LightningCLI(OldName, ShardedDataModule, args={"fit": config}).model.outcome()["counts other than 1"]

    assert on_ranks(1, without_warnings(rank)) == [{}]


def test_the_wrong_import_names_the_right_one(train):
    with pytest.raises(ValueError, match="from lightning_shards import ShardedDataModule"):
        make_trainer().fit(Counting(RECORDS), ShardedDataModule(train))
