"""`locate`, against where each record was written."""

import gzip
import json
import pickle
import re
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather

from lightning_shards import (
    Aligned,
    Arrays,
    Csv,
    FromDataset,
    FromIterable,
    Holdout,
    JsonLines,
    Mix,
    ShardedDataModule,
    ShardsError,
    TextLines,
    Tokens,
)
from tests.formats.test_tar import member, packed
from tests.ranks import Evaluates, make_trainer, on_ranks

COUNT = 600
PAD = "x" * 30


def as_text(entry, start="", end=""):
    """Gives the function that writes such a file, and returns the line at which each record starts."""

    def write(path, numbers):
        text, lines = start, []
        for number in numbers:
            before, own = entry(number, number == numbers[0])
            text += before
            lines.append(text.count("\n") + 1)
            text += own
        content = (text + end).encode("utf-16" if "wide" in path.name else "utf-8")
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
        return [{"line": line} for line in lines]

    return write


def as_rows(save):
    def write(path, numbers):
        save(path, np.array(numbers))
        return [{"row": row} for row in range(len(numbers))]

    return write


def as_tar(path, numbers):
    path.write_bytes(packed([member(f"k{number}.txt", f"#{number}#".encode()) for number in numbers]))
    return [{"text": f"key 'k{number}'"} for number in numbers]


def table(numbers):
    return pa.table({"n": [f"#{number}#" for number in numbers]})


jsonl = as_text(lambda n, first: ("\n" * (n % 3), json.dumps({"n": f"#{n}#", "pad": PAD}) + "\n"))
indented = lambda n, first: (",\n" * (not first), json.dumps({"n": f"#{n}#", "pad": PAD}, indent=1))  # noqa: E731
FORMATS = {
    "jsonl": (JsonLines, jsonl),
    "jsonl.gz": (JsonLines, jsonl),
    "wide.jsonl": (JsonLines, jsonl),
    "unpacked.jsonl.gz": (lambda paths: JsonLines(paths, unpack=True), jsonl),
    "json": (JsonLines, as_text(indented, "[\n", "\n]")),
    "field.json": (lambda paths: JsonLines(paths, field="data"), as_text(indented, '{\n"data": [\n', "\n]}")),
    "txt": (TextLines, as_text(lambda n, first: ("", f"#{n}# {PAD}\r\n"))),
    "paragraphs.txt": (
        lambda paths: TextLines(paths, records="paragraphs"),
        as_text(lambda n, first: ("\n" * (1 + n % 3), f"#{n}#\n{PAD}\n")),
    ),
    "csv": (Csv, as_text(lambda n, first: ("\n" * (n % 5 == 0), f'#{n}#,"{PAD}{chr(10) * (n % 3)}"\n'), "n,pad\n")),
    "parquet": (None, as_rows(lambda path, numbers: pq.write_table(table(numbers), path, row_group_size=70))),
    "arrow": (None, as_rows(lambda path, numbers: feather.write_feather(table(numbers), path, chunksize=70))),
    "npy": (None, as_rows(lambda path, numbers: np.save(path, np.repeat(numbers[:, None], 9, 1)))),
    "npz": (Arrays, as_rows(lambda path, numbers: np.savez_compressed(path, n=numbers[:, None]))),
    "bin": (
        lambda paths: Tokens(paths, 9, dtype="int64"),
        as_rows(lambda path, numbers: numbers.repeat(9).tofile(path)),
    ),
    "tar": (None, as_tar),
}


class Numbered(ShardedDataModule):
    def collate(self, samples, split):
        return [int(re.search(r"[#\[] *(\d+)", repr(sample))[1]) for sample in samples]


def written(folder, kind, start=0):
    """The source, and the place of each record by its number."""
    source, write = FORMATS[kind]
    places = {}
    for name, numbers in ("a", range(start, start + 250)), ("b", range(start + 250, start + COUNT)):
        path = folder / f"{name}{start}.{kind}"
        places |= {n: {"file": str(path)} | place for n, place in zip(numbers, write(path, numbers), strict=True)}
    return (source or str)(f"{folder}/?{start}.{kind}"), places


