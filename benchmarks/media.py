"""Images, video and a slow collate, each beside what people would otherwise use. Figures are medians within one run.

The images are those of `make bench`, which has the other peers. Here they are also read over HTTP.
"""

import argparse
import itertools
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from data import MB, in_new_process, memory, print_header, print_row
from jobs import images as jpegs
from jobs.loaders import DEFAULT, PROCESSES
from quick_server import quickly_served
from torch.utils.data import DataLoader

from lightning_shards import Files, FromDataset, JsonLines, ShardedDataModule, TokenBudget

EXAMPLES = Path(__file__).parents[1] / "examples"
BATCH, WORKERS = 32, 2


def images(folder, options):
    in_new_process(jpegs.make, folder / "images", options.images)
    with quickly_served(folder / "images", 0.03) as url:
        loaders = {
            "DataLoader": (jpegs.dataloader, folder / "images", PROCESSES),
            "Ours": (jpegs.ours, folder / "images", DEFAULT),
            "Ours, over HTTP": (jpegs.ours, url, DEFAULT),
        }
        rounds = [
            {name: in_new_process(rate_of, *its, folder / "cache", options.images) for name, its in loaders.items()}
            for _ in range(options.rounds)
        ]
    print_header("Loader", "Images a second", "Against the DataLoader", "Against the same from a disk")
    for name in loaders:
        ratios = (
            median(its[name] / its[other] for its in rounds)
            for other in ("DataLoader", name.removesuffix(", over HTTP"))
        )
        print_row(name, f"{median(its[name] for its in rounds):,.0f}", *(f"{ratio:.2f}" for ratio in ratios))


def rate_of(epochs_of, paths, workers, cache, count):
    """Over two epochs, after one that starts the workers."""
    seconds = []
    torch.set_num_threads(1)
    for loader in itertools.islice(epochs_of(paths, cache, workers), 3):
        began = time.perf_counter()
        assert sum(len(batch[1]) for batch in loader) == count
        seconds.append(time.perf_counter() - began)
    return 2 * count / sum(seconds[1:])


def write_empty_files(folder):
    for number in range(1000):
        (below := folder / f"n{number:08}").mkdir(parents=True)
        for other in range(1000):
            (below / f"n{number:08}_{other}.JPEG").touch()


def first_batch(folder):
    held, began = memory("VmRSS"), time.perf_counter()
    loader = ShardedDataModule(Files(folder / "many", label="folder"), cache_dir=folder / "cache").loader("train")
    assert len(next(iter(loader))["label"]) == BATCH and len(loader) == 10**6 // BATCH
    return f"{time.perf_counter() - began:.2f}", f"{(memory('VmHWM') - held) / MB:.0f}"


def million(folder, options):
    write_empty_files(folder / "many")
    time.sleep(0.1)
    print_header("A million files", "Seconds to the first batch", "Memory added, MB")
    print_row("Listed", *in_new_process(first_batch, folder))
    print_row("With the listing cached", *sorted(in_new_process(first_batch, folder) for _ in range(3))[1])


def waits_of(loader, step, epochs):
    """For each epoch, the wait for each batch."""
    waits = []
    for epoch in range(epochs):
        getattr(loader, "set_epoch", int)(epoch)
        waits.append([])
        began = time.perf_counter()
        for _ in loader:
            waits[-1].append(time.perf_counter() - began)
            time.sleep(step)
            began = time.perf_counter()
    return waits


def video(folder, options):
    def write():
        runpy.run_path(str(EXAMPLES / "make_media.py"))["write_videos"](
            folder / "videos", np.random.default_rng(0), 24, 256
        )

    video.write = write
    in_new_process(write_videos)
    source, step = JsonLines(folder / "videos" / "annotations.json", field="clips"), 0.15
    kind = runpy.run_path(str(EXAMPLES / "video.py"))["Clips"]
    data = kind(
        folder / "videos",
        train=source,
        batch_size=8,
        num_workers=WORKERS,
        worker_type="thread",
        cache_dir=folder / "cache",
    )
    clips = [record for batch in Raw(val=source, cache_dir=folder / "cache").loader("val") for record in batch]

    class Clips(list):
        def __getitem__(self, number):
            return data.transform(clips[number], "train")

    print_header("Video", f"Wait at an epoch's start, ms, with a step of {step * 1000:.0f}", "At other steps")
    for name, loader in {
        # These fork, so they go before this process uses PyAV.
        "DataLoader": DataLoader(Clips(clips), 8, shuffle=True, num_workers=WORKERS),
        "DataLoader with persistent workers": DataLoader(
            Clips(clips), 8, shuffle=True, num_workers=WORKERS, persistent_workers=True
        ),
        "The example": data.loader("train"),
    }.items():
        waits = waits_of(loader, step, 1 + options.rounds)[1:]
        print_row(
            name,
            *(
                f"{1000 * median(some):.1f}"
                for some in ([its[0] for its in waits], [one for its in waits for one in its[1:]])
            ),
        )


def write_videos():
    video.write()


class Raw(ShardedDataModule):
    def collate(self, samples, split):
        return samples


class SlowCollate(ShardedDataModule):
    def transform(self, record, split):
        return [1] * (1 + record % 100)

    def collate(self, samples, split):
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            pass
        return super().collate(samples, split)


def collate(folder, options):
    print_header("A collate of 20 ms beside a step of 30 ms", "Share of the time spent waiting")
    for in_workers in False, True:
        more = {"batching": TokenBudget(2048), "num_workers": WORKERS, "collate_in_workers": in_workers}
        loader = SlowCollate(FromDataset(range(6000)), batch_size=256, **more).loader("train")
        shares = [sum(waits) / (sum(waits) + 0.03 * len(waits)) for waits in waits_of(loader, 0.03, options.rounds)]
        print_row(f"`collate_in_workers={in_workers}`", f"{median(shares):.1%}")


def main():
    parts = {part.__name__: part for part in (images, million, collate, video)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--images", type=int, default=2048, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            parts[name](Path(folder), options)
            print()


if __name__ == "__main__":
    main()
