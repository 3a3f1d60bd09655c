"""What `batching` takes from a Hugging Face model, and the trial of that model."""

import random

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_shards import FromDataset, Packing, Pad, ShardedDataModule, ShardsError, TokenBudget
from tests.ranks import make_trainer, on_ranks
from tests.tiny_models import small_model, tiny_model

DOCUMENTS = [[random.Random(i).randrange(3, 49 - j) for j in range(2 + i % 5)] for i in range(12)]


class Calls(L.LightningModule):
    def __init__(self, model, call=lambda model, batch: model(**batch)):
        super().__init__()
        self.model, self.call, self.batches = model, call, []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return self.call(self.model, batch).logits.float().square().mean()

    validation_step = training_step

    def predict_step(self, batch, batch_idx):
        return self.call(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(module, batching=None, rows=2, kind=ShardedDataModule, **options):
    data = kind(FromDataset(DOCUMENTS), batch_size=rows, seed=0, batching=batching or Packing(12))
    make_trainer(limit_val_batches=0, **options).fit(module, data)
    return module


def by_name(*names):
    return lambda model, batch: model(**{name: batch[name] for name in names})


def predict(model, call, batching, samples=DOCUMENTS):
    data = ShardedDataModule(predict=FromDataset(samples), batching=batching)
    return make_trainer().predict(Calls(model, call), data)


class CallsSuper(ShardedDataModule):
    def collate(self, samples, split):
        return super().collate(samples, split)


@pytest.mark.parametrize("kind", [ShardedDataModule, CallsSuper])
def test_by_default_each_document_gets_the_logits_that_it_gets_alone(kind):
    model = tiny_model("llama", "sdpa")
    batch = fit(Calls(model), kind=kind).batches[0]
    start, stop = batch["cu_seq_lens_q"][1:3].tolist()
    alone = model(batch["input_ids"][:1, start:stop]).logits[0]
    assert torch.allclose(model(**batch).logits[0, start:stop], alone, atol=1e-4)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_model_of_ones_own_gets_segments():
    class Own(torch.nn.Embedding):
        def forward(self, input_ids, position_ids, segment_ids):
            self.logits = super().forward(input_ids)
            return self

    assert fit(Calls(Own(50, 2))).batches


@pytest.mark.parametrize("family", ["bloom", "lfm2", "mamba"])
def test_a_family_that_leaks_is_refused(family):
    with pytest.raises(ShardsError, match=r"see each other: in transformers.*Use TokenBudget"):
        fit(Calls(small_model(family)))


@pytest.mark.parametrize(
    "call",
    [
        by_name("input_ids", "labels"),
        by_name("input_ids", "position_ids"),
        lambda model, batch: model(batch["input_ids"][:, :-1]),
        lambda model, batch: model(**batch, attention_mask=torch.ones_like(batch["input_ids"])),
        lambda model, batch: model(inputs_embeds=model.get_input_embeddings()(batch["input_ids"])),
        lambda model, batch: model.forward(batch["input_ids"]),
        lambda model, batch: [model(**batch), model(batch["input_ids"])][0],
    ],
    ids=["labels", "a cache", "shifted", "a mask", "embeddings", "forward, as in PEFT", "a second call"],
)
def test_a_call_that_leaks_is_refused_unless_the_style_says_so(call):
    model = tiny_model("llama", "sdpa")
    with pytest.raises(ShardsError, match=r'needs position_ids.*model\(\*\*batch\).*style="segments"'):
        fit(Calls(model, call))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_family_that_counts_positions_in_its_own_way_is_refused():
    with pytest.raises(ShardsError, match="other outputs in a pack than alone"):
        fit(Calls(small_model("roberta")))
    fit(
        Calls(small_model("roberta"), lambda model, batch: model(**batch | {"position_ids": batch["position_ids"] + 1}))
    )


def test_segments_accept_a_leak():
    module = fit(Calls(small_model("bloom"), by_name("input_ids")), Packing(12, style="segments"))
    assert "segment_ids" in module.batches[0]


def test_calls_that_keep_documents_apart_in_other_ways_are_accepted():
    def with_a_mask(model, batch):
        documents = (batch["position_ids"] == 0).cumsum(1)
        mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
        return model(batch["input_ids"], attention_mask=mask, position_ids=batch["position_ids"])

    def after_a_prompt(model, batch):
        model.generate(torch.tensor([[3, 4]]), max_new_tokens=2, pad_token_id=0)
        return model(**batch)

    for call in with_a_mask, after_a_prompt, by_name("input_ids", "position_ids", "use_cache"):
        fit(Calls(tiny_model("llama", "sdpa"), call))
    model = tiny_model("llama", "sdpa").train()
    model.gradient_checkpointing_enable()  # In training, that turns the cache off.
    fit(Calls(model, by_name("input_ids", "position_ids")))


def test_a_model_that_takes_one_row_says_so():
    with pytest.raises(ShardsError, match="one row at a time: pass batch_size=1"):
        fit(Calls(small_model("deepseek_v32")))
    fit(Calls(small_model("deepseek_v32")), rows=1, max_steps=1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_trial_changes_no_draw_and_no_gradient(precision):
    def run(style):
        def call(model, batch):
            return model(batch["input_ids"], position_ids=positions, use_cache=False)

        positions = torch.arange(6).repeat(1, 2)
        model = fit(Calls(tiny_model("gpt2", "eager").train(), call), Packing(12, style=style), precision=precision)
        assert all(module.training for module in model.modules())
        return torch.cat([torch.rand(1), *(weight.flatten() for weight in model.parameters())])

    assert torch.equal(run("hf"), run("segments"))


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_rounding_in_experts_is_no_leak_and_hides_none(precision):
    fit(Calls(small_model("mixtral", router_jitter_noise=0.1).train()), precision=precision, max_steps=1)
    for module in Calls(small_model("mixtral"), by_name("input_ids")), Calls(small_model("bloom")):
        with pytest.raises(ShardsError, match="see each other"):
            fit(module, precision=precision)


@pytest.mark.parametrize("whole", [False, True], ids=["the model", "the LightningModule"])
def test_a_compiled_model_is_tried(whole):
    def compiled(call):
        model = tiny_model("llama", "sdpa")
        if whole:
            return torch.compile(Calls(model, call), backend="eager", fullgraph=True)
        return Calls(torch.compile(model, backend="eager", fullgraph=True), call)

    fit(compiled(by_name("input_ids", "position_ids", "use_cache")), max_steps=1)
    with pytest.raises(ShardsError, match="see each other"):
        fit(compiled(by_name("input_ids")))


def test_under_ddp_all_ranks_train_or_refuse():
    def run():
        assert fit(Calls(model), rows=1).batches
        with pytest.raises(ShardsError, match="see each other"):
            fit(Calls(model, by_name("input_ids", "labels")), rows=1)

    model = tiny_model("llama", "sdpa").train()
    on_ranks(2, run)


class ShardsLate(Calls):
    def configure_model(self):
        self.model = tiny_model("llama", "sdpa").train()
        for part in *self.model.model.layers, self.model:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP on CPU")
def test_sharded_weights_are_tried_by_all_ranks_together():
    def run():
        def weights(module, **options):
            strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            fit(module, rows=1, strategy=strategy, **options)
            return torch.cat([weight.full_tensor().flatten() for weight in module.parameters()])

        def call(model, batch):
            return model(batch["input_ids"], position_ids=torch.arange(6).repeat(1, 2), use_cache=False)

        untried = weights(ShardsLate(None, call), batching=Packing(12, style="segments"))
        assert torch.equal(weights(ShardsLate(None, call)), untried)
        with pytest.raises(ShardsError, match="see each other"):
            weights(ShardsLate(None, by_name("input_ids")))

    tiny_model("llama", "sdpa")  # For the imports.
    on_ranks(2, run)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_classifier_gets_its_own_pad_id(family):
    from transformers import AutoModelForSequenceClassification

    config = tiny_model(family, "eager").config
    config.pad_token_id = 49
    model = AutoModelForSequenceClassification.from_config(config).eval()
    logits = torch.cat([output.logits for output in predict(model, Calls(None).call, TokenBudget(30))])
    alone = torch.cat([model(torch.tensor([tokens])).logits for tokens in DOCUMENTS])
    assert torch.allclose(logits, alone, atol=1e-4)

    def first_row(batching, samples=DOCUMENTS[:2], model=model):
        return predict(model, lambda model, batch: batch["input_ids"][0].tolist(), batching, samples)[0]

    assert first_row(TokenBudget(30, pad_id=0)) == [*DOCUMENTS[0], 0]
    assert first_row(TokenBudget(30), [[0.5], [0.5, 0.5]]) == [0.5, 0]
    with pytest.raises(ShardsError, match=r"pad ids \(49, 0\).*pad_id="):
        first_row(TokenBudget(30), model=torch.nn.ModuleList([model, small_model("llama")]))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_prompts_are_continued_as_they_are_alone(family):
    def generate(model, batch):
        return model.generate(**batch, max_new_tokens=2, min_new_tokens=2, pad_token_id=0)[:, -2:].tolist()

    model, prompts = tiny_model(family, "eager"), DOCUMENTS[:4]
    alone = [generate(model, {"input_ids": torch.tensor([tokens])})[0] for tokens in prompts]
    assert predict(model, generate, TokenBudget(99), prompts) == [alone]
    assert predict(model, generate, TokenBudget(99, padding_side="right"), prompts) != [alone]


def test_the_default_left_padding_is_refused_for_a_plain_call():
    call = Calls(None).call
    with pytest.raises(ShardsError, match=r'padded on the left.*padding_side="right"'):
        predict(tiny_model("gpt2", "eager"), call, TokenBudget(99))
    predict(tiny_model("gpt2", "eager"), call, TokenBudget(99, padding_side="right"))

    class PadsRight(ShardedDataModule):
        def collate(self, samples, split):
            return {"input_ids": torch.tensor([[3, 4], [5, 0]]), "attention_mask": torch.tensor([[1, 1], [1, 0]])}

    data = PadsRight(predict=FromDataset(DOCUMENTS), batching=TokenBudget(99))
    make_trainer().predict(Calls(tiny_model("gpt2", "eager")), data)
    model = tiny_model("llama", "eager")
    with pytest.raises(ShardsError, match='padding_side="right"'):
        predict(model, call, Pad())
    assert predict(model, lambda model, batch: model(**batch, position_ids=batch["attention_mask"].cumsum(1)), Pad())
    (output,) = predict(model, call, TokenBudget(99, padding_side="left"))
    alone = torch.cat([model(torch.tensor([tokens])).logits[:, -1] for tokens in DOCUMENTS])
    assert torch.allclose(output.logits[:, -1], alone, atol=1e-4)


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_on_the_default_right_padding_is_refused(use_cache):
    def generate(batch):
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0, "use_cache": use_cache}
        return model.generate(**batch, **options)[:, -2:].tolist()

    class Generates(Calls):
        def validation_step(self, batch, batch_idx):
            self.model(batch["input_ids"][:, :1])  # Another call comes first.
            self.batches += generate(batch)

    def validate(prompts, batching):
        data, module = ShardedDataModule(val=FromDataset(prompts), batch_size=2, batching=batching), Generates(model)
        make_trainer().validate(module, data, verbose=False)
        return module.batches

    # The first batch has no padding.
    model, prompts = tiny_model("llama", "eager"), [[3, 4], [5, 6], [7], [8, 9, 10]]
    alone = [generate({"input_ids": torch.tensor([tokens])})[0] for tokens in prompts]
    with pytest.raises(ShardsError, match=r'padded on the right.*padding_side="left"'):
        validate(prompts, Pad())
    assert validate(prompts, Pad(padding_side="left")) == alone
    assert validate(prompts[:2], Pad()) == alone[:2]


def test_generation_from_packs_is_refused():
    with pytest.raises(ShardsError, match=r'generate continues each row.*"predict": Pad\(\)'):
        predict(
            tiny_model("llama", "sdpa"), lambda model, batch: model.generate(**batch, max_new_tokens=1), Packing(12)
        )
