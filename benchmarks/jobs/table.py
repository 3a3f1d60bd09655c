"""Parquet of 40 float32 columns, an embedding of 32 and a label, to one tensor for each batch of 1,024 rows."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

FEATURES = [f"f{number}" for number in range(40)]
WIDTH, BATCH, FILES, ROWS = 32, 1024, 16, 62_500
UNIT = "rows"


def make(folder, row_group=None):
    """Without `row_group`, pyarrow's defaults make each file one group. A row's label is its number."""
    folder.mkdir()
    for number in range(FILES):
        labels = np.arange(number * ROWS, (number + 1) * ROWS)
        values = np.random.default_rng(number).standard_normal((len(FEATURES) + 1, ROWS), np.float32)
        embedding = np.random.default_rng([number, 1]).standard_normal((ROWS, WIDTH), np.float32)
        values[0] = embedding[:, -1] = labels
        columns = dict(zip(FEATURES, values, strict=False))
        columns |= {"embedding": pa.FixedSizeListArray.from_arrays(embedding.ravel(), WIDTH), "label": labels}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=row_group)


def repeat(folder, original, times):
    folder.mkdir()
    for number in range(times * FILES):
        shutil.copy(original / f"{number % FILES}.parquet", folder / f"{number}.parquet")


def summarize(batch):
    x, y = batch["x"].numpy(), batch["y"].numpy()
    if x.shape != (len(y), len(FEATURES) + WIDTH) or x.dtype != np.float32 or not x[0, 0] == x[0, -1] == y[0]:
        raise ValueError("a batch had the wrong content")
    return y.astype(np.int32)


def count(folder, summaries):
    labels = np.concatenate(summaries)
    if not np.array_equal(np.bincount(labels), np.full(FILES * ROWS, len(list(folder.iterdir())) // FILES)):
        raise ValueError("an epoch did not have each row once")
    if np.mean(np.diff(labels) == 1) > 0.5:
        raise ValueError("an epoch was not shuffled")
    return len(labels)


def tuned_loop(folder, cache):
    """Reads a file on all cores, stacks it, and gathers shuffled rows. It mixes within one file only."""
    pa.set_cpu_count(os.cpu_count())

    def batches(epoch):
        draw = np.random.default_rng(epoch)
        for path in draw.permutation(sorted(folder.iterdir())):
            table = pq.ParquetFile(path, memory_map=True).read()
            x = np.empty((len(table), len(FEATURES) + WIDTH), np.float32)
            x[:, : len(FEATURES)] = np.stack([table[name].to_numpy() for name in FEATURES]).T
            x[:, len(FEATURES) :] = table["embedding"].chunk(0).values.to_numpy().reshape(-1, WIDTH)
            y, order = table["label"].to_numpy(), draw.permutation(len(x))
            for start in range(0, len(x), BATCH):
                rows = order[start : start + BATCH]
                yield {"x": torch.from_numpy(x.take(rows, axis=0)), "y": torch.from_numpy(y.take(rows))}

    return batches


def plain_loop(folder, cache):
    """The same in the plainest calls, on one thread as under torchrun."""

    def batches(epoch):
        draw = np.random.default_rng(epoch)
        for path in draw.permutation(sorted(folder.iterdir())):
            table = pq.read_table(path)
            embedding = table["embedding"].combine_chunks().flatten().to_numpy().reshape(-1, WIDTH)
            x = np.column_stack([*(table[name].to_numpy() for name in FEATURES), embedding])
            y, order = table["label"].to_numpy(), draw.permutation(len(x))
            for start in range(0, len(x), BATCH):
                rows = order[start : start + BATCH]
                yield {"x": torch.from_numpy(x[rows]), "y": torch.from_numpy(y[rows])}

    return batches


def ours(folder, cache, source=None, **options):
    from lightning_shards import ShardedDataModule

    class Table(ShardedDataModule):
        def transform_batch(self, columns, split):
            return {"x": np.column_stack([columns[name] for name in [*FEATURES, "embedding"]]), "y": columns["label"]}

    loader = Table(source or folder, batch_size=BATCH, cache_dir=cache, **options).loader("train")
    return lambda epoch: loader


def per_record(folder, cache):
    from lightning_shards import ShardedDataModule

    class Table(ShardedDataModule):
        def transform(self, record, split):
            x = np.array([*map(record.__getitem__, FEATURES), *record["embedding"]], np.float32)
            return {"x": x, "y": record["label"]}

    loader = Table(folder, batch_size=BATCH, cache_dir=cache).loader("train")
    return lambda epoch: loader


def own_format(folder, cache):
    from .own_format import OwnParquet

    return ours(folder, cache, OwnParquet(folder))
