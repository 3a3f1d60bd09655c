"""How well TokenBudget, Packing and Mix do on a JSONL file of texts, with length in bytes, and what agreement costs."""

import argparse
import time

import numpy as np
import torch
from data import print_header, print_row
from ranks import on_ranks

from lightning_shards import FromDataset, Mix, Packing, ShardedDataModule, TokenBudget


class Bytes(ShardedDataModule):
    def transform(self, record, split):
        return list("\n".join(value for value in record.values() if isinstance(value, str)).encode())


class Names(ShardedDataModule):
    def transform(self, record, split):
        return split.name == "a"


class KeepsAll(ShardedDataModule):
    def keep(self, record, split):
        return True


def in_group(world_size, function):
    def rank(number):
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", rank=number, world_size=world_size)
        return function(lambda data: data.loader("train", rank=number, world_size=world_size))

    return on_ranks(world_size, rank)


def sizes(data, world_size, field):
    """sizes[rank, step] is (tokens, padded size), over three epochs."""

    def measure(loader_of):
        loader = loader_of(data)
        return [(int((batch[field] > 0).sum()), batch[field].numel()) for _ in range(3) for batch in loader]

    return np.array(in_group(world_size, measure))


def seconds_per_step(loader_of):
    times = {ShardedDataModule: [], KeepsAll: []}
    for _ in range(5):
        for kind, results in times.items():
            loader = loader_of(kind(FromDataset(range(64_000))))
            began = time.perf_counter()
            steps = sum(1 for _ in loader)
            results.append((time.perf_counter() - began) / steps)
    return [np.median(results) for results in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    path = parser.parse_args().path
    print_header("Ranks", "Batching", "Padding", "Costliest rank above the cheapest, mean over steps")
    for world_size in 2, 3:
        for budget in 4096, 8192, 16384, 32768:
            measured = sizes(Bytes(path, batching=TokenBudget(budget), batch_size=64), world_size, "attention_mask")
            tokens, costs = measured[..., 0], measured[..., 1]
            spread = (costs.max(axis=0) - costs.min(axis=0)) / costs.mean(axis=0)
            print_row(
                str(world_size),
                f"TokenBudget({budget})",
                f"{1 - tokens.sum() / costs.sum():.1%}",
                f"{spread.mean():.1%}",
            )
        measured = sizes(Bytes(path, batching=Packing(4096), batch_size=4), world_size, "segment_ids")
        print_row(str(world_size), "Packing(4096)", f"{1 - measured[..., 0].sum() / measured[..., 1].sum():.1%}", "")

    mix = Names(Mix({"a": path, "b": path}, {"a": 0.7, "b": 0.3}), batch_size=4)
    ranks = in_group(2, lambda loader_of: [(int(batch.sum()), len(batch)) for batch in loader_of(mix)])
    from_a, records = (np.convolve(column, np.ones(100), "valid") for column in np.sum(ranks, axis=0).T)
    print(f"\nA 70/30 mix is at most {np.abs(from_a / records - 0.7).max() * 100:.2f} points off over any 100 steps.")
    (plain, agreed), _ = in_group(2, seconds_per_step)
    print(f"Agreement adds {(agreed - plain) * 1000:.2f} ms to a step of {plain * 1000:.2f} ms, on 2 ranks.")


if __name__ == "__main__":
    main()
