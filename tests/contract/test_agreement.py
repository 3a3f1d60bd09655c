"""The files of a source agree in their columns, and a batch has the values that the table's author meant."""

import datetime
import io
import json
import shutil
import zipfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

from lightning_shards import Arrays, Arrow, Csv, FromDataset, JsonLines, Mix, Parquet, ShardedDataModule
from lightning_shards.base.errors import DataError, ShardsError
from tests.reading import indexed_of, read_all

KINDS = {"parquet": Parquet, "arrow": Arrow, "csv": Csv, "jsonl": JsonLines, "json": JsonLines, "npz": Arrays}


def encoded(name, content):
    """`content` is bytes, an array, or a dict of columns."""
    stream, suffix = io.BytesIO(), name.rpartition(".")[2]
    if isinstance(content, bytes):
        return content
    if suffix == "npy":
        np.save(stream, content)
    elif suffix == "npz":
        np.savez(stream, **content)
    elif suffix in ("json", "jsonl"):
        records = pa.table(content).to_pylist()
        return (json.dumps(records) if suffix == "json" else "\n".join(map(json.dumps, records))).encode()
    else:
        write = {"parquet": pq.write_table, "arrow": pyarrow.feather.write_feather, "csv": pyarrow.csv.write_csv}
        write[suffix](pa.table(content), stream)
    return stream.getvalue()


def on_disk(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(name, content))
    return str(folder)


@pytest.fixture(params=["disk", "zip", "store"])
def put(request, tmp_path):
    """Writes files, and gives the path of their folder."""

    def in_zip(files):
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, encoded(name, content))
        return f"{tmp_path}/all.zip"

    def in_store(files):
        store = request.getfixturevalue("store")
        for name, content in files.items():
            store.put(name, encoded(name, content))
        return store.url

    return {"disk": lambda files: on_disk(tmp_path / "data", files), "zip": in_zip, "store": in_store}[request.param]


class Stacks(ShardedDataModule):
    def transform_batch(self, columns, split):
        return np.column_stack([np.array(columns[name], float) for name in columns])


class TakesA(ShardedDataModule):
    def transform(self, record, split):
        return int(record["a"])


class Same(ShardedDataModule):
    def transform(self, record, split):
        return record


def batches(data, split="train", kind=ShardedDataModule, **options):
    module = data if isinstance(data, ShardedDataModule) else kind(data, **{"shuffle": False} | options)
    return list(module.loader(split))


@pytest.mark.parametrize("labels", [np.zeros(4, int), np.zeros((4, 1)), np.zeros((4, 3))])
def test_features_and_targets_are_not_read_end_to_end(put, labels):
    root = put({"d/X_train.npy": np.zeros((4, 3)), "d/y_train.npy": labels})
    with pytest.raises(DataError, match=r"X_train\.npy has rows of shape \(3,\), and .*y_train\.npy .*Aligned"):
        Same(f"{root}/d/*.npy").setup("fit")


@pytest.mark.parametrize(
    ("name", "other"), [("sample_submission.csv", {"id": [1], "y": [0]}), ("stores.csv", {"id": [1], "town": ["x"]})]
)
def test_another_table_beside_the_data_is_refused_unless_it_is_named(tmp_path, name, other):
    root = on_disk(tmp_path, {"data.csv": {"id": [1], "x": [2], "y": [0]}, name: other})
    with pytest.raises(DataError, match=rf"data\.csv has .*{name} has .*Aligned"):
        Same(f"{root}/*.csv").setup("fit")
    assert indexed_of([f"{root}/data.csv", f"{root}/{name}"]).records == 2


def test_a_header_in_the_first_part_only(put):
    root = put({"d/part-0.csv": b"text,label\nfine,good\n", "d/part-1.csv": b"poor,bad\nnice,good\n"})
    with pytest.raises(DataError, match=r"part-0\.csv .*part-1\.csv .*names=.*header="):
        indexed_of(f"{root}/d")
    records = read_all(Csv(f"{root}/d", names=["text", "label"]))
    assert [record["text"] for record in records] == ["fine", "poor", "nice"]


