"""What hooks see and draw does not depend on the workers, nor in evaluation on the epoch, the ranks or the batch."""

import os
import random

import numpy as np
import pytest
import torch

from lightning_shards import FromDataset, ShardedDataModule, TokenBudget
from tests.ranks import Trains, make_trainer, on_ranks, write_records
from tests.trainer.test_resume import SaveAndStop, Stop

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}]
SETTINGS = {"level": 0}


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", 24)


class Notes(Trains):
    def training_step(self, batch):
        self.steps += [(self.current_epoch, seen) for seen in batch["seen"].tolist()]
        return self.weight.sum()

    def on_train_epoch_start(self):
        self.trainer.datamodule.change(self.current_epoch)


class Changes(ShardedDataModule):
    def change(self, epoch):
        pass

    def transform(self, record, split):
        return {"seen": self.seen(split)}

    def sample_length(self, sample):
        return 1


class Attribute(Changes):
    def change(self, epoch):
        self.level = epoch

    def seen(self, split):
        return self.level


class Nested(Changes):
    def change(self, epoch):
        vars(self).setdefault("settings", {"levels": np.zeros(2)})["levels"][1] = epoch

    def seen(self, split):
        return self.settings["levels"][1]


class Global(Changes):
    def change(self, epoch):
        SETTINGS["level"] = epoch

    def seen(self, split):
        return SETTINGS["level"]


class OfTrainer(Changes):
    def seen(self, split):
        return self.trainer.current_epoch


class OfSplit(Changes):
    def seen(self, split):
        return split.epoch


@pytest.mark.parametrize("options", [*WORKERS, {"num_workers": 1, "batching": TokenBudget(4)}], ids=str)
@pytest.mark.parametrize("kind", [Attribute, Nested, Global, OfTrainer, OfSplit])
def test_hooks_see_what_holds_in_this_epoch(path, kind, options):
    class Collated(kind):
        def collate(self, samples, split):
            return torch.utils.data.default_collate(samples)

    make_trainer(max_epochs=3).fit(model := Notes(), Collated(path, batch_size=4, **options))
    assert model.steps == [(epoch, epoch) for epoch in range(3) for _ in range(24)]


def test_a_spawned_worker_sees_the_trainers_epoch(path):
    data = OfTrainer(path, batch_size=4, num_workers=1, multiprocessing_context="spawn")
    make_trainer(max_epochs=2).fit(model := Notes(), data)
    assert model.steps == [(epoch, epoch) for epoch in range(2) for _ in range(24)]


def test_the_epoch_is_the_trainers_where_it_is_not_a_pass(path):
    make_trainer(max_epochs=3).fit(model := Notes(), OfSplit(path, batch_size=4, steps_per_epoch=4, num_workers=2))
    assert model.steps == [(epoch, epoch) for epoch in range(3) for _ in range(16)]


def test_workers_stay_while_nothing_changes(path):
    class Where(OfSplit):
        def seen(self, split):
            return os.getpid() + 0 * split.epoch

    make_trainer(max_epochs=3).fit(model := Notes(), Where(path, batch_size=4, num_workers=1))
    assert len({seen for _, seen in model.steps}) == 1


def test_a_number_that_training_has_set_holds_in_a_resumed_epoch(path, tmp_path):
    with pytest.raises(Stop):
        stop = SaveAndStop(tmp_path / "a.ckpt", "step", epoch=1, batch_idx=2)
        make_trainer(max_epochs=3, callbacks=[stop]).fit(Notes(), Attribute(path, batch_size=4))
    make_trainer(max_epochs=3).fit(model := Notes(), Attribute(path, batch_size=4), ckpt_path=tmp_path / "a.ckpt")
    assert model.steps == [(1, 1)] * 12 + [(2, 2)] * 24


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_datasets_set_epoch_is_called(options):
    class Dataset:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"seen": getattr(self, "epoch", 0)}

        def set_epoch(self, epoch):
            self.epoch = epoch

    loader = ShardedDataModule(FromDataset(Dataset()), batch_size=4, **options).loader("train")
    assert [{seen for batch in loader for seen in batch["seen"].tolist()} for _ in range(3)] == [{0}, {1}, {2}]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"batching": TokenBudget(4)}], ids=str)
def test_split_ids_are_those_of_the_call(path, options):
    class Asks(Changes):
        def transform(self, record, split):
            return {"id": record["id"], "told": split.ids[0], "count": len(split.ids)}

        def collate(self, samples, split):
            return samples, list(split.ids)

    class AsksForColumns(ShardedDataModule):
        def transform_batch(self, columns, split):
            return {"id": columns["id"], "told": np.asarray(split.ids)}

    for samples, ids in Asks(path, batch_size=4, **options).loader("train"):
        assert samples == [{"id": i, "told": i, "count": 1} for i in ids]
    for batch in AsksForColumns(path, batch_size=4).loader("train"):
        assert batch["id"].tolist() == batch["told"].tolist()


class Draws(ShardedDataModule):
    def transform(self, record, split):
        return {"id": record["id"], "seen": torch.rand(()).item() + random.random() + np.random.rand()}


def test_draws_in_validation_depend_on_the_record_alone(path):
    class Validates(Trains):
        def validation_step(self, batch):
            self.drawn |= set(zip(batch["id"].tolist(), batch["seen"].tolist(), strict=True))

    def drawn(**options):
        model = Validates()
        model.drawn = set()
        make_trainer(max_epochs=2).fit(model, Draws(path, path, **options))
        return model.drawn

    alone = drawn(batch_size=4)
    assert len(alone) == len({seen for _, seen in alone}) == 24
    assert set().union(*on_ranks(2, lambda: drawn(batch_size=5, num_workers=1))) == alone
    assert drawn(batch_size=4, seed=1).isdisjoint(alone)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (np.random.RandomState, lambda rng: rng.rand()),
        (random.Random, lambda rng: rng.random()),
        (torch.Generator().manual_seed, lambda rng: torch.rand((), generator=rng).item()),
    ],
)
def test_a_generator_of_the_datamodules_own_gives_distinct_draws(path, make, draw):
    class Own(ShardedDataModule):
        def transform(self, record, split):
            return draw(self.rng)

    def draws(seed, workers):
        data = Own(path, batch_size=4, num_workers=workers, shuffle=False)
        data.rng = make(seed)
        loaders = [data.loader("train", rank=rank, world_size=2) for rank in range(2)]
        return [one for _ in range(2) for loader in loaders for batch in loader for one in batch.tolist()]

    assert len(set(draws(0, 2))) == 48 and set(draws(0, 2)).isdisjoint(draws(1, 2))
