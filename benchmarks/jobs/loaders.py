"""What a loader is here, and the set-up of each library that is the same in every job."""

import itertools
import multiprocessing
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler


class Workers(NamedTuple):
    count: int | str
    kind: str = "process"

    def __str__(self):
        if self.count in (0, "default"):
            return str(self.count)
        return f"{self.count} {'threads' if self.kind == 'thread' else 'processes'}"


NONE, PROCESSES, THREADS = Workers(0), Workers(2), Workers(2, "thread")
EVERY = (NONE, THREADS, PROCESSES)
DEFAULT = Workers("default")


@dataclass(frozen=True)
class Loader:
    """`epochs(folder, cache, workers)` yields an iterable of batches for each epoch. Its docstring goes in the report.

    `folder` has the raw files, or what `convert(raw, folder)` wrote. `cache` is empty.
    """

    name: str
    title: str
    epochs: Callable
    tries: tuple
    convert: Callable | None
    preloads: bool


class Loaders(dict):
    def add(self, name, title, tries=(NONE, PROCESSES), convert=None, preloads=False):
        def register(epochs):
            self[name] = Loader(name, title, epochs, tries, convert, preloads)
            return epochs

        return register


def paths_in(folder):
    return sorted(map(str, folder.iterdir()))


def linked(folder, cache):
    """The same files in another folder, for a loader that writes its index beside them."""
    (copy := cache / "files").mkdir()
    for path in folder.iterdir():
        os.link(path, copy / path.name)
    return str(copy)


def unchanged(batch):
    return batch


def values(column):
    """The numbers of an Arrow column, which may be of lists, as a flat array."""
    lists = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    while hasattr(lists, "flatten"):
        lists = lists.flatten()
    return lists.to_numpy()


def our_epochs(kind, source, cache, **options):
    data = kind(source, cache_dir=cache, **options)
    with closing(data.loader("train")) as loader:
        yield from itertools.repeat(loader)


def torch_epochs(dataset, workers, kind=DataLoader, **options):
    loader = kind(dataset, num_workers=workers.count, persistent_workers=workers.count > 0, **options)
    for epoch in itertools.count():
        if kind is DataLoader and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        yield loader


def gathered_epochs(dataset, size, workers, finish):
    """A full shuffle that asks the dataset for a batch's rows in one call."""
    sampler = BatchSampler(RandomSampler(dataset), size, drop_last=False)
    return torch_epochs(dataset, workers, sampler=sampler, batch_size=None, collate_fn=finish)


def hf_load(builder, folder, cache, **options):
    import datasets

    # It would pause for seconds after each epoch of Parquet, which would swamp an epoch as short as these.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    return datasets.load_dataset(builder, data_files=paths_in(folder), split="train", cache_dir=str(cache), **options)


def hf_converted(folder):
    """The Arrow files that a conversion left in `folder`, memory-mapped."""
    import datasets

    parts = [datasets.Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))]
    return datasets.concatenate_datasets(parts).with_format("arrow")


def widened_tokens(length, table):
    return torch.from_numpy(values(table["tokens"]).astype("int64").reshape(-1, length))


def hf_token_epochs(folder, workers, length, size):
    return gathered_epochs(hf_converted(folder), size, workers, partial(widened_tokens, length))


def litdata_convert(function, inputs, folder, tokens_per_chunk=None):
    import litdata

    size = {"chunk_bytes": "64MB"}
    if tokens_per_chunk:
        size = {"chunk_size": tokens_per_chunk, "item_loader": litdata.TokensLoader()}
    # Its default, spawn, would add seconds of imports to the time.
    litdata.optimize(
        function, inputs, output_dir=str(folder), num_workers=2, start_method="fork", verbose=False, **size
    )


def litdata_epochs(folder, workers, items=None, **options):
    import litdata

    dataset = litdata.StreamingDataset(str(folder), item_loader=items, shuffle=True)
    return torch_epochs(dataset, workers, litdata.StreamingDataLoader, **options)


def litdata_token_epochs(folder, workers, length, size):
    from litdata import TokensLoader

    for batches in litdata_epochs(folder, workers, TokensLoader(block_size=length), batch_size=size):
        yield (batch.long() for batch in batches)


def zephon_epochs(folder, cache, workers, stages, fetch):
    """`stages(pipeline, parallelism)` adds the job's operators."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    os.environ["ZEPHON_CATALOG_DIR"] = str(cache / "catalog")
    dataset = Dataset.from_path("train", str(folder))
    options = {
        "runner": {NONE: "inline", THREADS: "threads", PROCESSES: "process"}[workers],
        "mp_context": multiprocessing.get_context("fork"),
        "io_options": {"parquet": {"rg_cache": {"root": cache / "groups"}}},
        "shutdown_mode": "hard",
    }
    parallelism = max(1, workers.count)
    for epoch in itertools.count():
        order = {"seed": epoch, "shuffle_within_shard": True, "exhausted_policy": "redistribute"}  # Each record once.
        work = StaticMixtureWorkSource([dataset], {"train": 1.0}, **order)
        yield stages(Pipeline(work).fetch(parallelism, fetch), parallelism).options(**options)
