import bz2
import json
import os
import pickle

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner

from lightning_shards import Aligned, JsonLines, ShardedDataModule, ShardsError
from tests.ranks import (
    Evaluates,
    Failed,
    Noisy,
    Trains,
    ids_of,
    make_trainer,
    on_ranks,
    without_warnings,
    write_records,
)


class Watch(TQDMProgressBar):
    def on_train_epoch_end(self, trainer, module):
        self.facts = trainer.limit_train_batches, self.train_progress_bar.total, trainer.estimated_stepping_batches
        super().on_train_epoch_end(trainer, module)


def fit(data, model_class=Trains, **options):
    model, trainer = model_class(), make_trainer(**options)
    trainer.fit(model, data)
    return model, trainer


def workers_alive():
    return [child for child in psutil.Process().children() if "resource_tracker" not in " ".join(child.cmdline())]


@pytest.mark.parametrize(("workers", "drop_last"), [(0, False), (1, False), (2, False), (3, False), (2, True)])
def test_every_record_once_in_equal_steps(tmp_path, workers, drop_last):
    path = write_records(tmp_path / "train.jsonl", 10_000)

    def rank():
        data, watch = ShardedDataModule(path, num_workers=workers, drop_last=drop_last), Watch()
        model, trainer = fit(data, callbacks=[watch], enable_progress_bar=True)
        assert trainer.limit_train_batches == 1.0 and isinstance(trainer.limit_train_batches, float)
        assert not workers_alive()
        assert all(step["ids"] == step["info"].ids for step in model.steps)
        return model.steps, watch.facts

    ranks, facts = zip(*on_ranks(2, without_warnings(rank)), strict=True)
    steps, ids = 156 if drop_last else 157, ids_of(ranks)
    assert [len(rank) for rank in ranks] == [steps, steps]
    assert facts == ((steps, steps, steps),) * 2
    assert len(set(ids)) == len(ids) == (156 * 64 if drop_last else 10_000)


@pytest.mark.parametrize("world_size", [2, 3])
def test_validation_sees_each_record_once_and_logs_the_exact_mean(tmp_path, world_size):
    counts = [993, 13, 5, 2]
    sets = {str(count): write_records(tmp_path / f"{count}.jsonl", count) for count in counts}

    def rank():
        model, data = Evaluates(), ShardedDataModule(val=sets, test=sets["13"], batch_size=4, num_workers=1)
        means = make_trainer().validate(model, data, verbose=False)
        return model.seen, means, make_trainer().test(model, data, verbose=False)

    seen, means, tested = zip(*on_ranks(world_size, without_warnings(rank)), strict=True)
    assert sorted(pair for rank in seen for pair in rank) == [
        (number, i) for number, count in enumerate(counts) for i in range(count)
    ]
    assert [value for mean in means[0] for value in mean.values()] == pytest.approx([(n - 1) / 2 for n in counts])
    assert tested[0] == [{"mean": pytest.approx(6)}]


def test_one_prompt_on_four_ranks(tmp_path):
    data = ShardedDataModule(predict=write_records(tmp_path / "prompts.jsonl", 1), batch_size=1)
    ranks = on_ranks(4, without_warnings(lambda: make_trainer().predict(Evaluates(), data)))
    ((batch, info),), *others = ranks
    assert (batch["text"], info.is_padding, info.weight) == (["record 0"], False, 4) and not any(others)


class Pairs(ShardedDataModule):
    def transform(self, record, split):
        assert record["source"].split()[0] == record["target"].split()[-1]
        return {"id": int(record["source"].split()[0])}


def test_parallel_files_stay_paired_and_a_folder_of_bz2_works(tmp_path):
    (tmp_path / "train.source").write_text("".join(f"{i} {'a' * (i % 90)}\n" for i in range(2000)))
    (tmp_path / "train.target").write_text("".join(f"{'b' * (i % 7)} {i}\n" for i in range(2000)))
    (tmp_path / "parts").mkdir()
    for part in range(5):
        lines = "".join(json.dumps({"id": i}) + "\n" for i in range(part * 400, part * 400 + 400))
        (tmp_path / "parts" / f"{part}.jsonl.bz2").write_bytes(bz2.compress(lines.encode()))
    pairs = Pairs(Aligned({side: tmp_path / f"train.{side}" for side in ("source", "target")}), num_workers=2)
    for data in pairs, ShardedDataModule(tmp_path / "parts", num_workers=2):
        ranks = on_ranks(2, lambda data=data: fit(data)[0].steps)
        assert ids_of(ranks) == list(range(2000))
        assert ranks[0][0]["ids"] != sorted(ranks[0][0]["ids"])


@pytest.fixture
def data(tmp_path):
    """13 steps on 2 ranks."""
    train, val = write_records(tmp_path / "train.jsonl", 101), write_records(tmp_path / "val.jsonl", 11)
    return Noisy(train, {"a": val, "b": val}, batch_size=4, num_workers=2)


