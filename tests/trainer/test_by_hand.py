"""Loaders and datasets that the user has made, in a Trainer or in a loop."""

import os
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_shards import FromDataset, ShardedDataModule, ShardedDataset, ShardsError
from tests.ranks import Trains, make_trainer, on_ranks, without_warnings, write_records
from tests.trainer.test_resume import SaveAndStop, Stop

ALL = list(range(80))


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", 80)


class Notes(Trains):
    def training_step(self, batch):
        self.steps.append((self.current_epoch, batch.get("a", batch)["id"].tolist()))
        return self.weight.sum()

    def validation_step(self, batch):
        self.log("mean", batch["id"].float().mean())


def of_epoch(steps, epoch):
    return [i for its, ids in steps if its == epoch for i in ids]


def ids_in(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


@pytest.mark.parametrize("stop_at", [20, 38, 39])
@pytest.mark.parametrize("in_dict", [False, True])
def test_a_loader_that_is_passed_to_fit_resumes_exactly(path, tmp_path, in_dict, stop_at):
    def fit(model, *callbacks, **resume):
        def loader():
            return ShardedDataModule(path, batch_size=2).loader("train")

        trainer = make_trainer(max_epochs=10, callbacks=list(callbacks))
        trainer.fit(model, {"a": loader(), "b": loader()} if in_dict else loader(), **resume)
        return trainer.global_step

    whole, first, second = Notes(), Notes(), Notes()
    with pytest.raises(Stop):
        fit(first, SaveAndStop(tmp_path / "a.ckpt", "step", epoch=0, batch_idx=stop_at))
    assert fit(second, ckpt_path=tmp_path / "a.ckpt") == fit(whole) == 400
    assert first.steps + second.steps == whole.steps


def test_a_trainer_gives_such_a_loader_its_rank(path):
    data = ShardedDataModule(path, path, batch_size=3)
    loaders = data.loader("train"), data.val_dataloader()

    def rank():
        model, trainer = Notes(), make_trainer(max_epochs=2)
        trainer.fit(model, *loaders)
        return model.steps, trainer.callback_metrics["mean"].item()

    (first, mean), (second, same) = on_ranks(2, rank)
    assert sorted(of_epoch(first + second, 0)) == sorted(of_epoch(first + second, 1)) == ALL
    assert mean == same == pytest.approx(39.5)


@pytest.mark.parametrize("in_trainer", [False, True])
def test_ranks_whose_loaders_hold_a_list_in_other_orders_are_refused(in_trainer):
    def rank():
        number = int(os.environ["LOCAL_RANK"])
        data = ShardedDataModule(FromDataset([{"id": i} for i in ALL][:: 1 - 2 * number]), batch_size=4)
        if in_trainer:
            return make_trainer().fit(Notes(), data.loader("train"))
        torch.distributed.init_process_group("gloo", rank=number, world_size=2)
        try:
            iter(data.loader("train", rank=number, world_size=2))
        finally:
            torch.distributed.barrier()

    outcomes = on_ranks(2, rank, may_fail=True)
    assert any("sees other train data" in outcome.text for outcome in outcomes if outcome)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_in_a_trainer_takes_the_jobs_rank_and_a_new_order_each_epoch(path, workers):
    loader = DataLoader(ShardedDataset(path, batch_size=4), batch_size=None, num_workers=workers)

    def rank():
        make_trainer(max_epochs=2).fit(model := Notes(), loader)
        return model.steps

    first, second = on_ranks(2, rank)
    assert sorted(of_epoch(first + second, 0)) == sorted(of_epoch(first + second, 1)) == ALL
    assert of_epoch(first, 0) != of_epoch(first, 1)


def test_in_a_job_a_loader_needs_a_rank_or_to_be_told_that_it_is_alone(path):
    def rank():
        make_trainer(max_steps=1).fit(Trains(), data := ShardedDataModule(path, batch_size=4))
        with pytest.raises(ShardsError, match=r"no rank.*2 processes.*world_size=1"):
            iter(data.loader("train"))
        alone = ShardedDataset(path, batch_size=4, world_size=1)
        return sorted(ids_in(data.loader("train", world_size=1))), sorted(ids_in(alone))

    assert on_ranks(2, without_warnings(rank)) == [(ALL, ALL)] * 2


@pytest.mark.parametrize("take", [len, lambda loader: 3])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_that_stops_short_goes_on_to_the_next_epoch(path, take, workers):
    data = ShardedDataModule(path, batch_size=4, num_workers=workers)
    loader, expected = data.loader("train"), [ids_in(data.loader("train", epoch=epoch)) for epoch in range(3)]
    for ids in expected:
        assert ids_in([next(iter(loader))]) == ids[:4]
        count = take(loader)
        assert ids_in(islice(iter(loader), count)) == ids[: 4 * count]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_each_loop_over_a_dataset_is_the_next_epoch(path, options):
    def chosen(epoch):
        (dataset := ShardedDataset(path, batch_size=4)).set_epoch(epoch)
        return ids_in(DataLoader(dataset, batch_size=None, **options))

    loader = DataLoader(ShardedDataset(path, batch_size=4), batch_size=None, **options)
    assert [ids_in(loader) for _ in range(3)] == [chosen(epoch) for epoch in range(3)]


def test_the_order_follows_torchs_seed(path, monkeypatch):
    def order(seed):
        torch.manual_seed(seed) if seed else torch.seed()
        return ids_in(ShardedDataModule(path).loader("train")), ids_in(ShardedDataset(path, batch_size=4))

    monkeypatch.delenv("PL_GLOBAL_SEED")
    assert order(1) == order(1) and all(one != other for one, other in zip(order(1), order(2), strict=True))
    assert order(None) == order(None)
    assert order(None)[0] == ids_in(ShardedDataModule(path, seed=0).loader("train"))


def test_ranks_that_seed_torch_by_rank_still_share_one_order(path, monkeypatch):
    def rank():
        trainer, data = make_trainer(), ShardedDataModule(path, batch_size=4)
        torch.manual_seed(7 + trainer.global_rank)
        trainer.fit(model := Notes(), data)
        looped = ids_in(data.loader("train", rank=trainer.global_rank, world_size=2))
        torch.distributed.barrier()
        return of_epoch(model.steps, 0), looped

    monkeypatch.delenv("PL_GLOBAL_SEED")
    (fitted, looped), (other_fitted, other_looped) = on_ranks(2, rank)
    assert sorted(fitted + other_fitted) == sorted(looped + other_looped) == ALL


def test_datasets_of_ranks_with_seeds_of_their_own_give_each_record_once(path, monkeypatch):
    def ids(rank):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(42 + rank))
        return ids_in(ShardedDataset(path, batch_size=4, rank=rank, world_size=2))

    assert sorted(ids(0) + ids(1)) == sorted(ids_in(ShardedDataset(path, batch_size=4)))
