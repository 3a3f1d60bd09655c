"""What a folder's listing leaves out, and which folders it refuses."""

import glob
import gzip
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import Csv, JsonLines, Parquet, ShardedDataModule, ShardsError, TextLines
from lightning_shards.finding.discovery import find_files
from lightning_shards.storage.names import natural_key
from lightning_shards.storage.remote.client import Missing
from tests.formats.awkward import parquet
from tests.reading import indexed_of, read_all
from tests.storage.folders import names_of, put_all, zipped
from tests.storage.stores import on

here_and_there = on("disk", "http")
ROWS = [{"id": "1", "text": "a"}]
TABLE = parquet(ROWS)


@here_and_there
def test_metadata_is_left_out_of_a_folder_unless_it_is_named(store):
    metadata = ["dataset_infos.json", "index.json", "state.json", "sub/dataset_info.json", "dataset_dict.json"]
    url = put_all(store, dict.fromkeys(metadata, b'{"about": 0}') | {"a.jsonl": b"1\n", "sub/states.json": b"2\n"})
    assert read_all(url) == read_all(f"{url}/*") == read_all(f"{url}/**") == read_all(JsonLines(url)) == [1, 2]
    assert read_all(f"{url}/index.json") == read_all(f"{url}/ind*") == [{"about": 0}]


@here_and_there
def test_metadata_is_no_second_format_and_no_data(store):
    assert read_all(put_all(store, {"a.parquet": TABLE, "dataset_infos.json": b"{}"})) == ROWS
    with pytest.raises(ShardsError, match=r"alone/state\.json is left out as metadata\. If it is data, name it"):
        read_all(put_all(store, ["state.json"], "alone"))


@here_and_there
@pytest.mark.parametrize(
    ("chunk", "kind"),
    [
        ("shard.00000.mds", "Mosaic MDS"),
        ("shard.00000.mds.zstd", "Mosaic MDS"),
        ("chunk-0-0.bin", "LitData"),
        ("chunk-3-12.zstd.bin", "LitData"),
    ],
)
def test_another_loaders_chunks_are_refused_by_name(store, chunk, kind):
    url = put_all(store, {"train/index.json": b'{"shards": []}', f"train/{chunk}": b"\1\2", "stats.json": b"{}"})
    everything = [f"{url}/train/*", JsonLines(f"{url}/train/*")]
    for data in [url, JsonLines(url), f"{url}/train", f"{url}/train/{chunk}", *everything]:
        with pytest.raises(ShardsError, match=f"{chunk}.* {kind} format.*FromDataset"):
            read_all(data)


@here_and_there
@pytest.mark.parametrize("suffix", [".parquet", ".jsonl.gz", ".csv.zst", ".npy", ".tar", ".tgz", ".csv.zip"])
def test_a_shard_of_no_bytes_is_an_error(store, suffix):
    url = put_all(store, {f"0{suffix}": zipped({"a.csv": "x\n1\n"}), f"1{suffix}": b""})
    for data in [url, f"{url}/*", f"{url}/1{suffix}"]:
        with pytest.raises(ShardsError, match=f"data/1{suffix} has 0 bytes"):
            indexed_of(data)


@on("disk")
def test_a_shard_of_no_bytes_does_not_leave_the_format_to_a_side_file(store):
    with pytest.raises(ShardsError, match=r"0\.tar has 0 bytes"):
        read_all(put_all(store, {"0.tar": b"", "0_stats.json": b"{}"}))


@on("disk")
def test_a_shard_of_no_bytes_is_an_error_where_files_are_dealt_out_too(store):
    url = put_all(store, {"0.jsonl.gz": gzip.compress(b"1\n"), "1.jsonl.gz": b"", "2.jsonl.gz": b""})
    with pytest.raises(ShardsError, match=r"1\.jsonl\.gz has 0 bytes.*1 more"):
        ShardedDataModule(url, sharding="files").setup("fit")


@on("disk")
@pytest.mark.parametrize(("source", "suffix"), [(JsonLines, ".jsonl"), (TextLines, ".txt"), (Csv, ".csv")])
def test_an_empty_text_file_is_valid(store, source, suffix):
    url = put_all(store, {f"0{suffix}": b"", f"1{suffix}": b"true\nfalse\n"})
    assert read_all(url) == read_all(source(f"{url}/1{suffix}"))


