"""Bytes read before the first batch of a resume, with a selective `keep` and `batching`.

The file fits in one window, so that window is all that was open. Bytes are all that the process asks of the system.
"""

import tempfile
import time
from collections import deque
from itertools import islice

import psutil
from data import MB, in_new_process, parser_of, print_header, print_row, write

from lightning_shards import Packing, ShardedDataModule, TokenBudget


class Selective(ShardedDataModule):
    one_in = 1

    def keep(self, record, split):
        return record["id"] % self.one_in == 0

    def transform(self, record, split):
        return [1] * (1 + record["id"] % 37)


def loader_of(path, one_in, batching):
    data = Selective(path, batch_size=4, batching=batching, cache_dir=path.parent / "cache")
    data.one_in = one_in
    return data.loader("train")


def state_of(*job):
    deque(islice(loader := loader_of(*job), 2), maxlen=0)
    return loader.state_dict()


def resume(state, *job):
    read, began = psutil.Process().io_counters().read_chars, time.perf_counter()
    loader = loader_of(*job)
    loader.load_state_dict(state)
    next(iter(loader))
    return psutil.Process().io_counters().read_chars - read, time.perf_counter() - began


def main():
    options = parser_of(__doc__, 30, ["jsonl"], ["jsonl"]).parse_args()
    print_header("Batching", "Kept", "Read, MB", "Times the window", "Seconds")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = in_new_process(write, "jsonl", folder, options.megabytes)
        for batching in TokenBudget(256), Packing(256):
            for one_in in 20, 100:
                job = path, one_in, batching
                read, seconds = in_new_process(resume, in_new_process(state_of, *job), *job)
                figures = f"{read / MB:.0f}", f"{read / path.stat().st_size:.1f}", f"{seconds:.2f}"
                print_row(type(batching).__name__, f"1 in {one_in}", *figures)


if __name__ == "__main__":
    main()
