"""A schedule runs from its first rate to its last, whatever the epochs' lengths turn out to be."""

import math
from itertools import pairwise

import lightning as L
import pytest
import torch
from torch.optim import lr_scheduler

from lightning_shards import FromIterable, Packing, ShardedDataModule, ShardsError, TokenBudget
from tests.ranks import make_trainer, on_ranks, without_warnings, write_records
from tests.trainer.test_resume import SaveAndStop, Stop
from tests.trainer.test_uneven import ByLength

RECORDS, EPOCHS = 240, 3
SCHEDULES = {
    "linear": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: max(1 - step / total, 0)),
    "cosine": lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total),
    "one cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=total),
    "warm-up": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.CosineAnnealingLR(optimizer, total - 4)],
        [4],
    ),
}


class Scheduled(L.LightningModule):
    def __init__(self, schedule="linear", total=lambda trainer: trainer.estimated_stepping_batches):
        super().__init__()
        self.weight, self.schedule, self.size = torch.nn.Parameter(torch.zeros(())), schedule, total
        self.rates, self.ids = [], []

    def training_step(self, batch):
        self.ids.append(batch["id"].tolist())
        return self.weight * 1

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer, self.total = torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.9), self.size(self.trainer)
        scheduler = SCHEDULES[self.schedule](optimizer, self.total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def planned(schedule, total):
    """The rate at each of so many steps."""
    optimizer = torch.optim.SGD([torch.zeros((), requires_grad=True)], lr=1.0, momentum=0.9)
    scheduler, rates = SCHEDULES[schedule](optimizer, total), []
    for _ in range(total):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


class Filtered(ShardedDataModule):
    def keep(self, record, split):
        return torch.rand(()) < 0.6


DATA = {
    "plain": lambda path, size: ShardedDataModule(path, batch_size=size),
    "keep": lambda path, size: Filtered(path, batch_size=size),
    "packing": lambda path, size: ByLength(path, batch_size=size // 2, batching=Packing(30)),
}


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", RECORDS)


def fit(model, data, ckpt_path=None, **options):
    trainer = make_trainer(**{"max_epochs": EPOCHS} | options)
    trainer.fit(model, data, ckpt_path=ckpt_path, weights_only=True)
    return model


def stopped(model, data, checkpoint, **options):
    with pytest.raises(Stop):
        fit(model, data, callbacks=[SaveAndStop(checkpoint, "step", epoch=1, batch_idx=5)], **options)
    return model


def assert_follows(rates, plan, to=0.06):
    """Each rate is the plan's at about the same share of the way."""
    assert (rates[0], rates[-1]) == pytest.approx((plan[0], plan[-1]), abs=1e-9)
    for step, rate in enumerate(rates):
        at, reach = step / len(rates) * len(plan), to * len(plan)
        near = plan[max(math.floor(at - reach), 0) : math.ceil(at + reach) + 1]
        assert min(near) - 1e-9 <= rate <= max(near) + 1e-9


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_from_the_first_rate_to_the_last(path, schedule, kind):
    model = without_warnings(lambda: fit(Scheduled(schedule), DATA[kind](path, 8)))()
    assert model.total == pytest.approx(len(model.rates), rel=0.15)
    assert_follows(model.rates, planned(schedule, model.total))
    if kind != "keep":
        assert sorted(i for ids in model.ids for i in ids) == sorted([*range(RECORDS)] * EPOCHS)


def test_on_two_ranks_with_accumulation(path):
    def rank():
        model = fit(Scheduled("one cycle"), DATA["keep"](path, 2), accumulate_grad_batches=3)
        return model.rates, model.total

    (rates, total), other = on_ranks(2, without_warnings(rank))
    assert other == (rates, total)
    assert_follows(rates, planned("one cycle", total), to=0.1)


@pytest.mark.parametrize("batch_size", [4, 8, 16])
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_across_a_resume(path, tmp_path, schedule, kind, batch_size):
    first = stopped(Scheduled(schedule), DATA[kind](path, 8), tmp_path / "a.ckpt")
    second = fit(Scheduled(schedule), DATA[kind](path, batch_size), tmp_path / "a.ckpt")
    if batch_size == 8:
        assert first.rates + second.rates == pytest.approx(fit(Scheduled(schedule), DATA[kind](path, 8)).rates)
    plan = planned(schedule, second.total)
    done = round(len(first.rates) * 8 / batch_size)
    assert_follows(plan[:done] + second.rates, plan, to=0.1)
    assert second.rates[0] == pytest.approx(first.rates[-1], abs=0.1)


def test_across_a_resume_on_more_ranks(path, tmp_path):
    first = stopped(Scheduled("cosine"), DATA["plain"](path, 8), tmp_path / "a.ckpt")
    rates, _ = on_ranks(2, lambda: fit(Scheduled("cosine"), DATA["plain"](path, 8), tmp_path / "a.ckpt").rates)
    assert rates == pytest.approx(planned("cosine", 45)[len(first.rates) // 2 :])


@pytest.mark.parametrize("batch_size", [4, 16])
@pytest.mark.parametrize("total", [lambda trainer: 90, lambda it: EPOCHS * RECORDS // it.datamodule.batch_size])
def test_a_total_that_the_program_has_worked_out_itself(path, tmp_path, batch_size, total):
    first = stopped(Scheduled("cosine", total), DATA["plain"](path, 8), tmp_path / "a.ckpt")
    second = fit(Scheduled("cosine", total), DATA["plain"](path, batch_size), tmp_path / "a.ckpt")
    assert all(before >= after for before, after in pairwise(first.rates + second.rates))
    assert second.rates[0] == pytest.approx(first.rates[-1], abs=0.03) and 0 < second.rates[-1] < 0.002


def test_max_steps_beyond_the_epochs_is_not_the_estimate(path):
    model = fit(Scheduled(), DATA["keep"](path, 16), max_steps=1000, max_epochs=1)
    assert abs(model.total - len(model.rates)) <= 2


@pytest.mark.parametrize("max_epochs", [None, 100])
def test_max_steps_that_end_the_run_are_the_estimate(path, max_epochs):
    model = fit(Scheduled(), DATA["keep"](path, 16), max_steps=25, max_epochs=max_epochs)
    assert model.rates == pytest.approx(planned("linear", 25))


def test_a_stream_without_a_length_has_no_estimate():
    data = ShardedDataModule(FromIterable(lambda: ({"id": i} for i in range(20))), batch_size=4)
    with pytest.raises(ShardsError, match=r"estimated_stepping_batches has nothing to go by.*steps_per_epoch"):
        fit(Scheduled(), data)


def test_another_trainer_keeps_lightnings_estimate(path):
    before = vars(L.Trainer)["estimated_stepping_batches"]
    fit(Scheduled(), DATA["keep"](path, 16))
    assert vars(L.Trainer)["estimated_stepping_batches"] is before


@pytest.mark.parametrize(("epochs", "world_size"), [(1, 1), (3, 2)])
def test_the_last_epoch_of_an_estimated_length_ends_its_pass(tmp_path, epochs, world_size):
    path = write_records(tmp_path / "a.jsonl", 1003)

    def rank():
        model, data = Scheduled("one cycle"), ByLength(path, batching=TokenBudget(200), steps_per_epoch="auto")
        model.on_train_batch_end = lambda _, batch, number: data.batch_info(number).is_padding and model.ids.pop()
        assert fit(model, data, max_epochs=epochs).trainer.estimated_stepping_batches == model.total
        return model.ids, model.rates, model.total

    ranks = on_ranks(world_size, rank)
    assert sorted(i for steps, *_ in ranks for ids in steps for i in ids) == sorted([*range(1003)] * epochs)
    assert_follows(ranks[0][1], planned("one cycle", ranks[0][2]), to=0.1)


@pytest.mark.filterwarnings("ignore:The training data has changed")
def test_epochs_that_grow_with_a_folder_keep_to_the_schedule(path, tmp_path):
    model = Scheduled("one cycle")
    model.on_train_epoch_end = lambda: write_records(
        tmp_path / f"{model.current_epoch}.jsonl", 80, 1000 + len(model.ids)
    )
    fit(model, ShardedDataModule(tmp_path, batch_size=8, on_change="continue"), reload_dataloaders_every_n_epochs=1)
    assert (len(model.rates), model.total) == (30 + 40 + 50, 90)
    assert [model.rates[step] for step in (0, 30, 70, -1)] == [planned("one cycle", 90)[at] for at in (0, 30, 60, -1)]
