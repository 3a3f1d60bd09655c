"""A plain LightningModule gets, on any number of ranks, what it gets in one process from a plain DataLoader."""

import json
import random
import shutil
from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from torch.utils.data import DataLoader, default_collate

from lightning_shards import PredictionWriter, ShardedDataModule, TokenBudget
from tests.ranks import make_trainer, on_ranks, without_warnings, write_records
from tests.trainer.test_resume import SaveAndStop, Stop

EXPECTED = "You're resuming from a checkpoint|Skipp.* bad"


class Plain(L.LightningModule):
    """`counts[epoch, id]` rises by 1 with each gradient that has the record."""

    def __init__(self, records, weighs=False):
        super().__init__()
        self.counts, self.weighs = torch.nn.Parameter(torch.zeros(2, records)), weighs
        self.trained, self.mean = torchmetrics.SumMetric(), torchmetrics.MeanMetric()
        self.together = torchmetrics.MetricCollection(
            [torchmetrics.classification.BinaryAccuracy(), torchmetrics.classification.BinaryRecall()]
        )

    def log_all(self, stage, batch, batch_idx):
        x, every = batch["x"], {"on_step": False, "on_epoch": True}
        size = {"batch_size": self.trainer.datamodule.batch_info(batch_idx).weight} if self.weighs else {}
        self.log(f"{stage} synced", x.mean(), sync_dist=True, **every, **size)
        self.log(f"{stage} unsynced", x.mean(), **every, **size)
        self.log(f"{stage} sized", batch["y"].float().mean(), sync_dist=True, **every, **size or {"batch_size": len(x)})
        self.log(f"{stage} sum", x.sum(), reduce_fx="sum", sync_dist=True, **every)
        self.log(f"{stage} count", float(len(x)), reduce_fx=torch.sum, **every)
        self.log_dict({f"{stage} max": x.max()}, reduce_fx="max", **every)

    def training_step(self, batch, batch_idx):
        self.log_all("train", batch, batch_idx)
        self.trained(batch["x"])
        self.log("train metric", self.trained, on_step=False, on_epoch=True)
        return -self.counts[self.current_epoch, batch["id"]].sum() * self.trainer.world_size

    def validation_step(self, batch, batch_idx):
        self.log_all("val", batch, batch_idx)
        self.mean.update(batch["x"])
        self.together.update(batch["id"] % 2, batch["y"])
        self.log("val metric", self.mean)
        self.log_dict(self.together)

    test_step = validation_step

    def predict_step(self, batch):
        return {"id": batch["id"]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Some(ShardedDataModule):
    def sample_length(self, sample):
        return 1 + sample["id"] * 7 % 5

    def collate(self, samples, split):
        return default_collate(samples)


class Filtered(Some):
    def keep(self, record, split):
        return record["id"] % 7 < 4


@dataclass
class Case:
    records: int
    batch_size: int
    is_sorted: bool
    feature: str
    ranks: int
    resumed_on: int | None
    weighs: bool

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        feature, ranks = ["plain", "keep", "batching", "skip"][seed % 4], 1 + (seed + 1) % 3
        resumed_on = draw.choice([None, *{1, 2, 3} - {ranks}])
        records = draw.choice([5, 11, 26, 41][2 * bool(resumed_on) :])
        return cls(records, draw.choice([1, 2, 3]), draw.random() < 0.5, feature, ranks, resumed_on, seed % 5 > 2)

    def write(self, path):
        """Returns the records that are to be seen."""
        draw = random.Random(self.records)
        labels = [int(i >= self.records / 2 if self.is_sorted else draw.random() < 0.5) for i in range(self.records)]
        records = [{"id": i, "x": float(draw.randrange(99) + 100 * y), "y": y} for i, y in enumerate(labels)]
        bad = {2, self.records - 1} if self.feature == "skip" else set()
        path.write_text("".join("{oops\n" if i in bad else json.dumps(one) + "\n" for i, one in enumerate(records)))
        shutil.copy(path, path.with_name("copy.jsonl"))
        return [one for i, one in enumerate(records) if i not in bad and (self.feature != "keep" or i % 7 < 4)]

    def data(self, path):
        options = {"batching": {"batching": TokenBudget(5 * self.batch_size)}, "skip": {"on_error": "skip"}}
        kind = Filtered if self.feature == "keep" else Some
        return kind(
            path, *[path.with_name("copy.jsonl")] * 3, batch_size=self.batch_size, **options.get(self.feature, {})
        )


def outcome_of(model, trainer, test):
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return logged | {f"test {name}": value for name, value in test()[0].items()}, model.counts.tolist()


def compare(case, folder):
    path, checkpoint, written = folder / "a.jsonl", folder / "a.ckpt", folder / "out.jsonl"
    kept = case.write(path)
    loader = DataLoader(kept, batch_size=4)

    def reference():
        model, trainer = Plain(case.records), make_trainer(max_epochs=2)
        trainer.fit(model, loader, loader)
        return outcome_of(model, trainer, lambda: trainer.test(model, loader, verbose=False))

    def interrupted():
        trainer = make_trainer(max_epochs=2, callbacks=[SaveAndStop(checkpoint, "step", epoch=0, batch_idx=0)])
        with pytest.raises(Stop):
            trainer.fit(Plain(case.records), case.data(path))

    def ours():
        model, data = Plain(case.records, case.weighs), case.data(path)
        trainer = make_trainer(max_epochs=2, callbacks=[PredictionWriter(written)])
        trainer.fit(model, data, ckpt_path=case.resumed_on and checkpoint, weights_only=True)
        outcome = outcome_of(model, trainer, lambda: trainer.test(model, data, verbose=False))
        return *outcome, [i for batch in trainer.predict(model, data) for i in batch["id"].tolist()]

    [(logged, counts)], ids = on_ranks(1, reference), [one["id"] for one in kept]
    assert [i for i, count in enumerate(counts[1]) if count == 1] == ids
    if case.resumed_on:
        on_ranks(case.ranks, interrupted)
    ranks = on_ranks(case.resumed_on or case.ranks, without_warnings(ours, but=EXPECTED))
    for its_logged, its_counts, _ in ranks:
        assert its_logged == pytest.approx(logged, rel=1e-5)
        assert its_counts == [pytest.approx(row, abs=1e-5) for row in counts]
    # Where the data decides the steps, a rank that runs out takes records from another.
    order = list if len(ranks) == 1 or case.feature == "plain" else sorted
    assert order(i for *_, predicted in ranks for i in predicted) == ids
    assert [json.loads(line)["id"] for line in written.read_text().splitlines()] == ids


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(12, 120))])
def test_the_same_as_one_process_with_a_dataloader(tmp_path, seed):
    compare(Case.drawn(seed), tmp_path)


