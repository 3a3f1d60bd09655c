"""Time and memory to the first batch of a `Mix` of 200 parts: fresh, resumed, and resumed with other weights.

Each start is a new process, timed from making the DataModule to rank 0's first batch, with the indexes built. Parts are
JSONL files of short records, with sizes and weights that differ up to 50-fold.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from statistics import median

from data import MB, in_new_process, memory, print_header, print_row

from lightning_shards import Mix, ShardedDataModule

PARTS, RANKS = 200, 8


def write(folder, records):
    sizes = [1 + number % 50 for number in range(PARTS)]
    for number, size in enumerate(sizes):
        (folder / f"{number:03}.jsonl").write_bytes(b'{"text": "a short record"}\n' * (records * size // sum(sizes)))


def loader_of(folder, ranks, other_weights=False):
    parts = {path.stem: path for path in sorted(folder.glob("*.jsonl"))}
    weights = {name: 1 + (int(name) * 7 + other_weights) % 50 for name in parts}
    options = {"on_change": "continue"} if other_weights else {}
    data = ShardedDataModule(Mix(parts, weights), batch_size=32, cache_dir=folder / "cache", **options)
    return data.loader("train", world_size=ranks)


def state_near_the_end(folder):
    """Set by hand, since only the position matters."""
    loader = loader_of(folder, RANKS)
    return loader.state_dict() | dict.fromkeys(("step", "done"), len(loader) * 9 // 10)


def first_batch(folder, state, ranks, other_weights):
    held, began = memory("VmRSS"), time.perf_counter()
    loader = loader_of(folder, ranks, other_weights)
    if state is not None:
        loader.load_state_dict(state)
    assert len(next(iter(loader))["text"]) == 32
    return time.perf_counter() - began, memory("VmHWM") - held


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=20_000_000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    gc.freeze()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        in_new_process(write, folder := Path(temporary), options.records)
        state = in_new_process(state_near_the_end, folder)
        print_header("Start", "Seconds", "Memory added, MB")
        for name, start in {
            f"Fresh, on {RANKS} ranks": (None, RANKS, False),
            "Resumed at 90%": (state, RANKS, False),
            "Resumed on 6 ranks": (state, 6, False),
            "Resumed with other weights": (state, RANKS, True),
        }.items():
            rounds = [in_new_process(first_batch, folder, *start) for _ in range(options.rounds)]
            seconds, added = map(median, zip(*rounds, strict=True))
            print_row(name, f"{seconds:.2f}", f"{added / MB:.0f}")


if __name__ == "__main__":
    main()
