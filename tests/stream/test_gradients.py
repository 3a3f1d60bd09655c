"""With `loss_scale` or `num_items_in_batch`, each optimizer step has the gradient of one big batch."""

import json
import os
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from torch.nn.functional import cross_entropy

from lightning_shards import FromDataset, Mix, Packing, Pad, ShardedDataModule, ShardsError, TokenBudget
from tests.ranks import make_trainer, on_ranks
from tests.tiny_models import small_model

WORDS, WIDTH = 40, 12


def write_examples(path, count):
    """Some in a row have no label."""
    rng, examples = random.Random(count), []
    for number in range(count):
        tokens = [rng.randrange(3, WORDS) for _ in range(rng.randrange(2, WIDTH + 1))]
        hidden = len(tokens) if 2 <= number < 6 else rng.randrange(len(tokens) - 1)
        examples.append({"input_ids": tokens, "labels": [-100] * hidden + tokens[hidden:]})
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return examples


class Padded(ShardedDataModule):
    def transform(self, record, split):
        room = WIDTH - len(record["labels"])
        return {key: torch.tensor(record[key] + [fill] * room) for key, fill in (("input_ids", 0), ("labels", -100))}


class OneLabel(ShardedDataModule):
    def transform(self, record, split):
        return {"input_ids": record["input_ids"][0], "labels": record["input_ids"][-1]}


