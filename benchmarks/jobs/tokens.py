"""A flat file of uint16 tokens, to shuffled int64 batches of 32 rows of 1,024."""

import numpy as np
import torch

LENGTH, BATCH, ROWS = 1024, 32, 1 << 18
UNIT = "tokens"
_CHUNK = 1 << 14


def make(folder):
    import litdata

    folder.mkdir()
    np.random.default_rng(0).integers(0, 50_257, ROWS * LENGTH, np.uint16).tofile(folder / "a.bin")
    litdata.optimize(
        _rows_from,
        [(str(folder / "a.bin"), start) for start in range(0, ROWS, _CHUNK)],
        output_dir=str(folder / "litdata"),
        chunk_size=_CHUNK * LENGTH,
        item_loader=litdata.TokensLoader(),
        num_workers=2,
        start_method="fork",
        verbose=False,
    )


def _rows_from(place):
    path, start = place
    yield from map(
        torch.from_numpy, np.fromfile(path, np.uint16, _CHUNK * LENGTH, offset=2 * start * LENGTH).reshape(-1, LENGTH)
    )


def summarize(batch):
    return batch.numel() * (batch.dtype is torch.int64)


def count(folder, summaries):
    if (tokens := sum(summaries)) != ROWS * LENGTH:
        raise ValueError(f"an epoch of {ROWS * LENGTH} int64 tokens had {tokens}")
    return tokens


def memmap_loop(folder, cache):
    """The file stays mapped from epoch to epoch, so no page is faulted in twice."""
    rows = np.asarray(np.memmap(folder / "a.bin", np.uint16, "r")).reshape(-1, LENGTH)

    def batches(epoch):
        for some in np.random.default_rng(epoch).permutation(ROWS).reshape(-1, BATCH):
            yield torch.from_numpy(rows.take(some, 0).astype(np.int64))

    return batches


def litdata_loader(folder, cache):
    import litdata

    items = litdata.TokensLoader(block_size=LENGTH)
    dataset = litdata.StreamingDataset(str(folder / "litdata"), item_loader=items, shuffle=True)
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH)
    return lambda epoch: (batch.long() for batch in loader)


def ours(folder, cache, **options):
    from lightning_shards import ShardedDataModule, Tokens

    source = Tokens(folder / "a.bin", LENGTH, dtype="uint16")
    loader = ShardedDataModule(source, batch_size=BATCH, cache_dir=cache, **options).loader("train")
    return lambda epoch: loader
