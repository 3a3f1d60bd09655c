"""A million rows of 40 float32 columns, an embedding of 32 and a label, in 16 Parquet files of 387 MB in all, become
one tensor and the labels for each batch of 1,024."""

import itertools
import operator
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lightning_shards import ShardedDataModule

from . import loaders
from .check import require_form
from .loaders import DEFAULT, EVERY, NONE
from .own_format import OwnParquet

FEATURES = [f"f{number}" for number in range(40)]
WIDTH, BATCH, FILES, PER_FILE = 32, 1024, 16, 62_500
RECORDS = FILES * PER_FILE
TITLE, UNIT, SCALE = "Table", "thousand rows a second", 1e-3
LEAST_SHARE = 1
LEFT_OUT = {
    "WebDataset": "it would need a tar member for each row of 300 bytes",
    "SPDL": "it has no reader for Parquet, so its pipeline would run the tuned loop's code",
}
LOADERS = loaders.Loaders()


def make(raw, row_group=None, copies=1):
    """Without `row_group`, pyarrow's defaults make each file one group. A row's label is its number."""
    for number in range(FILES):
        draw = np.random.default_rng(number)
        columns = dict(zip(FEATURES, draw.standard_normal((len(FEATURES), PER_FILE), np.float32), strict=True))
        embedding = pa.FixedSizeListArray.from_arrays(draw.standard_normal(PER_FILE * WIDTH, np.float32), WIDTH)
        columns |= {"embedding": embedding, "label": np.arange(PER_FILE) + number * PER_FILE}
        pq.write_table(pa.table(columns), raw / f"{number:03}.parquet", row_group_size=row_group)
    for number in range(FILES, copies * FILES):
        shutil.copy(raw / f"{number % FILES:03}.parquet", raw / f"{number:03}.parquet")


def rows_in(raw):
    return PER_FILE * len(loaders.paths_in(raw))


def keys_of(batch):
    x = require_form(batch["x"].numpy(), (len(FEATURES) + WIDTH,), np.float32, BATCH)
    return len(x), require_form(batch["y"].numpy(), (), np.int64, len(x))


def ids_of(raw, keys):
    return keys


def last_row(batch):
    return batch["x"][-1].tolist(), int(batch["y"][-1])


def is_real(raw, row):
    file, line = divmod(row[1], PER_FILE)
    return _arrays(pq.read_table(raw / f"{file:03}.parquet").slice(line, 1))[0][0].tolist() == row[0]


def _arrays(table):
    x = np.empty((len(table), len(FEATURES) + WIDTH), np.float32)
    x[:, : len(FEATURES)] = np.stack([table[name].to_numpy() for name in FEATURES]).T
    x[:, len(FEATURES) :] = loaders.values(table["embedding"]).reshape(-1, WIDTH)
    return x, table["label"].to_numpy()


def _batch(x, y):
    return {"x": torch.from_numpy(x), "y": torch.from_numpy(y)}


def _batch_of_records(records):
    x = np.empty((len(records), len(FEATURES) + WIDTH), np.float32)
    x[:, : len(FEATURES)] = list(map(operator.itemgetter(*FEATURES), records))
    x[:, len(FEATURES) :] = [record["embedding"] for record in records]
    return _batch(x, np.array([record["label"] for record in records]))


class _Table(ShardedDataModule):
    def transform_batch(self, columns, split):
        return {"x": np.column_stack([columns[name] for name in [*FEATURES, "embedding"]]), "y": columns["label"]}


@LOADERS.add("ours", "lightning_shards", [DEFAULT])
def ours(source, cache, workers):
    """`transform_batch` with `np.column_stack`."""
    return loaders.our_epochs(_Table, source, cache, batch_size=BATCH)


@LOADERS.add("loop", "Tuned loop", [NONE])
def tuned_loop(raw, cache, workers):
    """Decodes a memory-mapped file on both cores, stacks it once, and gathers shuffled rows from it."""
    pa.set_cpu_count(os.cpu_count())

    def batches(draw):
        for path in draw.permutation(loaders.paths_in(raw)):
            x, y = _arrays(pq.ParquetFile(path, memory_map=True).read())
            order = draw.permutation(len(x))
            for rows in np.split(order, range(BATCH, len(x), BATCH)):
                yield _batch(x.take(rows, axis=0), y.take(rows))

    return (batches(np.random.default_rng(epoch)) for epoch in itertools.count())


