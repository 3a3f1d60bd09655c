"""Shuffled pairs (t, t + 1) from chunked, compressed HDF5 and Zarr, against a map-style Dataset. The bar is 5x."""

import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
import zarr
from data import print_header, print_row

import lightning_shards
from lightning_shards import Arrays, ShardedDataModule

SHAPE, CHUNKS, BATCH, BAR, ROUNDS = (6144, 64, 64), (32, 64, 64), 32, 5, 3
# A map-style Dataset costs the same for every batch, so it is timed on a few, after its workers have started.
WARM_UP, BATCHES = 2, 8
LENGTH = 2 if hasattr(lightning_shards, "Windows") else 1


def write(folder):
    fields = np.random.default_rng(0).standard_normal(SHAPE, np.float32).cumsum(2).round(1)
    with h5py.File(folder / "fields.h5", "w") as file:
        file.create_dataset("x", data=fields, chunks=CHUNKS, compression="gzip", compression_opts=1)
    zarr.open_group(folder / "fields.zarr", mode="w").create_array("x", data=fields, chunks=CHUNKS)
    return {"HDF5": folder / "fields.h5", "Zarr": folder / "fields.zarr"}


class Pairs(torch.utils.data.Dataset):
    """Each worker opens the array once."""

    def __init__(self, path):
        self.path, self.array = path, None

    def __len__(self):
        return SHAPE[0] - LENGTH + 1

    def __getitem__(self, row):
        if self.array is None:
            self.array = (h5py.File if self.path.suffix == ".h5" else zarr.open_group)(self.path, mode="r")["x"]
        return {"x": self.array[row : row + LENGTH]}


def map_style(path, workers):
    batches = iter(torch.utils.data.DataLoader(Pairs(path), BATCH, shuffle=True, num_workers=workers))
    for _ in range(WARM_UP):
        next(batches)
    began = time.perf_counter()
    return sum(len(next(batches)["x"]) for _ in range(BATCHES)) / (time.perf_counter() - began)


def ours(path):
    """A whole epoch, with its start."""
    source = lightning_shards.Windows(Arrays(path), LENGTH) if LENGTH > 1 else Arrays(path)
    data = ShardedDataModule(source, batch_size=BATCH, cache_dir=path.parent / "cache")
    data.prepare_data()
    began = time.perf_counter()
    count = sum(len(batch["x"]) for batch in data.loader("train"))
    assert count == SHAPE[0] - LENGTH + 1
    return count / (time.perf_counter() - began)


def main():
    print(f"{'Pairs' if LENGTH > 1 else 'Rows'} a second, as medians of {ROUNDS}")
    print_header("Format", "DataLoader, 0 workers", "DataLoader, 2 workers", "Ours", f"Ratio (bar: {BAR})")
    with tempfile.TemporaryDirectory() as folder:
        for name, path in write(Path(folder)).items():
            rounds = [(map_style(path, 0), map_style(path, 2), ours(path)) for _ in range(ROUNDS)]
            rates = list(map(statistics.median, zip(*rounds, strict=True)))
            print_row(name, *(f"{rate:,.0f}" for rate in rates), f"{rates[2] / max(rates[:2]):.1f}x")


if __name__ == "__main__":
    main()
