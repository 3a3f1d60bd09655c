"""Accumulation, validation and other loaders, where an epoch is cut or ends before Lightning expects it to."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_shards import ShardedDataModule
from tests.ranks import Evaluates, Trains, ids_of, make_trainer, on_ranks, without_warnings, write_records
from tests.trainer.test_resume import SaveAndStop, Stop


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", 64)


class Halved(ShardedDataModule):
    def keep(self, record, split):
        return record["id"] % 2 == 0


def test_scheduled_accumulation_holds_in_a_resumed_epoch(path, tmp_path):
    def fit(*callbacks, **resume):
        trainer = make_trainer(callbacks=[GradientAccumulationScheduler({0: 4}), *callbacks])
        trainer.fit(model := Trains(), ShardedDataModule(path, batch_size=4), **resume)
        return trainer.global_step, model.weight.tolist()

    with pytest.raises(Stop):
        fit(SaveAndStop(tmp_path / "a.ckpt", "step", epoch=0, batch_idx=3))
    assert fit(ckpt_path=tmp_path / "a.ckpt") == fit() and fit()[0] == 4


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("limit", ["limit_train_batches", "val_check_interval"])
def test_a_pass_that_ends_before_a_limit_has_its_last_update_and_its_validation(path, limit, world_size):
    val = write_records(path.with_name("b.jsonl"), 8)

    def rank():
        model, trainer = Evaluates(), make_trainer(max_epochs=2, accumulate_grad_batches=3, **{limit: 100})
        trainer.fit(model, Halved(path, val, batch_size=4))
        return model.steps, [(one["epoch"], one["step"]) for one in model.validations]

    steps, validations = zip(*on_ranks(world_size, without_warnings(rank)), strict=True)
    updates = {1: 3, 2: 2}[world_size]
    assert ids_of(steps, 0) == ids_of(steps, 1) == list(range(0, 64, 2))
    assert validations[0] == [(0, updates), (1, 2 * updates)]


def test_validation_runs_when_a_dispatched_pass_shrinks(tmp_path):
    path = write_records(tmp_path / "a.jsonl", 49)
    path.write_text(path.read_text().replace('"id": 48,', "oops"))

    def rank():
        data = ShardedDataModule(path, path, batch_size=1, sharding="dispatch", on_error="shrink", shuffle=False)
        make_trainer(num_sanity_val_steps=0).fit(model := Evaluates(), data)
        return model.steps, len(model.validations)

    steps, validations = zip(*on_ranks(2, rank), strict=True)
    assert ids_of(steps) == list(range(48)) and validations == (1, 1)


def test_batches_that_were_accumulated_by_hand_come_again(path, tmp_path):
    class Manual(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.counts, self.automatic_optimization = torch.nn.Parameter(torch.zeros(64)), False

        def training_step(self, batch, batch_idx):
            self.manual_backward(-self.counts[batch["id"]].sum())
            if batch_idx % 4 == 3:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    with pytest.raises(Stop):
        stop = SaveAndStop(tmp_path / "a.ckpt", "step", epoch=0, batch_idx=6)
        make_trainer(callbacks=[stop]).fit(Manual(), ShardedDataModule(path, batch_size=4))
    make_trainer().fit(model := Manual(), ShardedDataModule(path, batch_size=4), ckpt_path=tmp_path / "a.ckpt")
    assert model.counts.tolist() == [1] * 64


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_a_longer_loader_beside_ours_is_not_cut(path, mode):
    class Both(ShardedDataModule):
        def train_dataloader(self):
            return CombinedLoader({"ours": super().train_dataloader(), "other": DataLoader(range(32))}, mode)

    class Notes(Trains):
        def training_step(self, batch):
            self.steps.append((batch["other"].item(), batch["ours"] and batch["ours"]["id"].tolist()))
            return self.weight.sum()

    make_trainer(max_epochs=2).fit(model := Notes(), Both(path, batch_size=8))
    others, ours = zip(*model.steps, strict=True)
    assert list(others) == [*range(8 if mode == "min_size" else 32)] * 2
    ours = [ids for ids in ours if ids]
    passes = [[i for ids in ours[first : first + 8] for i in ids] for first in range(0, len(ours), 8)]
    assert all(sorted(ids) == list(range(64)) for ids in passes)
    assert len(set(map(tuple, passes))) == len(passes) == (8 if mode == "max_size_cycle" else 2)
