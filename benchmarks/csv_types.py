"""A numeric CSV file with `types=`, through `transform_batch`, against `pyarrow.csv` on one thread.

The file has 40 float32 columns and a label. Our side is a shuffled epoch without workers, to one tensor for each batch
of 1,024 rows, with the index built. pyarrow's side only reads the file to a table of the same types. Each figure is
the best of some rounds, which take turns, with the file in the page cache.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from data import MB, print_header, print_row

from lightning_shards import Csv, ShardedDataModule

FEATURES = [f"f{number}" for number in range(40)]
TYPES = dict.fromkeys(FEATURES, "float32") | {"label": "int64"}
ROW_BYTES, BATCH, CHUNK = 450, 1024, 20_000


class Table(ShardedDataModule):
    def transform_batch(self, columns, split):
        return {"x": np.column_stack([columns[name] for name in FEATURES]), "y": columns["label"]}


class Text(ShardedDataModule):
    def transform_batch(self, columns, split):
        x = np.array([columns[name] for name in FEATURES], np.float32).T.copy()
        return {"x": x, "y": np.array(columns["label"], np.int64)}


def write(path, rows):
    """A row's label is its number, and so is its first feature."""
    with pyarrow.csv.CSVWriter(path, pa.schema(TYPES)) as writer:
        for start in range(0, rows, CHUNK):
            labels = np.arange(start, min(start + CHUNK, rows))
            values = np.random.default_rng(start).standard_normal((len(FEATURES), len(labels)), np.float32)
            values[0] = labels
            writer.write_table(pa.table([*values, labels], list(TYPES)))


def labels_by_pyarrow(path):
    read, convert = pyarrow.csv.ReadOptions(use_threads=False), pyarrow.csv.ConvertOptions(column_types=TYPES)
    return pyarrow.csv.read_csv(path, read, convert_options=convert)["label"]


def labels_of_an_epoch(loader):
    labels = []
    for batch in loader:
        x, y = batch["x"].numpy(), batch["y"].numpy()
        if x.dtype != np.float32 or x.shape != (len(y), len(FEATURES)) or x[0, 0] != np.float32(y[0]):
            raise ValueError("a batch had the wrong content")
        labels.append(y.copy())
    return np.concatenate(labels)


def seconds_of(read, rows):
    began = time.perf_counter()
    labels = read()
    seconds = time.perf_counter() - began
    if not np.array_equal(np.sort(labels), np.arange(rows)):
        raise ValueError("an epoch did not have each row once")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=400, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--folder", help="where the file goes for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    pa.set_cpu_count(1)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path, rows = Path(folder, "table.csv"), int(options.megabytes * MB) // ROW_BYTES
        write(path, rows)
        shared = {"batch_size": BATCH, "num_workers": 0, "cache_dir": Path(folder, "cache")}
        readers = {
            "`pyarrow.csv`, one thread": partial(labels_by_pyarrow, path),
            "`Csv(types=...)`": partial(labels_of_an_epoch, Table(Csv(path, types=TYPES), **shared).loader("train")),
            "`Csv`, parsed in the hook": partial(labels_of_an_epoch, Text(Csv(path), **shared).loader("train")),
        }
        best = np.min([[seconds_of(read, rows) for read in readers.values()] for _ in range(options.rounds)], axis=0)
        print_header("Reader", "MB/s", "Rows/s", "Against pyarrow")
        for name, seconds in zip(readers, best, strict=True):
            rate = path.stat().st_size / MB / seconds
            print_row(name, f"{rate:.0f}", f"{rows / seconds:,.0f}", f"{best[0] / seconds:.2f}x")


if __name__ == "__main__":
    main()
