"""Translates between parallel text files, in batches of a fixed number of tokens.

python examples/translate.py fit --config examples/translate.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule

START, END, TOKENS = 256, 257, 258


class Pairs(ShardedDataModule):
    """A record has a line of each file. Its tokens are bytes."""

    def transform(self, record, split):
        source, target = record["source"].encode(), record["target"].encode()
        return {"input_ids": [*source, END], "decoder_input_ids": [START, *target], "labels": [*target, END]}


class Translator(L.LightningModule):
    def __init__(self, width: int = 32, learning_rate: float = 0.01):
        super().__init__()
        self.learning_rate = learning_rate
        self.embed = nn.Embedding(TOKENS, width)
        self.encode, self.decode = (nn.GRU(width, width, batch_first=True) for _ in range(2))
        self.attend = nn.MultiheadAttention(width, 2, batch_first=True)
        self.scores = nn.Linear(width, TOKENS)

    def loss(self, batch):
        memory = self.encode(self.embed(batch["input_ids"]))[0]
        states = self.decode(self.embed(batch["decoder_input_ids"]))[0]
        states = states + self.attend(states, memory, memory, key_padding_mask=batch["attention_mask"] == 0)[0]
        return nn.functional.cross_entropy(self.scores(states).mT, batch["labels"])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    LightningCLI(Translator, Pairs)