def assert_located(data, split, places):
    loader, found = data.loader(split), []
    for batch_idx, numbers in enumerate(loader):
        for number, location in zip(numbers, data.locate(split, loader.batch_info(batch_idx).ids), strict=True):
            place = places[number]
            assert (location.file, location.line, location.row) == (place["file"], place.get("line"), place.get("row"))
            kind = next(kind for kind in ("line", "row", "text") if kind in place)
            text = place[kind] if kind == "text" else f"{kind} {place[kind]}"
            assert re.match(rf"{re.escape(place['file'])}, {text}($|,| and)", location)
            found.append((number, location.part))
    return found


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format(tmp_path, kind):
    source, places = written(tmp_path, kind)
    assert len(assert_located(Numbered(source, batch_size=COUNT), "train", places)) == COUNT


@pytest.mark.parametrize("mixes", [False, True])
def test_a_mixture_and_all_sides_of_a_holdout(tmp_path, mixes):
    (text, places), (rows, more) = written(tmp_path, "jsonl"), written(tmp_path, "parquet", 1000)
    source = Mix({"text": text, "rows": rows}, {"text": 1, "rows": 3}) if mixes else text
    for val, test in (None, None), (0.1, Holdout(0.2)):
        data = Numbered(source, val, test, batch_size=COUNT)
        for split in ("train", "val", "test") if val else ("train",):
            found = assert_located(data, split, places | more)
            assert found and all(part == (("rows" if n >= 1000 else "text") if mixes else None) for n, part in found)


def test_aligned_parts_zips_and_data_without_files(tmp_path):
    (text, places), (rows, _) = written(tmp_path, "jsonl"), written(tmp_path, "parquet", 1000)
    data = Numbered(Aligned({"text": text, "rows": rows}), batch_size=COUNT)
    assert_located(data, "train", places)
    (location,) = data.locate("train", torch.tensor([251]))
    assert location.endswith("b1000.parquet, row 1") and vars(pickle.loads(pickle.dumps(location))) == vars(location)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.txt", "one\ntwo\n")
    assert Numbered(tmp_path / "all.zip").locate("train", [1]) == [f"{tmp_path}/all.zip/a.txt, line 2"]
    sets = Numbered(val={"set": FromDataset(range(9)), "stream": FromIterable(list)})
    assert sets.locate("val", [7], name="set") == ["FromDataset, record 7"]
    assert sets.locate("val", [700], name="stream")[0].endswith("item 700")


def test_ids_that_name_nothing(tmp_path):
    source, _ = written(tmp_path, "jsonl")
    for ids, message in ([COUNT], "no record 600.*0 to 599"), ([-1], "no record -1"), (3, "a list of ids"):
        with pytest.raises(ShardsError, match=message):
            Numbered(source).locate("train", ids)
    with pytest.raises(ShardsError, match='sharding="files"'):
        Numbered(source, sharding="files").locate("train", None)


@pytest.mark.parametrize("ranks", [2, 3])
def test_inside_a_step_on_one_rank_only(tmp_path, ranks):
    for name, ids in ("a", range(40)), ("b", range(40, 100)):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"id": {i}}}\n\n' for i in ids))
    data = ShardedDataModule(Mix({name: tmp_path / f"{name}.jsonl" for name in "ab"}), 0.2, batch_size=4, num_workers=1)

    class Locates(Evaluates):
        def on_train_batch_start(self, batch, batch_idx):
            self.note("train", batch, batch_idx)

        def on_validation_batch_start(self, batch, batch_idx):
            self.note("val", batch, batch_idx)

        def note(self, split, batch, batch_idx):
            if self.global_rank == 1:
                found.update(zip(batch["id"].tolist(), data.locate(split, data.batch_info(batch_idx).ids), strict=True))

        def validation_step(self, batch, batch_idx):
            pass

    found = {}
    located = on_ranks(ranks, lambda: make_trainer().fit(Locates(), data) or found)[1]
    assert len(located) > 30
    assert located == {i: f"{tmp_path}/{'ab'[i >= 40]}.jsonl, line {2 * (i - 40 * (i >= 40)) + 1}" for i in located}
