"""5,120 JPEGs of 500 x 375, of 259 MB in all, become uint8 batches of 32 at 224 x 224, with their folders' labels."""

import itertools
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image

from lightning_shards import Files, Images, ShardedDataModule

from . import loaders
from .check import require_form
from .loaders import DEFAULT, PROCESSES, THREADS

SIDE, BATCH, RECORDS, CLASSES, SHARDS = 224, 32, 5120, 10, 16
TITLE, UNIT, SCALE = "Images", "images a second", 1
LEAST_SHARE = 1
LEFT_OUT = {
    "SPDL's own decoder": "it needs FFmpeg's shared libraries, which pip does not install",
    "LitData's own decoder": "it needs torchvision, which would bring another build of torch",
}
LOADERS = loaders.Loaders()
_BITS = 16


def make(raw, count=RECORDS):
    """With detail at several scales, as photographs have. A strip along the top gives the image's number in binary."""
    draw, pictures = np.random.default_rng(0), []
    for _ in range(64):
        layers = (Image.fromarray(draw.integers(0, 256, (3 * n, 4 * n, 3), np.uint8)) for n in (2, 10, 50))
        pixels = sum(w * np.array(one.resize((500, 375))) for w, one in zip((0.6, 0.25, 0.15), layers, strict=True))
        pictures.append(pixels.astype(np.uint8))
    for number in range(count):
        pixels = np.roll(pictures[number % len(pictures)], number // len(pictures), axis=1)
        pixels[:16] = 255 * (number >> np.arange(500) * _BITS // 500 & 1)[:, None]
        (folder := raw / str(number * CLASSES // count)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number:05}.jpg", quality=90)


def rows_in(raw):
    return RECORDS


def keys_of(batch):
    pixels = require_form(batch[0].numpy(), (SIDE, SIDE, 3), np.uint8, BATCH)
    return len(pixels), pixels[:, 4, SIDE // _BITS // 2 :: SIDE // _BITS, 0]


def ids_of(raw, keys):
    return (keys.reshape(-1, _BITS) > 127) @ (1 << np.arange(_BITS))


def last_row(batch):
    return batch[0][-1].numpy().copy(), int(batch[1][-1]), keys_of(batch)[1][-1].copy()


def is_real(raw, row):
    pixels, label, keys = row
    path = raw / str(label) / f"{ids_of(raw, keys)[0]:05}.jpg"
    return path.exists() and np.array_equal(pixels, decode(path.read_bytes()))


def decode(data):
    """As `Images` does it, which is faster than Pillow. So no peer is behind for its decoder."""
    picture = torch.from_numpy(simplejpeg.decode_jpeg(data)[None]).permute(0, 3, 1, 2)
    small = torch.nn.functional.interpolate(picture, (SIDE, SIDE), mode="bilinear", antialias=True)
    return small.numpy()[0].transpose(1, 2, 0)


def _paths(raw):
    return sorted(raw.glob("*/*.jpg"))


def _read(path):
    return Path(path).read_bytes(), int(Path(path).parent.name)


def _collate(pairs):
    """From (JPEG, label) pairs."""
    pixels, labels = zip(*[(torch.from_numpy(decode(data)), int(label)) for data, label in pairs], strict=True)
    return torch.utils.data.default_collate(pixels), torch.tensor(labels)


def _load(paths):
    return _collate(map(_read, paths))


def _shuffled_batches(paths, epoch):
    paths = random.Random(epoch).sample(paths, len(paths))
    return [paths[at : at + BATCH] for at in range(0, len(paths), BATCH)]


def _shards(raw):
    """The paths of each converted file. They are shuffled first, as the peers advise for sorted data."""
    paths = random.Random(0).sample(_paths(raw), RECORDS)
    return enumerate(paths[number::SHARDS] for number in range(SHARDS))


@LOADERS.add("ours", "lightning_shards", [DEFAULT])
def ours(raw, cache, workers):
    """`Files(label="folder")` with `Images(224, scale=None, flip=False)`, which resizes the whole picture."""
    source, images = Files(raw, label="folder"), Images(SIDE, scale=None, flip=False)
    for batches in loaders.our_epochs(ShardedDataModule, source, cache, batch_size=BATCH, images=images):
        yield ((batch["image"].permute(0, 2, 3, 1), batch["label"]) for batch in batches)


@LOADERS.add("loop", "Tuned loop", [THREADS])
def tuned_loop(raw, cache, workers):
    """Two threads each read and decode whole batches, up to four batches ahead."""
    paths, pool = _paths(raw), ThreadPoolExecutor(workers.count)

    def batches(epoch):
        ahead = deque()
        for some in _shuffled_batches(paths, epoch):
            ahead.append(pool.submit(_load, some))
            if len(ahead) == 4:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)

    return (batches(epoch) for epoch in itertools.count())


@LOADERS.add("dataloader", "DataLoader", [PROCESSES])
def dataloader(raw, cache, workers):
    """A list of paths as the map-style dataset, with `shuffle=True`."""
    return loaders.torch_epochs(_paths(raw), workers, batch_size=BATCH, shuffle=True, collate_fn=_load)


@LOADERS.add("spdl", "SPDL", [THREADS])
def spdl(raw, cache, workers):
    """One stage reads and decodes a whole batch."""
    from spdl.pipeline import PipelineBuilder

    paths, count = _paths(raw), workers.count
    for epoch in itertools.count():
        builder = PipelineBuilder().add_source(_shuffled_batches(paths, epoch)).pipe(_load, concurrency=count)
        with (pipeline := builder.add_sink(4).build(num_threads=count)).auto_stop():
            yield pipeline


def _to_tar(raw, folder):
    import webdataset

    for number, paths in _shards(raw):
        with webdataset.TarWriter(str(folder / f"{number:02}.tar")) as writer:
            for path, (data, label) in zip(paths, map(_read, paths), strict=True):
                writer.write({"__key__": path.stem, "jpg": data, "cls": label})


@LOADERS.add("webdataset", "WebDataset, converted", [PROCESSES], convert=_to_tar)
def web_dataset(folder, cache, workers):
    """16 tar files, shuffled, and its usual buffer of 1,000 samples. It batches in the workers."""
    import webdataset

    samples = webdataset.WebDataset(loaders.paths_in(folder), shardshuffle=SHARDS).shuffle(1000).to_tuple("jpg", "cls")
    batches = samples.batched(BATCH, collation_fn=_collate)
    return loaders.torch_epochs(batches, workers, batch_size=None, collate_fn=loaders.unchanged)


def _to_litdata(raw, folder):
    loaders.litdata_convert(_read, [str(path) for _, paths in _shards(raw) for path in paths], folder)


@LOADERS.add("litdata", "LitData, converted", [PROCESSES], convert=_to_litdata)
def litdata(folder, cache, workers):
    """`optimize` stores the JPEGs' bytes in chunks of 64 MB."""
    return loaders.litdata_epochs(folder, workers, batch_size=BATCH, collate_fn=_collate)


@LOADERS.add("hf", "Hugging Face, imagefolder", [PROCESSES])
def hugging_face(raw, cache, workers):
    """`load_dataset("imagefolder")`, which stores the paths, with `Image(decode=False)` and a `BatchSampler`."""
    import datasets

    dataset = datasets.load_dataset("imagefolder", data_dir=str(raw), split="train", cache_dir=str(cache))

    def finish(columns):
        return _collate(zip((_read(one["path"])[0] for one in columns["image"]), columns["label"], strict=True))

    return loaders.gathered_epochs(dataset.cast_column("image", datasets.Image(decode=False)), BATCH, workers, finish)


def _to_parquet(raw, folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, paths in _shards(raw):
        table = pa.table(list(map(list, zip(*map(_read, paths), strict=True))), names=["jpg", "label"])
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=100, compression="none")


def _decoded(record):
    return {"pixels": decode(record["jpg"]), "label": int(record["label"])}


@LOADERS.add("zephon", "Zephon, converted", [THREADS, PROCESSES], convert=_to_parquet)
def zephon(folder, cache, workers):
    """16 Parquet files with row groups of 100, shuffled within each file, and `map_transform` to decode."""

    def stages(pipeline, parallelism):
        return pipeline.map_transform(_decoded, parallelism=parallelism).batch(BATCH)

    def stack(records):
        pixels, labels = ([record.payload[name] for record in records] for name in ("pixels", "label"))
        return torch.from_numpy(np.stack(pixels)), torch.tensor(labels)

    for batches in loaders.zephon_epochs(folder, cache, workers, stages, fetch=64):
        yield (stack(batch.records) for batch in batches)
