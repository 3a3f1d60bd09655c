"""Programs written against the release: each source, sharding and batching mode, with and without random hooks."""

import os
import random
import struct
from pathlib import Path

import numpy as np
import torch

from lightning_shards import (
    Aligned,
    Arrays,
    Block,
    Csv,
    FileSource,
    FromDataset,
    FromIterable,
    Index,
    JsonLines,
    Mix,
    Packing,
    Parquet,
    ShardedDataModule,
    Shared,
    Source,
    Tar,
    TextLines,
    TokenBudget,
)

HERE = Path(__file__).parent
COUNT = 300


def draws():
    return [random.random(), float(np.random.rand()), torch.rand(()).item()]


class Augments(ShardedDataModule):
    def transform(self, record, split):
        return record, split.name, draws()

    def collate(self, samples, split):
        return samples, draws()


class Samples(Augments):
    """Every hook draws, so the batches show the order in which the hooks are called."""

    def keep(self, record, split):
        return random.random() < 0.7

    def sample_length(self, sample):
        return 1 + int(sample[2][0] * 9) + random.randrange(3)


class Tokenizes(ShardedDataModule):
    def transform(self, record, split):
        ids = [random.randrange(1000) for _ in range(record["id"] % 23)]
        return {"input_ids": ids, "labels": np.array(ids, np.uint16), "weights": [i / 7 for i in ids], "n": len(ids)}