class Notes(L.LightningModule):
    """Its weights stay as they are. It notes each optimizer step's gradient and records."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.steps, self.ids, self.scales = kind, [], [], []
        self.net = small_model("llama", num_hidden_layers=1) if kind != "plain" else torch.nn.Embedding(WORDS, WORDS)

    def loss_of(self, batch):
        if self.kind == "plain":
            return cross_entropy(self.net(batch["input_ids"]).view(-1, WORDS), batch["labels"].view(-1))
        return self.net(**batch).loss

    def training_step(self, batch, batch_idx):
        info = self.trainer.datamodule.batch_info(batch_idx)
        self.ids += [] if info.is_padding else info.ids
        self.scales.append((info.is_padding, bool((batch["labels"] == -100).all()), info.loss_scale))
        return self.loss_of(batch) if self.kind == "packs" else self.loss_of(batch) * info.loss_scale

    def on_before_optimizer_step(self, optimizer):
        self.steps.append((self.ids, gradient_of(self)))
        self.ids = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def check_steps(ranks, kind, examples, hooks=Padded):
    model = Notes(kind)
    assert ranks[0][0]
    for step in zip(*(steps for steps, _ in ranks), strict=True):
        samples = [hooks.transform(None, examples[i], "train") for ids, _ in step for i in ids]
        batch = torch.utils.data.default_collate(samples)
        model.zero_grad()
        (loss := model.loss_of(batch)).backward()
        expected = gradient_of(model) if loss.isfinite() else torch.zeros_like(step[0][1])
        assert (step[0][1] - expected).norm() <= 1e-5 * expected.norm()


def fit(world_size, kind, make_data, ckpt_path=None, **options):
    def on_rank():
        model = Notes(kind)
        make_trainer(**{"accumulate_grad_batches": 3} | options).fit(model, make_data(), ckpt_path=ckpt_path)
        return model.steps, model.scales

    return on_ranks(world_size, on_rank)


CASES = {
    "packs": ("packs", ShardedDataModule, {"batching": Packing(WIDTH), "batch_size": 1}),
    "budget": ("causal", ShardedDataModule, {"batching": TokenBudget(WIDTH, pad_id=0), "batch_size": 4}),
    "padded": ("causal", ShardedDataModule, {"batching": Pad(pad_id=0), "batch_size": 2}),
    "planned": ("plain", Padded, {"batch_size": 1}),
    "records": ("plain", OneLabel, {"batch_size": 1}),
    "records in twos": ("plain", OneLabel, {"batch_size": 2}),
}


@pytest.mark.parametrize(
    "world_size", [pytest.param(1, marks=pytest.mark.long), pytest.param(2, marks=pytest.mark.long), 3]
)
@pytest.mark.parametrize("case", CASES)
def test_every_step_has_the_gradient_of_one_big_batch_also_after_a_resume(tmp_path, case, world_size):
    examples, (kind, module, options) = write_examples(tmp_path / "a.jsonl", 31), CASES[case]

    def data():
        return module(tmp_path / "a.jsonl", shuffle=False, **options)

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(world_size, kind, data, callbacks=[saver])
    resumed = fit(world_size % 3 + 1, kind, data, tmp_path / "step=1.ckpt")
    for ranks in whole, resumed:
        check_steps(ranks, kind, examples, OneLabel if module is OneLabel else Padded)
    seen = [i for steps, _ in whole for i in steps[0][0]] + [i for steps, _ in resumed for ids, _ in steps for i in ids]
    assert sorted(seen) == list(range(31))
    scales = [scale for _, scales in whole for scale in scales]
    assert all(scale == 0 for is_padding, _, scale in scales if is_padding)
    if case == "planned":
        assert any(has_none for _, has_none, _ in scales) and len(whole[0][1]) % 3
        assert any(is_padding for is_padding, _, _ in scales) == (world_size > 1)
    if case == "packs":
        assert {scale for is_padding, _, scale in scales if not is_padding} == {1}


@pytest.mark.parametrize("case", ["budget", "records in twos"])
@pytest.mark.parametrize(
    "data_options, options",
    [
        ({"steps_per_epoch": 8}, {"max_epochs": 2}),
        ({}, {"limit_train_batches": 4, "max_epochs": 2}),
        pytest.param({"canonical_ranks": 4}, {}, marks=pytest.mark.long),
        pytest.param({"steps_per_epoch": "auto"}, {"max_epochs": 2}, marks=pytest.mark.long),
        pytest.param({"num_workers": 2, "collate_in_workers": True}, {}, marks=pytest.mark.long),
        pytest.param({"on_error": "shrink"}, {}, marks=pytest.mark.long),
        pytest.param(
            {},
            {"accumulate_grad_batches": 1, "callbacks": [GradientAccumulationScheduler({0: 4, 1: 3})], "max_epochs": 2},
            marks=pytest.mark.long,
        ),
    ],
)
def test_windows_follow_lightnings_over_passes_and_limits(tmp_path, case, data_options, options):
    examples, (kind, module, own) = write_examples(tmp_path / "a.jsonl", 19), CASES[case]
    kind = "plain" if case == "budget" else kind
    ranks = fit(2, kind, lambda: module(tmp_path / "a.jsonl", **own, **data_options), **options)
    check_steps(ranks, kind, examples, OneLabel if module is OneLabel else Padded)


def scales_of(loader):
    return [loader.batch_info(batch_idx).loss_scale for batch_idx, _ in enumerate(loader)]


def test_the_hook_counts_and_may_call_super(tmp_path):
    examples = write_examples(tmp_path / "a.jsonl", 2)

    class Counted(Padded):
        def count_targets(self, batch):
            return super().count_targets(batch) + 10

    counts = [10 + sum(label != -100 for label in example["labels"]) for example in examples]
    loader = Counted(tmp_path / "a.jsonl", batch_size=1, shuffle=False).loader("train", accumulate=4)
    assert scales_of(loader) == pytest.approx([4 * count / sum(counts) for count in counts])
    assert scales_of(Counted(val=tmp_path / "a.jsonl", batch_size=1).loader("val")) == [1, 1]


def test_a_bad_count_is_an_error_and_another_attribute_of_that_name_is_left_alone(tmp_path):
    write_examples(tmp_path / "a.jsonl", 2)
    data = OneLabel(tmp_path / "a.jsonl")
    data.count_targets = lambda batch: batch["labels"]
    with pytest.raises(ShardsError, match="Have it return one number"):
        list(data.loader("train"))
    for data.count_targets in 5, lambda: 5:
        assert scales_of(data.loader("train")) == [1]


def test_without_a_trainer_planned_ranks_talk_only_if_told_the_accumulation(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"input_ids": {x}, "labels": {x}}}\n' for x in ([1], [1, 2, 3])))
    data = Padded(tmp_path / "a.jsonl", batch_size=1, shuffle=False)

    def on_rank():
        rank = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
        if rank == 0:
            with pytest.raises(ShardsError, match="accumulate="):
                scales_of(data.loader("train", rank=rank, world_size=2))
        return scales_of(data.loader("train", rank=rank, world_size=2, accumulate=1))

    assert on_ranks(2, on_rank) == [[0.5], [1.5]]


@pytest.mark.parametrize(
    "bad", [34, pytest.param(35, marks=pytest.mark.long), pytest.param(36, marks=pytest.mark.long)]
)
def test_an_error_on_one_rank_ends_the_job_with_that_error(tmp_path, bad):
    write_examples(tmp_path / "a.jsonl", 120)

    class Failing(Padded):
        def transform(self, record, split):
            assert split.ids != [60 + bad], "on purpose"
            return super().transform(record, split)

    def on_rank():
        data = Failing(tmp_path / "a.jsonl", batch_size=1, shuffle=False, num_workers=0)
        make_trainer(accumulate_grad_batches=4).fit(Notes("plain"), data)

    first, second = on_ranks(2, on_rank, may_fail=True)
    assert "on purpose" in second.text and first.text


def test_one_rank_may_peek_at_planned_batches(tmp_path):
    examples = write_examples(tmp_path / "a.jsonl", 19)
    peek = LambdaCallback(on_train_epoch_end=lambda one, _: one.global_rank or next(iter(one.train_dataloader)))
    ranks = fit(2, "plain", lambda: Padded(tmp_path / "a.jsonl", batch_size=2), callbacks=[peek], max_epochs=2)
    check_steps(ranks, "plain", examples)


def test_parts_with_and_without_token_labels_are_counted_alike_on_all_ranks():
    tagged, plain = ([{"labels": labels}] * 4 for labels in (torch.tensor([1, 2, 3]), 1))
    data = ShardedDataModule(Mix({"a": FromDataset(tagged), "b": FromDataset(plain)}), batch_size=1, shuffle=False)

    def on_rank():
        rank = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
        return scales_of(data.loader("train", rank=rank, world_size=2, accumulate=1))

    assert on_ranks(2, on_rank) == [[1.5] * 4, [0.5] * 4]


@pytest.mark.parametrize("labels", [1, torch.ones(3, dtype=torch.int32)], ids=["records", "tokens"])
def test_beside_a_longer_loader_a_step_that_spans_our_end_is_not_too_large(labels):
    ours, scales = ShardedDataModule(FromDataset([{"labels": labels}] * 10), batch_size=2).loader("train"), []

    class Model(Notes):
        def training_step(self, batch, batch_idx):
            scales.append(ours.batch_info(batch_idx).loss_scale)
            return self.net.weight.sum()

    make_trainer(accumulate_grad_batches=4).fit(Model("plain"), [ours, torch.utils.data.DataLoader(range(12))])
    assert scales == [1] * 12
