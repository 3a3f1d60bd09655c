import gzip
import re
import warnings

import pytest

from lightning_shards import Csv, JsonLines, Parquet, ShardedDataModule
from tests.formats.awkward import parquet
from tests.reading import read_all
from tests.storage.folders import doubts_of, put_all, zipped
from tests.storage.stores import on

here_and_there = on("disk", "http")
TABLE = parquet([{"id": "1"}])


@here_and_there
@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"],
        ["train/0.parquet", "test/0.parquet"],
        ["split=train/0.parquet", "split=dev/0.parquet"],
    ],
)
def test_several_splits_given_as_one_are_read_with_a_warning(store, names):
    url = put_all(store, dict.fromkeys(names, TABLE))
    for data in [url, f"{url}/*", Parquet(f"{url}/**/*.parquet")]:
        (doubt,) = doubts_of(data)
        assert url in doubt and "splits_from=" in doubt and all(name in doubt for name in names)
    assert len(read_all(url)) == 2
    assert doubts_of([f"{url}/{name}" for name in names]) == doubts_of(f"{url}/*train*") == []


@on("disk")
def test_splits_from_is_named_only_where_it_would_find_the_splits(store):
    (doubt,) = doubts_of(put_all(store, ["training.jsonl", "eval.jsonl"]))
    assert "several splits" in doubt and "splits_from=" not in doubt


@on("disk")
def test_plain_folders_raise_no_doubt(store):
    names = ["train-0.jsonl", "latest.jsonl", "interval.jsonl", "Makefile", "notes", "sha256sums", "all.zip", "_0"]
    assert doubts_of(put_all(store, names, "test/data")) == []


@on("disk")
@pytest.mark.parametrize("sharding", ["auto", "files"])
def test_training_warns_once_on_one_rank(store, sharding):
    url = put_all(store, [f"{split}-{number}.jsonl" for split in ("train", "test") for number in range(3)])
    counts = []
    for rank in range(3):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(ShardedDataModule(url, sharding=sharding).loader("train", rank=rank, world_size=3))
        counts.append(sum("splits_from" in str(warning.message) for warning in caught))
    assert counts == [1, 0, 0]


@here_and_there
@pytest.mark.parametrize("part", ["a/000001_0", "a/part", "b/000000_0"])
def test_a_part_with_no_extension_is_left_out_with_a_warning_whose_cures_work(store, part):
    url = put_all(store, {"a/0.snappy.parquet": TABLE, part: TABLE, "a/_SUCCESS": b""})
    (doubt,) = doubts_of(url)
    assert f"{url}/{part} is left out" in doubt and len(read_all(url)) == 1
    assert doubts_of(f"{url}/*") == [doubt.replace(f"out of {url},", f"out of {url}/*,")]
    with_it, without = re.search(r"Parquet\('(.*)'\)\. If not, use '(.*)'", doubt).groups()
    assert (len(read_all(Parquet(with_it))), len(read_all(without))) == (2, 1)
    assert doubts_of(Parquet(with_it)) == doubts_of(without) == []


@here_and_there
def test_twins_are_read_twice_with_a_warning(store):
    packed = gzip.compress(b"1\n")
    url = put_all(store, {"1.jsonl": b"1\n", "1.jsonl.gz": packed, "2.jsonl": b"1\n", "2.jsonl.gz": packed})
    for data in [url, f"{url}/*.jsonl*"]:
        (doubt,) = doubts_of(data)
        assert f"both {url}/1.jsonl and {url}/1.jsonl.gz" in doubt and doubt.endswith("The same goes for 1 more.")
    assert read_all(url) == [1] * 4
    assert doubts_of(f"{url}/*.gz") == doubts_of([f"{url}/*.jsonl", f"{url}/*.gz"]) == []


@here_and_there
@pytest.mark.parametrize("copy", ["a.jsonl", "all/a.jsonl"])
def test_a_glob_that_matches_a_zip_and_what_was_unzipped_warns(store, copy):
    url = put_all(store, {"all.zip": zipped({"a.jsonl": "1\n"}), copy: b"1\n"})
    (doubt,) = doubts_of(f"{url}/*")
    assert f"both {url}/{copy} and {url}/all.zip/a.jsonl" in doubt
    assert read_all(url) == [1] and doubts_of(url) == []


@here_and_there
def test_a_zipped_file_beside_other_data_is_left_out_with_a_warning(store):
    archive = zipped({"b.csv": "x\nb\n"})
    url = put_all(store, {"a.csv": b"x\na\n", "a.csv.zip": archive, "b.csv.zip": archive})
    for data in [url, Csv(url)]:
        (doubt,) = doubts_of(data)
        assert doubt.startswith(f"{url}/b.csv.zip is left out") and "more" not in doubt
        assert read_all(data) == [{"x": "a"}]
    store.put("data/c.jsonl", b"1\n")
    assert doubts_of(JsonLines(url)) == doubts_of(f"{url}/*.csv") == []


@here_and_there
def test_a_glob_with_an_extension_takes_metadata_with_a_warning(store):
    url = put_all(store, {"a.json": b"1\n", "index.json": b"2\n"})
    (doubt,) = doubts_of(f"{url}/*.json")
    assert f"also matches {url}/index.json" in doubt and read_all(f"{url}/*.json") == [1, 2]
    assert doubts_of(url) == doubts_of(f"{url}/**/index.json") == []
