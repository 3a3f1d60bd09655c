"""What `Parquet` and `Arrow` share: values in folder names, the types of batches, and bare paths."""

import gzip
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch

from lightning_shards import Arrow, Csv, JsonLines, Parquet, ShardedDataModule, ShardsError
from lightning_shards.catalog.detect import as_source
from tests.formats.test_arrow import assert_right_on_ranks, save, saved_dataset
from tests.formats.test_on_ranks import Verbatim
from tests.formats.test_parquet import save as save_parquet
from tests.formats.test_parquet import simple
from tests.reading import indexed_of, read_all
from tests.storage.http_server import HttpServer

SOURCES = pytest.mark.parametrize("source", [Parquet, Arrow])


def write(source, path, table):
    path.mkdir(parents=True, exist_ok=True)
    return save(path / "part-0.arrow", table) if source is Arrow else save_parquet(path / "part-0.parquet", table)


def partitioned(source, root, folders, rows=30):
    """Returns pyarrow's records."""
    for number, folder in enumerate(folders):
        write(source, root / folder, simple(rows, rows * number))
    dataset = ds.dataset(root, format=source.__name__.lower(), partitioning="hive")
    return by_id(dataset.to_table(use_threads=False).to_pylist())


def by_id(records):
    return sorted(records, key=lambda record: record["id"])


@SOURCES
@pytest.mark.parametrize(
    "folders",
    [
        ["lang=de/year=2020", "lang=en/year=-1", "lang=en/year=007"],
        ["n=1", "n=1.5", "n=true"],
        ["n=1", "n=2147483648"],
        ["n=1", "n=__HIVE_DEFAULT_PARTITION__", "other", "plain/n=4"],
        ["text%20key=a%2Fb%3Dc", "text%20key=", "text%20key=é+x=y"],
    ],
    ids=["two keys", "not numbers", "above int32", "nulls", "escapes"],
)
def test_folder_names_give_the_columns_that_pyarrow_gives(tmp_path, source, folders):
    records = partitioned(source, tmp_path / "run=1", folders)
    assert repr(by_id(read_all(source(tmp_path / "run=1", partitioning="hive")))) == repr(records)
    with HttpServer(tmp_path) as server:
        assert by_id(read_all(source(f"{server.url}/run=1/", partitioning="hive"))) == records
    for unpack in False, True:
        assert by_id(read_all(source(tmp_path / "run=1", unpack=unpack))) == records
    named = sorted(tmp_path.rglob("part-0.*"))
    assert by_id(read_all(source(named))) == simple(len(records)).to_pylist()


@SOURCES
def test_partitions_hold_on_any_ranks_in_workers_and_with_whole_files(tmp_path, source):
    records = partitioned(source, tmp_path, ["n=1", "n=2", "n=x"], rows=70)
    assert_right_on_ranks(source(tmp_path, partitioning="hive"), records)
    copy = pickle.loads(pickle.dumps(indexed_of(source(tmp_path, partitioning="hive"))))
    assert next(copy.read(0, 1))[0] == records[0]
    data = Verbatim(source(tmp_path, partitioning="hive"), sharding="files", num_workers=2)
    assert sorted(text for batch in data.loader("train") for text in batch) == sorted(map(repr, records))


@SOURCES
def test_columns_choose_among_the_partition_keys_too(tmp_path, source):
    records = partitioned(source, tmp_path, ["lang=de/n=1", "lang=en/n=2"])
    for names in ["lang", "id"], ["n"], ["text"]:
        expected = [{name: record[name] for name in names} for record in records]
        assert repr(read_all(source(tmp_path, names, partitioning="hive"))) == repr(expected)
    with pytest.raises(ShardsError, match=r"has no column 'lang'.*partitioning=\"hive\""):
        indexed_of(source(sorted(tmp_path.rglob("part-0.*")), ["lang"]))
    with pytest.raises(ShardsError, match="partitioning='Hive'"):
        source(tmp_path, partitioning="Hive")


def test_other_values_in_folder_names_are_other_data(tmp_path):
    partitioned(Parquet, tmp_path, ["lang=de"])
    plain, before = (indexed_of(Parquet(tmp_path, partitioning=how)).fingerprint() for how in (None, "hive"))
    (tmp_path / "lang=de").rename(tmp_path / "lang=en")
    assert indexed_of(Parquet(tmp_path, partitioning="hive")).fingerprint() != before
    assert indexed_of(Parquet(tmp_path)).fingerprint() == plain


