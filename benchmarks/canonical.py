"""The rate of one rank with `canonical_ranks=8`, against its rate without, and the memory of the training process.

By default the file is larger than the 8 windows together, so that each is read into memory that has been used before.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from data import MB, in_new_process, memory, parser_of, print_header, print_row, write

from lightning_shards import Packing, ShardedDataModule


class Lengths(ShardedDataModule):
    def transform(self, record, split):
        return [1] * (1 + record["id"] % 37)


JOBS = {
    "No hooks": (ShardedDataModule, None),
    "`transform` and `Packing`": (Lengths, Packing(1024)),
}


def epoch(path, job, workers, canonical_ranks):
    kind, batching = JOBS[job]
    options = {"batch_size": 8 if batching else 64, "num_workers": workers, "cache_dir": Path(path).parent / "cache"}
    loader = kind(path, batching=batching, canonical_ranks=canonical_ranks, **options).loader("train")
    held, began = memory("VmRSS"), time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began, memory("VmHWM") - held


def main():
    options = parser_of(__doc__, 1200, ["jsonl"], ["jsonl"]).parse_args()
    print_header("Job", "Workers", "Rate against none", "Memory added, MB", "Without, MB")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = in_new_process(write, "jsonl", folder, options.megabytes)
        for job in JOBS:
            for workers in 0, 2:
                rounds = [[in_new_process(epoch, path, job, workers, ranks) for ranks in (8, None)] for _ in range(3)]
                ratio = median(without[0] / canonical[0] for canonical, without in rounds)
                print_row(job, workers, f"{ratio:.2f}", *(f"{added / MB:.0f}" for _, added in rounds[-1]))


if __name__ == "__main__":
    main()
