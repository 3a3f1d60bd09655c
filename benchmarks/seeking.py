"""What it costs to read a compressed file's blocks in random order, against one pass of the codec's own reader."""

import argparse
import bz2
import gzip
import io
import itertools
import json
import lzma
import random
import tempfile
import time
from pathlib import Path

from isal import igzip

from lightning_shards import JsonLines
from lightning_shards.contract.indexed import IndexedSource
from lightning_shards.reading.blocks import BlockReader
from lightning_shards.storage.compression.zstd_frames import zstd

MB = 1 << 20


def in_parts(compress):
    return lambda data: b"".join(compress(data[at : at + MB]) for at in range(0, len(data), MB))


CODECS = {
    "gzip": (lambda data: gzip.compress(data, 6), igzip.open),
    "bz2": (bz2.compress, bz2.open),
    "zstd, 1 MB frames": (in_parts(zstd.compress), zstd.open),
    "xz, 1 MB streams": (in_parts(lambda data: lzma.compress(data, preset=1)), lzma.open),
}


def make_data(size):
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 9))) for _ in range(20_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    texts = (" ".join(draw.choices(words, cum_weights=weights, k=95)) for _ in range(size // 660))
    return "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(texts)).encode()


def cpu_time(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def one_pass(path, open_file):
    with open_file(path) as stream:
        while data := stream.read(MB):
            io.BytesIO(data).readlines()


def in_random_order(indexed):
    starts = [block for block, joined in enumerate(indexed.joined) if not joined]
    random.Random(0).shuffle(starts)
    reader = BlockReader(indexed)
    for start in starts:
        for _ in reader.read(list(range(start, indexed.unit_end(start)))):
            pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=32)
    data = make_data(parser.parse_args().megabytes * MB)
    print(f"{'':20}{'one pass, MB/s':>16}{'random / pass':>16}{'index / pass':>16}{'table / file':>16}")
    for name, (compress, open_file) in CODECS.items():
        with tempfile.TemporaryDirectory() as folder:
            path, cache = Path(folder, "data.jsonl"), Path(folder, "cache")
            path.write_bytes(compress(data))
            indexing = cpu_time(IndexedSource, JsonLines(path), cache)
            indexed = IndexedSource(JsonLines(path), cache)
            rounds = [(cpu_time(one_pass, path, open_file), cpu_time(in_random_order, indexed)) for _ in range(3)]
            whole, scattered = map(min, zip(*rounds, strict=True))
            table = sum(entry.stat().st_size for entry in cache.rglob("*.seek")) / path.stat().st_size
        speed = len(data) / MB / whole
        print(f"{name:20}{speed:16.0f}{scattered / whole:16.2f}{indexing / whole:16.1f}{table:16.2%}")


if __name__ == "__main__":
    main()