@pytest.mark.parametrize("weighs", [False, True])
def test_a_padding_batch_counts_nowhere(tmp_path, weighs):
    compare(Case(5, 1, True, "plain", 2, None, weighs), tmp_path)


class Logs(L.LightningModule):
    def __init__(self, log):
        super().__init__()
        self.weight, self.step = torch.nn.Parameter(torch.ones(())), log

    def training_step(self, batch):
        self.step(self, batch)
        return self.weight * 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def validated(log, data):
    return on_ranks(2, lambda: make_trainer().validate(Logs(log), data, verbose=False))


def test_the_mean_of_eleven_ones_is_one(tmp_path):
    data = ShardedDataModule(val=write_records(tmp_path / "a.jsonl", 11), batch_size=4)
    assert validated(lambda model, batch: model.log("x", 1.0, sync_dist=True), data) == [[{"x": 1.0}]] * 2


def test_a_key_that_only_one_rank_logs_reaches_all(tmp_path):
    def log(model, batch):
        if model.global_rank == 1:
            model.log("late", batch["id"].float().mean())

    data = ShardedDataModule(val=write_records(tmp_path / "a.jsonl", 8), batch_size=3)
    assert validated(log, data) == [[{"late": 5.5}]] * 2


def test_each_set_has_its_own_exact_mean(tmp_path):
    sets = {"a": write_records(tmp_path / "a.jsonl", 5), "b": write_records(tmp_path / "b.jsonl", 3, start=10)}
    means = validated(
        lambda model, batch: model.log("x", batch["id"].float().mean()), ShardedDataModule(val=sets, batch_size=1)
    )
    assert means == [[{"x/dataloader_idx_0": 2.0}, {"x/dataloader_idx_1": 11.0}]] * 2


