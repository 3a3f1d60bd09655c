"""What counting targets adds to a step of 10 ms on 3 real ranks.

A step sleeps, and then reduces a tensor over the ranks, as DDP does. Epochs with and without counting take turns.
"""

import tempfile
import time
from itertools import islice
from statistics import median

import numpy as np
import torch
import torch.distributed as dist
from data import print_header, print_row
from ranks import on_ranks

from lightning_shards import Packing, ShardedDataModule
from lightning_shards.stream import chain

RANKS, STEP, STEPS, ROUNDS = 3, 0.01, 160, 15
CASES = {"Planned, with labels": {}, "Packs": {"batching": Packing(1024, style="hf")}}


class Labelled(ShardedDataModule):
    def transform(self, record, split):
        return {"input_ids": record, "labels": record}


def seconds_a_step(data, rank, accumulate):
    """The mean, after the first steps."""
    times = []
    for number, _ in enumerate(islice(data.loader("train", rank=rank, world_size=RANKS, accumulate=accumulate), STEPS)):
        time.sleep(STEP)
        if (number + 1) % accumulate == 0:
            dist.all_reduce(torch.zeros(1))
            times.append(time.perf_counter())
    times = times[32 // accumulate :]
    return (times[-1] - times[0]) / (len(times) - 1) / accumulate


def measure(folder, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=RANKS)
    every, rows = chain.LINKS, []
    for name, options in CASES.items():
        data = Labelled(f"{folder}/tokens.npy", batch_size=8, num_workers=0, cache_dir=folder, **options)
        for accumulate in 1, 8:
            rounds = []
            for _ in range(ROUNDS):
                for chain.LINKS in every, [link for link in every if link is not chain.CountTargets]:
                    rounds.append(seconds_a_step(data, rank, accumulate))
            rows.append((name, accumulate, median(np.subtract(rounds[::2], rounds[1::2]))))
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", np.random.default_rng(0).integers(50_000, size=(RANKS * STEPS * 20, 512)))
        print_header("Batches", "Accumulation", "Added, µs a batch", "Of the step")
        for name, accumulate, added in on_ranks(RANKS, lambda rank: measure(folder, rank))[0]:
            print_row(name, str(accumulate), f"{added * 1e6:.0f}", f"{added / STEP:.1%}")