@pytest.mark.parametrize("suffix", KINDS)
def test_an_extra_column_needs_a_hook_or_a_choice(tmp_path, suffix):
    root = on_disk(tmp_path, {f"p.{suffix}": {"a": [1, 2]}, f"q.{suffix}": {"a": [3, 4], "extra": [0, 0]}})
    kind = KINDS[suffix]
    assert batches(kind(root), kind=TakesA)[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(
        DataError, match=rf"q\.{suffix} has .*extra.*" + ("transform" if "json" in suffix else "columns=")
    ):
        batches(kind(root))
    with pytest.raises(ShardsError, match=rf"only some samples have this key.*p\.{suffix}, .* and .*q\.{suffix}, "):
        batches(kind(root), kind=Same)
    if "json" not in suffix:
        assert list(batches(kind(root, columns=["a"]))[0]) == ["a"]


def test_shards_of_arrays_may_differ_in_width_under_a_hook(tmp_path):
    root = on_disk(tmp_path, {"part-1.npy": np.zeros((2, 3)), "part-2.npy": np.zeros((2, 5))})
    assert [batch.shape for batch in batches(root, kind=Same, batch_size=2)] == [(2, 3), (2, 5)]
    with pytest.raises(DataError, match=r"part-2\.npy has rows of shape \(5,\)"):
        batches(root)


def swapped(suffix):
    files = {"t/1": {"a": [1], "b": [2]}, "t/2": {"b": [2], "a": [1]}, "v/1": {"b": [2], "a": [1]}}
    return {f"{name}.{suffix}": columns for name, columns in files.items()}


@pytest.mark.parametrize("suffix", KINDS)
def test_columns_have_the_order_of_the_first_training_file(put, suffix):
    root, kind = put(swapped(suffix)), KINDS[suffix]
    data = Stacks(kind(f"{root}/t"), kind(f"{root}/v"), batch_size=1)
    # First with no index of the training data, and then with one.
    for split, count in ("val", 1), ("train", 2), ("val", 1):
        assert [batch.tolist() for batch in batches(data, split)] == [[[1, 2]]] * count


@pytest.mark.parametrize("way", ["files", "mix", "unpack", "workers", "types"])
def test_that_order_holds_in_every_way_of_reading(tmp_path, way):
    root = on_disk(tmp_path, swapped("csv" if way == "types" else "parquet"))
    train, val = f"{root}/t", f"{root}/v"
    data = {
        "files": lambda: Stacks(train, val, sharding="files"),
        "mix": lambda: Stacks(Mix({"t": train, "v": shutil.copytree(val, f"{root}/w")}), val),
        "unpack": lambda: Stacks(Parquet(train, unpack=True), Parquet(val, unpack=True)),
        "workers": lambda: Stacks(train, val, num_workers=1),
        "types": lambda: Stacks(Csv(train, types="int8"), Csv(val, types="int8")),
    }[way]()
    assert {tuple(row) for split in ("val", "train") for batch in batches(data, split) for row in batch.tolist()} == {
        (1, 2)
    }


def test_chosen_columns_keep_their_order_and_a_test_needs_no_training_data(tmp_path):
    root = on_disk(tmp_path, swapped("csv"))
    for data in Stacks(f"{root}/t", Csv(f"{root}/v", columns=["b", "a"])), Stacks(f"{root}/gone", f"{root}/v"):
        assert batches(data, "val")[0].tolist() == [[2, 1]]


@pytest.mark.parametrize("kind", [ShardedDataModule, Same, Stacks])
@pytest.mark.parametrize("suffix", ["parquet", "arrow", "npz"])
def test_integers_in_one_file_and_floats_in_another_are_float64(tmp_path, suffix, kind):
    root = on_disk(tmp_path, {f"1.{suffix}": {"a": [2**24 + 1] * 3}, f"2.{suffix}": {"a": [20000000.5]}})
    found = batches(KINDS[suffix](root), kind=kind, batch_size=2)
    columns = [batch[:, 0] if kind is Stacks else batch["a"] for batch in found]
    assert {column.dtype for column in columns} == {torch.float64}
    assert torch.cat(columns).tolist() == [2**24 + 1] * 3 + [20000000.5]


@pytest.mark.parametrize("values", [[3, 20000000.5], [20000000.5, 3], [np.int64(2**24 + 1), np.float32(0.5)]])
def test_integers_among_floats_are_float64_in_any_order(tmp_path, values):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"a": {value}}}\n' for value in values))
    arrays = FromDataset([{"a": np.array([value])} for value in values])
    for data in tmp_path / "a.jsonl", FromDataset([{"a": value} for value in values]), arrays:
        (batch,) = batches(data)
        assert (batch["a"].dtype, batch["a"].flatten().tolist()) == (torch.float64, list(values))


def test_an_integer_that_no_float_holds_is_not_rounded(tmp_path):
    root = on_disk(tmp_path, {"1.parquet": {"a": [2**60 + 1]}, "2.parquet": {"a": [0.5]}})
    assert read_all(root) == [{"a": 2**60 + 1}, {"a": 0.5}]
    with pytest.raises(ShardsError, match=rf"float64 cannot hold {2**60 + 1}.*1\.parquet, row 0"):
        batches(root)


