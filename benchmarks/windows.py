"""Shuffled windows of 120 rows over series in Parquet, beside a DataLoader over a Dataset that holds it all in memory.

Both give batches of 256 windows with a float32 tensor for each of 4 columns. The files are as pyarrow writes them by
default. The loaders take turns, with the index cached, and a ratio is the median of the rounds' ratios. The
DataLoader's rate is from its second batch on, and leaves out loading the table. Ours is of a whole epoch. Rows read and
memory are from one more epoch, in a new process and with no workers: the memory is how far that process grows.
"""

import argparse
import multiprocessing
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import mean, median

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from data import print_header, print_row

from lightning_shards import Parquet, ShardedDataModule, Windows

LENGTH, BATCH, FILES = 120, 256, 4
FEATURES = ["sales", "price", "stock", "visits"]


class InMemory(torch.utils.data.Dataset):
    def __init__(self, folder, stacked):
        table = pq.read_table(folder)
        self.columns = {name: torch.tensor(table[name].to_numpy()) for name in FEATURES}
        self.matrix = torch.stack(list(self.columns.values()), 1) if stacked else None
        series = table["series"].to_numpy()
        self.starts = np.flatnonzero(series[: 1 - LENGTH] == series[LENGTH - 1 :])

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, number):
        rows = slice(start := int(self.starts[number]), start + LENGTH)
        return (
            {name: column[rows] for name, column in self.columns.items()} if self.matrix is None else self.matrix[rows]
        )


class Features(ShardedDataModule):
    def transform_batch(self, columns, split):
        return {name: columns[name] for name in FEATURES}


class Stacked(ShardedDataModule):
    def transform_batch(self, columns, split):
        return np.stack([columns[name] for name in FEATURES], -1)


def write(folder, series, rows):
    folder.mkdir()
    draw = np.random.default_rng(0)
    for number, some in enumerate(np.array_split(np.arange(series, dtype=np.int32), FILES)):
        values = {name: draw.random(len(some) * rows, np.float32) for name in FEATURES}
        pq.write_table(pa.table({"series": some.repeat(rows), **values}), folder / f"part-{number}.parquet")
    module_of(folder).prepare_data()
    return folder


def module_of(folder, kind=Features, **options):
    return kind(Windows(folder, LENGTH, by="series"), batch_size=BATCH, cache_dir=folder.parent / "cache", **options)


def our_rate(folder, epoch, kind=Features):
    began = time.perf_counter()
    batches = sum(1 for _ in module_of(folder, kind).loader("train", epoch=epoch))
    return batches * BATCH / (time.perf_counter() - began)


def their_rate(dataset, workers, batches=200):
    loader = iter(torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers))
    next(loader)
    began = time.perf_counter()
    return sum(1 for _ in islice(loader, batches)) * BATCH / (time.perf_counter() - began)


def costs(folder):
    """The rows that an epoch reads, the bytes by which the process grows, and the series in a batch."""
    counts, read_blocks = [], Parquet.read_blocks

    def counting(self, file, blocks):
        for block in read_blocks(self, file, blocks):
            counts.append(len(block))
            yield block

    Parquet.read_blocks = counting
    process, distinct = psutil.Process(), []
    before = most = process.memory_info().rss
    for batch in islice(module_of(folder, ShardedDataModule, num_workers=0).loader("train"), 0, None, 20):
        most = max(most, process.memory_info().rss)
        distinct.append(len(batch["series"][:, 0].unique()))
    return sum(counts), most - before, mean(distinct)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--series", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--rows", type=int, default=300, help="in each series; default: %(default)s")
    parser.add_argument("--more-series", action="store_true", help="ten times the series, and not longer ones")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    series, rows = options.series, options.rows
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        shapes = [(series, rows), (10 * series, rows) if options.more_series else (series, 10 * rows)]
        folders = [write(Path(root, f"table-{number}"), *shape) for number, shape in enumerate(shapes)]
        print_header("A batch is", "Ours, windows/s", "DataLoader at its best", "Ratio")
        for name, kind in ("A tensor for each column", Features), ("One tensor", Stacked):
            dataset = InMemory(folders[0], kind is Stacked)
            workers = max(0, 2, key=lambda workers: their_rate(dataset, workers, 50))
            rounds = [(our_rate(folders[0], n, kind), their_rate(dataset, workers)) for n in range(options.rounds)]
            ratio = median(ours / theirs for ours, theirs in rounds)
            print_row(name, *(f"{median(rates):,.0f}" for rates in zip(*rounds, strict=True)), f"{ratio:.2f}")
        print()
        rounds = [[our_rate(folder, epoch) for folder in folders] for epoch in range(options.rounds)]
        print_header("Series x rows", "Time for each window", "Reads of each row", "Memory", "Series in a batch")
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for number, (count, length) in enumerate(shapes):
                read, memory, distinct = pool.apply(costs, [folders[number]])
                print_row(
                    f"{count:,} x {length:,}",
                    f"{median(rates[0] / rates[number] for rates in rounds):.2f}",
                    f"{read / (count * length):.2f}",
                    f"{memory / 1e6:,.0f} MB",
                    f"{distinct / (count * (1 - (1 - 1 / count) ** BATCH)):.0%} of a full shuffle's",
                )


if __name__ == "__main__":
    main()
