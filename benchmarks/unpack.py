"""Mixing and speed of sorted data in one row group and in one zstd frame, as it is and with `unpack=True`.

Mixing is measured as in read_once.py, on every batch of an epoch. "Plan" is the figure that `plan` gives beforehand.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from data import MB, count_of, in_new_process, parser_of, print_header, print_row, write
from read_once import BATCH, mixing

from lightning_shards import JsonLines, Parquet, ShardedDataModule

SOURCES = {"parquet-one-group": Parquet, "jsonl-zstd-one-frame": JsonLines}


def measure(name, path, count, unpack):
    data = ShardedDataModule(SOURCES[name](path, unpack=unpack), batch_size=BATCH, cache_dir=path.parent / "cache")
    began = time.perf_counter()
    data.prepare_data()
    cells = [f"{time.perf_counter() - began:.1f}", f"{data.plan().unpacked_bytes / MB:,.0f}"]
    for ranks in 1, 8:
        began = time.process_time()
        loaders = (data.loader("train", rank=rank, world_size=ranks) for rank in range(ranks))
        batches = [batch["id"].numpy() for loader in loaders for batch in loader]
        seconds = time.process_time() - began
        if not np.array_equal(np.sort(np.concatenate(batches)), np.arange(count)):
            raise SystemExit(f"{path.name} on {ranks} ranks: not every record came exactly once.")
        cells += [mixing(batches, count), f"{data.plan(world_size=ranks).mixing:.0%}", f"{seconds:.1f}"]
    print_row(name, unpack, *cells)


def main():
    options = parser_of(__doc__, 650, list(SOURCES)).parse_args()
    for_each = [f"{what}, {ranks}" for ranks in ("1 rank", "8 ranks") for what in ("Mixing", "Plan", "CPU s")]
    print_header("Format", "unpack", "First start, s", "Copy, MB", *for_each)
    for name in options.formats:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = in_new_process(write, name, Path(folder), options.megabytes)
            for unpack in False, True:
                measure(name, path, count_of(name, options.megabytes), unpack)


if __name__ == "__main__":
    main()
