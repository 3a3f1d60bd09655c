"""CPU time of 8 ranks that share one file, against 1 rank, and how well each mixes sorted data.

Ranks run one after another, each in a newly forked process, so imports and indexing are not counted. A time is the
least of a few rounds. Mixing is the mean number of distinct labels in a rank's batch of 64, where a uniform shuffle
is 100%.
"""

import gc
import tempfile
import time
from functools import partial

import numpy as np
import pyarrow.compute
import pyarrow.parquet  # noqa: F401 - or each rank would import these on the clock
from data import LABELS, count_of, in_new_process, label_of, parser_of, print_header, print_row, write

from lightning_shards import ShardedDataModule
from lightning_shards.catalog.detect import as_source

FORMATS = ["jsonl", "jsonl-gzip", "jsonl-bz2", "csv", "tar", "parquet", "parquet-one-group", "jsonl-zstd-one-frame"]
RANKS, BATCH = 8, 64


def module_of(path):
    source = type(as_source(path))(path, unpack=False)
    return ShardedDataModule(source, batch_size=BATCH, cache_dir=path.parent / "cache")


def index(path):
    began = time.perf_counter()
    module_of(path).prepare_data()
    return time.perf_counter() - began


def read(path, rank, world_size):
    """The CPU time of an epoch, and the ids that its records hold, batch by batch."""
    field = "__key__" if path.suffix == ".tar" else "id"
    began = time.process_time()
    batches = [batch[field] for batch in module_of(path).loader("train", rank=rank, world_size=world_size)]
    return time.process_time() - began, [np.asarray(ids).astype(np.int64) for ids in batches]


def epoch(path, count, world_size):
    ranks = [in_new_process(read, path, rank, world_size) for rank in range(world_size)]
    batches = [ids for _, batches in ranks for ids in batches]
    if not np.array_equal(np.sort(np.concatenate(batches)), np.arange(count)):
        raise SystemExit(f"{path.name} on {world_size} ranks: not every record came exactly once.")
    return sum(seconds for seconds, _ in ranks), batches


def mixing(batches, count):
    distinct = [len(np.unique(label_of(ids, count))) for ids in batches]
    uniform = [LABELS * (1 - (1 - 1 / LABELS) ** len(ids)) for ids in batches]
    return f"{sum(distinct) / sum(uniform):.0%}"


def measure(name, folder, megabytes, rounds):
    path, count = in_new_process(write, name, folder, megabytes), count_of(name, megabytes)
    indexing = in_new_process(index, path)
    pairs = [(epoch(path, count, 1), epoch(path, count, RANKS)) for _ in range(rounds)]
    (one, alone), (many, shared) = map(partial(min, key=lambda result: result[0]), zip(*pairs, strict=True))
    times = f"{indexing:.2f}", f"{one:.2f}", f"{many:.2f}", f"{many / one:.2f}"
    print_row(name, f"{count:,}", *times, mixing(alone, count), mixing(shared, count))


def main():
    parser = parser_of(__doc__, 250, FORMATS)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    # A collection in a forked rank would copy every page that the imports filled.
    gc.freeze()
    times = "Indexing, s", "1 rank, CPU s", f"{RANKS} ranks, CPU s", "Ratio"
    print_header("Format", "Records, each read once", *times, "Mixing, 1 rank", f"Mixing, {RANKS} ranks")
    for name in options.formats:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            measure(name, folder, options.megabytes, options.rounds)


if __name__ == "__main__":
    main()