@on("s3")
def test_an_empty_object_that_marks_a_folder_is_no_shard(store):
    url = put_all(store, {"t.parquet": b"", "t.parquet/day=1/0.parquet": TABLE})
    assert read_all(Parquet(url, storage_options=store.options)) == [row | {"day": 1} for row in ROWS]


@on("disk", "http", "s3", "hf")
def test_a_delta_table_is_read_only_as_a_list_of_files(store):
    parts = ["lake/t/day=1/old.parquet", "lake/t/day=1/live.parquet", "lake/plain/day=1/0.parquet"]
    url = put_all(store, dict.fromkeys(parts, TABLE) | {"lake/t/_delta_log/00000000000000000000.json": b"{}"})
    paths = ["", "/t", "/t/", "/t/**/*.parquet", "/t/day=1", "/t/day=1/*.parquet", "/t/day=*", "/*/day=1/*.parquet"]
    for path in paths:
        with pytest.raises(ShardsError, match=r"lake/t is a Delta table.*DeltaTable\('.*lake/t'\)\.file_uris\(\)"):
            read_all(Parquet(f"{url}/lake{path}", storage_options=store.options))
    for path in ["t/day=1/live.parquet", "plain", "plain/day=1"]:
        assert read_all(Parquet([f"{url}/lake/{path}"], ["id", "text"], storage_options=store.options)) == ROWS


def lock(monkeypatch, folder):
    """As chmod 0 does, which does not stop root."""
    scandir, lstat = os.scandir, os.lstat

    def guarded(call, is_locked):
        def guard(path, **options):
            if is_locked(os.fspath(path)):
                raise PermissionError(13, "Permission denied", path)
            return call(path, **options)

        return guard

    monkeypatch.setattr(os, "scandir", guarded(scandir, lambda path: path == folder))
    monkeypatch.setattr(os, "lstat", guarded(lstat, lambda path: os.path.dirname(path) == folder))


@on("disk")
@pytest.mark.parametrize("pattern", ["", "/**", "/**/*.jsonl", "/*/*.jsonl", "/*/0.jsonl"])
def test_a_subfolder_that_cannot_be_listed_is_an_error(store, monkeypatch, pattern):
    url = put_all(store, ["a/0.jsonl", "b/0.jsonl"])
    with monkeypatch.context() as patch:
        lock(patch, f"{url}/b")
        with pytest.raises(ShardsError, match="data/b cannot be listed: Permission denied"):
            names_of(store, f"data{pattern}")
        assert names_of(store, "data/a*/*.jsonl") == ["a/0.jsonl"]


@on("disk")
@pytest.mark.parametrize("name", ["lost+found", "_temporary"])
def test_a_glob_passes_a_locked_folder_that_holds_no_data(store, monkeypatch, name):
    url = put_all(store, ["a/0.jsonl", f"{name}/0.jsonl"])
    with monkeypatch.context() as patch:
        lock(patch, f"{url}/{name}")
        assert names_of(store, "data/**/*.jsonl") == names_of(store, "data/*/0.jsonl") == ["a/0.jsonl"]


FOLDERS = st.lists(st.sampled_from(["a", "b1", ".h", "_u"]), max_size=3)
FILES = st.tuples(FOLDERS, st.sampled_from(["2.x", "10.x", ".h.x", "_u.x", "a.y"]))
PATTERNS = st.tuples(
    st.lists(st.sampled_from(["*", "**", "a", "?1", ".*", "[a_]*"]), max_size=3),
    st.sampled_from(["*.x", "?.x", "[0-9]*.x", ".*.x", "2.x"]),
)


@settings(max_examples=60)
@given(st.lists(FILES, min_size=4, max_size=12), PATTERNS)
def test_a_glob_with_an_extension_matches_what_pythons_does(files, pattern):
    with tempfile.TemporaryDirectory() as root:
        for folders, name in files:
            Path(root, *folders).mkdir(parents=True, exist_ok=True)
            Path(root, *folders, name).touch()
        path = os.path.join(root, *pattern[0], pattern[1])
        try:
            names = [file.name for file in find_files([path], (".x",))]
        except Missing:
            names = []
        assert names == sorted(set(glob.glob(path, recursive=True)), key=natural_key)


def test_a_tokenizer_beside_text_is_no_data(tmp_path):
    for name in "book.txt", "vocab.txt", "merges.txt", "requirements.txt":
        (tmp_path / name).write_text(f"{name}\n")
    assert read_all(tmp_path) == ["book.txt"] and read_all(tmp_path / "vocab.txt") == ["vocab.txt"]
