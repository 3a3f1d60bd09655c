"""Holdouts and `splits_from` under a real Trainer."""

import json

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

from lightning_shards import Csv, Holdout, ShardedDataModule
from lightning_shards.base.errors import DataError, OptionError
from tests.ranks import Evaluates, Trains, ids_of, make_trainer, on_ranks, without_warnings, write_records


class Reviews(ShardedDataModule):
    def transform(self, record, split):
        return {"id": int(record["id"])}


def write_reviews(path):
    path.write_text("id,label,text\n" + "".join(f'{i},{i // 30},"good, or\nnot"\n' for i in range(300)))
    return path


def validated(outcomes):
    return sorted(i for outcome in outcomes for _, i in outcome["validations"][-1]["seen"])


class Scores(Evaluates):
    """A record's "id" need not be its number in the split."""

    def validation_step(self, batch, batch_idx):
        if not self.trainer.datamodule.batch_info(batch_idx).is_padding:
            self.seen += [(0, i) for i in batch["id"].tolist()]

    test_step = validation_step


def fit(data, resume=None, **options):
    model = Scores()
    make_trainer(**options).fit(model, data, ckpt_path=resume)
    return {"steps": model.steps, "validations": model.validations}


def test_a_holdout_trains_and_validates_on_two_ranks_and_resumes_on_three(tmp_path):
    path = write_reviews(tmp_path / "reviews.csv")

    def start():
        saves = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
        return fit(Reviews(train=path, val=0.1, batch_size=8, num_workers=1), callbacks=[saves])

    first = on_ranks(2, start)
    val, train = validated(first), ids_of([outcome["steps"] for outcome in first])
    assert sorted(val + train) == list(range(300))
    assert len(val) == 30
    assert {i // 30 for i in val} == set(range(10))
    resumed = on_ranks(3, lambda: fit(Reviews(train=path, val=0.1, batch_size=8), tmp_path / "step=5.ckpt"))
    assert ids_of([one["steps"][:5] for one in first] + [one["steps"] for one in resumed]) == train
    assert validated(resumed) == val
    assert validated([fit(Reviews(train=path, val=0.1, seed=7))]) == val


def test_a_holdout_with_dispatch(tmp_path):
    path = write_records(tmp_path / "a.jsonl", 100)
    ranks = on_ranks(2, lambda: fit(ShardedDataModule(path, val=0.2, batch_size=4, sharding="dispatch")))
    assert sorted(validated(ranks) + ids_of([outcome["steps"] for outcome in ranks])) == list(range(100))
    assert len(validated(ranks)) == 20


def test_train_may_be_set_as_late_as_in_setup(tmp_path):
    class Late(ShardedDataModule):
        def setup(self, stage):
            self.train = write_records(tmp_path / "a.jsonl", 100)
            super().setup(stage)

    assert len(validated([fit(Late(val=0.1))])) == 10


class Saving(ShardedDataModule):
    def __init__(self, train, val):
        super().__init__(train, val)
        self.save_hyperparameters()


def test_a_holdout_loads_from_a_checkpoint(tmp_path):
    trainer, holdout = make_trainer(), Holdout(0.2, group="id", seed=3)
    trainer.fit(Evaluates(), Saving(write_records(tmp_path / "a.jsonl", 100), holdout))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert Saving.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True).val == holdout


def test_a_source_with_numpy_types_loads_from_a_checkpoint(tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n2\n3\n")
    trainer = make_trainer()
    trainer.fit(Trains(), Saving(Csv(tmp_path / "a.csv", types={"id": np.int32}), None))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    (batch,) = Saving.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True).loader("train")
    assert sorted(batch["id"].tolist()) == [1, 2, 3]


def from_yaml(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"trainer: {{logger: false}}\ndata: {text}")
    arguments = ["--config", str(tmp_path / "config.yaml")]
    return LightningCLI(Evaluates, ShardedDataModule, run=False, args=arguments, save_config_callback=None).datamodule


def test_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    data = from_yaml(tmp_path, "{train: a.csv, val: 0.1, test: {held: 0.2, other: b.csv}}")
    assert (data.val, data.test) == (0.1, {"held": 0.2, "other": "b.csv"})
    holdout = "{class_path: lightning_shards.Holdout, init_args: {share: 0.1, group: user}}"
    data = from_yaml(tmp_path, f"{{splits_from: folder, val: {holdout}, test: {{held: {holdout}}}}}")
    assert (data.splits_from, data.val) == ("folder", Holdout(0.1, group="user"))
    assert data.test == {"held": data.val}
    assert from_yaml(tmp_path, "{val: {group: a.csv, share: b.csv}}").val == {"group": "a.csv", "share": "b.csv"}
    source = "{class_path: lightning_shards.Csv, init_args: {paths: folder, delimiter: ';', unpack: true}}"
    data = from_yaml(tmp_path, f"{{splits_from: {source}, val: '2024', test: {{a: b.csv, c: [d.csv]}}}}")
    assert (type(data.splits_from), data.val, data.test) == (Csv, "2024", {"a": "b.csv", "c": ["d.csv"]})


