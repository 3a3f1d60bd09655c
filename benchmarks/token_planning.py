"""Time, memory and bytes read to plan a trillion tokens in 10,000 files for 1,024 ranks x 8 workers.

The files are sparse, so they take no room. Each start is a new process, timed from after the imports to the ids of one
reader's first window. Bytes are all that it asks of the system, the index included.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from data import MB, in_new_process, memory, print_header, print_row

from lightning_shards import ShardedDataModule, Tokens
from lightning_shards.plan.position import PassPosition

FILES, TOKENS = 10_000, 100_000_000


def plan(folder, cache):
    read, held, began = psutil.Process().io_counters().read_chars, memory("VmRSS"), time.perf_counter()
    data = ShardedDataModule(Tokens(folder, 1024, dtype="uint16"), num_workers=8, cache_dir=cache)
    spec = data.loader("train", rank=517, world_size=1024).stream.spec
    assert len(next(spec.data.plan.phase(PassPosition(0, spec.topology)).windows(517, 0)))
    assert spec.data.records == FILES * (TOKENS // 1024)
    return time.perf_counter() - began, memory("VmHWM") - held, psutil.Process().io_counters().read_chars - read


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        (folder := Path(temporary, "data")).mkdir()
        for number in range(FILES):
            with open(folder / f"{number:05}.bin", "wb") as file:
                file.truncate(2 * TOKENS)
        caches = [Path(temporary, f"cache{number}") for number in range(options.rounds)]
        print_header("Start", "Seconds", "Memory added, MB", "Read, MB")
        for start in "With no index", "With one":
            seconds, added, read = map(median, zip(*(in_new_process(plan, folder, one) for one in caches), strict=True))
            print_row(start, f"{seconds:.2f}", f"{added / MB:.0f}", f"{read / MB:.0f}")


if __name__ == "__main__":
    main()