@LOADERS.add("dataloader", "DataLoader, all in memory", preloads=True)
def dataloader(raw, cache, workers):
    """Decodes all files into one array first. The dataset is the row numbers, and `collate_fn` gathers the rows."""
    pa.set_cpu_count(os.cpu_count())
    x, y = np.empty((rows_in(raw), len(FEATURES) + WIDTH), np.float32), np.empty(rows_in(raw), np.int64)
    for at, path in zip(itertools.count(0, PER_FILE), loaders.paths_in(raw)):
        x[at : at + PER_FILE], y[at : at + PER_FILE] = _arrays(pq.read_table(path))

    def gather(numbers):
        rows = np.array(numbers)
        return _batch(x.take(rows, axis=0), y.take(rows))

    return loaders.torch_epochs(range(len(x)), workers, batch_size=BATCH, shuffle=True, collate_fn=gather)


def _stacked(table):
    x, y = _arrays(table)
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1]), "y": y})


def _hf_stacked(dataset, **options):
    names = [*FEATURES, "embedding", "label"]
    return dataset.with_format("arrow").map(_stacked, batched=True, batch_size=10_000, remove_columns=names, **options)


def _batch_of_stacked(table):
    return _batch(loaders.values(table["x"]).reshape(-1, len(FEATURES) + WIDTH), loaders.values(table["y"]))


def _hf_epochs(rows, workers):
    batches = rows.with_format("arrow").shuffle(seed=0, buffer_size=100_000).batch(BATCH)
    return loaders.torch_epochs(batches, workers, batch_size=None, collate_fn=_batch_of_stacked)


@LOADERS.add("hf-streaming", "Hugging Face, streaming")
def hugging_face_streaming(raw, cache, workers):
    """In the Arrow format: a batched `map` stacks the columns, then `shuffle` mixes 100,000 rows, then `batch`."""
    return _hf_epochs(_hf_stacked(loaders.hf_load("parquet", raw, cache, streaming=True)), workers)


def _to_arrow(raw, folder):
    _hf_stacked(loaders.hf_load("parquet", raw, folder / "cache"), cache_file_name=str(folder / "rows.arrow"))


@LOADERS.add("hf", "Hugging Face, converted", convert=_to_arrow)
def hugging_face(folder, cache, workers):
    """The same `map` writes the stacked rows. They are memory-mapped, and read through `to_iterable_dataset` with 64
    shards and the same `shuffle`, which its guide recommends as quicker than random access."""
    return _hf_epochs(loaders.hf_converted(folder).to_iterable_dataset(num_shards=64), workers)


@LOADERS.add("litdata-parquet", "LitData, Parquet")
def litdata_parquet(raw, cache, workers):
    """`index_parquet_dataset` and `ParquetLoader`. Its workers are spawned, since it refuses to fork."""
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    litdata.index_parquet_dataset(folder := loaders.linked(raw, cache))
    options = {"collate_fn": _batch_of_records, "multiprocessing_context": "spawn" if workers.count else None}
    return loaders.litdata_epochs(folder, workers, ParquetLoader(), batch_size=BATCH, **options)


def _rows_as_tokens(path):
    x, y = _arrays(pq.read_table(path))
    yield torch.from_numpy(np.column_stack([x, y.astype(np.float32)]).ravel())


def _to_litdata(raw, folder):
    loaders.litdata_convert(_rows_as_tokens, loaders.paths_in(raw), folder, 2 * PER_FILE * (len(FEATURES) + WIDTH + 1))


@LOADERS.add("litdata", "LitData, converted", convert=_to_litdata)
def litdata(folder, cache, workers):
    """`optimize` writes stacked float32 rows with the label as a last column, and `TokensLoader` reads them."""
    from litdata import TokensLoader

    items = TokensLoader(block_size=len(FEATURES) + WIDTH + 1)
    for batches in loaders.litdata_epochs(folder, workers, items, batch_size=BATCH):
        yield ({"x": rows[:, :-1], "y": rows[:, -1].long()} for rows in batches)


@LOADERS.add("zephon", "Zephon", EVERY)
def zephon(raw, cache, workers):
    """Fetches of 1,024 rows, with its cache of decoded row groups. Files and each file's rows are shuffled."""
    for batches in loaders.zephon_epochs(raw, cache, workers, lambda p, _: p.batch(BATCH, drop_last=False), BATCH):
        yield (_batch_of_records([record.payload for record in batch.records]) for batch in batches)


# The variants of this job compare only these.
OURS_ALONE = loaders.Loaders({name: LOADERS[name] for name in ("ours", "loop")})


@OURS_ALONE.add("own-format", "lightning_shards, a format written from the guide", [DEFAULT])
def own_format(raw, cache, workers):
    """The same hook, on the Parquet source in `own_format.py`."""
    return ours(OwnParquet(raw), cache, workers)


@OURS_ALONE.add("small-buffer", "lightning_shards, 16 MB buffer", [DEFAULT])
def small_buffer(raw, cache, workers):
    """The same hook, with `shuffle_buffer="16MB"`."""
    return loaders.our_epochs(_Table, raw, cache, batch_size=BATCH, shuffle_buffer="16MB")
