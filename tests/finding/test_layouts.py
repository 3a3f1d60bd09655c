"""The folders that well-known tools write load with no warning, given at most the source's name or `splits_from`."""

import io
import json

import pyarrow as pa
import pytest

from lightning_shards import Csv, Files, Tar
from lightning_shards.base.errors import DataError
from tests.formats.awkward import parquet, tar
from tests.storage.folders import AsTheyAre, anywhere, folder_in, records_of
from tests.storage.stores import on

ROW = {"text": "a"}
TABLE, CSV, LINE = parquet([ROW]), b"text\na\n", b'{"text": "a"}\n'
UUID = "0a1b2c3d-0a1b-4c3d-8e9f-0a1b2c3d4e5f"


def each(names, content=b"{}"):
    return dict.fromkeys(names.split(), content)


def saved(split):
    table, stream = pa.Table.from_pylist([ROW]), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    name = "data-00000-of-00001.arrow"
    state = json.dumps({"_data_files": [{"filename": name}]}).encode()
    spare = each(f"{split}/cache-0123456789abcdef.arrow {split}/data-00000-of-00002.arrow", stream.getvalue())
    return {
        f"{split}/{name}": stream.getvalue(),
        f"{split}/state.json": state,
        f"{split}/dataset_info.json": b"{}",
    } | spare


# The files, the source, and the records of each split. With only "train", the folder is given as that.
LAYOUTS = {
    "hub": (
        each(
            "data/train-00000-of-00002-a09b74b3ef9c3b56.parquet data/train-00001-of-00002-6e587552aa3c8ac8.parquet",
            TABLE,
        )
        | each("data/test-00000-of-00001.parquet data/unsupervised-00000-of-00001.parquet", TABLE)
        | each("README.md .gitattributes dataset_infos.json imdb.py .cache/huggingface/download/a.lock"),
        str,
        {"train": 2, "test": 1},
    ),
    "hub's pictures": (
        each("train/1.png train/2.png test/3.png README.md") | each("train/metadata.csv test/metadata.csv", CSV),
        Files,
        {"train": 2, "test": 1},
    ),
    "save_to_disk": (saved("train") | saved("validation") | each("dataset_dict.json"), str, {"train": 1, "val": 1}),
    "spark": (
        each(f"day=1/part-00000-{UUID}.c000.snappy.parquet day=2/part-00000-{UUID}.c000.snappy.parquet", TABLE)
        | each(f"_SUCCESS ._SUCCESS.crc day=1/.part-00000-{UUID}.c000.snappy.parquet.crc _committed_12 _started_12"),
        str,
        {"train": 2},
    ),
    "spark's json": (each(f"part-00000-{UUID}-c000.json", LINE) | each("_SUCCESS", b""), str, {"train": 1}),
    "spark's json with a part of one line": (
        {"part-00000.json": b'{"turns": [{"a": 1}]}\n' * 2, "part-00001.json": b'{"turns": [{"a": 2}]}\n'},
        str,
        {"train": 3},
    ),
    "polars": (each("lang=de/00000000.parquet lang=en/00000000.parquet", TABLE), str, {"train": 2}),
    "polars' arrow": (
        each("lang=de/00000000.ipc lang=en/00000000.ipc", saved("a")["a/data-00000-of-00001.arrow"]),
        str,
        {"train": 2},
    ),
    "pandas": (
        each(f"year=1/{UUID.replace('-', '')}-0.parquet", TABLE) | each("_metadata _common_metadata"),
        str,
        {"train": 1},
    ),
    "img2dataset": (
        each("00000.tar", tar([("000000001.jpg", b"x"), ("000000001.json", b"{}")]))
        | each("00000.parquet", TABLE)
        | each("00000_stats.json"),
        Tar,
        {"train": 1},
    ),
    "img2dataset's files": (
        each("00000/000000001.jpg 00000/000000001.json 00000/000000001.txt 00000_stats.json 00000.parquet"),
        Files,
        {"train": 1},
    ),
    "videos with features": (
        each(" ".join(f"{n}.mp4" for n in range(12))) | each(" ".join(f"features/c{n}.pt" for n in range(96))),
        Files,
        {"train": 12},
    ),
    "kaggle": (
        each("train.csv test.csv sample_submission.csv stores.csv oil.csv", CSV)
        | each("data_description.txt dataset-metadata.json house-prices.zip"),
        str,
        {"train": 1, "test": 1},
    ),
    "kaggle with each table twice": (
        each("sign_train.csv sign_train/sign_train.csv sign_test.csv sign_test/sign_test.csv", CSV),
        str,
        {"train": 1, "test": 1},
    ),
    "kaggle with one table twice": (
        each("a.csv a/a.csv b.csv", CSV) | each("b/b.csv", b"text\nb\n"),
        str,
        {"train": 3},
    ),
    "kaggle with capitals": (each("KDDTrain+.csv KDDTest+.csv", CSV), str, {"train": 1, "test": 1}),
    "kaggle with joined words": (each("mytrain.csv mytest.csv latest.csv", CSV), str, {"train": 1, "test": 1}),
    "a table that was downloaded again": (
        dict.fromkeys(["a.csv", "a (1).csv", "a(2).csv", "a - Copy.csv", "a copy.csv"], CSV)
        | {"a (3).csv": b"text\nb\n"},
        str,
        {"train": 2},
    ),
    "kaggle with a database": (each("Iris.csv", CSV) | each("database.sqlite"), Csv, {"train": 1}),
    "pictures beside a table of no split": (
        each("train/a/1.jpg train/b/2.jpg val/a/3.jpg") | each("noisy_labels.csv", CSV),
        str,
        {"train": 2, "val": 1},
    ),
    "kaggle's doubled folders": (
        each("seg_train/seg_train/a/1.jpg seg_train/seg_train/b/2.jpg seg_test/seg_test/b/3.jpg seg_pred/4.jpg"),
        lambda path: Files(path, label="folder"),
        {"train": 2, "test": 1},
    ),
    "image folder": (
        each("train/ants/1.jpg train/bees/2.JPEG train/bees/Thumbs.db val/bees/3.png train/.DS_Store LICENSE.txt"),
        lambda path: Files(path, label="folder"),
        {"train": 2, "val": 1},
    ),
}


@anywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tools_folder_loads(store, as_zip, layout):
    files, source, counts = LAYOUTS[layout]
    data = AsTheyAre(**{"splits_from" if len(counts) > 1 else "train": source(folder_in(store, files, as_zip))})
    assert {split: len(records_of(data, split)) for split in counts} == counts


@on("disk")
@pytest.mark.parametrize(
    "names",
    [
        "eng.train.csv eng.testb.csv",
        "train.csv newstest2014.csv",
        "KDDTrain+.csv KDDTest+.csv",
        "mytrain.csv mytest.csv",
        "train.csv holdout.csv",
        "trainA/1.jpg testA/1.jpg",
    ],
)
def test_evaluation_data_is_not_trained_on_however_its_name_is_spelled(store, names):
    with pytest.raises(DataError, match="several splits"):
        records_of(folder_in(store, each(names, CSV)))


@on("disk")
def test_a_wrapper_beside_lines_of_other_keys_is_still_refused(store):
    files = {"0.json": b'{"id": 1}\n' * 2, "1.json": b'{"id": 1, "data": [{"id": 2}]}\n'}
    with pytest.raises(DataError, match='field="data"'):
        records_of(folder_in(store, files))


@on("disk")
@pytest.mark.parametrize("option", ["train", "splits_from"])
def test_one_table_in_two_forms_is_not_read_twice(store, option):
    folder = folder_in(store, {"train.jsonl": LINE, "train.json": b"[%s]" % LINE})
    with pytest.raises(DataError, match=r"train\.json and .*train\.jsonl, which are named like copies"):
        records_of(AsTheyAre(**{option: folder}))
