"""Batching by seconds, and collation in the workers."""

import os
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import FromDataset, Packing, ShardedDataModule, ShardsError, TokenBudget
from lightning_shards.testing._job import play
from tests.ranks import Evaluates, make_trainer, on_ranks, without_warnings


class Seconds(ShardedDataModule):
    def sample_length(self, sample):
        return sample

    def collate(self, samples, split):
        return samples


@settings(max_examples=30)
@given(st.lists(st.floats(0.01, 7.5), min_size=1, max_size=300), st.sampled_from([7.5, 20]), st.integers(1, 3))
def test_a_budget_of_seconds_holds(durations, budget, ranks):
    played = play(Seconds(FromDataset(durations), batch_size=999, batching=TokenBudget(budget)), (ranks, 0))
    batches = [step.value for its in played.ranks for step in its if step.ids]
    assert sorted(seconds for batch in batches for seconds in batch) == sorted(durations)
    assert max(len(batch) * max(batch) for batch in batches) <= budget * (1 + 1e-12)


def test_short_clips_fill_the_budget_and_stats_count_their_seconds():
    data = Seconds(FromDataset([np.float32(0.25)] * 800), batch_size=999, batching=TokenBudget(20))
    assert list(map(len, data.loader("train"))) == [80] * 10
    assert (data.stats().total_length, data.stats().steps) == (200, 10)
    with pytest.raises(ShardsError, match=r"length 20\.5, and TokenBudget allows 20"):
        list(Seconds(FromDataset([20.5]), batching=TokenBudget(20)).loader("train"))
    packs = list(Seconds(FromDataset([1.9] * 100), batching=Packing(20)).loader("train"))
    assert max(len(pack) for batch in packs for pack in batch) == 10


def test_time_on_the_last_axis_is_refused_and_a_default_cap_is_told_of():
    def load(samples, **options):
        return list(ShardedDataModule(FromDataset(samples), **options).loader("train"))

    for shapes in [(1, 800)] * 9, [(1, 800), (2, 900)], [(80, 10), (80, 12)]:
        with pytest.raises(ShardsError, match=r"would count as length.*\[time, channels\].*sample_length"):
            load([torch.zeros(shape) for shape in shapes], batching=TokenBudget(4000))
    with pytest.warns(UserWarning, match="batch_size=32, the default, caps"):
        load([[1, 2]] * 500, batching=TokenBudget(4000))
    without_warnings(lambda: load([torch.zeros(n, 800) for n in range(1, 9)], batching=TokenBudget(4000)))()
    without_warnings(lambda: load([[1, 2]] * 500, batching=TokenBudget(4000), batch_size=16))()


@pytest.mark.parametrize(("pool_size", "decoded"), [(None, 2048), (128, 128), (16, 16)])
def test_the_pool_says_how_many_are_decoded_before_the_first_batch(pool_size, decoded):
    seen = []

    class Counts(Seconds):
        def transform(self, record, split):
            seen.append(record)
            return 1 + record % 9

    loader = Counts(FromDataset(range(9000)), batch_size=4, batching=TokenBudget(20, pool_size=pool_size)).loader(
        "train"
    )
    loader.stream.batches(1).__next__()
    assert len(seen) == decoded


class Masks(ShardedDataModule):
    fails_at = None

    def keep(self, record, split):
        assert record != self.fails_at, "planted"
        return record % 3

    def sample_length(self, sample):
        return 1 + sample % 11

    def collate(self, samples, split):
        return {"samples": samples, "draws": [random.random(), torch.rand(()).item()]}


@pytest.mark.parametrize(
    "options",
    [
        {"batching": TokenBudget(30)},
        {"batching": Packing(30), "canonical_ranks": 4},
        {"steps_per_epoch": 7, "persistent_workers": False},
    ],
    ids=["budget", "canonical", "workers that stop"],
)
def test_collating_in_the_workers_gives_the_same_batches_and_states(options):
    def run(in_workers):
        data = Masks(FromDataset(range(400)), batch_size=4, num_workers=2, collate_in_workers=in_workers, **options)
        loader = data.loader("train", rank=1, world_size=2)
        return [(batch, loader.state_dict()) for _ in range(2) for batch in loader]

    assert run(True) == run(False)


def test_an_error_that_is_met_ahead_comes_after_the_batches_before_it():
    def before_the_error(in_workers):
        data, batches = (
            Masks(val=FromDataset(range(400)), batch_size=4, num_workers=1, collate_in_workers=in_workers),
            [],
        )
        data.fails_at = 100
        with pytest.raises(AssertionError, match="planted"):
            batches.extend(islice(data.loader("val"), 99))
        return batches

    assert before_the_error(True) == before_the_error(False) != []


class Where(ShardedDataModule):
    def keep(self, record, split):
        return record % 3

    def collate(self, samples, split):
        return {
            "id": torch.tensor(samples),
            "noise": torch.tensor([os.getpid(), random.randrange(99)], dtype=torch.float64),
        }


@pytest.mark.parametrize("sharding", ["auto", "dispatch"])
def test_on_real_ranks_it_runs_in_the_workers_and_a_checkpoint_goes_on_without_it(tmp_path, sharding):
    def rank():
        def fit(in_workers, steps=-1, resume=None):
            data = Where(*[FromDataset(range(90))] * 2, batch_size=4, num_workers=1, sharding=sharding)
            data.collate_in_workers, model, trainer = (
                in_workers,
                Evaluates(),
                make_trainer(max_epochs=2, max_steps=steps),
            )
            trainer.fit(model, data, ckpt_path=resume)
            trainer.save_checkpoint(tmp_path / "last.ckpt")
            assert {step["noise"][0] != os.getpid() for step in model.steps} == {in_workers}
            return [(step["ids"], step["noise"][1]) for step in model.steps]

        assert fit(True, 11) + fit(False, resume=tmp_path / "last.ckpt") == fit(False)

    on_ranks(2, rank)
