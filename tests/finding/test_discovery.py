import ntpath
import os
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import JsonLines, ShardsError
from lightning_shards.finding import disk
from lightning_shards.finding.discovery import find_files
from lightning_shards.storage.names import format_suffix, in_natural_order, natural_key
from tests.reading import indexed_of, read_all
from tests.storage.stores import on

everywhere = on("disk", "file", "http", "s3", "memory")

DATA = ["part-2.jsonl", "part-10.jsonl.gz", "sub/deep/part-1.jsonl", "sub/part-1.jsonl", "tail/é [1].jsonl"]
CLUTTER = [
    ".DS_Store",
    "._part-2.jsonl",
    "_SUCCESS",
    "part-2.jsonl.crc",
    "README.md",
    "README",
    "Thumbs.db",
    ".git/log.jsonl",
    "_temporary/0/part-2.jsonl",
    "__MACOSX/sub/._part-1.jsonl",
]


def found(store, pattern, suffixes=(".jsonl",)):
    files = find_files([f"{store.url}/{pattern}"], suffixes, store.options)
    return [unquote(file.name).rpartition("/data/")[2] for file in files]


@everywhere
def test_folders_and_globs_follow_the_same_rules_everywhere(store):
    for name in [*CLUTTER, *reversed(DATA)]:
        store.put(f"data/{name}", b"1\n")
    for pattern in ["data", "data/", "data/*", "data/**", "data/**/*", "d*"]:
        assert found(store, pattern) == found(store, pattern, ()) == DATA, pattern
    assert found(store, "data/part-*") == DATA[:2]
    assert found(store, "data/*.jsonl") == found(store, "data/part-[0-9].jsonl") == DATA[:1]
    assert found(store, "data/sub/**/*.jsonl") == DATA[2:4]
    assert found(store, "data/s*/part-1.jsonl") == DATA[3:4]
    for pattern in ["data/_temporary", "data/_temp*", "*/_temporary/*", "data/_temporary/0/part-2.jsonl"]:
        assert found(store, pattern) == ["_temporary/0/part-2.jsonl"], pattern


@everywhere
def test_names_with_spaces_accents_and_brackets_are_found(store):
    for name in ["set [a]/données [1].jsonl", "set [a]/données 1.jsonl", "set a/données 1.jsonl"]:
        store.put(f"data/{name}", b"1\n")
    assert found(store, "data/set [a]/données [1].jsonl") == ["set [a]/données [1].jsonl"]
    assert found(store, "data/set [a]/* 1.jsonl") == ["set [a]/données 1.jsonl"]
    assert len(found(store, "data/set [a]")) == 2


@everywhere
def test_empty_files_and_other_extensions_in_a_folder_are_passed_over(store):
    for name, data in {"a.jsonl": b"", "b.jsonl": b"1\n2\n", "c.png": b"\x89PNG"}.items():
        store.put(f"data/{name}", data)
    assert read_all(JsonLines(f"{store.url}/data", storage_options=store.options)) == [1, 2]


@everywhere
def test_what_is_not_there_is_named(store):
    store.put("data/a.png", b"1")
    store.put("data/lfs/a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    for path, message in {
        "data/*.jsonl": r"glob .*data/\*\.jsonl' matches no file",
        "nowhere/*.jsonl": r"glob .*nowhere/\*\.jsonl' matches no file",
        "data/b.jsonl": r"data/b\.jsonl does not exist",
        "data": r"data holds no data file with one of the extensions \.jsonl",
        "data/lfs/a.txt": r"a\.txt is a Git LFS pointer",
    }.items():
        with pytest.raises(ShardsError, match=message):
            indexed_of(JsonLines(f"{store.url}/{path}", storage_options=store.options))


@on("disk", "http")
def test_mixed_formats_are_listed(store):
    store.put("data/a.jsonl", b"1\n")
    store.put("data/b.txt", b"one\n")
    with pytest.raises(ShardsError, match=r"several formats.*a\.jsonl.*b\.txt"):
        indexed_of(f"{store.url}/data")


