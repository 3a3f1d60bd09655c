"""A small model that predicts the next byte of text, and the DataModule that feeds it.

python examples/byte_model.py fit --config examples/byte_model.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule

LENGTH, CONTEXT, PAD = 64, 4, 256


class Bytes(ShardedDataModule):
    """A sample is a record's first bytes. Of a dict, the text fields are joined."""

    def transform(self, record, split):
        fields = record.values() if isinstance(record, dict) else [record]
        text = " ".join(field for field in fields if isinstance(field, str))
        tokens = list((text.strip() + "\n").encode(errors="replace")[:LENGTH])
        return torch.tensor(tokens + [PAD] * (LENGTH - len(tokens)))


class ByteModel(L.LightningModule):
    def __init__(self, width: int = 32, learning_rate: float = 0.01):
        super().__init__()
        self.learning_rate = learning_rate
        self.embed = nn.Embedding(PAD + 1, width)
        self.predict = nn.Sequential(nn.Linear(CONTEXT * width, 2 * width), nn.ReLU(), nn.Linear(2 * width, PAD))

    def training_step(self, batch, batch_idx):
        contexts = nn.functional.pad(batch, (CONTEXT, -1), value=PAD).unfold(1, CONTEXT, 1)
        real = batch != PAD
        loss = nn.functional.cross_entropy(self.predict(self.embed(contexts[real]).flatten(1)), batch[real])
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    LightningCLI(ByteModel, Bytes)
