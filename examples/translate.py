"""Translates between parallel text files, in batches of a fixed number of tokens.

python examples/translate.py fit --config examples/translate.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lightning_shards import ShardedDataModule

START, END, PAD = 256, 257, 258


class Pairs(ShardedDataModule):
    """A record has a line of each file. Its tokens are bytes."""

    def transform(self, record, split):
        return {side: torch.tensor([START, *line.encode(), END]) for side, line in record.items()}

    def sample_length(self, sample):
        return max(map(len, sample.values()))

    def collate(self, samples, split):
        return {side: pad_sequence([sample[side] for sample in samples], True, PAD) for side in ("source", "target")}


class Translator(L.LightningModule):
    def __init__(self, width: int = 32, learning_rate: float = 0.01):
        super().__init__()
        self.learning_rate = learning_rate
        self.embed = nn.Embedding(PAD + 1, width)
        self.encode, self.decode = (nn.GRU(width, width, batch_first=True) for _ in range(2))
        self.attend = nn.MultiheadAttention(width, 2, batch_first=True)
        self.scores = nn.Linear(width, PAD)

    def losses(self, batch):
        """The mean loss over each pair's tokens."""
        source, target = batch["source"], batch["target"]
        memory, states = self.encode(self.embed(source))[0], self.decode(self.embed(target[:, :-1]))[0]
        states = states + self.attend(states, memory, memory, key_padding_mask=source == PAD)[0]
        losses = nn.functional.cross_entropy(self.scores(states).mT, target[:, 1:], ignore_index=PAD, reduction="none")
        return losses.sum(1) / (target[:, 1:] != PAD).sum(1)

    def training_step(self, batch, batch_idx):
        return self.losses(batch).mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.losses(batch).mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    LightningCLI(Translator, Pairs)
