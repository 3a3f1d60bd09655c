from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import Aligned, Files, FromDataset, Mix, ShardedDataModule, ShardsError, Weighted
from lightning_shards.testing._job import play
from tests.ranks import Trains, make_trainer, on_ranks, write_records


def counts_in(loader, passes=1):
    return Counter(i for _ in range(passes) for batch in loader for i in batch.tolist())


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 1e-9, 0.1, 1, 7, 1e6]), min_size=1, max_size=200).filter(any), st.integers(0, 9))
def test_each_record_comes_as_often_as_is_due_within_2(weights, seed):
    counts = counts_in(
        ShardedDataModule(Weighted(FromDataset(range(len(weights))), weights), seed=seed).loader("train")
    )
    assert counts.total() == len(weights)
    for i, weight in enumerate(weights):
        assert abs(counts[i] - weight / sum(weights) * len(weights)) < (2 if weight else 0.1)


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_over_passes_rare_records_come_as_often_as_is_due(in_a_mix):
    weights = torch.tensor([0.1, 1.0, 1.9] * 20)
    source = Weighted(FromDataset(range(60)), weights)
    counts = counts_in(
        ShardedDataModule(Mix({"a": source}) if in_a_mix else source, batch_size=60).loader("train"), 300
    )
    assert [counts[i] / 300 for i in range(60)] == pytest.approx(weights.tolist(), abs=0.13)
    assert min(counts.values()) > 10


def test_the_draws_are_the_same_on_any_topology_and_resume_exactly(tmp_path):
    source = Weighted(FromDataset([{"id": i} for i in range(96)]), np.arange(96) % 5)

    def fit(ranks, steps=-1, resume=None):
        def rank():
            trainer, model = make_trainer(max_epochs=2, max_steps=steps), Trains()
            trainer.fit(
                model, ShardedDataModule(source, batch_size=12 // ranks, num_workers=ranks % 2), ckpt_path=resume
            )
            trainer.save_checkpoint(tmp_path / "last.ckpt")
            return [step["ids"] for step in model.steps]

        return [[i for ids in step for i in ids] for step in zip(*on_ranks(ranks, rank), strict=True)]

    whole = fit(1)
    assert fit(2, steps=5) + fit(3, resume=tmp_path / "last.ckpt") == whole
    assert whole[:8] != whole[8:]


def test_classes_are_balanced_within_batches_and_a_holdout_has_each_record_once(tmp_path):
    for name, count in {"a": 900, "b": 90, "c": 10}.items():
        (tmp_path / name).mkdir()
        for number in range(count):
            (tmp_path / name / f"{number}.jpg").touch()
    data = ShardedDataModule(Weighted(Files(tmp_path, label="folder"), "balanced"), 0.2, batch_size=32)
    train, val = (play(data, (1, 0), split).ranks[0] for split in ("train", "val"))
    labels = [step.value["label"].tolist() for step in train]
    shares = np.bincount(np.concatenate(labels))
    assert data.train.classes == ["a", "b", "c"] and shares.max() - shares.min() <= 3
    assert len({tuple(np.bincount(batch)) for batch in labels}) > len(labels) / 2
    held = [i for step in val for i in step.ids]
    assert len(set(held)) == len(held) == 1000 - shares.sum()
    assert set(held).isdisjoint(i for step in train for i in step.ids)


class Targets(list):
    targets = (0, 0, 0, 1)


class Lengths(ShardedDataModule):
    def sample_length(self, sample):
        return sample


def test_stats_follow_the_weights_and_other_weights_are_refused_on_resume():
    data = Lengths(Weighted(FromDataset(Targets([1, 1, 1, 9])), "balanced"))
    assert data.stats().mean_length == pytest.approx(5)
    with pytest.raises(ShardsError, match="weights was"):
        play(Lengths(Weighted(FromDataset(range(4)), [1, 2, 3, 4])), (1, 0), state=play(data, (1, 0), steps=0).state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "2 weights for 3 records"),
        ([0, 0, 0], "not all 0"),
        ([1, -1, 1], "0 or more"),
        ([1, np.nan, 1], "finite"),
        ("balanced", "goes by labels"),
        ("equal", "balanced"),
        ({"cat": 1}, "a number for each"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ShardsError, match=message):
        ShardedDataModule(Weighted(FromDataset(range(3)), weights)).plan()


def test_sources_that_cannot_be_weighted(tmp_path):
    with pytest.raises(ShardsError, match="needs a source with random access"):
        ShardedDataModule(Weighted(write_records(tmp_path / "a.jsonl", 2), [1, 2])).plan()
    with pytest.raises(ShardsError, match="cannot be Weighted"):
        ShardedDataModule(Aligned({"a": Weighted(FromDataset(range(2)), [1, 2])})).plan()
