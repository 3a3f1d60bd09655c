"""Trains a bag-of-words classifier on CSV files with the columns `text` and `category`.

python examples/classify.py fit --config examples/classify.yaml
python examples/classify.py validate --config examples/classify.yaml --trainer.devices 3

`fit` saves classifier.ckpt, and `validate` finds the same accuracy on any number of ranks. A tenth of the file is
held out for that. For your own file, add `--data.train train.csv`.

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
    def transform(self, record, split):
        bag = torch.zeros(BUCKETS)
        # Not hash(), which differs from one process to the next.
        bag[[zlib.crc32(word.encode()) % BUCKETS for word in re.findall(r"\w+", record["text"].lower())]] = 1
        return {"bag": bag, "category": record["category"]}


class Classifier(L.LightningModule):
    def __init__(self, categories: list[str]):
        super().__init__()
        self.labels = {category: label for label, category in enumerate(categories)}
        self.scores = nn.Linear(BUCKETS, len(categories))

    def training_step(self, batch, batch_idx):
        self.count("trained", batch)
        return nn.functional.cross_entropy(self.scores(batch["bag"]), self.labels_of(batch))

    def validation_step(self, batch, batch_idx):
        self.count("validated", batch)
        accuracy = (self.scores(batch["bag"]).argmax(1) == self.labels_of(batch)).float().mean()
        self.log("accuracy", accuracy, sync_dist=True)

    def count(self, name, batch):
        records = len(batch["bag"])
        self.log(name, float(records), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)

    def labels_of(self, batch):
        return torch.tensor([self.labels[category] for category in batch["category"]], device=self.device)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["categories"] = list(self.labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class Cli(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--checkpoint", default="classifier.ckpt", help="What fit saves, and validate loads.")
        parser.link_arguments("data", "model.categories", self.categories, apply_on="instantiate")

    def saved(self):
        return torch.load(self.config[self.subcommand].checkpoint, map_location="cpu")

    def categories(self, data):
        if self.subcommand != "fit":
            return self.saved()["categories"]
        rows = ShardedDataModule(data.train, batch_size=1024).loader("train")
        return sorted({category for batch in rows for category in batch["category"]})

    def after_fit(self):
        trainer = self.trainer
        trainer.save_checkpoint(self.config.fit.checkpoint)
        trainer.print(f"trained on {trainer.callback_metrics['trained']:,.0f} records in the last epoch")
        self.after_validate()

    def before_validate(self):
        self.model.load_state_dict(self.saved()["state_dict"])

    def after_validate(self):
        metrics = self.trainer.callback_metrics
        self.trainer.print(f"validated on {metrics['validated']:,.0f} records: accuracy {metrics['accuracy']:.2%}")


if __name__ == "__main__":
    Cli(Classifier, Words, save_config_callback=None)