def test_a_checkpoint_goes_by_the_mean_of_all_ranks_on_sorted_data(tmp_path):
    path = write_records(tmp_path / "a.jsonl", 20)

    def rank():
        saver = ModelCheckpoint(tmp_path, monitor="accuracy", mode="max")
        model = Logs(lambda model, batch: model.training or model.log("accuracy", (batch["id"] < 10).float().mean()))
        make_trainer(callbacks=[saver]).fit(model, ShardedDataModule(path, path, batch_size=4))
        return saver.best_model_score.item()

    assert on_ranks(2, rank) == [0.5, 0.5]


def test_a_synced_value_of_one_step_is_the_mean_over_its_records(tmp_path):
    data = ShardedDataModule(write_records(tmp_path / "a.jsonl", 5), batch_size=2, shuffle=False)

    def rank():
        model, shown = Logs(lambda model, batch: model.log("x", batch["id"].float().mean(), sync_dist=True)), []
        model.on_train_batch_end = lambda _, batch, number: shown.append(
            (model.trainer.callback_metrics["x"].item(), [] if data.batch_info(number).is_padding else batch["id"])
        )
        make_trainer(limit_val_batches=0).fit(model, data)
        return shown

    for (mean, ids), (same, others) in zip(*on_ranks(2, rank), strict=True):
        assert mean == same == pytest.approx(sum([*ids, *others]) / (len(ids) + len(others)))


def test_a_writer_of_the_users_own_gets_no_padding(tmp_path):
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            self.by_batch = [*getattr(self, "by_batch", []), prediction["id"].item()]

        def write_on_epoch_end(self, trainer, module, predictions, _):
            self.at_end = [prediction["id"].item() for prediction in predictions]

    def rank():
        data = ShardedDataModule(predict=path, batch_size=1)
        make_trainer(callbacks=[writer := Writer("batch_and_epoch")]).predict(Plain(5), data)
        assert writer.by_batch == writer.at_end
        return writer.at_end

    path = write_records(tmp_path / "a.jsonl", 5)
    assert [i for ids in on_ranks(2, rank) for i in ids] == list(range(5))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_batch_with_no_label_adds_nothing(tmp_path, world_size):
    class Labels(ShardedDataModule):
        def transform(self, record, split):
            return {"labels": torch.full((3,), 1 if record["id"] % 3 else -100)}

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.zeros(2))

        def training_step(self, batch):
            labels = batch["labels"].flatten()
            loss = torch.nn.functional.cross_entropy(self.logits.expand(len(labels), 2), labels)
            self.log("loss", loss, on_epoch=True, on_step=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-9)

    def rank():
        model, trainer = Model(), make_trainer()
        trainer.fit(model, Labels(path, batch_size=1))
        return trainer.callback_metrics["loss_epoch"].item(), model.logits[1].item()

    path = write_records(tmp_path / "a.jsonl", 6)
    for loss, logit in on_ranks(world_size, rank):
        assert loss == pytest.approx(0.693147) and logit == pytest.approx(4 * 0.5e-9 / world_size, rel=1e-3, abs=0)
