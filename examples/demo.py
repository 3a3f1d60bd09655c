"""Trains a small next-byte model on 2 ranks, and counts the records that it saw.

python examples/demo.py            # the lines of Python's standard library
python examples/demo.py FILE ...   # your own files, globs or folders
"""

import logging
import sys
import sysconfig
import warnings
from collections import Counter
from pathlib import Path

import lightning as L
import torch
from byte_model import ByteModel, Bytes

from lightning_shards import ShardsError, TextLines

RANKS, EPOCHS = 2, 3


class Census(L.Callback):
    """Gathers the ids that each rank trained on."""

    def __init__(self, records: int) -> None:
        self.records = records

    def on_train_epoch_start(self, trainer, model):
        self.ids, self.losses = [], []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        info = trainer.datamodule.batch_info(batch_idx)
        self.ids += [] if info.is_padding else info.ids
        self.losses.append(outputs["loss"].item())

    def on_train_epoch_end(self, trainer, model):
        ranks = [None] * trainer.world_size
        torch.distributed.all_gather_object(ranks, (self.ids, self.losses))
        seen = Counter(i for ids, _ in ranks for i in ids)
        loss = torch.tensor([loss for _, losses in ranks for loss in losses]).mean()
        model.print(
            f"epoch {trainer.current_epoch}: loss {loss:.3f}, steps per rank {[len(losses) for _, losses in ranks]}, "
            f"records seen {len(seen):,}, missing {self.records - len(seen)}, repeated {seen.total() - len(seen)}"
        )


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=FutureWarning)
    library = Path(sysconfig.get_path("stdlib"))
    data = Bytes(sys.argv[1:] or TextLines(library / "[a-d]*.py"), batch_size=64)
    plan = data.plan("train", world_size=RANKS)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=EPOCHS,
        callbacks=[Census(plan.records)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if trainer.is_global_zero:
        print(plan, end="\n\n", flush=True)
    trainer.fit(ByteModel(), data)


if __name__ == "__main__":
    try:
        main()
    except ShardsError as error:
        sys.exit(f"error: {error}")
