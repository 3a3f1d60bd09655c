"""What weights mean where records are left out, and in evaluation."""

from collections import Counter

import pytest
import torch

from lightning_shards import BadRecord, FromDataset, Mix, Packing, ShardedDataModule, ShardsError, Weighted
from lightning_shards.spec import estimates
from lightning_shards.testing._job import play
from tests.ranks import Evaluates, Trains, ids_of, make_trainer, on_ranks, without_warnings

FIRST_OF_B = 100_000


def part(count, first=0):
    return FromDataset([{"id": i} for i in range(first, first + count)])


def halves(a=1000, b=1000, **options):
    return Mix({"a": part(a), "b": part(b, FIRST_OF_B)}, {"a": 0.5, "b": 0.5}, **options)


def ids_in(*plays):
    return [i for played in plays for steps in played.ranks for step in steps if step.ids for i in step.value]


def share_of_a(ids):
    return sum(i < FIRST_OF_B for i in ids) / len(ids)


class Ids(ShardedDataModule):
    def collate(self, samples, split):
        return [sample["id"] for sample in (sum(samples, []) if self.batching else samples)]  # noqa: RUF017


class Filters(ShardedDataModule):
    every = 10

    def keep(self, record, split):
        return split != "train" or record["id"] >= FIRST_OF_B or record["id"] % self.every == 1


class Keeps(Ids, Filters):
    pass


class Rejects(Ids):
    def transform(self, record, split):
        if record["id"] < FIRST_OF_B and record["id"] % 10:
            raise BadRecord("It is damaged.")
        return record


class TooLong(Ids):
    def sample_length(self, sample):
        return 99 if sample["id"] < FIRST_OF_B and sample["id"] % 10 else 2


@pytest.mark.filterwarnings("ignore:Skipp")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Keeps, {}),
        (Keeps, {"sharding": "stride", "steps_per_epoch": "auto"}),
        (Rejects, {"on_error": "skip", "max_bad_share": 1}),
        (TooLong, {"batching": Packing(8, "skip")}),
    ],
)
def test_weights_by_records_are_shares_of_what_reaches_the_batches(kind, options):
    assert share_of_a(ids_in(play(kind(halves(), batch_size=8, **options), (2, 0)))) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("sharding", ["auto", pytest.param("dispatch", marks=pytest.mark.long)])
def test_under_a_trainer_the_shares_hold_across_a_resume_and_validation_repeats_nothing(tmp_path, sharding):
    def fit(steps, resume=None):
        trainer, model = make_trainer(max_steps=steps), Evaluates()
        val = Mix({"a": part(100), "b": part(10, 100)}, {"a": 1, "b": 1})
        trainer.fit(model, Filters(halves(), val, batch_size=8, sharding=sharding), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        return model.steps, [i for one in model.validations[-1:] for _, i in one["seen"]]

    first = on_ranks(2, lambda: fit(5))
    rest = on_ranks(3, without_warnings(lambda: fit(-1, tmp_path / "a.ckpt"), "You're resuming"))
    assert share_of_a(ids_of([steps for steps, _ in first + rest])) == pytest.approx(0.5, abs=0.02)
    assert sorted(i for _, seen in rest for i in seen) == list(range(110))


def test_a_part_of_which_little_is_kept_gets_a_larger_sample(monkeypatch):
    monkeypatch.setattr(estimates, "DEFAULT_RECORDS", 20)
    data = Keeps(halves(a=5000, length=20_000), batch_size=8)
    data.every = 500
    assert data.loader("train").state_dict()["counts"] == [19_960, 40]


def test_a_part_of_which_nothing_is_kept_leaves_the_pass_to_the_others():
    data = Keeps(halves(), batch_size=8)
    data.every = 1
    assert sorted(ids_in(play(data, (1, 0)))) == list(range(FIRST_OF_B, FIRST_OF_B + 1000))


@pytest.mark.filterwarnings("ignore:The training data has changed")
def test_a_resume_with_a_filter_that_moves_the_shares_is_refused_or_weighs_anew():
    state = play(Ids(halves(), batch_size=8), (2, 0), steps=3).state
    with pytest.raises(ShardsError, match=r"'b' would give 10.00 times the samples.*on_change"):
        play(Keeps(halves(), batch_size=8), (2, 0), state=state)
    data = Keeps(halves(), batch_size=8, on_change="continue")
    some = play(data, (2, 0), state=state, steps=3)
    data.on_change = "raise"
    assert share_of_a(ids_in(some, play(data, (2, 0), state=some.state))) == pytest.approx(0.5, abs=0.02)


@pytest.mark.filterwarnings("ignore:Skipp")
def test_a_reload_with_a_batching_that_moves_the_shares_is_refused():
    class Lengthens(TooLong):
        def train_dataloader(self):
            self.batching = Packing(100 if self.trainer.current_epoch else 8, "skip")
            return super().train_dataloader()

        def collate(self, samples, split):
            return {"id": torch.tensor(super().collate(samples, split))}

    trainer = make_trainer(max_epochs=2, reload_dataloaders_every_n_epochs=1)
    with pytest.raises(ShardsError, match=r"'a' would give 10.00 times the samples"):
        trainer.fit(Trains(), Lengthens(halves(100, 100), steps_per_epoch=2, batch_size=2))


def test_a_run_that_began_with_an_earlier_format_keeps_its_counts_through_later_resumes():
    state = Ids(halves(), batch_size=8).loader("train").state_dict() | {"lightning_shards_format": 2}
    some = play(data := Keeps(halves(), batch_size=8), (1, 0), state=state, steps=3)
    assert len(ids_in(some, play(data, (1, 0), state=some.state))) == 100 + 1000
    data = Ids(val=halves(100, 10))
    state = data.loader("val").state_dict() | {"lightning_shards_format": 2}
    assert share_of_a(ids_in(play(data, (1, 0), "val", state=state))) == 0.5


@pytest.mark.parametrize("split", ["val", "test", "predict"])
@pytest.mark.parametrize(("length", "counts"), [(None, [100, 10]), (500, [100, 10]), (50, [40, 10]), (12, [6, 6])])
def test_in_evaluation_a_part_that_runs_out_leaves_its_share_to_the_others(split, length, counts):
    ids = ids_in(play(Ids(**{split: halves(100, 10, length=length)}, batch_size=4), (3, 0), split))
    assert len(set(ids)) == len(ids)
    assert [count for _, count in sorted(Counter(i // FIRST_OF_B for i in ids).items())] == counts


def test_in_evaluation_a_weighted_source_gives_each_record_once():
    weighted = Weighted(part(30), range(30))
    for source in weighted, Mix({"a": weighted, "b": part(5, FIRST_OF_B)}, {"a": 1, "b": 0}):
        assert sorted(ids_in(play(Ids(val=source, batch_size=4), (2, 0), "val"))) == list(range(30))
