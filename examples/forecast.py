"""Predicts the last days of each window of a shop's sales from the days before them.

python examples/forecast.py fit --config examples/forecast.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule


class Forecast(L.LightningModule):
    def __init__(self, past: int = 28, future: int = 7, learning_rate: float = 0.1):
        super().__init__()
        self.sizes, self.learning_rate = [past, future], learning_rate
        self.line = nn.Linear(past, future)

    def loss(self, batch):
        past, future = batch["sales"].split(self.sizes, dim=1)
        return nn.functional.mse_loss(self.line(past), future)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    LightningCLI(Forecast, ShardedDataModule)
