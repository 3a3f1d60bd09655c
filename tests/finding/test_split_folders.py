import pytest

from lightning_shards import JsonLines, ShardsError
from lightning_shards.finding.split_folders import search_splits
from lightning_shards.finding.split_folders import splits_of as places_of
from tests.reading import read_all
from tests.storage.folders import below, doubts_of, put_all, zipped
from tests.storage.stores import on


def find_splits(*given, **options):
    return search_splits(*given, **options).paths


@pytest.mark.parametrize(
    ("split", "paths"),
    [
        (
            "train",
            "train.csv TRAIN.csv data/train-00000-of-00001.parquet c4-train.00001.json.gz x_train.npy train0.csv",
        ),
        ("train", "train/0.tar train/test_cases.jsonl en/train/a/b.csv train2017/a.csv split=train/0.parquet"),
        (
            "train",
            "dev_set/train.csv Training/a.csv TrainData.csv train.zip/test_1.csv all.zip/train.csv train.csv.zip",
        ),
        ("val", "val.csv valid.txt validation-0.parquet dev.tsv dev-clean/a.tar validation_matched/data-0.arrow"),
        ("test", "test.csv wiki.test.txt test/0.csv test/train/a.csv testset.csv"),
        (None, "latest.csv contest/a.csv interval.csv pretrain.csv trainval.txt train_test.csv device.csv eval.csv"),
    ],
)
def test_a_split_is_told_by_a_whole_word(split, paths):
    assert {path: (places_of([path])[0] or [None])[0] for path in paths.split()} == dict.fromkeys(paths.split(), split)


def splits_of(store, path="data"):
    found = find_splits(f"{store.url}/{path}", storage_options=store.options)
    return {split: below(paths) for split, paths in found.items()}


@on("disk", "file", "http", "s3", "hf", "memory")
def test_the_splits_of_a_hub_folder_are_found_and_can_be_read(store):
    files = {"x/train-10.jsonl": b"2\n", "x/train-9.jsonl": b"1\n", "x/dev é.jsonl": b"3\n", "test/a b.jsonl": b"4\n"}
    url = put_all(store, files | {"README.md": b"no", "dataset_infos.json": b"{}", "x/extra.jsonl": b"5\n"})
    assert splits_of(store) == splits_of(store, "data/")
    assert splits_of(store) == {
        "train": ["x/train-9.jsonl", "x/train-10.jsonl"],
        "val": ["x/dev é.jsonl"],
        "test": ["test"],
    }
    found = find_splits(url, storage_options=store.options)
    assert [read_all(JsonLines(paths, storage_options=store.options)) for paths in found.values()] == [[1, 2], [3], [4]]


@on("disk", "http")
def test_a_save_to_disk_folder_gives_a_folder_for_each_split(store):
    inside = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow", "dataset_info.json", "state.json"]
    splits = ["train", "validation", "test", "unsupervised"]
    put_all(store, ["dataset_dict.json", *(f"{split}/{name}" for split in splits for name in inside)])
    assert splits_of(store) == {"train": ["train"], "val": ["validation"], "test": ["test"]}


@on("disk")
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train_1/train.csv train_1/more.csv train_2/0.csv", {"train": ["train_1", "train_2"]}),
        ("dev_set/train.csv dev_set/a.csv", {"train": ["dev_set/train.csv"], "val": ["dev_set/a.csv"]}),
        ("train/a.csv train/val/b.csv", {"train": ["train"]}),
        ("train.zip test.csv.zip sample.csv", {"train": ["train.zip"], "test": ["test.csv.zip"]}),
        ("train.csv train.csv.zip train.zip", {"train": ["train.csv"]}),
        ("train-1.csv train-2.csv.zip", {"train": ["train-1.csv", "train-2.csv.zip"]}),
        ("train/1.csv train/1.csv.gz train/2", {"train": ["train"]}),
    ],
)
def test_no_file_is_in_two_splits_or_twice_in_one(store, names, expected):
    put_all(store, names.split())
    assert splits_of(store) == expected


@on("disk", "http")
@pytest.mark.parametrize("path", ["data", "data/all.zip", "data/all.zip/set"])
def test_the_splits_inside_a_zip_are_found(store, path):
    store.put("data/all.zip", zipped({"set/train/é.jsonl": "1\n", "set/test 1.jsonl": "2\n", "set/more.jsonl": "3\n"}))
    found = find_splits(f"{store.url}/{path}")
    assert {split: read_all(paths) for split, paths in found.items()} == {"train": [1], "test": [2]}
    assert not any(map(doubts_of, found.values()))


@on("disk")
def test_only_names_below_the_folder_count(store, tmp_path):
    put_all(store, ["train.csv", "a.csv"], "test/data")
    assert below(find_splits(tmp_path / "store/test/data").pop("train")) == ["train.csv"]
    assert list(splits_of(store, "test/data")) == ["train"]


def test_the_paths_keep_the_login_and_the_query_and_errors_do_not(store):
    put_all(store, ["train.jsonl", "test/0.jsonl", "none/a.jsonl"])
    start = store.url.replace("://", "://me:hidden@") + "/data"
    assert find_splits(f"{start}/?sig=hidden") == {
        "train": [f"{start}/train.jsonl?sig=hidden"],
        "test": [f"{start}/test?sig=hidden"],
    }
    with pytest.raises(ShardsError, match="has no splits") as caught:
        find_splits(f"{start}/none/?sig=hidden")
    assert "hidden" not in str(caught.value)


@on("disk", "http")
@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.csv b.csv", r"has no splits.*it holds .*a\.csv.*train=, val= and test="),
        ("de/train.csv en/train.csv", r"2 configurations .* train split: 'de', 'en'.*such as '.*data/de'"),
        ("train-0-of-3.csv train-2-of-3.csv", r"2 of 3 shards.*lacks .*train-1-of-3\.csv"),
        ("train-0.csv train-1.csv.lz4", r"train-1\.csv\.lz4 is named like a part of the train split"),
        ("train-0.parquet train-1", "train-1 is named like a part of the train split, but has no extension"),
    ],
)
def test_a_folder_whose_splits_are_unclear_is_refused(store, names, message):
    with pytest.raises(ShardsError, match=message):
        find_splits(put_all(store, names.split()))
