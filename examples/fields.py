"""Learns one step of diffusion from pairs of fields in a chunked, compressed HDF5 file.

python examples/fields.py fit --config examples/fields.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule


class Stencil(L.LightningModule):
    def __init__(self, learning_rate: float = 0.05):
        super().__init__()
        self.learning_rate = learning_rate
        self.layer = nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular")

    def loss(self, batch):
        return nn.functional.mse_loss(self.layer(batch["heat/before"][:, None])[:, 0], batch["heat/after"])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    LightningCLI(Stencil, ShardedDataModule)
