"""The labels in a batch of 256, from 400,000 rows of 41 columns that are sorted into 10 labels. The bar is 9."""

import tempfile
import time
from argparse import ArgumentParser
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from data import MB, print_header, print_row

from lightning_shards import Csv, Parquet, ShardedDataModule

ROWS, FEATURES, LABELS, BATCH, BAR = 400_000, 40, 10, 256, 9
BATCHES = 20


class Labels(ShardedDataModule):
    def transform_batch(self, columns, split):
        return np.asarray(columns["label"], np.int64)


def write(folder):
    features = np.random.default_rng(0).normal(size=(FEATURES, ROWS)).round(6)
    columns = {f"x{number}": values for number, values in enumerate(features)}
    table = pa.table({**columns, "label": np.arange(ROWS) * LABELS // ROWS})
    pyarrow.parquet.write_table(table, folder / "one_group.parquet", row_group_size=ROWS)
    with pa.CompressedOutputStream(str(folder / "one_frame.csv.zst"), "zstd") as stream:
        pyarrow.csv.write_csv(table, stream)
    return [(Parquet, folder / "one_group.parquet"), (Csv, folder / "one_frame.csv.zst")]


def measure(kind, path, unpack):
    """Gives the fewest labels that a batch had, among the first batches of rank 0."""
    data = Labels(kind(path, unpack=unpack), batch_size=BATCH, cache_dir=path.parent / "cache")
    began = time.process_time()
    data.prepare_data()
    cells, fewest = [f"{time.process_time() - began:.1f}", f"{data.plan().unpacked_bytes / MB:,.0f}"], []
    for ranks in 1, 8:
        fewest.append(min(len(batch.unique()) for batch in islice(data.loader("train", world_size=ranks), BATCHES)))
        cells += [fewest[-1], f"{data.plan(world_size=ranks).mixing:.0%}"]
    print_row(path.name, unpack, *cells)
    return min(fewest)


def main():
    ArgumentParser(description=__doc__).parse_args()
    for_each = [f"{what}, {ranks}" for ranks in ("1 rank", "8 ranks") for what in ("Labels", "Plan")]
    print_header("File", "unpack", "CPU s of the start", "Copy, MB", *for_each)
    with tempfile.TemporaryDirectory() as folder:
        for kind, path in write(Path(folder)):
            measure(kind, path, unpack=False)
            if (labels := measure(kind, path, unpack=None)) < BAR:
                raise SystemExit(f"A batch of {path.name} has only {labels} of {LABELS} labels.")


if __name__ == "__main__":
    main()
