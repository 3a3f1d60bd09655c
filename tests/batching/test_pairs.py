"""Several ragged fields in a sample, and `Pad`."""

import random

import lightning as L
import numpy as np
import pytest
import torch

from lightning_shards import FromDataset, FromIterable, Mix, Packing, Pad, ShardedDataModule, ShardsError, TokenBudget
from lightning_shards.testing._job import play
from tests.ranks import make_trainer, on_ranks
from tests.tiny_models import tiny_model


def pairs(count, form, longest=12):
    """Short enough that many have two fields of one length."""
    draw = random.Random(0)
    return [form(*([draw.randrange(3, 9)] * draw.randint(1, longest) for _ in "ab")) for _ in range(count)]


def translation(source, target):
    return {"input_ids": source, "attention_mask": [1] * len(source), "labels": target}


def preference(good, bad):
    return {"chosen_input_ids": good, "chosen_labels": good, "rejected_input_ids": np.array(bad), "margin": 0.5}


def nested(query, passage):
    return {"query": {"input_ids": query}, "passage": {"input_ids": passage, "token_type_ids": [1] * len(passage)}}


def masked_target(source, target):
    return {"input_ids": source, "labels": target, "decoder_attention_mask": [1] * len(target)}


def named(source, target):
    return {"source_ids": source, "target_ids": target}


SIDES = {
    translation: lambda one: (one["input_ids"], one["labels"]),
    masked_target: lambda one: (one["input_ids"], one["labels"]),
    preference: lambda one: (one["chosen_input_ids"], one["rejected_input_ids"]),
    nested: lambda one: (one["query"]["input_ids"], one["passage"]["input_ids"]),
    named: lambda one: (one["source_ids"], one["target_ids"]),
}


def plain(value):
    return {key: plain(one) for key, one in value.items()} if isinstance(value, dict) else np.asarray(value).tolist()


def batches_of(samples, batching, split="val", **options):
    source = FromDataset(samples) if isinstance(samples, list) else samples
    return list(map(plain, ShardedDataModule(**{split: source}, batching=batching, **options).loader(split)))


@pytest.mark.parametrize("form", SIDES)
@pytest.mark.parametrize(("split", "ranks"), [("train", 3), ("val", 2), ("predict", 1)])
def test_the_padded_batch_keeps_the_budget(form, split, ranks):
    samples = pairs(400, form)
    data = ShardedDataModule(**{split: FromDataset(samples)}, batch_size=99, batching=TokenBudget(60, pool_size=150))
    steps = [step for its in play(data, (ranks, 0), split).ranks for step in its if step.ids]
    assert sorted(i for step in steps for i in step.ids) == list(range(400))
    sizes = [sum(side.numel() for side in SIDES[form](step.value)) for step in steps]
    assert max(sizes) <= 60 and sum(sizes) > 0.75 * 60 * len(sizes)
    for step in steps:
        for row, i in enumerate(step.ids):
            for padded, own in zip(SIDES[form](step.value), SIDES[form](samples[i]), strict=True):
                filler = -100 if padded is step.value.get("labels") else 0
                assert padded[row].tolist() == [*own] + [filler] * (padded.shape[1] - len(own))


def test_workers_give_each_sample_the_same_length():
    samples = pairs(200, translation)
    alone, by_workers = (batches_of(samples, TokenBudget(60), num_workers=count) for count in (0, 1))
    assert alone == by_workers and sum(len(batch["labels"]) for batch in alone) == 200


def test_unrelated_lengths_are_sorted_by_both_and_stats_foresee_the_steps():
    samples = pairs(2000, preference, 200)
    data = ShardedDataModule(FromDataset(samples), batch_size=999, batching=TokenBudget(4000))
    sizes = [sum(side.numel() for side in SIDES[preference](batch)) for batch in data.loader("train")]
    tokens, stats = sum(len(side) for one in samples for side in SIDES[preference](one)), data.stats()
    assert tokens > 0.85 * sum(sizes) and sizes[0] == max(sizes)
    assert stats.total_length == tokens and stats.steps == pytest.approx(len(sizes), rel=0.03)


@pytest.mark.parametrize(
    "batching", [Pad(9, pad_values={"upos": -1}), TokenBudget(99, pad_id=9, pad_values={"upos": -1})]
)
def test_what_pads_each_field(batching):
    names = "input_ids", "a_input_ids", "prompt_ids", "a_labels", "upos", "weights"
    samples = [
        {name: [1] * (length + place) for place, name in enumerate(names)}
        | {"lang_ids": [1] * length, "in": {"input_ids": [1] * length, "completion_mask": [0, 1][-length:]}, "n": 4}
        for length in (2, 1)
    ]
    (batch,) = batches_of(samples, batching)
    assert [batch[name][1][-1] for name in (*names, "lang_ids")] == [9, 9, 9, -100, -1, 0, 0]
    assert (batch["attention_mask"], batch["a_attention_mask"]) == ([[1, 1], [1, 0]], [[1, 1, 1], [1, 1, 0]])
    assert batch["in"]["attention_mask"] == [[1, 1], [1, 0]] and batch["in"]["labels"] == [[-100, 1], [1, -100]]
    assert batch["n"] == [4, 4]


