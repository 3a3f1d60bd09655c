"""Hugging Face models with random weights, which are large enough for a leak between documents to show."""

from itertools import pairwise

import lightning as L
import torch


def tiny_model(kind, attention):
    from transformers import AutoConfig, AutoModelForCausalLM

    shared = {"vocab_size": 50, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "gpt2":
        config = AutoConfig.for_model(kind, n_positions=64, n_embd=16, n_layer=2, n_head=2, **shared)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        layers = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
        config = AutoConfig.for_model(kind, **sizes, **layers, num_key_value_heads=1, **shared)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def word_tokenizer(words):
    """Token 0 is the end of a text, and any word that is not among these."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = {word: number for number, word in enumerate(["<end>", *sorted(words)])}
    splitter = Tokenizer(models.WordLevel(numbers, "<end>"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>")


class ComparesLogits(L.LightningModule):
    """Notes how far each document's logits are from its own alone. Token 0 is padding."""

    def __init__(self, models):
        super().__init__()
        self.weight, self.models = torch.nn.Parameter(torch.zeros(())), models
        self.errors, self.leaks, self.tokens = [], [0.0], 0

    def training_step(self, batch, batch_idx):
        tokens = batch["input_ids"].flatten()
        self.tokens += 0 if self.trainer.datamodule.batch_info(batch_idx).is_padding else int((tokens > 0).sum())
        starts = (batch["position_ids"].flatten() == 0).nonzero()[:, 0].tolist()
        for model in self.models:
            with torch.no_grad():
                packed = model(**batch).logits.flatten(0, 1)
                masked = model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits.flatten(0, 1)
                for start, stop in pairwise([*starts, len(tokens)]):
                    alone = model(tokens[None, start:stop]).logits[0]
                    self.errors.append((packed[start:stop] - alone).abs().max().item())
                    self.leaks.append((masked[start:stop] - alone).abs().max().item())
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
