"""What it costs a training step to keep padding out of its results and to make its logs exact.

Two Trainers take turns at an epoch of a step that does next to nothing and logs three values. In one, that work is
left out. The difference in the median time of a step is given as a share of a step of 5 ms.
"""

import argparse
import logging
import time
import warnings
from contextlib import ExitStack
from statistics import median
from unittest import mock

import lightning as L
import numpy as np
import torch
from data import print_header, print_row

from lightning_shards import FromDataset, ShardedDataModule
from lightning_shards.trainer.faults import guard

STEP = 0.005


class Logs(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.times = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.times.append(time.perf_counter())
        loss = self.weight * batch["x"].mean()
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log_dict({"a": loss, "b": loss}, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def seconds_per_step(data, is_exact):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    with ExitStack() as without:
        for name in () if is_exact else ("BatchInHand", "ExactLogs"):
            without.enter_context(mock.patch.object(guard, name))
        L.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model := Logs(), data)
    return float(np.median(np.diff(model.times)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    records = [{"x": float(number), "y": number % 10} for number in range(8 * options.steps)]
    data = ShardedDataModule(FromDataset(records), batch_size=8)
    rounds = [[seconds_per_step(data, is_exact) for is_exact in (False, True)] for _ in range(options.rounds)]
    cost = median(exact - plain for plain, exact in rounds)
    print_header("A step without, µs", "With, µs", "Cost, µs", "Of a 5 ms step")
    print_row(
        *(f"{1e6 * median(times):.0f}" for times in zip(*rounds, strict=True)),
        f"{1e6 * cost:.0f}",
        f"{cost / STEP:.1%}",
    )


if __name__ == "__main__":
    main()
