"""What `stats` and `steps_per_epoch="auto"` read of indexed JSONL, and how near "auto" comes to the real steps.

Bytes are all that the process asks of the system (`rchar`). With --jsonl, a file of your own is run through a filter
and each kind of batching, with all ranks played in one process. A record's tokens are the words of its JSON.
"""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path

import psutil
from data import print_header, print_row, write

from lightning_shards import Packing, ShardedDataModule, TokenBudget
from lightning_shards.testing._job import play


class Words(ShardedDataModule):
    def keep(self, record, split):
        return len(json.dumps(record)) % 4

    def transform(self, record, split):
        return [1] * len(json.dumps(record).split())


def costs(path):
    data = Words(path, batching=Packing(1024, "split"), steps_per_epoch="auto", cache_dir=path.parent / "cache")
    data.prepare_data()
    steps = data.stats(records=None).steps
    print_header("Call", "Bytes read", "Seconds", "Steps", "From all records")
    for name, call in {"stats": lambda: data.stats().steps, '"auto"': lambda: len(data.loader("train"))}.items():
        before, began = psutil.Process().io_counters().read_chars, time.perf_counter()
        estimate = call()
        seconds, read = time.perf_counter() - began, psutil.Process().io_counters().read_chars - before
        print_row(name, f"{read / path.stat().st_size:.2%}", f"{seconds:.2f}", f"{estimate:,}", f"{steps:,}")


def accuracy(path):
    warnings.filterwarnings("ignore", "Truncated")
    print_header("Batching", "Ranks", "Estimate", "Real steps", "Error")
    for batching in None, Packing(256, "truncate"), Packing(256, "split"), TokenBudget(512, "truncate"):
        for ranks in 2, 3:
            data = Words(path, batch_size=32 if isinstance(batching, TokenBudget) else 2, batching=batching)
            data.collate = lambda samples, split: None
            real = len(play(data, (ranks, 0)).ranks[0])
            data.steps_per_epoch = "auto"
            estimate = len(data.loader("train", world_size=ranks))
            print_row(batching, ranks, estimate, real, f"{estimate / real - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=2000, help="default: %(default)s")
    parser.add_argument("--jsonl", type=Path)
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    if options.jsonl:
        return accuracy(options.jsonl)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        costs(write("jsonl", Path(folder), options.megabytes))


if __name__ == "__main__":
    main()