def test_a_share_as_a_flag(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.chdir(tmp_path)
    flags = [f"--data.train={write_records(tmp_path / 'a.jsonl', 100)}", "--data.val=0.1", "--trainer.logger=false"]
    data = LightningCLI(Evaluates, ShardedDataModule, run=False, args=flags, save_config_callback=None).datamodule
    assert (data.plan("train").records, data.plan("val").records) == (90, 10)
    (tmp_path / "0.1").mkdir()
    write_records(tmp_path / "0.1/b.jsonl", 7)
    assert (data.plan("train").records, data.plan("val").records) == (100, 7)


def write_hub_folder(folder, splits=("train", "validation", "test")):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "dataset_infos.json").write_text(json.dumps({"default": {}}))
    for number, split in enumerate(splits):
        for shard in 0, 1:
            write_records(folder / "data" / f"{split}-0000{shard}-of-00002.jsonl", 10, 100 * number + 10 * shard)
    return folder


def test_splits_from_looks_only_after_prepare_data(tmp_path):
    class Downloads(ShardedDataModule):
        def prepare_data(self):
            write_hub_folder(tmp_path / "hub")
            super().prepare_data()

    def run():
        data, model = Downloads(splits_from=tmp_path / "hub", batch_size=4), Scores()
        outcome = fit(data)
        make_trainer().test(model, data, verbose=False)
        return outcome | {"tested": [i for _, i in model.seen]}

    ranks = on_ranks(2, run)
    assert ids_of([outcome["steps"] for outcome in ranks]) == list(range(20))
    assert validated(ranks) == list(range(100, 120))
    assert sorted(i for outcome in ranks for i in outcome["tested"]) == list(range(200, 220))


def test_splits_from_gives_only_what_was_not_given(tmp_path):
    folder = write_hub_folder(tmp_path / "hub", ["train", "test"])
    for model in Evaluates(), Trains():
        without_warnings(lambda model=model: make_trainer().fit(model, ShardedDataModule(splits_from=folder)))()
        assert ids_of([model.steps]) == list(range(20))
    data = ShardedDataModule(splits_from=folder, val=0.2)
    assert [data.plan(split).records for split in ("train", "val", "test")] == [16, 4, 20]
    assert ShardedDataModule(test=write_records(tmp_path / "a.jsonl", 3), splits_from=folder).plan("test").records == 3
    with pytest.raises(OptionError, match=r"has no val data. splits_from=.*hub.* gives none"):
        ShardedDataModule(splits_from=folder).plan("val")


def test_splits_from_a_source_gives_every_split_its_options(tmp_path):
    for name, text in ("train.csv", "1|a\n2|b\n"), ("dev.csv", "3|c\n"):
        (tmp_path / name).write_text(text)
    data = ShardedDataModule(splits_from=Csv(tmp_path, delimiter="|", names=["id", "text"]), shuffle=False)
    assert [list(data.loader(split)) for split in ("train", "val")] == [
        [{"id": ["1", "2"], "text": ["a", "b"]}],
        [{"id": ["3"], "text": ["c"]}],
    ]


def test_splits_from_says_what_is_wrong(tmp_path):
    write_records(tmp_path / "a.jsonl", 3)
    with pytest.raises(DataError, match="has no splits"):
        ShardedDataModule(splits_from=tmp_path).plan()
    with pytest.raises(OptionError, match="takes a folder"):
        ShardedDataModule(splits_from=["a", "b"])
    with pytest.raises(OptionError, match="only rank 0"):
        ShardedDataModule(splits_from=tmp_path, sharding="dispatch")


@pytest.mark.parametrize(
    ("names", "message", "cure"),
    [
        (["x_train.jsonl", "y_train.jsonl", "dev.jsonl"], "x_train.jsonl and y_train.jsonl for the train", "train"),
        (["dev-0.jsonl", "validation-0.jsonl", "train.jsonl"], "dev-0.jsonl and validation-0.jsonl for the val", "val"),
        (["eval.jsonl", "train.jsonl"], "eval.jsonl may be meant as one. Give it as val= or test=", "val"),
        (["my training.jsonl", "dev.jsonl"], "training.jsonl may be meant as one. Give it as train=", "train"),
    ],
)
def test_splits_from_does_not_guess(tmp_path, names, message, cure):
    first, *_ = [write_records(tmp_path / name, 5) for name in names]
    with pytest.raises(DataError, match=message):
        ShardedDataModule(splits_from=tmp_path).plan("train")
    data = ShardedDataModule(splits_from=tmp_path, **{cure: first})
    assert data.plan("train").records == data.plan("val").records == 5


def test_shards_may_differ_in_a_hash(tmp_path):
    for name in "train-00000-of-00002-a09b74b3ef9c3b56.jsonl", "train-00001-of-00002-6e587552aa3c8ac8.jsonl":
        write_records(tmp_path / name, 5)
    assert ShardedDataModule(splits_from=tmp_path).plan().records == 10


def test_the_arguments_of_a_holdout_are_not_taken_for_sets():
    with pytest.raises(OptionError, match=r"class_path: lightning_shards\.Holdout"):
        ShardedDataModule("a.csv", {"share": 0.1, "group": "user"})
