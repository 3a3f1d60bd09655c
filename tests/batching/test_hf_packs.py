"""`style="hf"`, in real models with random weights."""

from itertools import pairwise

import pytest
import torch

from lightning_shards import FromDataset, Packing, ShardedDataModule, ShardsError
from tests.documents import lengths_of
from tests.ranks import make_trainer, on_ranks
from tests.tiny_models import ComparesLogits, tiny_model

SAMPLES = [
    {"input_ids": (tokens := torch.randint(3, 50, (n,), generator=torch.Generator().manual_seed(i)).tolist())}
    | {"attention_mask": [1] * len(tokens), "id": i}
    for i, n in enumerate(lengths_of(30, longest=23))
]


@pytest.mark.parametrize(("ranks", "too_long"), [(2, "raise"), (3, "split")])
def test_each_document_gets_the_logits_that_it_gets_alone(ranks, too_long):
    models = [tiny_model(kind, attention) for kind in ("llama", "gpt2") for attention in ("eager", "sdpa")]
    batching = Packing(24, too_long, separator=2, style="hf")

    def fit():
        module = ComparesLogits(models)
        make_trainer().fit(
            module, ShardedDataModule(FromDataset(SAMPLES), batch_size=2, num_workers=1, batching=batching)
        )
        return module.errors, module.leaks, module.tokens

    errors, leaks, tokens = zip(*on_ranks(ranks, fit), strict=True)
    assert max(map(max, errors)) < 1e-4
    # The same packs with a mask, as the default style gives them, show that these models would tell.
    assert min(map(max, leaks)) > 0.1
    assert sum(tokens) == sum(len(sample["input_ids"]) + 1 for sample in SAMPLES)


def only_batch(samples):
    (batch,) = ShardedDataModule(FromDataset(samples), batching=Packing(6, "split", style="hf"), shuffle=False).loader(
        "train"
    )
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in batch.items()}


def test_the_batch():
    assert only_batch([[1, 2], [3, 4, 5, 6, 7, 8]]) == {
        "input_ids": [[1, 2, 3, 4, 5, 6], [7, 8, 0, 0, 0, 0]],
        "labels": [[-100, 2, -100, 4, 5, 6], [-100, 8, -100, -100, -100, -100]],
        "position_ids": [[0, 1, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3]],
        "use_cache": False,
        "cu_seq_lens_q": [0, 2, 6, 8, 12],
        "cu_seq_lens_k": [0, 2, 6, 8, 12],
        "max_length_q": 4,
        "max_length_k": 4,
        "num_items_in_batch": 5,
    }
    assert only_batch([{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}])["labels"] == [
        [-100, -100, 3, -100, -100, -100]
    ]


def test_the_loss_is_that_of_the_documents_alone():
    model = tiny_model("llama", "sdpa")
    data = ShardedDataModule(FromDataset(SAMPLES), batch_size=64, batching=Packing(24, style="hf"))
    (batch,) = data.loader("train")
    alone = [torch.tensor([sample["input_ids"]]) for sample in SAMPLES if len(sample["input_ids"]) > 1]
    total = sum(model(tokens, labels=tokens).loss * (tokens.numel() - 1) for tokens in alone)
    assert model(**batch).loss.item() == pytest.approx(total.item() / sum(t.numel() - 1 for t in alone), abs=1e-5)
    positions = batch["position_ids"].flatten()
    assert all(positions[a:b].tolist() == list(range(b - a)) for a, b in pairwise(batch["cu_seq_lens_q"].tolist()))


def test_masks_and_labels_that_a_pack_would_misread():
    with pytest.raises(ShardsError, match="Tokenize without padding"):
        only_batch([{"input_ids": [1, 0], "attention_mask": [1, 0]}])
    with pytest.raises(ShardsError, match="one value for each"):
        only_batch([{"input_ids": [1, 2], "labels": [2]}])
