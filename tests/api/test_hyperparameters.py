"""`save_hyperparameters` and `load_from_checkpoint`."""

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_shards import FromDataset, JsonLines, Mix, ShardedDataModule, ShardsError, TextLines, TokenBudget
from lightning_shards.contract import restored
from tests.ranks import Trains, make_trainer, write_records
from tests.storage.http_server import HttpServer

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|log_every_n_steps)")


class Saves(ShardedDataModule):
    def __init__(self, train, extra=None, storage_options=None):
        super().__init__(train, batch_size=4)
        self.save_hyperparameters()
        self.extra = extra


def checkpoint_of(data, folder):
    trainer = make_trainer(logger=CSVLogger(folder), max_steps=2)
    trainer.fit(Trains(), data)
    trainer.save_checkpoint(folder / "last.ckpt")
    return folder / "last.ckpt"


def batches(data):
    return [batch["id"].tolist() for batch in data.loader("train")]


def test_sources_and_batching_objects_load_again(tmp_path):
    one, two = write_records(tmp_path / "one.jsonl", 20), write_records(tmp_path / "two.jsonl", 20, 20)
    train, extra = Mix({"one": JsonLines(one), "two": two}), [TextLines(one), TokenBudget(64)]
    data = Saves(train, extra)
    loaded = Saves.load_from_checkpoint(checkpoint_of(data, tmp_path), weights_only=True)
    assert data.hparams.train is train and data.hparams.extra is extra
    assert batches(loaded) == batches(data)
    assert [(type(thing), repr(thing)) for thing in loaded.extra] == [(type(thing), repr(thing)) for thing in extra]


def test_secrets_stay_live_and_are_never_stored(tmp_path):
    (served := tmp_path / "served").mkdir()
    write_records(served / "train.jsonl", 20)
    options = {"headers": {"X-Token": "hunter2"}}
    with HttpServer(served) as server:
        train = JsonLines(f"{server.url}/train.jsonl", storage_options=options)
        data = Saves(train, f"{server.url}/other.jsonl?signature=hunter2", options)
        path = checkpoint_of(data, tmp_path)
    assert data.hparams.storage_options == options and data.hparams.extra.endswith("hunter2")
    written = [path, *tmp_path.rglob("hparams.yaml")]
    assert len(written) == 2 and not any(b"hunter2" in file.read_bytes() for file in written)
    with pytest.warns(UserWarning, match="Pass it again") as caught:
        loaded = Saves.load_from_checkpoint(path)
    assert "train had storage_options" in str(caught[0].message) and "extra is http" in str(caught[1].message)
    with pytest.raises(ShardsError, match=r"Supply storage_options\.headers\.X-Token"):
        loaded.plan("train")
    assert Saves.load_from_checkpoint(path, train=train, extra=None).train is train


def test_a_source_that_holds_live_objects_is_asked_for(tmp_path):
    path = checkpoint_of(Saves(FromDataset(torch.utils.data.Subset([{"id": 1}] * 8, range(8)))), tmp_path)
    with pytest.warns(UserWarning, match=r"train was FromDataset.*load_from_checkpoint\(path, train=\.\.\.\)"):
        Saves.load_from_checkpoint(path, weights_only=True)


def test_what_a_checkpoint_lacks_is_an_error_and_not_a_guess():
    arguments = {"paths": "memory://a.jsonl", "storage_options": None, "withheld": True}
    with pytest.warns(UserWarning, match="Pass it again"):
        source = restored({"lightning_shards_object": "lightning_shards.JsonLines", "arguments": arguments}, "train")
    with pytest.raises(ShardsError, match="Supply storage_options"):
        ShardedDataModule(source).plan("train")
    with pytest.raises(ShardsError, match=r"mine\.Source, and no such class has been imported"):
        restored({"lightning_shards_object": "mine.Source", "arguments": {}}, "train")
