"""Folds, the latest records and out-of-fold predictions under a real Trainer."""

import pyarrow.parquet as pq
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shards import Holdout, Mix, PredictionWriter, ShardedDataModule, ShardsError
from lightning_shards.base.errors import ResumeError
from tests.api.test_splits import Reviews, fit, from_yaml, validated, write_reviews
from tests.ranks import Evaluates, ids_of, make_trainer, on_ranks, write_records


class Predicts(Evaluates):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"own": batch["id"]}


class SavesAll(ShardedDataModule):
    def __init__(self, train, val=None, test=None, predict=None, restore_position=True):
        super().__init__(train, val, test, predict, restore_position=restore_position)
        self.save_hyperparameters()


@pytest.mark.parametrize(
    "holdout",
    [
        Holdout(0.2, fold=2, stratify="label"),
        pytest.param(Holdout(0.2, fold=2), marks=pytest.mark.long),
        pytest.param(Holdout(0.2, latest="id", group="label"), marks=pytest.mark.long),
    ],
    ids=repr,
)
def test_it_trains_on_two_ranks_and_resumes_and_predicts_on_three(tmp_path, holdout):
    path = write_reviews(tmp_path / "reviews.csv")

    def start():
        saves = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
        return fit(Reviews(path, holdout, batch_size=8, num_workers=1), callbacks=[saves])

    def go_on():
        data = Reviews(path, holdout, predict=holdout, batch_size=8)
        outcome = fit(data, tmp_path / "step=5.ckpt")
        trainer = make_trainer(callbacks=[PredictionWriter(tmp_path / "out.parquet")])
        trainer.predict(Predicts(), data, return_predictions=False, ckpt_path=tmp_path / "step=5.ckpt")
        return outcome

    first = on_ranks(2, start)
    val, train = validated(first), ids_of([outcome["steps"] for outcome in first])
    assert len(val) == 60 and sorted(val + train) == list(range(300))
    resumed = on_ranks(3, go_on)
    assert ids_of([one["steps"][:5] for one in first] + [one["steps"] for one in resumed]) == train
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert validated(resumed) == written["own"] == written["record_id"] == val


@pytest.mark.parametrize(
    ("then", "other", "test"),
    [
        (Holdout(0.2, fold=1), Holdout(0.2, fold=0), None),
        (Holdout(0.2, fold=1, group="id"), Holdout(0.2, fold=2, group="id"), Holdout(0.1, group="id")),
        (Holdout(0.1, latest="id"), Holdout(0.2, latest="id"), Holdout(0.1, latest="id")),
    ],
    ids=repr,
)
@pytest.mark.parametrize("mixed", [False, True])
def test_a_checkpoint_has_its_holdouts_and_is_not_scored_on_others(tmp_path, then, other, test, mixed):
    one, two = write_records(tmp_path / "a.jsonl", 60), write_records(tmp_path / "b.jsonl", 40, start=60)
    train, saved = Mix({"a": one, "b": two}) if mixed else [one, two], tmp_path / "a.ckpt"
    trainer = make_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(Predicts(), SavesAll(train, then, test, then))
    trainer.save_checkpoint(saved)

    def predicted(data):
        batches = make_trainer().predict(Predicts(), data, ckpt_path=saved)
        return sorted(i for batch in batches for i in batch["own"].tolist())

    data = SavesAll.load_from_checkpoint(saved, weights_only=True)
    assert (data.val, data.test, data.predict) == (then, test, then)
    make_trainer().validate(model := Predicts(), data, saved, verbose=False)
    assert predicted(data) == predicted(SavesAll(train, None, test, then)) == sorted(i for _, i in model.seen)
    with pytest.raises(ResumeError, match=r"val records.*not known to have been held out.*fold"):
        make_trainer().validate(Predicts(), SavesAll(train, other, test), saved)
    with pytest.raises(ResumeError, match=r"predict records.*not known to have been held out"):
        predicted(SavesAll(train, None, test, other))
    assert predicted(SavesAll(train, None, test, other, restore_position=False))


def test_predict_must_be_the_holdout_that_val_is(tmp_path):
    path, fold = write_records(tmp_path / "a.jsonl", 20), Holdout(0.2, fold=0)
    with pytest.raises(ShardsError, match=r"could give records that are trained on\. Give both the same"):
        ShardedDataModule(path, val=Holdout(0.2, fold=0, group="id"), predict=fold)
    data = ShardedDataModule(path, val=fold, predict=Holdout(0.2, fold=0))
    assert data.plan("predict").records == data.plan("val").records
    data.val = Holdout(0.2, fold=1)
    with pytest.raises(ShardsError, match="Give both the same"):
        data.loader("predict")


def test_predict_takes_several_holdouts(tmp_path):
    folds = {str(fold): Holdout(0.5, fold=fold) for fold in range(2)}
    data = ShardedDataModule(write_records(tmp_path / "a.jsonl", 20), predict=folds)
    sets = make_trainer().predict(Predicts(), data)
    assert sorted(i for (batch,) in sets for i in batch["own"].tolist()) == list(range(20))


def test_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    fold = "{class_path: lightning_shards.Holdout, init_args: {share: 0.333, fold: 0}}"
    latest = "{class_path: lightning_shards.Holdout, init_args: {share: 0.1, latest: date}}"
    data = from_yaml(tmp_path, f"{{train: a.csv, val: {fold}, test: {latest}, predict: {fold}}}")
    assert data.val == data.predict == Holdout(1 / 3, fold=0) and data.test == Holdout(0.1, latest="date")