@SOURCES
def test_float32_is_kept_with_no_hook_and_by_transform_batch(tmp_path, source):
    class Kept(ShardedDataModule):
        def transform_batch(self, columns, split):
            return dict(columns)

    values = np.arange(100, dtype=np.float32) / 3
    path = write(source, tmp_path, pa.table({"x": values}))
    for kind in ShardedDataModule, Kept:
        (batch,) = kind(val=path, batch_size=100).loader("val")
        assert batch["x"].dtype == torch.float32 and batch["x"].tolist() == values.tolist()


@pytest.mark.parametrize("name", ["a.arrow", "a.feather", "a.arrows"])
def test_an_arrow_file_is_read_as_a_bare_path(tmp_path, name):
    path = save(tmp_path / name, simple(5), form="stream" if name == "a.arrows" else "file")
    with HttpServer(tmp_path) as server:
        for data in path, tmp_path, f"{server.url}/{name}":
            assert read_all(data) == simple(5).to_pylist()


def test_a_saved_data_set_of_one_split_or_several_is_read_as_a_bare_path(tmp_path):
    records = simple(40).to_pylist()
    for split in "test", "train":
        saved_dataset(tmp_path / split)
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert_right_on_ranks(tmp_path / "train", records)
    with HttpServer(tmp_path) as server:
        assert read_all(tmp_path) == read_all(f"{server.url}/") == records * 2
    (tmp_path / "train" / "more.json").write_text("{}")
    with pytest.raises(ShardsError, match=r"several formats: Arrow.*more\.json"):
        as_source(tmp_path / "train")


def test_arrow_files_beside_other_data_are_left_out_of_a_folder(tmp_path):
    paths = [write(Arrow, tmp_path, simple(3)), write(Parquet, tmp_path, simple(5))]
    assert read_all(tmp_path) == simple(5).to_pylist()
    for data in paths, tmp_path / "*":
        with pytest.raises(ShardsError, match="several formats"):
            as_source(data)


def text_partitions(root, name, content):
    for folder in ("label=0/lang=de", "label=1/lang=a%20b"):
        (root / folder).mkdir(parents=True)
        (root / folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return root


@pytest.mark.parametrize("unpack", [False, True])
def test_folder_names_give_keys_to_json(tmp_path, unpack):
    root = text_partitions(tmp_path / "data", "part-0.json.gz", b'{"x": 1}\n{"x": Infinity, "lang": "own"}\n')
    assert [list(record.items()) for record in read_all(JsonLines(root, unpack=unpack))] == [
        [("x", 1), ("label", 0), ("lang", "de")],
        [("x", np.inf), ("lang", "own"), ("label", 0)],
        [("x", 1), ("label", 1), ("lang", "a b")],
        [("x", np.inf), ("lang", "own"), ("label", 1)],
    ]
    assert read_all(root / "label=0/lang=de")[0] == {"x": 1}


@pytest.mark.parametrize("content", [b"x,y\n1,2\n", b"x,y\r1,2\r"])
@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({}, {"x": "1", "y": "2", "label": "1", "lang": "a b"}),
        ({"unpack": True}, {"x": "1", "y": "2", "label": "1", "lang": "a b"}),
        ({"types": "float32"}, {"x": 1, "y": 2, "label": 1, "lang": "a b"}),
        ({"types": {"label": "int64"}, "columns": ["label", "y"]}, {"label": 1, "y": "2"}),
        ({"types": "int64", "columns": ["label"]}, {"label": 1}),
        ({"columns": ["y"]}, {"y": "2"}),
    ],
)
def test_folder_names_give_columns_to_csv(tmp_path, content, options, last):
    source = Csv(text_partitions(tmp_path / "data", "part-0.csv.gz", content), **options)
    assert list(read_all(source)[-1].items()) == list(last.items())


@pytest.mark.parametrize("options", [{}, {"sharding": "files"}, {"num_workers": 1}])
@pytest.mark.parametrize(("name", "content"), [("0.csv", b"x\na\n"), ("0.jsonl", b'{"x": "a"}\n')])
def test_the_values_of_a_text_tables_folders_reach_the_batch(tmp_path, name, content, options):
    data = ShardedDataModule(text_partitions(tmp_path / "data", name, content), **options)
    assert sorted(lang for batch in data.loader("train") for lang in batch["lang"]) == ["a b", "de"]
