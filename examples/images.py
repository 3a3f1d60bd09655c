"""Classifies a folder of images, with augmentation and balanced classes. One file is broken, and is left out.

pip install pillow
python examples/images.py fit --config examples/images.yaml
"""

import io

import lightning as L
import numpy as np
import torch
from lightning.pytorch.cli import LightningCLI
from PIL import Image
from torch import nn

from lightning_shards import BadRecord, ShardedDataModule


class Images(ShardedDataModule):
    def __init__(self, size: int = 224, **options):
        super().__init__(**options)
        self.size = size

    def transform(self, record, split):
        try:
            image = Image.open(io.BytesIO(record["bytes"]))
            image.draft("RGB", (self.size, self.size))  # A large JPEG decodes several times faster at a smaller size.
            image = image.convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise BadRecord(error) from error
        # split.rng repeats its draws on a resume, also with thread workers.
        share, x, y = split.rng.uniform([0.6, 0, 0], 1) if split == "train" else (0.875, 0.5, 0.5)
        side = share * min(image.size)
        left, top = x * (image.width - side), y * (image.height - side)
        image = image.resize((self.size, self.size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        if split == "train" and split.rng.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), record["label"]  # As uint8, which is a quarter of the bytes to move.


class Classifier(L.LightningModule):
    def __init__(self, classes: int):
        super().__init__()
        layers = nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes)
        self.layers = nn.Sequential(*layers)

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2) / 127.5 - 1)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        accuracy = (self(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log("accuracy", accuracy, prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters()), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if __name__ == "__main__":
    LightningCLI(Classifier, Images)
