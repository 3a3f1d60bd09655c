"""A flat file of 537 MB of uint16 tokens becomes int64 batches of 32 rows of 1,024."""

import itertools

import numpy as np
import torch

from lightning_shards import ShardedDataModule, Tokens

from . import loaders
from .check import require_form
from .loaders import DEFAULT, NONE

LENGTH, BATCH, RECORDS = 1024, 32, 1 << 18
TITLE, UNIT, SCALE = "Tokens", "million tokens a second", LENGTH / 1e6
LEAST_SHARE = 1
LEFT_OUT = {
    "Zephon": "it has no reader for flat token files, and would read LitData's converted copy",
    "WebDataset": "it would need a tar member for each row of 2 KB",
    "SPDL": "it has no reader for token files, so its pipeline would run the tuned loop's code",
}
LOADERS = loaders.Loaders()
_CHUNK = 1 << 14  # rows


def make(raw):
    """A row's first two tokens give its number."""
    rows = np.random.default_rng(0).integers(0, 50_257, (RECORDS, LENGTH), np.uint16)
    rows[:, 0], rows[:, 1] = divmod(np.arange(RECORDS), 1024)
    rows.tofile(raw / "tokens.bin")


def rows_in(raw):
    return RECORDS


def _mapped(raw):
    return np.asarray(np.memmap(raw / "tokens.bin", np.uint16, "r")).reshape(-1, LENGTH)


def keys_of(batch):
    rows = require_form(batch.numpy(), (LENGTH,), np.int64, BATCH)
    return len(rows), rows[:, :2]


def ids_of(raw, keys):
    return keys[::2] * 1024 + keys[1::2]


def last_row(batch):
    return batch[-1].numpy().copy()


def is_real(raw, row):
    return np.array_equal(row, _mapped(raw)[ids_of(raw, row[:2])[0]])


def _widen(rows):
    return torch.from_numpy(rows.astype(np.int64))


@LOADERS.add("ours", "lightning_shards", [DEFAULT])
def ours(raw, cache, workers):
    """`Tokens`, with no hook."""
    source = Tokens(raw / "tokens.bin", LENGTH, dtype="uint16")
    return loaders.our_epochs(ShardedDataModule, source, cache, batch_size=BATCH)


@LOADERS.add("loop", "Tuned loop", [NONE])
def tuned_loop(raw, cache, workers):
    """Gathers shuffled rows from a file that stays mapped from epoch to epoch."""
    rows = _mapped(raw)
    for epoch in itertools.count():
        order = np.random.default_rng(epoch).permutation(RECORDS).reshape(-1, BATCH)
        yield (_widen(rows.take(some, 0)) for some in order)


@LOADERS.add("dataloader", "DataLoader, memory-mapped")
def dataloader(raw, cache, workers):
    """A memory-mapped array as the dataset, with a `BatchSampler`, so that one call gathers a batch."""
    return loaders.gathered_epochs(_mapped(raw), BATCH, workers, _widen)


def _to_arrow(raw, folder):
    import pyarrow as pa
    from datasets.arrow_writer import ArrowWriter

    with ArrowWriter(path=str(folder / "tokens.arrow")) as writer:
        for rows in _mapped(raw).reshape(-1, _CHUNK * LENGTH):
            writer.write_table(pa.table({"tokens": pa.FixedSizeListArray.from_arrays(rows, LENGTH)}))
        writer.finalize()


@LOADERS.add("hf", "Hugging Face, converted", convert=_to_arrow)
def hugging_face(folder, cache, workers):
    """Memory-mapped Arrow with a fixed-size list of uint16, in the Arrow format, with a `BatchSampler`."""
    return loaders.hf_token_epochs(folder, workers, LENGTH, BATCH)


def _chunk_at(place):
    raw, start = place
    yield from torch.from_numpy(_mapped(raw)[start : start + _CHUNK].copy()).reshape(-1, 64 * LENGTH)


def _to_litdata(raw, folder):
    loaders.litdata_convert(_chunk_at, [(raw, at) for at in range(0, RECORDS, _CHUNK)], folder, _CHUNK * LENGTH)


@LOADERS.add("litdata", "LitData, converted", convert=_to_litdata)
def litdata(folder, cache, workers):
    """`optimize` to chunks of 34 MB of uint16, read with `TokensLoader`. A batch is widened after it is stacked."""
    return loaders.litdata_token_epochs(folder, workers, LENGTH, BATCH)
