import io
import os
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lightning_shards import FromDataset, FromIterable, Holdout, Mix, ShardedDataModule, ShardsError, Weighted
from lightning_shards.ranks import once
from tests.ranks import Evaluates, Failed, make_trainer, on_ranks, write_records
from tests.strategies import test_fsdp


class Fits(ShardedDataModule):
    """Its result differs by process, and each call leaves a line in `log`."""

    log = None

    def fit_data(self, batches):
        if self.log:
            with open(self.log, "a") as file:
                file.write("ran\n")
        return {"ids": [i for columns in batches for i in columns["id"]], "pid": os.getpid()}

    def transform(self, record, split):
        return {"id": record["id"], "pid": self.fitted["pid"]}


class Renamed(Fits):
    pass


class Sized(Evaluates):
    def setup(self, stage):
        self.early = self.trainer.datamodule.fitted

    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert set(batch["pid"].tolist()) == {self.early["pid"]}
        return batch


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(Fits, "log", str(tmp_path / "log"))
    return write_records(tmp_path / "rows.jsonl", 60)


def runs():
    return len(Path(Fits.log).read_text().splitlines())


def ids(loader):
    return sorted(i for batch in loader for i in batch["id"].tolist())


def fit(data, save=None, ckpt_path=None, **options):
    trainer, model = make_trainer(**options), Sized()
    trainer.fit(model, data, ckpt_path=ckpt_path, weights_only=True)
    if save:
        trainer.save_checkpoint(save)
    assert model.early == data.fitted
    return data.fitted


def test_it_runs_once_for_three_ranks_and_never_again(path, tmp_path, monkeypatch):
    monkeypatch.setattr(once, "_PIECE", 50)
    saved, options = tmp_path / "saved.ckpt", {"val": 0.2, "test": 0.2, "batch_size": 4}
    first, *others = on_ranks(3, lambda: fit(Fits(path, **options), saved, max_steps=2))
    assert others == [first] * 2 and runs() == 1
    plain = ShardedDataModule(path, **options)
    held = ids(plain.loader("val")) + ids(plain.loader("test"))
    assert held and sorted(first["ids"] + held) == list(range(60))
    assert on_ranks(2, lambda: fit(Fits(path, **options), ckpt_path=saved, max_steps=4)) == [first] * 2

    def predict():
        for kind in Fits, Renamed:
            make_trainer().predict(model := Sized(), kind(predict=path), ckpt_path=saved, weights_only=True)
            assert model.early == first
        ((batch, _), _) = make_trainer().predict(Evaluates(), Renamed(predict=path), ckpt_path=saved)
        return batch["pid"][0].item(), Fits.load_from_checkpoint(saved, weights_only=True).fitted

    assert on_ranks(1, predict) == [(first["pid"], first)] and runs() == 1


@pytest.mark.long
@test_fsdp.pytestmark
def test_a_large_result_comes_out_of_a_sharded_checkpoint_before_it_is_loaded(path, tmp_path):
    class Large(Fits):
        def fit_data(self, batches):
            return {**super().fit_data(batches), "text": "x" * (9 << 20)}

    class Configured(test_fsdp.Sharded):
        def configure_model(self):
            self.early = self.trainer.datamodule.fitted
            assert len(self.early["text"]) == 9 << 20
            super().configure_model()

    def train(steps, ckpt_path):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        trainer = make_trainer(strategy=strategy, max_steps=steps)
        trainer.fit(model := Configured(), Large(path, batch_size=4), ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / f"step {steps}")
        return model.early["pid"]

    assert on_ranks(2, lambda: train(1, None)) == on_ranks(2, lambda: train(2, tmp_path / "step 1"))
    assert (tmp_path / "step 1").is_dir() and runs() == 1


def test_a_failure_reaches_the_ranks_that_wait(path):
    class Fails(Fits):
        def fit_data(self, batches):
            raise ZeroDivisionError("no mean")

    outcomes = on_ranks(2, lambda: fit(Fails(path)), may_fail=True)
    assert all(isinstance(one, Failed) and "ZeroDivisionError: no mean" in one.text for one in outcomes)
    assert "Rank 0 failed to run fit_data" in outcomes[1].text


@pytest.mark.long
@pytest.mark.parametrize("sharding", ["auto", "dispatch"])
def test_it_may_outlast_the_time_out_of_collectives(path, sharding):
    class Slow(Fits):
        def fit_data(self, batches):
            time.sleep(7)
            return super().fit_data(batches)

    def train():
        trainer = make_trainer(strategy=DDPStrategy(timeout=timedelta(seconds=5)))
        trainer.fit(Evaluates(), data := Slow(path, val=0.2, sharding=sharding))
        return data.fitted

    first, second = on_ranks(2, train)
    assert first == second and runs() == 1