@pytest.mark.parametrize(
    ("options", "steps", "validations"),
    [
        ({"fast_dev_run": True}, 1, 1),
        ({"overfit_batches": 2}, 4, 2),
        ({"accumulate_grad_batches": 4}, 26, 2),
        ({"val_check_interval": 0.5}, 26, 4),
        ({"val_check_interval": 4}, 26, 6),
        ({"limit_train_batches": 5}, 10, 2),
        ({"limit_train_batches": 0.5}, 12, 2),
        ({"reload_dataloaders_every_n_epochs": 1}, 26, 2),
    ],
    ids=str,
)
def test_trainer_options_work_without_a_warning(data, options, steps, validations):
    def rank():
        data.setup("fit")
        before = make_trainer(**options).limit_train_batches
        model, trainer = fit(data, Evaluates, max_epochs=2, **options)
        assert repr(trainer.limit_train_batches) == repr(before)
        assert not workers_alive()
        return model.steps, len(model.validations)

    ranks, validated = zip(*on_ranks(2, without_warnings(rank)), strict=True)
    assert [len(rank) for rank in ranks] == [steps] * 2 and validated == (validations,) * 2
    assert len(set(ids_of(ranks))) == len(ids_of(ranks))
    if steps == 26:
        assert ids_of(ranks, 0) == ids_of(ranks, 1) == list(range(101))
    if steps > 1:
        assert (ranks[0][0]["ids"] == ranks[0][steps // 2]["ids"]) == ("overfit_batches" in options)


def test_a_second_fit_goes_on_and_the_trainer_gives_what_loader_gives(data):
    def rank():
        torch.manual_seed(int(os.environ["LOCAL_RANK"]))
        os.environ["PL_GLOBAL_SEED"] = str(7 + int(os.environ["LOCAL_RANK"]))
        model, trainer = fit(data, Evaluates)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, data)
        return model.steps, fit(data, Evaluates)[0].steps

    ranks = on_ranks(2, without_warnings(rank))
    data.seed = 7
    for number, (steps, anew) in enumerate(ranks):
        loader = data.loader("train", rank=number, world_size=2)
        expected = [(batch["id"].tolist(), batch["noise"].tolist()) for _ in range(2) for batch in loader]
        assert [(step["ids"], step["noise"]) for step in steps] == expected
        assert anew == steps[:13]


class Saves(Trains):
    def on_train_end(self):
        with open(os.path.join(self.folder, f"rank{self.global_rank}"), "wb") as file:
            pickle.dump(self.steps, file)


def test_ddp_spawn(data, tmp_path):
    def launch():
        del os.environ["LOCAL_RANK"]
        model, data.val, data.multiprocessing_context = Saves(), None, "fork"
        model.folder = tmp_path
        data.setup("fit")
        make_trainer(devices=2, strategy="ddp_spawn").fit(model, data)

    on_ranks(1, without_warnings(launch))
    assert ids_of([pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(2)]) == list(range(101))


class InPairs(Evaluates):
    """For 4 processes: 2 data-parallel ranks of 2 tensor-parallel partners."""

    @classmethod
    def steps_on(cls, data):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        return fit(data, cls, strategy=strategy)[0].steps

    def configure_model(self):
        pass


def test_tensor_parallel_partners_get_the_same_batches(data):
    data.num_workers = 0
    ranks = on_ranks(4, lambda: InPairs.steps_on(data))
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    assert ids_of(ranks[::2]) == list(range(101))


def test_a_bad_line_on_one_rank_ends_the_job_and_gives_the_limit_back(tmp_path):
    path = write_records(tmp_path / "train.jsonl", 200)
    path.write_text(path.read_text().replace('{"id": 150,', '{"id" 150,'))

    def rank():
        trainer = make_trainer()
        try:
            trainer.fit(Trains(), ShardedDataModule(path, batch_size=4, num_workers=2))
        finally:
            assert repr(trainer.limit_train_batches) == "1.0" and not workers_alive()

    outcomes = on_ranks(2, rank, may_fail=True)
    assert all(isinstance(outcome, Failed) and "AssertionError" not in outcome.text for outcome in outcomes)
    assert any("train.jsonl, line 151: not valid JSON" in outcome.text for outcome in outcomes)


def test_ranks_with_different_data_are_refused(tmp_path):
    paths = [write_records(tmp_path / f"{rank}.jsonl", 20, start=rank) for rank in range(2)]
    outcomes = on_ranks(2, lambda: fit(ShardedDataModule(paths[int(os.environ["LOCAL_RANK"])])), may_fail=True)
    assert "sees other train data than rank 0" in outcomes[1].text


def test_a_missing_split_is_skipped_in_fit_and_an_error_by_name(data):
    def rank():
        data.val = None
        model, trainer = fit(data, Evaluates)
        assert len(model.steps) == 26 and not model.validations
        for split, run in ("val", trainer.validate), ("test", trainer.test), ("predict", trainer.predict):
            with pytest.raises(ShardsError, match=f"no {split} data"):
                run(model, data)

    on_ranks(1, without_warnings(rank))


def test_the_limit_follows_a_tuned_batch_size(data):
    def rank():
        model, trainer = Evaluates(), make_trainer(default_root_dir=os.getcwd())
        Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=2, init_val=4)
        model.steps.clear()
        trainer.fit(model, data)
        return model.steps, data.batch_size

    ((steps, batch_size),) = on_ranks(1, rank)
    assert batch_size > 4 and len(steps) == -(-101 // batch_size) and ids_of([steps]) == list(range(101))


class Keeps(ShardedDataModule):
    def __init__(self, folder, source):
        super().__init__(batch_size=4)
        self.save_hyperparameters()

    def setup(self, stage):
        self.train = self.hparams_source
        super().setup(stage)


def test_saved_hyperparameters_load_with_weights_only(data, tmp_path):
    def rank():
        module = Keeps(tmp_path, JsonLines(data.train))
        module.hparams_source = data.train
        fit(module, callbacks=[ModelCheckpoint(tmp_path, "last")])

    on_ranks(1, rank)
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)
    assert saved["datamodule_hyper_parameters"]["folder"] == str(tmp_path)


def test_workers_do_not_get_the_trainer(data):
    data.trainer = L.Trainer(logger=False)
    assert pickle.loads(pickle.dumps(data.transform)).__self__.trainer is None