@pytest.mark.parametrize("unpack", [False, True])
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_the_index_of_pandas_is_left_out_unless_it_is_asked_for(tmp_path, suffix, unpack):
    root = on_disk(tmp_path, {f"1.{suffix}": {"a": [1], "__index_level_0__": [7]}, f"2.{suffix}": {"a": [2]}})
    assert [list(batch) for batch in batches(KINDS[suffix](root, unpack=unpack))] == [["a"]]
    assert read_all(KINDS[suffix](f"{root}/1.{suffix}", ["__index_level_0__"])) == [{"__index_level_0__": 7}]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_a_null_among_floats_is_nan(put, suffix):
    (batch,) = batches(put({f"a.{suffix}": {"a": [None, 0.5, None]}}) + f"/a.{suffix}")
    assert repr(batch["a"].tolist()) == "[nan, 0.5, nan]"


def test_a_null_among_integers_is_a_bad_record(tmp_path):
    with pytest.raises(DataError, match=r"a\.parquet, row 1: column 'a' holds a null"):
        batches(on_disk(tmp_path, {"a.parquet": {"a": [1, None]}}))


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_times_and_decimals_are_lists_and_transform_batch_gets_datetime64(tmp_path, suffix):
    columns = {"at": [None, datetime.datetime(2020, 1, 2, 3)], "price": [Decimal("1.10"), Decimal("2.25")]}
    root = on_disk(tmp_path, {f"a.{suffix}": columns | {"day": [datetime.date(2020, 1, 2)] * 2}})
    (batch,) = batches(root)
    assert {name: list(batch[name]) for name in columns} == columns

    class InBulk(ShardedDataModule):
        def transform_batch(self, columns, split):
            assert np.isnat(columns["at"][0])
            return {"hours": (columns["at"] - columns["day"]) / np.timedelta64(1, "h"), "at": columns["at"]}

    (batch,) = batches(root, kind=InBulk)
    assert batch["hours"][1] == 3 and batch["at"][1] == np.datetime64("2020-01-02T03")


@pytest.mark.parametrize("index", [pa.uint8(), pa.uint32()])
def test_categories_as_polars_writes_them_are_text(put, index):
    words = pa.array(["cat", "a name of more than twelve bytes"], pa.string_view())
    column = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], index), words, ordered=index == pa.uint8())
    (batch,) = batches(put({"a.arrow": {"kind": column}}) + "/a.arrow")
    assert list(batch["kind"]) == ["a name of more than twelve bytes", None, "cat"]


def test_text_tables_read_alike_wherever_they_lie(put):
    root = put(
        {
            "cat.csv": b"a,b\n1.0,NA\na,b\n2,\n,\n3,4\n,\n",
            "plain.tsv": b'a\tb\n"Hello"\t5" disk\n',
            "spark.csv": b'a,b\n1,"say \\"hi\\""\n',
            "bare.csv": b"1,2\n3,4\n",
            "wrapper.json": b'{"version": 1, "data": ["a", "b"]}',
        }
    )
    rows = [list(record.values()) for record in read_all(Csv(f"{root}/cat.csv", types="float32"))]
    assert repr(rows) == "[[1.0, nan], [2.0, nan], [nan, nan], [3.0, 4.0]]"
    assert read_all(f"{root}/plain.tsv") == [{"a": '"Hello"', "b": '5" disk'}]
    for name, cure in {"spark.csv": "escapechar=", "bare.csv": "names=", "wrapper.json": 'field="data"'}.items():
        with pytest.raises(DataError, match=f"{name}.*{cure}"):
            read_all(f"{root}/{name}")


def test_the_order_of_the_files_moves_no_record_of_a_holdout(tmp_path):
    files = {"1.jsonl": {"a": range(50), "b": range(50)}, "2.jsonl": {"b": range(50), "a": range(50, 100)}}
    paths = [f"{on_disk(tmp_path, files)}/{name}" for name in files]
    one, other = (batches(TakesA(order, 0.2, batch_size=100), "val")[0].tolist() for order in (paths, paths[::-1]))
    assert sorted(one) == sorted(other)


def test_folders_with_a_key_and_a_value_give_a_column(put):
    root = put({f"lr=3/d/label={label}/0.parquet": {"a": [label + 5]} for label in (0, 1)})
    for data in f"{root}/lr=3/d", f"{root}/lr=3/d/*/*.parquet":
        assert read_all(data) == [{"a": 5, "label": 0}, {"a": 6, "label": 1}]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_float32_stays_float32(put, suffix, on_error):
    root = put({f"d/{number}.{suffix}": {"a": pa.array([0.5, None, 1.5], pa.float32())} for number in range(2)})
    found = batches(f"{root}/d", batch_size=4, on_error=on_error, shuffle=True)
    assert [batch["a"].dtype for batch in found] == [torch.float32] * 2
