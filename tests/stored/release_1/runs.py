"""How the programs are run, and how their results are written down."""

import hashlib
import os
import shutil

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_shards import PredictionWriter, ShardedDataModule, ShardedDataset
from lightning_shards.testing._job import play
from tests.ranks import make_trainer

from .programs import HERE, draws

# An index belongs to an absolute path. This one is the same on every Linux machine.
FIXED_FOLDER = "/proc/self/cwd/data"
MODIFIED_NS = 1_700_000_000 * 10**9


def copy_data(folder):
    shutil.copytree(HERE / "data", folder / "data")
    for path in (folder / "data").rglob("*"):
        os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))


def spelled_out(value):
    if isinstance(value, dict):
        return {key: spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(spelled_out, value))
    if isinstance(value, torch.Tensor):
        return "tensor", spelled_out(value.numpy())
    if isinstance(value, np.ndarray | np.generic):
        return isinstance(value, np.ndarray), value.dtype.str, value.shape, hashlib.md5(value.tobytes()).hexdigest()
    return value


def digest(value):
    return hashlib.md5(ascii(spelled_out(value)).encode()).hexdigest()[:16]


def digest_of_steps(ranks):
    return digest(
        [[[step[key] for key in ("epoch", "batch_idx", "ids", "noise")] for step in steps] for steps in ranks]
    )


def two_epochs(data):
    loader = data.loader("train")
    return digest([[(batch, loader.batch_info(number).ids) for number, batch in enumerate(loader)] for _ in range(2)])


def states_of(data):
    """From mid-pass on 2 ranks x 2 workers, and on 3 ranks after the last batch and after the loop."""
    whole = play(data, (3, 0))
    last = play(data, (3, 0), steps=len(whole.ranks[0]))
    return {"middle": play(data, (2, 2), steps=3).state, "last batch": last.state, "end": whole.state}


def results_of(data, states):
    return {
        "two epochs": two_epochs(data),
        "on 3 ranks": digest(play(data, (3, 0)).ranks),
        "middle, on the same topology": digest(play(data, (2, 2), state=states["middle"]).ranks),
        "middle, on 3 ranks": digest(play(data, (3, 0), state=states["middle"]).ranks),
        "last batch": digest(play(data, (3, 0), state=states["last batch"]).ranks),
        "end": digest(play(data, (3, 0), state=states["end"]).ranks),
    }


def dataset_epochs(folder):
    options = {"batch_size": 16, "rank": 1, "world_size": 2, "shuffle_buffer": "12KB"}
    dataset = ShardedDataset(folder / "parts", **options, transform=lambda record: (record, draws()), collate=tuple)
    loader = DataLoader(dataset, batch_size=None, num_workers=2)
    return digest([dataset.set_epoch(epoch) or list(loader) for epoch in range(2)])


class Predicts(L.LightningModule):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"half": batch["id"].float() / 2, "text": batch["text"], "pair": torch.stack([batch["id"]] * 2, 1)}


def predict(folder, path):
    data = ShardedDataModule(predict={"small": folder / "parts" / "1.jsonl", "array": folder / "array.json"})
    make_trainer(callbacks=[PredictionWriter(path)]).predict(Predicts(), data, return_predictions=False)
