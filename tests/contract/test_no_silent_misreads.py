"""Files that could pass for other data give what their author meant, or an error with the cure."""

import gzip
import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import torch

from lightning_shards import Csv, Files, JsonLines, ShardedDataModule, Tar
from lightning_shards.base.errors import DataError, ShardsError
from tests.contract.test_agreement import encoded
from tests.formats.csv_files import AsRecords, records_of, saved
from tests.reading import read_all
from tests.storage.http_server import HttpServer


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(name, content))
    return folder


def only_batch(data, kind=ShardedDataModule):
    (batch,) = kind(val=data, batch_size=100).loader("val")
    return batch


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("header", [True, False])
def test_a_blank_line_in_a_lone_column_is_a_null_but_not_at_the_end(tmp_path, header, ending):
    cells = ["", "1.5", "", "", "2.5", *[""] * 30, "3.5"]
    path = saved(tmp_path, ending.join(["x"] * header + cells + ["", "", ""]))
    names = {} if header else {"names": ["x"]}
    assert records_of(Csv(path, **names)) == [{"x": cell} for cell in cells]
    numbers = [record["x"] for record in records_of(Csv(path, types="float32", **names))]
    np.testing.assert_array_equal(numbers, [float(cell or "nan") for cell in cells])
    with pytest.raises(ShardsError, match=rf"a\.csv, line {1 + header}: .* is empty"):
        only_batch(Csv(path, types="int64", **names))


def test_a_lone_column_with_nulls_is_what_polars_wrote(tmp_path):
    path, cells = saved(tmp_path, 'x\n\na\n\n""\n"b, c"\n\nd\n'), [None, "a", None, "", "b, c", None, "d"]
    assert read_all(path) == [{"x": cell or ""} for cell in cells]


def test_blank_lines_are_still_no_rows_of_a_wider_table(tmp_path):
    assert read_all(Csv(saved(tmp_path, "x,y\n1,2\n\n3,4\n"), columns=["x"])) == [{"x": "1"}, {"x": "3"}]


def tar_of(names):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            info.size = 8
            archive.addfile(info, io.BytesIO(b"a,b\n1,2\n"))
    return gzip.compress(stream.getvalue())


@pytest.mark.parametrize("names", ["x.csv", "x.json", "d/notes.md d/x.parquet d/z.txt", "x.train.tsv x.test.tsv"])
def test_a_table_in_a_tar_is_refused_unless_the_source_is_named(tmp_path, names):
    path = saved(tmp_path, tar_of(names.split()), "x.csv.tar.gz")
    for data in path, tmp_path:
        with pytest.raises(DataError, match=r"x\.csv\.tar\.gz, member '(d/)?x\..*one record.*tar -xf.*Tar\("):
            read_all(data)
    assert len(read_all(Tar(path))) == len({name.split(".")[0] for name in names.split()})


@pytest.mark.parametrize(
    "shards",
    [[["0.jpg", "0.json"]], [["0.txt", "1.txt"], ["2.txt"]], [[f"{key}.csv" for key in range(20)], ["20.csv"]]],
    ids=["one sample", "a short last shard", "a table for each sample"],
)
def test_small_shards_are_no_tables(tmp_path, shards):
    put(tmp_path, {f"{number}.tar.gz": tar_of(names) for number, names in enumerate(shards)})
    assert len(read_all(tmp_path)) == len({name.split(".")[0] for names in shards for name in names})


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "table",
    [{"a.jpg": 1, "b.jpg": 0}, {"17": "cat", "4": None}, {"a" * size: size for size in range(1, 40)}],
    ids=["files", "ids", "words"],
)
def test_an_object_whose_keys_are_data_is_refused_with_both_cures(tmp_path, table, indent):
    path = saved(tmp_path, json.dumps(table, indent=indent), "part-0.json")
    assert read_all(JsonLines(path, field="*")) == [{"value": value, "__key__": key} for key, value in table.items()]
    assert read_all(JsonLines(path, field=".")) == [table]
    for _ in "alone", "beside another part":
        with pytest.raises(DataError, match=r'part-0\.json is one object.*field="\*".*field="\."'):
            read_all(tmp_path)
        saved(tmp_path, '{"c.jpg": 1, "d.jpg": 0}', "part-1.json")


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": {"text": "good", "the label": 1, "f1": 0.5}},
        {"a.json": {"x1": 1, "x2": 2}, "b.json": {"x1": 3, "x2": 4}},
        {"a.jsonl": {"x1": 1, "x2": 2}},
    ],
)
def test_a_file_may_be_one_record(tmp_path, files):
    put(tmp_path, {name: json.dumps(record).encode() for name, record in files.items()})
    assert read_all(tmp_path) == list(files.values())


