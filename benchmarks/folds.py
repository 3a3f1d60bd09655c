"""What a fold or a `latest` holdout costs after its first run: the rate of training, against the plain source.

Each time is from making the DataModule to the end of a shuffled epoch, so it includes choosing the records. The
loaders take turns, and a ratio is the median of the rounds' ratios. The table is narrow, which is the hard case: its
records cost the least beside the choice.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from data import print_header, print_row

from lightning_shards import Holdout, ShardedDataModule

HOLDOUTS = [
    Holdout(0.2, fold=2),
    Holdout(0.2, fold=2, group="user"),
    Holdout(0.2, fold=2, stratify="label"),
    Holdout(0.1, latest="time"),
    Holdout(0.1, latest="time", group="user"),
]


def write_table(path, rows):
    draw = np.random.default_rng(0)
    keys = {"user": rows // 100, "label": 10, "time": 10**9}
    columns = {name: draw.integers(count, size=rows) for name, count in keys.items()}
    columns |= {f"x{number}": draw.random(rows, np.float32) for number in range(10)}
    pq.write_table(pa.table(columns), path, row_group_size=50_000)
    return path


def training_rate(path, val, epoch):
    gc.collect()  # Or a full collection, which takes as long as an epoch, falls into one turn or another.
    began = time.perf_counter()
    loader = ShardedDataModule(path, val, cache_dir=path.parent / "cache").loader("train", epoch=epoch)
    return sum(len(batch["user"]) for batch in loader) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = write_table(Path(folder, "table.parquet"), options.rows)
        first, *rounds = [
            {val: training_rate(path, val, epoch) for val in [None, *HOLDOUTS]} for epoch in range(options.rounds + 1)
        ]
        print_header("val", "First run, records/s", "Later runs, records/s", "Against no holdout")
        for val in first:
            rate, ratio = median(one[val] for one in rounds), median(one[val] / one[None] for one in rounds)
            print_row(f"`{val}`", f"{first[val]:,.0f}", f"{rate:,.0f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
