"""Trains a bag-of-words classifier on CSV files with the columns `text` and `category`.

python examples/classify.py fit --config examples/classify.yaml
python examples/classify.py validate --config examples/classify.yaml --ckpt_path classifier.ckpt --trainer.devices 3

`validate` finds the same accuracy on any number of ranks. For your own file, add `--data.train train.csv`.

It was written for Banking77, by Casanueva, Temcinas, Gerz, Henderson and Vulic (PolyAI, 2020), CC BY 4.0, from
PolyAI-LDN/task-specific-datasets. Its train.csv is sorted by label, and needs no shuffling or splitting beforehand.
"""

import re
import zlib

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_shards import ShardedDataModule

BUCKETS = 4096


class Words(ShardedDataModule):
    def fit_data(self, batches):  # The result is `self.fitted`, and the checkpoint keeps it.
        categories = {category for columns in batches for category in columns["category"]}
        return {category: label for label, category in enumerate(sorted(categories))}

    def transform(self, record, split):
        bag = torch.zeros(BUCKETS)
        # Not hash(), which differs from one process to the next.
        bag[[zlib.crc32(word.encode()) % BUCKETS for word in re.findall(r"\w+", record["text"].lower())]] = 1
        # A category that only validation has gets a label that is never predicted.
        return bag, self.fitted.get(record["category"], -1)


class Classifier(L.LightningModule):
    def __init__(self, classes: int):
        super().__init__()
        self.save_hyperparameters()
        self.scores = nn.Linear(BUCKETS, classes)

    def training_step(self, batch, batch_idx):
        bags, labels = batch
        return nn.functional.cross_entropy(self.scores(bags), labels)

    def validation_step(self, batch, batch_idx):
        bags, labels = batch
        self.log("accuracy", (self.scores(bags).argmax(1) == labels).float().mean(), prog_bar=True)
        self.log("records", float(len(labels)), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class Command(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.fitted", "model.classes", compute_fn=len, apply_on="instantiate")


if __name__ == "__main__":
    Command(Classifier, Words)