def test_a_decoder_is_never_padded_on_the_left():
    samples = [translation([1] * a, [2] * b) for a, b in ((2, 2), (1, 1), (1, 2), (2, 1))]
    first, second = batches_of(samples, Pad(padding_side="left"), batch_size=2)
    assert (first["input_ids"], first["labels"]) == ([[1, 1], [0, 1]], [[2, 2], [2, -100]])
    assert (second["input_ids"], second["labels"]) == ([[0, 1], [1, 1]], [[2, 2], [2, -100]])


def test_a_pair_that_is_too_long():
    samples = [preference([1] * a, [2] * b) for a, b in ((9, 2), (8, 7), (1, 2))]
    with pytest.raises(ShardsError, match=r"record 0: the sample has length 11.*allows 8"):
        batches_of(samples, TokenBudget(8))
    with pytest.warns(UserWarning, match="Skipped 2"):
        assert len(batches_of(samples, TokenBudget(8, "skip"))) == 1
    with pytest.warns(UserWarning, match="Truncated 2"):
        batches = batches_of(samples, TokenBudget(8, "truncate"), "predict")
    names = "chosen_input_ids", "chosen_labels", "rejected_input_ids"
    assert [[len(batch[name][0]) for name in names] for batch in batches] == [[6, 6, 2], [4, 4, 4], [1, 1, 2]]
    stats = ShardedDataModule(FromDataset(samples), batching=TokenBudget(8, "truncate")).stats()
    assert (stats.too_long_share, stats.cut_share) == pytest.approx((2 / 3, 10 / 29))


class OwnCollate(ShardedDataModule):
    def collate(self, samples, split):
        return samples


class OwnLength(ShardedDataModule):
    def sample_length(self, sample):
        return len(sample["input_ids"])


def test_only_the_tokens_count_beside_fixed_fields_and_under_own_hooks():
    def run(form, kind=ShardedDataModule):
        played = play(kind(FromDataset(pairs(300, form)), batching=TokenBudget(40)), (2, 0), steps=9)
        return [[step.ids for step in its] for its in played.ranks], played.state["holdings"]

    def with_others(a, b):
        return {"input_ids": a, "tags": a, "labels": [0, 1, 0], "vector": np.zeros(4), "meta": {"box": [1, 2]}}

    alone = run(lambda a, b: a)
    assert alone == run(with_others) == run(translation, OwnCollate) == run(translation, OwnLength) != run(translation)
    (batch,) = batches_of([with_others([1], None), with_others([1, 1], None)], TokenBudget(9))
    assert batch["meta"] == {"box": [[1, 1], [2, 2]]}


def test_a_field_that_the_sample_of_the_data_misjudges():
    rare = [translation([1] * (1 + i % 5), [2] * (9 if i % 997 == 500 else 2)) for i in range(3000)]
    for batch in batches_of(rare, TokenBudget(20), batch_size=9):
        assert len(batch["labels"][0]) == 2 or np.size(batch["input_ids"]) + np.size(batch["labels"]) <= 20
    misaligned = [translation([1] * (2 + i % 5), [2] * (2 + i % 5 - (i == 500))) for i in range(3000)]
    for batching in Pad(), TokenBudget(20):
        with pytest.raises(ShardsError, match=r"record 500: sample\['labels'\] has 1 values.*one for each"):
            batches_of(misaligned, batching)


def test_a_strict_filter_a_mixture_and_a_stream():
    class Few(ShardedDataModule):
        def keep(self, record, split):
            return record["n"] % 200 == 77

    samples = [sample | {"n": n} for n, sample in enumerate(pairs(4000, translation))]
    mixed = Mix({"a": FromDataset(samples[:99]), "b": FromDataset(samples[99:300])}, {"a": 1, "b": 1}, by="tokens")
    for data in Few(FromDataset(samples)), ShardedDataModule(mixed, steps_per_epoch="auto"):
        data.batching = TokenBudget(40)
        assert max(batch["input_ids"].numel() + batch["labels"].numel() for batch in data.loader("train")) <= 40
    with pytest.raises(ShardsError, match=r"sample\['labels'\] has a length of its own.*length="):
        batches_of(FromIterable(lambda: iter(samples)), TokenBudget(40))
    batches = batches_of(FromIterable(lambda: iter(pairs(99, preference))), TokenBudget(40))
    assert max(sum(map(np.size, SIDES[preference](batch))) for batch in batches) <= 40


class Pairs(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.batches, self.losses = model, [], []

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss if "labels" in batch else self.preference_loss(batch)
        self.batches.append(plain(batch))
        self.losses.append(loss.item())
        return loss

    def preference_loss(self, batch):
        def log_probability(side):
            tokens, mask = batch[f"{side}_input_ids"], batch[f"{side}_attention_mask"]
            logits = self.model(tokens, attention_mask=mask).logits[:, :-1]
            return (logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0] * mask[:, 1:]).sum(1) / mask.sum(1)

        return -torch.nn.functional.logsigmoid(log_probability("chosen") - log_probability("rejected")).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