def test_a_list_keeps_its_order_and_may_not_repeat_a_file(store, tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n")
    paths = [store.put("c.jsonl", b"3\n"), tmp_path / "a.jsonl", store.put("b.jsonl", b"2\n")]
    assert read_all(paths) == [3, 1, 2]
    for repeated in paths[:2]:
        with pytest.raises(ShardsError, match="named twice"):
            read_all([*paths, repeated])


def test_home_and_relative_paths_are_found(tmp_path, monkeypatch):
    (tmp_path / "a b.jsonl").write_text("1\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in ["~/a b.jsonl", "~/*.jsonl", Path("~"), "a b.jsonl", "*.jsonl", ".", (tmp_path / "a b.jsonl").as_uri()]:
        assert read_all(path) == [1], path


@on("disk", "http")
def test_a_link_that_loops_does_not_repeat_records(store, tmp_path):
    store.put("data/a.jsonl", b"1\n")
    (tmp_path / "store/data/again").symlink_to(tmp_path / "store/data")
    if store.server:
        with pytest.raises(ShardsError, match="loop"):
            found(store, "data")
    else:
        assert found(store, "data") == found(store, "data/**/*.jsonl") == found(store, "data/*") == ["a.jsonl"]


@on("disk")
def test_a_folder_with_several_links_is_read_by_the_first_way_down(store, tmp_path):
    store.put("data/a/deep/0.jsonl", b"1\n")
    for name in ["a-link", "b"]:
        (tmp_path / "store/data" / name).symlink_to(tmp_path / "store/data/a/deep")
    assert found(store, "data") == ["a/deep/0.jsonl"]


@everywhere
def test_the_folders_that_a_glob_matches_are_read_one_after_another(store):
    for name in ["a/0.jsonl", "a-b/0.jsonl"]:
        store.put(f"data/{name}", b"1\n")
    assert found(store, "data/*") == ["a/0.jsonl", "a-b/0.jsonl"]
    assert found(store, "data") == found(store, "data/*/*") == ["a-b/0.jsonl", "a/0.jsonl"]


@pytest.mark.parametrize("name", ["", "a.jsonl"])
def test_a_pipe_is_refused(tmp_path, name):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(ShardsError, match=r"a\.jsonl is a pipe"):
        indexed_of(tmp_path / name)


def test_a_url_in_a_path_object_is_explained():
    with pytest.raises(ShardsError, match="lost a slash"):
        indexed_of(Path("s3://bucket/a.jsonl"))


@pytest.mark.parametrize(
    ("path", "drive"),
    [
        ("Z:\\data\\a.jsonl", "Z:\\"),
        ("Z:/data/*/*.jsonl", "Z:\\"),
        ("Z:\\", "Z:\\"),
        ("\\\\server\\share\\data", "\\\\server\\share\\"),
    ],
)
def test_a_path_on_a_missing_windows_drive_is_an_error(path, drive, monkeypatch):
    looks = iter(range(100))  # A loop without end runs out of them.
    absent = {"isdir": lambda path: next(looks) < 0, "lexists": lambda path: False}
    monkeypatch.setattr(disk, "os", SimpleNamespace(path=SimpleNamespace(**vars(ntpath) | absent), sep="\\"))
    with pytest.raises(ShardsError) as caught:
        find_files([path], ())
    assert f"{ntpath.normpath(path)} cannot be read: there is no drive or share {drive}. Connect" in str(caught.value)


@given(st.lists(st.text("0019a-/.é\x01", max_size=7)))
def test_local_and_remote_names_are_sorted_alike(names):
    paths = [f"/set1/{name}" for name in names]
    assert in_natural_order(paths) == sorted(paths, key=natural_key)


@on("s3")
def test_a_listing_goes_past_its_first_page(store):
    names = [f"part-{number}.jsonl" for number in range(1100)]
    for name in [*names, "", "empty/"]:
        store.put(f"data/{name}", b"1\n" if name.endswith("l") else b"")
    assert found(store, "data") == names
    assert any("continuation-token" in request.target for request in store.server.requests)
    assert len(store.server.requests) < 10


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("/data/A.JSONL.gz", ".jsonl"),
        ("/data/what?x=1.csv", ".csv"),
        ("/data/a.tgz", ".tar"),
        ("/data/a.1.2.csv.zst", ".csv"),
        ("/data.csv/a", ""),
        ("/data/.csv", ""),
        ("/data/.a.csv", ".csv"),
        ("/data/a.gz", ""),
        ("https://host/a.jsonl.gz?sig=a.b/c.d", ".jsonl"),
        ("https://host/a.csv?download", ".csv"),
        ("s3://bucket/a.parquet?versionId=1.2", ".parquet"),
        ("s3://bucket/part-?.tar", ".tar"),
    ],
)
def test_the_format_follows_from_the_name(name, suffix):
    assert format_suffix(name) == suffix