class Floats(FileSource):
    """Records of two floats. Its `decode` draws."""

    suffixes = (".floats",)

    def __init__(self, paths, per_block=40):
        super().__init__(paths)
        self.per_block = per_block

    def scan(self, file):
        offset = 0
        with file.open() as stream:
            while data := stream.read(8 * self.per_block):
                yield Block(len(data) // 8, offset, len(data))
                offset += len(data)

    def read_blocks(self, file, blocks):
        with file.open(blocks[0].offset) as stream:
            for block in blocks:
                yield self.split(stream.read(block.size))

    def split(self, data):
        return [data[at : at + 8] for at in range(0, len(data), 8)]

    def decode(self, raw):
        return *struct.unpack("<2f", raw), random.random()


class FloatRows(Floats):
    decode = Source.decode

    def split(self, data):
        return np.frombuffer(data, "<f4").reshape(-1, 2).copy()


class Squares(Source):
    def index(self, cache_dir):
        return Index([50] * 6, [5000] * 6, None, {"kind": "squares"})

    def read(self, index, start, stop):
        return (range(50 * block, 50 * block + 50) for block in range(start, stop))

    def decode(self, raw):
        return {"id": raw, "square": raw * raw}


class Tagged(JsonLines):
    def __init__(self, paths, tag):
        super().__init__(paths)
        self.tag = tag

    def decode(self, raw):
        return {**super().decode(raw), "tag": self.tag}


class Reversed(JsonLines):
    def read_blocks(self, file, blocks):
        return (block[::-1] for block in super().read_blocks(file, blocks))


class Scores(Parquet):
    def decode(self, raw):
        return raw["score"] + random.random()


class Firsts(Parquet):
    def read_blocks(self, file, blocks):
        return ([(raw["id"], block[0]["id"]) for raw in block] for block in super().read_blocks(file, blocks))


class Swapped(Aligned):
    def decode(self, raw):
        return list(super().decode(raw).values())[::-1]


class Noise:
    def __len__(self):
        return COUNT

    def __getitem__(self, number):
        return number + random.random()


class NoiseInBulk(Noise):
    def __getitems__(self, numbers):
        shift = random.random()
        return [number + shift for number in numbers]


def items():
    return ({"id": i, "row": np.arange(3) * i} for i in range(COUNT))


def file_sources(folder):
    """Each has a stored index."""

    def at(name):
        return os.path.join(folder, name)

    plain = ["id", "score", "flag", "text"]
    return {
        "jsonl": JsonLines(at("parts")),
        "json array": JsonLines(at("array.json")),
        "nested json": JsonLines(at("nested.jsonl")),
        "text": TextLines(at("lines.txt")),
        "text in cp1252": TextLines(at("latin.txt"), encoding="cp1252", max_record_bytes="1MB"),
        "text in utf-16": TextLines(at("wide.txt")),
        "csv": Csv(at("table.csv")),
        "csv with options": Csv(at("titled.csv"), delimiter=";", skip_lines=1, quoting=False),
        "gzip": JsonLines(at("long.jsonl.gz")),
        "bz2": JsonLines(at("long.jsonl.bz2")),
        "zstd": JsonLines(at("long.jsonl.zst")),
        "xz": JsonLines(at("long.jsonl.xz")),
        "parquet": Parquet(at("table.parquet"), plain),
        "nested parquet": Parquet(at("table.parquet")),
        "parquet of two schemas": Parquet([at("table.parquet"), at("other.parquet")], plain),
        "parquet in one large group": Parquet(at("large.parquet")),
        "npy": Arrays(at("rows.npy")),
        "npz": Arrays(at("columns.npz")),
        "deflated npz": Arrays(at("deflated.npz")),
        "npz of arrays": Arrays(at("arrays.npz"), records="arrays"),
        "tar": Tar(at("samples.tar.gz")),
        "own format": Floats(at("points.floats")),
        "own format of arrays": FloatRows(at("points.floats"), 25),
        "jsonl with decode": Tagged(at("parts"), "tag"),
        "jsonl with read_blocks": Reversed(at("parts")),
        "parquet with decode": Scores(at("table.parquet")),
        "parquet with read_blocks": Firsts(at("table.parquet")),
    }


def programs(folder, cache_dir):
    files, parts, bad = file_sources(folder), os.path.join(folder, "parts"), os.path.join(folder, "bad.jsonl")
    mix = Mix({"a": parts, "b": os.path.join(folder, "array.json")}, {"a": 3, "b": 1}, length=400)
    others = {
        "own source": Squares(),
        "dataset": FromDataset(Noise()),
        "dataset with __getitems__": FromDataset(NoiseInBulk),
        "iterable": FromIterable(items, COUNT, buffer_records=70),
        "iterable without a length": FromIterable(items, buffer_records=70),
        "shared": Shared(items),
        "aligned": Aligned({"a": files["parquet"], "b": files["npy"], "c": parts, "d": files["text"]}),
        "aligned draws": Aligned({"a": FromDataset(NoiseInBulk()), "b": files["csv"], "c": files["own format"]}),
        "aligned with decode": Swapped({"a": files["npy"], "b": parts}),
        "mix": mix,
        "mix of formats": Mix({"a": files["npz"], "b": FromDataset(Noise()), "c": files["parquet"]}),
    }
    common = {"batch_size": 16, "seed": 5, "shuffle_buffer": "12KB", "cache_dir": cache_dir}
    found = {}
    for name, source in {**files, **others}.items():
        large = name in ("gzip", "bz2", "zstd", "xz", "parquet in one large group", "deflated npz")
        options = common | {"shuffle_buffer": "3MB" if "group" in name else "500KB"} if large else common
        # The default collate takes the records of the others.
        if name not in ("nested json", "nested parquet", "npz of arrays", "mix of formats"):
            found[name] = ShardedDataModule(source, **options)
        if name not in ("bz2", "xz", "parquet in one large group"):
            found[f"{name}, augmented"] = Augments(source, **options)
    modes = {
        "unshuffled": {"shuffle": False},
        "drop_last": {"drop_last": True},
        "steps_per_epoch": {"steps_per_epoch": 12},
        "stride": {"sharding": "stride"},
        "files": {"sharding": "files"},
        "dispatch": {"sharding": "dispatch"},
    }
    for name, options in modes.items():
        found[name] = ShardedDataModule(parts, **common | options)
        found[f"{name}, augmented"] = Augments(parts, **common | options)
        found[f"{name}, sampled"] = Samples(parts, **common | options)
    policies = {"budget": TokenBudget(60, "truncate", pad_id=-1), "packing": Packing(20, "truncate", pad_id=-1)}
    for name, batching in policies.items():
        options = common | {"batching": batching, "batch_size": 4}
        found[name] = Tokenizes(parts, **options)
        found[f"{name}, sampled"] = Samples(parts, **options)
        found[f"{name}, mix"] = Tokenizes(mix, **options | {"drop_last": True})
        found[f"{name}, dispatch"] = Tokenizes(parts, **options | {"sharding": "dispatch"})
        found[f"{name}, skipping"] = Tokenizes(parts, **options | {"batching": type(batching)(15, "skip")})
        found[f"{name}, several pools"] = Tokenizes(
            FromDataset([{"id": i} for i in range(4500)]), **common | {"batching": type(batching)(150)}
        )
    return found | {
        "sampled": Samples(parts, **common),
        "sampled parquet": Samples(files["nested parquet"], **common),
        "sampled mix": Samples(mix, **common),
        "bad lines": ShardedDataModule(bad, on_error="skip", **common),
        "bad lines, augmented": Augments(Tagged(bad, "tag"), on_error="skip", **common),
        "padding": Augments(FromDataset(range(7)), **common | {"batch_size": 1}),
        "padding, dispatch": Augments(FromDataset(range(7)), **common | {"batch_size": 1, "sharding": "dispatch"}),
    }
