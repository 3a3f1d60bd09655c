"""The fields beside a sample's tokens."""

import random

import numpy as np
import pytest
import torch

from lightning_shards import FromDataset, FromIterable, Packing, ShardedDataModule, ShardsError, TokenBudget
from tests.ranks import Trains, make_trainer, on_ranks

CLASSES = [0, 1, 0]
# The first ones alone do not show that the labels are the sample's.
SAMPLES = [{"input_ids": [5] * n, "labels": CLASSES, "ner_tags": [1] * n} for n in [3] * 70 + [1, 2, 4, 5] * 10]


def batches_of(samples, batching, **options):
    source = FromDataset(samples) if isinstance(samples, list) else samples
    return list(ShardedDataModule(val=source, batching=batching, **options).loader("val"))


def test_a_budget_gives_a_samples_labels_one_form_in_every_batch():
    batches = batches_of(SAMPLES, TokenBudget(30))
    assert any(batch["input_ids"].shape[1] == 3 and batch["attention_mask"].all() for batch in batches)
    for batch in batches:
        assert batch["labels"].tolist() == [CLASSES] * len(batch["input_ids"])
        assert torch.equal(batch["ner_tags"], torch.where(batch["attention_mask"] == 1, 1, -100))


def test_truncation_leaves_a_samples_labels_whole():
    with pytest.warns(UserWarning, match="Truncated"):
        batches = batches_of(SAMPLES, TokenBudget(2, "truncate"))
    assert all(row == CLASSES for batch in batches for row in batch["labels"].tolist())


def check_pack(batch):
    assert all(labels == CLASSES for pack in batch["labels"] for labels in pack)
    assert torch.equal(batch["ner_tags"], torch.where(batch["input_ids"] == 5, 1, -100))


@pytest.mark.parametrize("batching", [Packing(6), Packing(8, separator=9), Packing(4, "split")], ids=str)
def test_packs_keep_a_samples_labels_whole(batching):
    for batch in batches_of(SAMPLES, batching, batch_size=1):
        check_pack(batch)


class Checks(Trains):
    def training_step(self, batch, batch_idx):
        check_pack(batch)
        return self.weight.sum()


def test_ranks_workers_and_a_resume_take_a_field_alike(tmp_path):
    def run():
        for steps, resume in (3, None), (-1, tmp_path / "a.ckpt"):
            batching = Packing(8, "split", separator=9)
            data = ShardedDataModule(
                FromDataset(SAMPLES), batch_size=1, num_workers=1, shuffle=False, batching=batching
            )
            trainer = make_trainer(max_steps=steps, limit_val_batches=0)
            trainer.fit(Checks(), data, ckpt_path=resume)
            trainer.save_checkpoint(tmp_path / "a.ckpt")

    on_ranks(2, run)


def test_the_look_at_the_data_changes_no_draw():
    class Draws(ShardedDataModule):
        def transform(self, record, split):
            tokens = [random.randrange(99), int(split.rng.integers(99))]
            return self.sample(tokens)

    def tokens(sample):
        data = Draws(FromDataset(range(9)), batching=Packing(99, separator=1))
        data.sample = sample
        return [batch["input_ids"].tolist() for batch in data.loader("train")]

    assert tokens(lambda ids: {"input_ids": ids, "labels": ids}) == tokens(lambda ids: ids)


def test_a_field_that_proves_to_be_of_both_kinds_is_refused():
    with pytest.raises(ShardsError, match=r"sample\['labels'\].*in some samples.*as a tuple"):
        batches_of(FromIterable(lambda: iter(SAMPLES)), Packing(8, separator=9))


@pytest.mark.parametrize("kind", [TokenBudget, Packing])
def test_no_target_is_padded_with_a_class(kind):
    fillers = {"label_ids": -100, "tags": -100, "y": -100, "label_mask": 0, "token_type_ids": 0, "upos": -1}
    samples = [{name: np.ones(n, np.uint8) for name in ("input_ids", *fillers)} for n in (2, 1)]
    (batch,) = batches_of(samples, kind(4, pad_values={"upos": -1}))
    assert {name: batch[name][-1, -1].item() for name in fillers} == fillers
    with pytest.raises(ShardsError, match=r"pad_values=\{'upos': -100\}"):
        batches_of(samples, kind(4))
    with pytest.raises(ShardsError, match="pad_values takes"):
        kind(4, pad_values=[0])
