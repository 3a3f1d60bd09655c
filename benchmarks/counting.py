"""What counting targets adds to a step of 10 ms on 3 real ranks.

A step sleeps, and then reduces a tensor over the ranks, as DDP does. Epochs with and without counting take turns.
The figures are the medians of their differences, on the rank where those are largest.
"""

import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
from data import print_header, print_row
from ranks import on_ranks

from lightning_shards import Packing, ShardedDataModule
from lightning_shards.stream import chain

RANKS, STEP, STEPS, WARM, ROUNDS = 3, 0.01, 160, 32, 15
CASES = {"Planned, with labels": {}, "Packs": {"batching": Packing(1024, style="hf")}}


class Labelled(ShardedDataModule):
    def transform(self, record, split):
        return {"input_ids": record, "labels": record}


def seconds_a_step(data, rank, accumulate):
    """Of the whole step, and of the wait for its batch. They are means, after the first steps."""
    marks, fetching = [], []
    batches = iter(data.loader("train", rank=rank, world_size=RANKS, accumulate=accumulate))
    for number in range(1, STEPS + 1):
        marks.append(time.perf_counter())
        next(batches)
        fetching.append(time.perf_counter() - marks[-1])
        time.sleep(STEP)
        if number % accumulate == 0:
            dist.all_reduce(torch.zeros(1))
    return (time.perf_counter() - marks[WARM]) / (STEPS - WARM), np.mean(fetching[WARM:])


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
            rows.append((name, accumulate, *np.median(np.subtract(rounds[::2], rounds[1::2]), 0)))
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", np.random.default_rng(0).integers(50_000, size=(RANKS * STEPS * 20, 512)))
        print_header("Batches", "Accumulation", "Added to the step", "Added to the wait for a batch")
        for rows in zip(*on_ranks(RANKS, lambda rank: measure(folder, rank)), strict=True):
            added = np.max([row[2:] for row in rows], 0) / STEP
            print_row(rows[0][0], str(rows[0][1]), *(f"{share:.1%}" for share in added))
