"""Time to open a folder of many small files, without an index and with one, and the index's size on disk.

The clock runs from making the DataModule to the end of `prepare_data` and `setup`, in a new process, after its
imports. The files are in the page cache. "Other ranks" call only `setup`. The cache's size is that of its blocks, as
`du` counts it.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from data import in_new_process, print_header, print_row

from lightning_shards import ShardedDataModule


def write_files(folder, files, records, per_folder):
    for number in range(files):
        path = folder / str(number // per_folder) / f"part-{number}.jsonl"
        if number % per_folder == 0:
            path.parent.mkdir(parents=True)
        ids = range(number * records, (number + 1) * records)
        path.write_text("".join(json.dumps({"id": one, "text": "x" * (60 + one % 40)}) + "\n" for one in ids))


def seconds_to_open(folder, prepares=True):
    began = time.perf_counter()
    data = ShardedDataModule(train=folder / "data", cache_dir=folder / "cache")
    if prepares:
        data.prepare_data()
    data.setup("fit")
    return time.perf_counter() - began


def size_on_disk(folder):
    return sum(512 * path.lstat().st_blocks for path in [folder, *folder.rglob("*")])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--records", type=int, default=10, help="in each file, of 100 bytes; default: %(default)s")
    parser.add_argument("--per-folder", type=int, help="files in each subfolder; default: all in one")
    parser.add_argument("--rounds", type=int, default=3, help="of the warm starts; default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        write_files(folder / "data", options.files, options.records, options.per_folder or options.files)
        cold = in_new_process(seconds_to_open, folder, method="spawn")
        warm, other = (
            statistics.median(
                in_new_process(seconds_to_open, folder, prepares, method="spawn") for _ in range(options.rounds)
            )
            for prepares in (True, False)
        )
        megabytes = size_on_disk(folder / "cache") / 1e6
        print_header("Files", "Cold, s", "Warm, median s", "Warm on other ranks, median s", "Cache, MB")
        print_row(f"{options.files:,}", f"{cold:.1f}", f"{warm:.2f}", f"{other:.2f}", f"{megabytes:.1f}")


if __name__ == "__main__":
    main()
