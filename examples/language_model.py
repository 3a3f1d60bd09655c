"""Trains a small language model on a weighted mixture of sources, with whole documents packed into rows.

python examples/language_model.py fit --config examples/language_model.yaml
python examples/language_model.py fit --config examples/anneal.yaml   # resumes with one more corpus
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule

START, END, HEADS = 256, 257, 2


class Documents(ShardedDataModule):
    def transform(self, record, split):
        # split.name is the part of the mixture that the record came from.
        text = record if split.name == "sums" else record["text"]
        return [START, *text.encode(), END]


class LanguageModel(L.LightningModule):
    def __init__(self, length: int = 64, width: int = 32, learning_rate: float = 0.01):
        super().__init__()
        self.learning_rate = learning_rate
        self.embed, self.place = nn.Embedding(END + 1, width), nn.Embedding(length, width)
        self.layer = nn.TransformerEncoderLayer(width, HEADS, 2 * width, dropout=0, batch_first=True)
        self.scores = nn.Linear(width, END + 1)

    def training_step(self, batch, batch_idx):
        tokens, segments = batch["input_ids"], batch["segment_ids"]
        # A token sees the earlier ones of its own document. Segment 0 is the unused end of a pack.
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        states = self.layer(
            self.embed(tokens) + self.place(batch["position_ids"]), ~visible.repeat_interleave(HEADS, 0)
        )
        has_next = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
        loss = nn.functional.cross_entropy(self.scores(states[:, :-1][has_next]), tokens[:, 1:][has_next])
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    LightningCLI(LanguageModel, Documents)
