"""What the checks of a folder add to the time to the first batch, for many small files and a warm cache.

The checks look for copies, missing shards, files that may be data, several splits, and files of val among those of
train. The same process times a start with them and one with them replaced by nothing, in turns. The clock runs from
making the DataModule to its first batch. Not replaced are what the walk does for each name, and for `Files` the look
at each file's times.
"""

import argparse
import gc
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from data import print_header, print_row

from lightning_shards import Files, FileSource, ShardedDataModule
from lightning_shards.catalog.detect import as_source
from lightning_shards.sources.split_data import SplitData

KINDS = {"JsonLines": (".jsonl", str), "Files": (".jpg", lambda path: Files(path, label="folder"))}


def write_files(folder, files, suffix):
    for number in range(100):
        (folder / f"c{number}").mkdir(parents=True)
    for number in range(files):
        (folder / f"c{number % 100}" / f"part-{number}{suffix}").write_text(f'{{"id": {number}}}\n')


def without_checks():
    stack = ExitStack()
    stack.enter_context(mock.patch.object(SplitData, "_to_open", lambda self, cache: as_source(self.data, cache)))
    stack.enter_context(mock.patch.object(FileSource, "_list_files", FileSource._found_files))
    return stack


def seconds_to_first_batch(folder, source):
    gc.collect()
    began = time.perf_counter()
    data = ShardedDataModule(
        source(folder / "train"), source(folder / "val"), cache_dir=folder / "cache", num_workers=0
    )
    loader = data.loader("train")
    next(iter(loader))
    seconds = time.perf_counter() - began
    loader.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--files", type=int, default=100_000, help="in train, and 1%% as many in val; default: %(default)s"
    )
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    print_header("Source", "Files", "Without checks, median s", "With, median s", "Median ratio")
    for name, (suffix, source) in KINDS.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
            folder, pairs = Path(temporary), []
            write_files(folder / "train", options.files, suffix)
            write_files(folder / "val", options.files // 100, suffix)
            time.sleep(2)  # The listing of a folder that has only just changed is not cached.
            seconds_to_first_batch(folder, source)
            for _ in range(options.rounds):
                with without_checks():
                    plain = seconds_to_first_batch(folder, source)
                pairs.append((plain, seconds_to_first_batch(folder, source)))
            plain, checked = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(with_them / without for without, with_them in pairs)
            print_row(name, f"{options.files:,}", f"{plain:.3f}", f"{checked:.3f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
