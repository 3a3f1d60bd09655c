"""Less usual ways to drive a Trainer, in which records could be lost or repeated without a word."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder

from lightning_shards import FromDataset, ShardedDataModule, ShardsError
from lightning_shards.testing._job import play
from tests.ranks import Evaluates, Failed, Trains, ids_of, make_trainer, on_ranks, write_records
from tests.trainer.test_resume import SaveAndStop, run

ALL = list(range(24))


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", 24)


class Ids(Trains):
    """Notes only the ids, by epoch."""

    lr = 0.1

    def training_step(self, batch, batch_idx):
        self.steps.append((self.current_epoch, batch["id"].tolist()))
        return self.weight.sum()

    def ids(self, epoch=None):
        return [i for its, ids in self.steps if epoch in (None, its) for i in ids]


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return True


class Wrapper:
    def __init__(self, loader, forwards):
        self.loader, self.batch_sampler = loader, loader.batch_sampler if forwards else None

    def __iter__(self):
        return iter(self.loader)

    def __len__(self):
        return len(self.loader)


@pytest.mark.parametrize("base", [ShardedDataModule, Keeps])
def test_a_wrapped_loader_works_if_it_hears_of_the_epoch_and_is_refused_if_not(path, base):
    class Wraps(base):
        def train_dataloader(self):
            return Wrapper(super().train_dataloader(), self.forwards)

    def rank():
        data, model = Wraps(path, batch_size=4), Ids()
        data.forwards = True
        make_trainer(max_epochs=2).fit(model, data)
        data.forwards = False
        with pytest.raises(ShardsError, match="hides the epoch"):
            make_trainer().fit(Ids(), data)
        return model.ids(0), model.ids(1)

    first, second = ([i for rank in epoch for i in rank] for epoch in zip(*on_ranks(2, rank), strict=True))
    assert sorted(first) == sorted(second) == ALL and first != second


def test_validating_on_another_trainer_keeps_the_place(path):
    def rank():
        data, model, trainer = ShardedDataModule(path, path, batch_size=4), Evaluates(), make_trainer(max_steps=3)
        trainer.fit(model, data)
        make_trainer().validate(Evaluates(), data, verbose=False)
        trainer.save_checkpoint("a.ckpt")
        return model.steps + run(data, "a.ckpt", max_epochs=1)["steps"]

    assert ids_of(on_ranks(1, rank)) == ALL


@pytest.mark.parametrize("base", [ShardedDataModule, Keeps])
def test_an_epoch_that_starts_with_the_tuner_is_whole(path, base):
    class AtEpochOne(LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                before = list(module.steps)
                self.lr_find(trainer, module)
                module.steps = before

    def rank():
        model, finder = Ids(), AtEpochOne(num_training_steps=4, update_attr=False)
        make_trainer(max_epochs=3, callbacks=[finder], default_root_dir=os.getcwd()).fit(
            model, base(path, batch_size=4)
        )
        return [sorted(model.ids(epoch)) for epoch in range(3)]

    assert on_ranks(1, rank) == [[ALL] * 3]


def test_dispatch_resumes_on_fewer_ranks_just_before_the_last_step():
    data = ShardedDataModule(FromDataset(range(25)), batch_size=4, sharding="dispatch")
    head = play(data, (6, 0), steps=1)
    ranks = head.ranks + play(data, (2, 0), state=head.state).ranks
    assert sorted(i for rank in ranks for step in rank for i in step.ids) == list(range(25))


def test_a_step_that_takes_two_batches(path):
    class Two(Ids):
        def training_step(self, dataloader_iter):
            return sum(Ids.training_step(self, next(dataloader_iter)[0], 0) for _ in range(2))

    def rank():
        make_trainer(max_epochs=3).fit(model := Two(), ShardedDataModule(path, batch_size=4, steps_per_epoch=2))
        return sorted(model.ids())

    assert on_ranks(1, rank) == [ALL]


def test_data_that_changes_with_the_epoch_resumes_at_an_epochs_end(path, tmp_path):
    files = [path, write_records(tmp_path / "b.jsonl", 10)]

    class Curriculum(ShardedDataModule):
        def train_dataloader(self):
            self.train = files[self.trainer.current_epoch]
            return super().train_dataloader()

    def rank():
        options, stop = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}, SaveAndStop("a.ckpt", "epoch end", 0)
        run(Curriculum(path, batch_size=4), stop=stop, **options)
        whole, after = (run(Curriculum(path, batch_size=4), ckpt, **options) for ckpt in (None, stop.path))
        assert after["steps"] == whole["steps"][6:] and len(after["steps"]) == 3

    on_ranks(1, rank)


def test_a_float_limit_stays_a_share_of_the_records_on_another_batch_size(tmp_path):
    path, stop = write_records(tmp_path / "a.jsonl", 80), SaveAndStop("a.ckpt", "step", 0, batch_idx=3)

    def rank():
        before = run(ShardedDataModule(path, batch_size=4), stop=stop, limit_train_batches=0.5)
        return before["steps"] + run(ShardedDataModule(path, batch_size=8), stop.path, limit_train_batches=0.5)["steps"]

    assert len(set(ids_of(on_ranks(1, rank)))) == 40


@pytest.mark.parametrize("options", [{"steps_per_epoch": 5}, {"num_workers": 1, "persistent_workers": False}], ids=str)
def test_hooks_see_a_change_between_epochs_unless_workers_persist(tmp_path, options):
    class Stamps(ShardedDataModule):
        epoch = 0

        def transform(self, record, split):
            return {"id": self.epoch}

    class Sets(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.datamodule.epoch += 1

    def rank():
        data = Stamps(write_records(tmp_path / "a.jsonl", 400), batch_size=2, **options)
        make_trainer(max_epochs=3, limit_train_batches=5, callbacks=[Sets()]).fit(model := Ids(), data)
        return [set(model.ids(epoch)) for epoch in range(3)]

    assert on_ranks(1, rank) == [[{0}, {1}, {2}]]


def test_what_would_go_unnoticed_is_said(path, tmp_path):
    class Forgets(Evaluates):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.trainer.datamodule.batch_info(batch_idx)

    def rank():
        with pytest.raises(ShardsError, match="2 val loaders, so say which"):
            make_trainer().validate(Forgets(), ShardedDataModule(val={"a": path, "b": path}))
        (tmp_path / "bad.jsonl").write_text("oops\n" + path.read_text())
        with pytest.warns(UserWarning, match=r"(?s)Skipped 1 bad.*bad\.jsonl, line 1"):
            run(ShardedDataModule(tmp_path / "bad.jsonl", batch_size=4, shuffle=False, on_error="skip"), max_steps=2)

    on_ranks(1, rank)


def test_loaders_without_a_trainer_notice_a_missing_rank_and_different_seeds(path):
    def rank():
        number = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=number, world_size=2)
        with pytest.raises(ShardsError, match="would get every record"):
            iter(ShardedDataModule(path).loader("train"))
        iter(ShardedDataModule(path, seed=3).loader("train", rank=number, world_size=2))
        try:
            iter(ShardedDataModule(path, seed=number).loader("train", rank=number, world_size=2))
        finally:
            torch.distributed.barrier()

    (failure,) = (outcome for outcome in on_ranks(2, rank, may_fail=True) if isinstance(outcome, Failed))
    assert "the same seed= on every rank" in failure.text
