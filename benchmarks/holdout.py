"""What a holdout costs: the bytes that a validation pass reads, and the rate of training beside it.

Bytes are all that the process asks of the system (`rchar`), from making the loader to the end of the pass, with the
index cached. For the rates, the loaders take turns, an epoch each, and a ratio is the median of the rounds' ratios.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from data import LABELS, print_header, print_row, write

from lightning_shards import ShardedDataModule


def module_of(path, val):
    return ShardedDataModule(path, val, batch_size=64, cache_dir=path.parent / "cache")


def validate(path, share):
    before = psutil.Process().io_counters().read_chars
    labels = [label for batch in module_of(path, share).loader("val") for label in batch["label"].tolist()]
    read = psutil.Process().io_counters().read_chars - before
    return f"{len(labels):,}", f"{len(set(labels))} of {LABELS}", f"{read / path.stat().st_size:.2%}"


def training_rate(path, share, epoch):
    began = time.perf_counter()
    records = sum(len(batch["id"]) for batch in module_of(path, share).loader("train", epoch=epoch))
    return records / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=2000, help="default: %(default)s")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.01, 0.1], help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = write("jsonl", Path(folder), options.megabytes)
        module_of(path, None).prepare_data()
        rounds = [
            {share: training_rate(path, share, epoch) for share in [None, *options.shares]}
            for epoch in range(options.rounds)
        ]
        print_header("Share", "Held out", "Labels", "Bytes read", "Training, records/s", "Against no holdout")
        for share in options.shares:
            rate, ratio = median(one[share] for one in rounds), median(one[share] / one[None] for one in rounds)
            print_row(f"{share:.0%}", *validate(path, share), f"{rate:,.0f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
