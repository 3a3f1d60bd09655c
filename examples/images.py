"""Classifies a folder of images, with augmentation and balanced classes. One file is broken, and is left out.

pip install ".[images]"
python examples/images.py fit --config examples/images.yaml
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule


class Photos(ShardedDataModule):
    def transform_on_device(self, batch, split):  # `images` in the config has decoded and cropped them, as uint8.
        return batch["image"] / 127.5 - 1, batch["label"]


class Classifier(L.LightningModule):
    def __init__(self, classes: int):
        super().__init__()
        layers = nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes)
        self.layers = nn.Sequential(*layers)

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        accuracy = (self(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log("accuracy", accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters()), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if __name__ == "__main__":
    LightningCLI(Classifier, Photos)
