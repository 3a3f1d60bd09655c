"""Every kind of source keeps the guarantees: once, equal steps, true length and resume."""

import gzip
import json
import lzma
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import feather

import lightning_shards
from lightning_shards import (
    Aligned,
    Arrays,
    Arrow,
    Cached,
    Csv,
    Files,
    FromDataset,
    FromIterable,
    JsonLines,
    Mix,
    Parquet,
    Shared,
    Source,
    Tar,
    TextLines,
    Tokens,
    Weighted,
    Windows,
    Wrapper,
)
from lightning_shards.formats.arrow import source as arrow_source
from lightning_shards.testing import check
from tests.formats import awkward
from tests.formats.awkward import LARGE, ROWS, jsonl, save
from tests.reading import indexed_of

MATRIX = np.arange(307 * 12).reshape(307, 12)
LINES = b"".join(b"line %d\n" % i for i in range(900))


def seeded_stream():
    random.seed(3)
    for _ in range(600):
        yield random.random()


class ShardsItself(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(worker.id, 300, worker.num_workers) if worker else range(300))


def gzip_with_seek_points():
    source = JsonLines(save("a.jsonl.gz", gzip.compress(jsonl(LARGE).encode(), 1)))
    assert (~indexed_of(source).joined).sum() >= 3
    return source


def csv_with_every_option():
    text = "".join(f"{number}::'a\\'\n::b'" + "::c" * (number % 2) + "\n" for number in range(600))
    options = {"delimiter": "::", "quotechar": "'", "escapechar": "\\", "fill": "", "columns": ["text", "id"]}
    return Csv(save("a.csv", text), names=["id", "text", "more"], types={"id": "int32"}, **options)


def arrow(compression):
    rows = [{"id": i, "text": f"record {i} " * 20} for i in range(700)]
    feather.write_feather(pa.Table.from_pylist(rows), "a.arrow", compression, chunksize=500)
    source = Arrow("a.arrow")
    assert len(indexed_of(source).counts) > 2
    return source


def tokens(name="a.bin", dtype="uint16", **options):
    return Tokens(save(name, np.arange(9001, dtype=dtype).tobytes()), 65, dtype=dtype, **options)


def pictures():
    for number in range(41):
        Path("ab"[number % 2]).mkdir(exist_ok=True)
        save(f"{'ab'[number % 2]}/{number}.jpg", b"%d" % number)
    return Files(["."], label="folder")


SOURCES = {
    "jsonl": lambda: JsonLines(save("a.jsonl", jsonl(ROWS))),
    "json array": lambda: JsonLines(save("a.json", json.dumps(ROWS, indent=1))),
    "json by key": lambda: JsonLines(save("a.json", json.dumps({f"id{row['id']}": row for row in ROWS})), field="*"),
    "json field": lambda: JsonLines(save("a.json", json.dumps({"a": {"b": ROWS}}, indent=2)), field="a.b"),
    "json indented": lambda: JsonLines(save("a.json", "\n".join(json.dumps(row, indent=2) for row in ROWS))),
    "gzip": gzip_with_seek_points,
    "unpacked": lambda: TextLines(save("a.txt.gz", gzip.compress(LINES)), unpack=True),
    "text": lambda: TextLines([save("a.txt.gz", gzip.compress(LINES)), save("b.txt", LINES)]),
    "paragraphs": lambda: TextLines(save("a.txt", LINES.replace(b"0\n", b"0\n\n")), records="paragraphs"),
    "csv": lambda: Csv(save("a.csv", awkward.table(awkward.with_texts(['two\n"lines"', "one"])))),
    "csv with every option": csv_with_every_option,
    "parquet": lambda: Parquet(save("a.parquet", awkward.parquet(ROWS[:100], ROWS[100:130], ROWS[130:]))),
    "arrow": lambda: arrow("uncompressed"),
    "compressed arrow": lambda: arrow("zstd"),
    "npy": lambda: Arrays(save("a.npy", awkward.arrays(np.save, MATRIX))),
    "npy in Fortran order": lambda: Arrays(save("a.npy", awkward.arrays(np.save, np.asfortranarray(MATRIX)))),
    "npz": lambda: Arrays(save("a.npz", awkward.arrays(np.savez, x=MATRIX, y=MATRIX[:, 0]))),
    "tar": lambda: Tar(save("a.tar", awkward.tar((f"{i}.{end}", b"%d" % i) for i in range(101) for end in "ab"))),
    "tokens": lambda: tokens(overlap=1),
    "files": pictures,
    "aligned": lambda: Aligned({"a": save("a.xz", lzma.compress(LINES)), "b": save("b.txt", LINES)}),
    "mix": lambda: Mix({"a": tokens(), "b": tokens("b.bin", "uint32")}),
    "cached": lambda: Cached(tokens(), np.negative),
    "wrapper": lambda: Wrapper(tokens()),
    "windows": lambda: Windows(Parquet(save("a.parquet", awkward.parquet(ROWS[:100], ROWS[100:])), ["id"]), 5),
    "weighted": lambda: Weighted(FromDataset([{"id": i} for i in range(96)]), np.arange(96) % 5),
    "shared": lambda: Shared(lambda: [{"id": i} for i in range(50)]),
    "dataset": lambda: FromDataset(torch.utils.data.TensorDataset(torch.arange(101))),
    "dataset factory": lambda: FromDataset(lambda: range(2)),
    "seeded iterable": lambda: FromIterable(seeded_stream, 600, buffer_records=100),
    "self-sharding iterable": lambda: FromIterable(ShardsItself, 300),
}


@pytest.fixture(autouse=True)
def small_files_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(arrow_source, "_WHOLE_BATCH", 16 << 10)
    monkeypatch.setattr(arrow_source, "_JOINED_BLOCK", 8 << 10)


@pytest.mark.parametrize("kind", SOURCES)
def test_the_guarantees_hold(kind):
    check(SOURCES[kind]())


def test_the_table_has_every_source():
    names = (getattr(lightning_shards, name) for name in lightning_shards.__all__)
    kinds = {kind for kind in names if isinstance(kind, type) and issubclass(kind, Source)}
    assert {type(make()) for make in SOURCES.values()} == {kind for kind in kinds if not kind.__abstractmethods__}