@pytest.mark.long
def test_ranks_that_asked_before_the_trainer_end_with_one_value(path):
    def train():
        data = Fits(path)
        assert data.fitted["pid"] == os.getpid()
        return fit(data)

    first, second = on_ranks(2, train)
    assert first == second


@pytest.mark.long
def test_ranks_without_a_trainer_share_one_run(path):
    def by_hand():
        torch.distributed.init_process_group("gloo", rank=(rank := int(os.environ["LOCAL_RANK"])), world_size=2)
        pids = {pid for batch in Fits(path).loader("train", rank=rank, world_size=2) for pid in batch["pid"].tolist()}
        torch.distributed.barrier()
        return pids

    first, second = on_ranks(2, by_hand)
    assert first == second and runs() == 1


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_the_parent_of_spawned_ranks_gets_it(path, strategy):
    def parent():
        del os.environ["LOCAL_RANK"]
        data = Fits(path)
        data.log = Fits.log
        make_trainer(devices=2, strategy=strategy).fit(Evaluates(), data)
        return data.fitted["pid"] != os.getpid()

    assert on_ranks(1, parent) == [True] and runs() == 1


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_workers_get_it(path, context):
    loader = Fits(path, num_workers=1, multiprocessing_context=context).loader("train")
    assert {pid for batch in loader for pid in batch["pid"].tolist()} == {os.getpid()} and runs() == 1
    loader.close()


def test_a_loader_passed_to_a_trainer_takes_the_checkpoints(path, tmp_path):
    first = fit(Fits(path), tmp_path / "saved.ckpt")
    data = Fits(predict=path)

    class Predicts(Evaluates):
        def predict_step(self, batch, batch_idx):
            return batch

    make_trainer().predict(Predicts(), data.loader("predict"), ckpt_path=tmp_path / "saved.ckpt")
    assert data.fitted == first and runs() == 1


def test_a_checkpoint_of_only_the_weights_has_it(path, tmp_path):
    (trainer := make_trainer()).fit(Evaluates(), data := Fits(path))
    trainer.save_checkpoint(saved := tmp_path / "saved.ckpt", weights_only=True)
    for score in make_trainer().validate, make_trainer().test:
        score(model := Sized(), Renamed(val=path, test=path), ckpt_path=saved, verbose=False)
        assert model.early == data.fitted and runs() == 1


def test_each_record_comes_once_whatever_its_weight(path, tmp_path):
    records = [{"id": i} for i in range(60)]
    mix = Mix({"a": path, "b": write_records(tmp_path / "b.jsonl", 1500, 60)}, {"a": 9, "b": 1}, length=7)
    for data, count in [
        (Fits(Weighted(FromDataset(records), [0, 5] * 30)), 60),
        (Fits(mix, drop_last=True, steps_per_epoch=1), 1560),
        (Fits(FromIterable(lambda: iter(records))), 60),
        (Fits(path, sharding="files"), 60),
    ]:
        assert sorted(data.fitted["ids"]) == list(range(count))
    held = ids(ShardedDataModule(mix, val=0.3).loader("val"))
    assert sorted(Fits(mix, val=0.3).fitted["ids"] + held) == list(range(1560))


def test_its_start_is_a_fair_sample_that_only_the_seed_changes(tmp_path):
    class First(ShardedDataModule):
        def keep(self, record, split):
            return record["id"] % 2

        def fit_data(self, batches):
            return next(batches)["id"] + [np.random.randint(9999) * 2 + 1]

    path, before = write_records(tmp_path / "rows.jsonl", 5000), np.random.get_state()[1].tolist()
    first = First(path).fitted
    assert all(i % 2 for i in first) and 2000 < np.mean(first[:-1]) < 3000
    assert First(path, batch_size=7, num_workers=3, shuffle=False, canonical_ranks=4).fitted == first
    assert First(path, seed=1).fitted != first and np.random.get_state()[1].tolist() == before


def test_reports_and_estimates_run_it_first_and_a_state_spares_it(path):
    data = Fits(path)
    assert data.plan().records == 60 and data.state_dict() == {} and not Path(Fits.log).exists()
    assert data.stats().records == 60 and runs() == 1
    other, empty, given = Fits(path), Fits(val=path), Fits(val=path)
    (loader := other.loader("train")).load_state_dict(data.loader("train").state_dict())
    empty.load_state_dict(data.state_dict())
    given.fitted = data.fitted
    assert ids(loader) == ids(empty.loader("val")) == ids(given.loader("val")) and runs() == 1
    assert other.fitted == empty.fitted == given.fitted == data.fitted
    Fits(path, on_error="skip", steps_per_epoch="auto").plan()
    assert runs() == 2


class Returns(ShardedDataModule):
    def fit_data(self, batches):
        return self.result


