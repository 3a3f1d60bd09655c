"""Trains a small Llama from scratch, on raw text or on token files, with no preprocessing job.

pip install transformers
python examples/pretrain.py fit --config examples/pretrain.yaml          # JSONL, tokenised as it is read
python examples/pretrain.py fit --config examples/pretrain_tokens.yaml   # flat files of tokens
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from lightning_shards import Packing, ShardedDataModule


class Text(ShardedDataModule):
    def __init__(self, tokenizer: str, length: int, **options):
        super().__init__(**options)
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        self.batching = Packing(length, too_long="split", separator=self.tokenizer.eos_token_id)

    def transform_batch(self, columns, split):
        # verbose=False: documents may be longer than the model, since they are split.
        return self.tokenizer(columns["text"], verbose=False)["input_ids"]


class Pretraining(L.LightningModule):
    def __init__(self, vocab_size: int, width: int = 32, learning_rate: float = 0.02):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_hidden_layers=1, **sizes))
        self.learning_rate = learning_rate

    def step(self, name, batch):
        if isinstance(batch, torch.Tensor):  # Rows of token files.
            batch = {"input_ids": batch, "labels": batch}
        loss, targets = self.model(**batch).loss, int((batch["labels"][:, 1:] != -100).sum())
        self.log(name, loss, on_step=False, on_epoch=True, prog_bar=True, batch_size=targets)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step("loss", batch)

    def validation_step(self, batch, batch_idx):
        self.step("val_loss", batch)

    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters()), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.learning_rate, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if __name__ == "__main__":
    LightningCLI(Pretraining, ShardedDataModule, subclass_mode_data=True)
