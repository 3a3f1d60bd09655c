"""Fits a linear model to the rows of .npz files. The DataModule needs no subclass.

python examples/regress.py fit --config examples/regress.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule


class Regression(L.LightningModule):
    def __init__(self, features: int = 8, learning_rate: float = 0.05):
        super().__init__()
        self.learning_rate = learning_rate
        self.line = nn.Linear(features, 1)

    def loss(self, batch):
        return nn.functional.mse_loss(self.line(batch["x"])[:, 0], batch["y"])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    LightningCLI(Regression, ShardedDataModule)
