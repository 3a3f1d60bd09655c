"""A new built-in format is one file and one line."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import lightning_shards

FORMAT = """
import numpy as np

from ..contract.files.file_layout import Block
from ..contract.files.source import FileSource


class Pairs(FileSource):
    suffixes = (".pairs",)

    def __init__(self, paths, *, dtype="u1", **options):
        super().__init__(paths, **options)
        self.dtype = dtype

    def scan(self, file):
        with file.open() as stream:
            size = len(stream.read())
        yield Block(size // 2, 0, size)

    def read_blocks(self, file, blocks):
        with file.open() as stream:
            yield np.frombuffer(stream.read(), self.dtype).reshape(-1, 2)
"""
PROGRAM = """
from lightning_shards import *
from lightning_shards.cli import main

assert ShardedDataModule(Pairs("data/train.pairs.gz")).plan().records == 100
found = ShardedDataModule(splits_from="data", val=0.1, shuffle=False)
assert [found.plan(split).records for split in ("train", "val", "test")] == [90, 10, 1]
assert next(iter(found.loader("test"))).tolist() == [[255, 1]]
main(["peek", "data/test.pairs"])
main(["peek", "data/test.pairs", "--format", "pairs", "--dtype", "i1"])
"""


def test_it_is_exported_detected_and_known_to_the_command(tmp_path):
    package = shutil.copytree(Path(lightning_shards.__file__).parent, tmp_path / "lightning_shards")
    (package / "formats" / "pairs.py").write_text(FORMAT)
    with open(package / "catalog" / "formats.py", "a") as registry:
        registry.write("from ..formats.pairs import Pairs as Pairs\n")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.pairs.gz").write_bytes(gzip.compress(bytes(range(200))))
    (tmp_path / "data" / "test.pairs").write_bytes(bytes([255, 1]))
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "[255 1]" in done.stdout and "[-1 1]" in done.stdout
