"""Lightning's Tuner finds what it finds for a plain DataModule, and the fit that follows is whole."""

import os

import lightning as L
import pytest
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_shards import ShardedDataModule
from tests.counting import Counting
from tests.ranks import make_trainer, on_ranks, without_warnings, write_records

RECORDS = 360


class Plain(L.LightningDataModule):
    def __init__(self, drop_last):
        super().__init__()
        self.batch_size, self.drop_last = 4, drop_last

    def train_dataloader(self):
        return DataLoader([{"id": i} for i in range(RECORDS)], self.batch_size, drop_last=self.drop_last)


class Fits(L.LightningModule):
    def __init__(self, most):
        super().__init__()
        self.most, self.inner = most, Counting(RECORDS)

    def training_step(self, batch, batch_idx):
        if len(batch["id"]) > self.most:
            raise RuntimeError("CUDA out of memory.")
        return -self.inner.counts[self.current_epoch % 2, batch["id"]].sum()

    def configure_optimizers(self):
        return self.inner.configure_optimizers()[0]


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """It takes most of a trial's time."""
    monkeypatch.setattr("lightning.pytorch.tuner.batch_size_scaling.garbage_collection_cuda", lambda: None)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("mode", "most"), [("power", 10_000), ("binsearch", 100)])
def test_the_batch_size_is_that_of_a_plain_module(tmp_path, drop_last, mode, most):
    def found(data):
        trainer = make_trainer(default_root_dir=os.getcwd())
        return Tuner(trainer).scale_batch_size(Fits(most), datamodule=data, mode=mode), data.batch_size

    data = ShardedDataModule(write_records(tmp_path / "train.jsonl", RECORDS), drop_last=drop_last)
    ((ours, plain),) = on_ranks(1, lambda: (without_warnings(lambda: found(data))(), found(Plain(drop_last))))
    assert ours == plain and ours[0] <= 512


def test_a_size_that_fills_no_batch_is_refused_once_training_begins(tmp_path):
    data = ShardedDataModule(write_records(tmp_path / "train.jsonl", RECORDS), drop_last=True)
    with pytest.raises(ValueError, match="360 records cannot fill 1 x 512"):
        make_trainer(default_root_dir=tmp_path, callbacks=[BatchSizeFinder()]).fit(Fits(10_000), data)


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return True


@pytest.mark.parametrize("kind", [ShardedDataModule, Keeps])
@pytest.mark.parametrize("by", ["tuner", "callback"])
def test_the_fit_after_tuning_has_each_record_once(tmp_path, kind, by):
    data = kind(write_records(tmp_path / "train.jsonl", RECORDS))

    def rank():
        model, callbacks = Fits(40), [BatchSizeFinder()] * (by == "callback")
        trainer = make_trainer(default_root_dir=os.getcwd(), max_epochs=2, callbacks=callbacks)
        if by == "tuner":
            Tuner(trainer).scale_batch_size(model, datamodule=data)
        trainer.fit(model, data)
        return data.batch_size, model.inner.counts.unique().tolist()

    assert on_ranks(1, without_warnings(rank)) == [(32, [1.0])]
