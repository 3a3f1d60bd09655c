"""Time and memory to plan a billion records in 100,000 files for 1,024 ranks x 8 workers."""

import time
import tracemalloc

import numpy as np

from lightning_shards.plan.position import PassPosition
from lightning_shards.plan.runs import Runs
from lightning_shards.plan.schedule import Topology
from lightning_shards.plan.source import Plan

BUFFER = 64 << 20
BLOCKS = 100_000 * 50  # files of 10,000 records of 650 bytes, in blocks of 128 KB


def first_window(counts, position):
    runs = Runs.of(counts, sizes, np.zeros(len(counts), bool), BUFFER)
    plan = Plan(runs.records, runs, BUFFER, stride=False, shuffle=True, drop_last=False, seed=0)
    return next(plan.phase(position).windows(517, position.step))


if __name__ == "__main__":
    counts = 190 + np.arange(BLOCKS) * 7919 % 21
    sizes = counts * 650
    fresh = PassPosition(0, Topology(1024, 8, 64))
    cases = {
        "fresh": fresh,
        "resumed": fresh.at(4000),
        "resumed from 768 ranks": PassPosition(0, Topology(768, 8, 64), 4000).new_phase(fresh.topology),
    }
    print(f"{counts.sum():,} records; the block sizes themselves take {2 * counts.nbytes / 1e6:.0f} MB")
    for name, position in cases.items():
        began = time.perf_counter()
        first_window(counts, position)
        seconds = time.perf_counter() - began
        tracemalloc.start()
        first_window(counts, position)
        print(f"{name}: {seconds:.2f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB at the peak")
        tracemalloc.stop()