@pytest.mark.parametrize("job", ["translation", "preference"])
def test_pairs_train_and_resume_on_real_ranks(tmp_path, job):
    from transformers import T5Config, T5ForConditionalGeneration

    def t5():
        torch.manual_seed(0)
        sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0, pad_token_id=19, decoder_start_token_id=0))

    if job == "translation":
        make, form, samples = t5, translation, pairs(150, lambda a, b: translation(a, [a[0] + 7] * len(b)))
    else:
        make, form = lambda: tiny_model("llama", "eager"), preference
        samples = pairs(150, lambda a, b: preference([1, *a], [1, *(token + 10 for token in b)]))
    make()

    def fit(steps=-1, resume=None):
        module, trainer = Pairs(make()), make_trainer(max_steps=steps)
        trainer.fit(module, ShardedDataModule(FromDataset(samples), batching=TokenBudget(80)), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module

    def rank():
        whole = fit()
        assert fit(5).batches + fit(resume=tmp_path / "last.ckpt").batches == whole.batches
        return whole.batches, whole.losses

    for batches, losses in on_ranks(2, rank):
        assert max(sum(map(np.size, SIDES[form](batch))) for batch in batches) <= 80
        assert np.mean(losses[-3:]) < np.mean(losses[:3]) / 2
        assert job != "translation" or any(19 in row for batch in batches for row in batch["input_ids"])


class Keeps(OwnCollate):
    def keep(self, record, split):
        return len(record["labels"]) % 3


@pytest.mark.parametrize("kind", [OwnCollate, Keeps])
@pytest.mark.parametrize("topology", [(1, 0), (3, 0), (2, 2)])
def test_pad_has_the_order_length_and_state_of_no_batching(kind, topology):
    def run(kind, batching, **more):
        data = kind(FromDataset(pairs(101, translation)), batch_size=4, batching=batching, worker_type="thread")
        played = play(data, topology, **more)
        return [[step.ids for step in its] for its in played.ranks], played.lengths, played.state

    padding = type("Padding", (kind,), {"collate": ShardedDataModule.collate})
    first = run(kind, None, steps=3)
    assert run(padding, Pad(), steps=3) == first and (first[1][0] is None) == (kind is Keeps)
    assert run(padding, Pad(), state=first[2]) == run(kind, None, state=first[2])


def test_pad_reads_plain_files_and_reports_on_them(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"sound": [0.5], "y": 1}\n{"sound": [0.5, 1.0], "y": 0}\n')
    data = ShardedDataModule(val=tmp_path / "a.jsonl", batching={"val": Pad()})
    assert list(map(plain, data.loader("val"))) == [{"sound": [[0.5, 0], [0.5, 1]], "y": [1, 0]}]
    stats = data.stats("val")
    assert (stats.steps, stats.total_length, stats.estimated) == (1, 3, ()) and "limit" not in str(data.plan("val"))
    with pytest.raises(ShardsError, match="tuple like this one, override the `collate` hook"):
        batches_of([([1], 2)], Pad())


def test_pad_fits_the_model_and_comes_back_from_a_checkpoint(tmp_path):
    class Saves(ShardedDataModule):
        def __init__(self, **options):
            super().__init__(**options)
            self.save_hyperparameters()

    class Notes(Pairs):
        def predict_step(self, batch, batch_idx):
            return batch["input_ids"].tolist()

    (tmp_path / "a.jsonl").write_text('{"input_ids": [3], "labels": [3]}\n{"input_ids": [4, 5], "labels": [4, 5]}\n')
    path, module, trainer = str(tmp_path / "a.jsonl"), Notes(tiny_model("llama", "eager")), make_trainer()
    module.model.config.pad_token_id = 49
    batching = {"train": Pad(pad_values={"upos": -1}), "predict": Pad()}
    trainer.fit(module, Saves(train=path, predict=path, shuffle=False, batching=batching))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    data = Saves.load_from_checkpoint(tmp_path / "a.ckpt")
    assert data.batching == batching and module.batches[0]["input_ids"] == [[3, 49], [4, 5]]
    assert trainer.num_training_batches == 1 and trainer.predict(module, data) == [[[49, 3], [4, 5]]]


@pytest.mark.parametrize(
    ("form", "field"),
    [
        (lambda *texts: {"input_ids": list(texts)}, r"'neg\.input_ids'"),
        (lambda *texts: [{"input_ids": text} for text in texts], "'neg'"),
    ],
)
def test_a_list_of_negatives_is_told_to_take_a_key_each(form, field):
    samples = pairs(4, lambda a, b: {"query": {"input_ids": a}, "neg": form(a, b)})
    with pytest.raises(ShardsError, match=rf"sample\[{field}\].*a key of its own"):
        batches_of(samples, Pad())


@pytest.mark.parametrize("form", [preference, nested])
@pytest.mark.parametrize("separator", [None, 1])
def test_pairs_under_packing_are_told_to_pad(form, separator):
    with pytest.raises(ShardsError, match=r"For pairs, use batching=TokenBudget\(\.\.\.\) or Pad"):
        batches_of(pairs(4, form), Packing(64, separator=separator))