def test_values_come_out_of_a_checkpoint_as_they_were(path):
    data, other, file = Returns(path), Returns(), io.BytesIO()
    data.result = {
        (1, "a"): [None, True, 2**80, float("inf"), "é\ud83d", b"", {3}, frozenset([4]), Counter("aab"), {"dict": ()}],
        np.int64(3): [np.float32(0.1), np.datetime64("2020-01-02"), np.array(["a", "bc"]), np.eye(2, dtype="f2")],
        "tensors": [torch.arange(6).reshape(2, 3).T, torch.tensor(0.5, dtype=torch.bfloat16)],
    }
    assert repr(data.fitted) == repr(data.result)
    torch.save(data.state_dict(), file)
    with torch.inference_mode():
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert repr(other.fitted) == repr(data.result) and not other.fitted["tensors"][1].is_inference()


@pytest.mark.parametrize(
    ("result", "message"),
    [({"a": Path()}, r"result\['a'\], which is .*Path"), (np.array([{}]), "array of objects"), (None, "returned None")],
)
def test_other_results_are_refused(path, result, message):
    data = Returns(path)
    data.result = result
    with pytest.raises(ShardsError, match=message):
        list(data.loader("train"))


@pytest.mark.parametrize(("call", "split"), [("validate", "val"), ("test", "test"), ("predict", "predict")])
def test_a_model_is_not_scored_with_a_result_that_nobody_asked_for(path, call, split):
    data, message = Fits(path, **{split: path}), rf"trainer\.{call} needs.*ckpt_path=.*load_state_dict.*data\.fitted"
    for given in data, data.loader(split):
        with pytest.raises(ShardsError, match=message):
            getattr(make_trainer(), call)(Evaluates(), given)
    assert not Path(Fits.log).exists() and data.fitted
    assert getattr(make_trainer(), call)(Sized(), data) and runs() == 1


def test_every_rank_refuses_to_score_without_it(path):
    outcomes = on_ranks(2, lambda: make_trainer().test(Evaluates(), Fits(path, test=path)), may_fail=True)
    assert all(isinstance(one, Failed) and "trainer.test needs" in one.text for one in outcomes)


def test_each_loop_is_a_pass_and_one_after_next_goes_on(tmp_path):
    class Twice(ShardedDataModule):
        def fit_data(self, batches):
            def loop():
                return [i for columns in batches for i in columns["id"]]

            passes = [loop(), loop(), next(batches)["id"] + next(batches)["id"] + loop()]
            for _ in batches:
                break
            return [*passes, loop()]

    first, *others = Twice(write_records(tmp_path / "rows.jsonl", 1200)).fitted
    assert sorted(first) == list(range(1200)) and others == [first] * 3


def test_mistakes_are_named(path):
    class Circular(Fits):
        def keep(self, record, split):
            return self.fitted

    with pytest.raises(ShardsError, match="while fit_data runs"):
        Circular(path).stats()
    with pytest.raises(ShardsError, match=r"no train data .* ckpt_path"):
        list(Fits(predict=path).loader("predict"))
    data = Fits(path, val=0.2)
    assert ids(data.loader("val"))
    data.val = Holdout(0.2, seed=1)
    with pytest.raises(ShardsError, match="may have seen its records"):
        data.loader("val")
    data.load_state_dict(data.state_dict())
    assert ids(data.loader("val"))


@pytest.mark.parametrize("ask", [lambda columns: columns["count"], lambda columns: columns.get("day")])
def test_a_bad_record_is_named_or_left_out(tmp_path, ask):
    class Ids(ShardedDataModule):
        def fit_data(self, batches):
            return sorted(i for columns in list(batches) for i, _ in zip(columns["id"], ask(columns), strict=True))

    is_bad = np.arange(700) == 7
    columns = {"id": np.arange(700), "count": pa.array(np.arange(700), mask=is_bad)}
    columns |= {"day": pa.array(is_bad.astype(np.int32) * 10**8, pa.date32()), "unused": pa.nulls(700, pa.int64())}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(ShardsError, match=r"a\.parquet, row 7"):
        Ids(tmp_path / "a.parquet").stats()
    assert Ids(tmp_path / "a.parquet", on_error="skip").fitted == [i for i in range(700) if i != 7]


def test_attributes_of_a_subclass_with_these_names_are_left_alone(path):
    class Own(ShardedDataModule):
        def __init__(self):
            super().__init__(path)
            assert not hasattr(self, "fitted")
            self.fitted, self.fit_data = object(), "a path"

    class Mixin:
        fitted = "mine"

    class Later(ShardedDataModule, Mixin):
        def fit_data(self):
            raise AssertionError

    class Declares(Fits):
        def __init__(self):
            super().__init__(path)
            self.fitted = None

    for data in Own(), Later(path):
        before = data.fitted
        make_trainer().fit(Evaluates(), data)
        assert data.fitted is before and "fitted" not in data.state_dict()
    assert Later().fitted == "mine" and len(fit(Declares())["ids"]) == 60