class Passes(ShardedDataModule):
    def transform(self, record, split):
        return record


class Mends(ShardedDataModule):
    def transform(self, record, split):
        return {"zip": str(record["zip"])}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_text_in_one_file_and_numbers_in_another_are_never_one_list(tmp_path, suffix, step):
    columns = [["N1", "E8"], [10115, 80331]][::step]
    put(tmp_path, {f"part-{number}.{suffix}": {"zip": cells} for number, cells in enumerate(columns)})
    for kind in ShardedDataModule, Passes:
        with pytest.raises(ShardsError, match=r"(?s)'zip'.*part-0.*part-1") as caught:
            only_batch(tmp_path, kind)
        assert "`transform`" in str(caught.value)
    assert only_batch(tmp_path, Mends) == {"zip": [str(cell) for cells in columns for cell in cells]}


def test_such_tables_are_refused_before_a_batch_has_both(tmp_path):
    texts = pa.array(["N1"]).dictionary_encode()
    put(tmp_path, {"0.parquet": {"zip": [None]}, "1.parquet": {"zip": texts}})
    assert only_batch(tmp_path) == {"zip": [None, "N1"]}
    put(tmp_path, {"2.parquet": {"zip": [10115]}})
    with pytest.raises(DataError, match=r"'zip' is text in .*1\.parquet, but int64 in .*2\.parquet.*columns="):
        next(iter(ShardedDataModule(val=tmp_path, batch_size=2).loader("val")))


def test_nan_among_text_is_a_null(tmp_path):
    assert repr(only_batch(saved(tmp_path, '{"x": "a"}\n{"x": NaN}\n', "a.jsonl"))) == "{'x': ['a', nan]}"


def train_records(splits_from):
    return [one for batch in AsRecords(splits_from=splits_from, shuffle=False).loader("train") for one in batch]


@pytest.mark.parametrize(("above", "folder"), [("", "train"), ("", "train_images/cats"), ("all/", "Training")])
def test_a_splits_table_beside_its_pictures_needs_a_named_source(tmp_path, above, folder):
    pictures = {f"{above}{folder}/{number}.tif": b"picture" for number in range(3)}
    put(tmp_path, {f"{above}train_labels.csv": b"id,label\na,1\n", **pictures})
    with pytest.raises(DataError, match=r"train_labels\.csv and the media files in .*splits_from=Files.*from=Csv"):
        train_records(tmp_path)
    assert train_records(Csv(tmp_path)) == [{"id": "a", "label": "1"}]
    if folder != "Training":
        assert [record["bytes"] for record in train_records(Files(tmp_path))] == [b"picture"] * 3


def test_so_it_does_in_a_zip_and_on_a_server(tmp_path):
    files = {"train_labels.csv": b"id,label\na,1\n"} | {f"train/{number}.tif": b"picture" for number in range(3)}
    put(tmp_path / "all é", files)
    with HttpServer(tmp_path) as server:
        for data in shutil.make_archive(tmp_path / "all", "zip", tmp_path / "all é"), f"{server.url}/all%20%C3%A9/":
            with pytest.raises(DataError, match=r"train_labels\.csv and the media files in \S*/train are"):
                train_records(data)


@pytest.mark.parametrize(("folder", "count"), [("images", 30), ("plots/train", 3), ("train", 1)])
def test_a_manifest_and_its_illustrations_need_none(tmp_path, folder, count):
    put(tmp_path, {"train.csv": b"id,label\na,1\n", **{f"{folder}/{number}.png": b"x" for number in range(count)}})
    assert train_records(tmp_path) == [{"id": "a", "label": "1"}]


@pytest.mark.parametrize("size", [-1, 2], ids=["any size", "fixed size"])
@pytest.mark.parametrize("depth", [1, 2])
def test_lists_of_float32_stay_float32_with_no_hook(tmp_path, size, depth):
    values, kind = np.arange(3 * 2**depth, dtype=np.float32).reshape(3, *[2] * depth) / 3, pa.float32()
    for _ in range(depth):
        kind = pa.list_(kind, size)
    places = only_batch(put(tmp_path, {"a.parquet": {"x": pa.array(values.tolist(), kind)}}))["x"]
    tensors = places if depth == 1 else [tensor for inner in places for tensor in inner]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}
    assert torch.stack(tensors, 1).tolist() == values.reshape(3, -1).tolist()
