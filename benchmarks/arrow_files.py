"""Rows a second from Arrow files, shuffled, against the same table as Parquet. The target is a ratio of 1 or more.

Parquet has row groups of 4 MB. The Arrow files are laid out as the tools that write them do by default.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_shards import ShardedDataModule

MB = 1 << 20
BATCH = 256


class Stacked(ShardedDataModule):
    def transform_batch(self, columns, split):
        return {"x": np.stack([columns[f"x{number}"] for number in range(40)], 1)}


def texts(size, draw):
    words = np.array(["".join(draw.choice(list("etaoinshrdlu"), draw.integers(2, 9))) for _ in range(5000)])
    count = max(size // 600, BATCH)
    rows = [" ".join(words[draw.zipf(1.3, 100) % len(words)].tolist()) for _ in range(count)]
    return pa.table({"text": rows, "label": draw.integers(100, size=count)})


def numbers(size, draw):
    count = max(size // 160, BATCH)
    return pa.table({f"x{number}": draw.random(count, np.float32) for number in range(40)})


def parquet(table, path):
    pq.write_table(table, path, row_group_size=max(4 * MB * table.num_rows // table.nbytes, 1))


def arrow(new, rows, codec=None):
    def write(table, path):
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
            writer.write_table(table, max_chunksize=rows)

    return write


TABLES = {"text": (texts, ShardedDataModule), "40 floats": (numbers, Stacked)}
FILES = {
    "Parquet": ("data.parquet", parquet),
    "Arrow, as save_to_disk writes": ("stream.arrow", arrow(pa.ipc.new_stream, 1000)),
    "Arrow, one batch": ("whole.arrow", arrow(pa.ipc.new_file, None)),
    "Feather, as pandas writes": ("data.feather", arrow(pa.ipc.new_file, 64 << 10, "lz4")),
}


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(table, kind, folder, rounds, workers):
    """For each file, the seconds that indexing takes, and those of its best epoch. The files take turns."""
    indexing, loaders = {}, {}
    for name, (file, write) in FILES.items():
        write(table, folder / file)
        data = kind(folder / file, batch_size=BATCH, num_workers=workers, cache_dir=folder / "cache")
        indexing[name] = seconds_of(data.prepare_data)
        loaders[name] = data.loader("train")
    epochs = {name: [] for name in FILES}
    for _ in range(rounds):
        for name, loader in loaders.items():
            epochs[name].append(seconds_of(lambda loader=loader: sum(1 for _ in loader)))
    return {name: (indexing[name], min(epochs[name])) for name in FILES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256, help="of each table, in memory")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    print(f"{'':12}{'':32}{'rows/s':>12}{'/ Parquet':>12}{'indexing, s':>14}")
    for label, (make, kind) in TABLES.items():
        table = make(args.megabytes * MB, np.random.default_rng(0))
        with tempfile.TemporaryDirectory() as folder:
            results = measure(table, kind, Path(folder), args.rounds, args.workers)
        for name, (indexing, epoch) in results.items():
            ratio = results["Parquet"][1] / epoch
            print(f"{label:12}{name:32}{table.num_rows / epoch:12,.0f}{ratio:12.2f}{indexing:14.2f}")


if __name__ == "__main__":
    main()
