"""Each file of a folder is read once, or is a known side file, or is named in an error."""

import gzip
import lzma
import os
import re
import struct
import time
import zipfile
import zlib

import pytest

from lightning_shards import Files, JsonLines, Parquet, ShardedDataModule, ShardsError, Tar, TextLines
from lightning_shards.base.errors import ResumeError
from tests.formats.awkward import parquet, tar
from tests.storage.folders import AsTheyAre, anywhere, folder_in, left_out_by, put_all, records_of, zipped
from tests.storage.stores import on

TABLE = parquet([{"id": "1"}])


@anywhere
def test_odd_names_are_data(store, as_zip):
    files = {"_Yq3.jsonl": b"1\n", "_x9/a.jsonl": b"2\n", "license/a.jsonl": b"3\n", "notice.jsonl": b"4\n"}
    assert records_of(folder_in(store, files | {"_temporary/0/a.jsonl": b"0\n"}, as_zip)) == [1, 2, 3, 4]


@anywhere
def test_classes_may_have_the_names_of_notes_and_files_any_medias_extension(store, as_zip):
    names = ["cat/1.heif", "cat/2.jxl", "license/3.tga", "notice/4.au", "notice/5.amr", "readme/6.jpg"]
    path = folder_in(store, dict.fromkeys([*names, "LICENSE", "cat/1.txt", "cat/README_en.txt"], b"x"), as_zip)
    files = Files(path, label="folder")
    assert [record["label"] for record in records_of(files)] == [0, 0, 1, 2, 2, 3]
    assert files.classes == ["cat", "license", "notice", "readme"]
    assert left_out_by(files).keys() == {"LICENSE", "1.txt", "README_en.txt"}


@anywhere
@pytest.mark.parametrize("part", ["part-1", "xab", "b/000000_0", "b.jsonl.zip", "b.jsonl.lz4", "e.jsonl.1", "a2.zip"])
def test_what_may_be_a_part_is_an_error_with_a_cure(store, as_zip, part):
    path = folder_in(store, {"a1.jsonl": b"1\n", part: b"2\n"}, as_zip)
    for data in path, JsonLines(path):
        with pytest.raises(ShardsError, match=f"{part} may be data") as caught:
            records_of(data)
    assert records_of(re.search("If not, use '(.*)'", str(caught.value))[1]) == [1]
    if "." not in part:
        assert sorted(records_of(JsonLines(re.search(r"JsonLines\('(.*?)'", str(caught.value))[1]))) == [1, 2]


@on("disk")
def test_an_unknown_format_is_left_out_only_if_the_source_is_named(store):
    path = put_all(store, ["a.jsonl", "b.avro"])
    with pytest.raises(ShardsError, match=r"b\.avro is of another format.*JsonLines\(folder\)"):
        records_of(path)
    assert records_of(JsonLines(path)) == [1] and left_out_by(JsonLines(path)) == {"b.avro": "of another format"}


@anywhere
def test_side_files_are_left_out_and_listed_unless_they_are_named(store, as_zip):
    notes = ["md5sums.txt", "README_en.txt", "SHA256SUMS", "_SUCCESS"]
    metadata = ["metadata.json", "stats.json", "dataset_info.json"]
    others = ["Makefile", "load.py", "a.json.md5", "a.json.zip"]
    path = folder_in(store, dict.fromkeys(notes + metadata + others, b"0\n") | {"a.json": b"1\n"}, as_zip)
    assert records_of(path) == records_of(f"{path}/*.json") == [1]
    assert left_out_by(path).keys() == {*notes, *metadata, *others}
    assert left_out_by(f"{path}/*.json") == dict.fromkeys(metadata, "metadata")
    assert records_of(f"{path}/metadata.json") == records_of(f"{path}/**/stats.json") == [0]
    assert records_of(f"{path}/md5sums.txt") == ["0"]


@on("disk")
def test_a_glob_for_text_passes_notes_and_one_for_markdown_takes_them(store):
    path = put_all(store, {"a.txt": b"a\n", "README.txt": b"b\n", "README.md": b"c\n", "license_plates.txt": b"d\n"})
    assert records_of(f"{path}/*.txt") == ["a", "d"] and records_of(TextLines(f"{path}/*.md")) == ["c"]


@anywhere
@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("00000-of-00004 00001-of-00004 00003-of-00004", "3 of 4 shards.*lacks .*a-00002-of-00004"),
        ("00001-of-00003 00003-of-00003", "lacks .*a-00002-of-00003"),
        ("00000-of-00001 00000-of-00002 00001-of-00002", "00000-of-00001.* and .*00000-of-00002.*two writes"),
        ("00000-of-00001-0a1b2c3d4e 00000-of-00001-9f8e7d6c5b", "two writes"),
    ],
)
def test_shards_are_held_to_their_names(store, as_zip, shards, message):
    names = [f"a-{shard}.jsonl" for shard in shards.split()]
    path = folder_in(store, dict.fromkeys(names, b"1\n"), as_zip)
    for data in path, f"{path}/a-*.jsonl":
        with pytest.raises(ShardsError, match=message):
            records_of(data)
    assert len(records_of([f"{path}/{name}" for name in names])) == len(names)


@on("disk")
def test_a_glob_may_choose_some_shards_and_an_empty_one_counts(store):
    path = put_all(store, {f"a-{number}-of-4.jsonl": b"%d\n" % number * (number < 4) for number in range(1, 5)})
    assert records_of(path) == [1, 2, 3] and records_of(f"{path}/a-[12]-*") == [1, 2]


@anywhere
def test_compressed_copies_come_once_if_they_are_the_same(store, as_zip):
    files = {"1.jsonl": b"1\n", "1.jsonl.gz": gzip.compress(b"1\n"), "2.jsonl.gz": gzip.compress(b"2\n")}
    path = folder_in(store, files | {"2.jsonl.xz": lzma.compress(b"2\n")}, as_zip)
    assert records_of(path) == records_of(f"{path}/*.jsonl*") == [1, 2]
    assert left_out_by(path) == dict.fromkeys(["1.jsonl.gz", "2.jsonl.xz"], "the same as another file")
    assert records_of([f"{path}/1.jsonl", f"{path}/1.jsonl.gz"]) == [1, 1]
    folder_in(store, files | {"2.jsonl.xz": lzma.compress(b"3\n" * 99)}, as_zip)
    with pytest.raises(ShardsError, match=r"2\.jsonl\.gz and .*2\.jsonl\.xz, which .* differ"):
        records_of(path)


def test_a_warm_start_opens_no_copy(store):
    path = put_all(store, {"1.jsonl": b"1\n", "1.jsonl.gz": gzip.compress(b"1\n"), "notes.md": b"a"})
    records_of(path)
    store.server.requests.clear()
    assert records_of(path) == [1]
    opened = [one.target for one in store.server.requests if one.range not in (None, (0, 1))]
    assert all(target.endswith("1.jsonl") for target in opened)


@on("disk", "http")
@pytest.mark.parametrize("copy", ["a.jsonl", "all/a.jsonl"])
def test_a_zip_and_what_was_unzipped_come_once(store, copy):
    path = put_all(store, {"all.zip": zipped({"a.jsonl": "1\n"}), copy: b"1\n"})
    assert records_of(path) == records_of(f"{path}/*") == [1]


@on("disk")
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_a_sibling_comes_once(store, link):
    path = put_all(store, {"1.jsonl": b"1\n", "2.jsonl": b"2\n", "3.jsonl": b"2\n"})
    link(f"{path}/2.jsonl", f"{path}/latest.jsonl")
    assert records_of(path) == [1, 2, 2] and left_out_by(path).keys() == {"latest.jsonl"}


@on("disk")
def test_a_link_to_a_picture_comes_once_in_its_class(store):
    path = put_all(store, ["cat/1.jpg", "dog/2.jpg"])
    for name in "cat/0.jpg", "dog/1.jpg":
        os.symlink(f"{path}/cat/1.jpg", f"{path}/{name}")
    assert len(records_of(Files(path))) == 2
    assert Files(path, label="folder").labels.tolist() == [0, 1, 1]


def test_snapshots_of_a_hubs_cache_come_once_if_they_are_the_same(tmp_path):
    cache = tmp_path / "datasets--me--set"
    for folder in "blobs", "refs", "snapshots/1a", "snapshots/2b":
        (cache / folder).mkdir(parents=True)
    for name, text in {"blobs/01": "1\n", "blobs/02": "2\n", "refs/main": "2b"}.items():
        (cache / name).write_text(text)
    for snapshot in "1a", "2b":
        (cache / "snapshots" / snapshot / "a.jsonl").symlink_to("../../blobs/01")
    assert records_of(cache) == [1]
    (cache / "snapshots/2b/a.jsonl").unlink()
    (cache / "snapshots/2b/a.jsonl").symlink_to("../../blobs/02")
    with pytest.raises(ShardsError, match=r"several revisions.*1a.*2b"):
        records_of(cache)
    assert records_of(cache / "snapshots/2b") == [2]


@anywhere
@pytest.mark.parametrize(
    ("kind", "side", "name"),
    [
        ("Hudi", ".hoodie/hoodie.properties", "0.parquet"),
        ("Iceberg", "metadata/v1.metadata.json", "0.parquet"),
        ("Iceberg", "metadata/snap-1.avro", "00000-0-0a1b2c3d-0a1b-4c3d-8e9f-0a1b2c3d4e5f.parquet"),
    ],
)
def test_a_table_that_keeps_replaced_files_is_read_only_as_a_list(store, as_zip, kind, side, name):
    path = folder_in(store, {f"t/{side}": b"{}", f"t/data/{name}": TABLE}, as_zip)
    is_seen_from_inside = name != "0.parquet" or not store.server
    for data in [path, Parquet(f"{path}/t"), f"{path}/t/**/*.parquet", *[f"{path}/t/data"] * is_seen_from_inside]:
        with pytest.raises(ShardsError, match=f"/t is an? {kind} table.*list"):
            records_of(data)
    assert len(records_of([f"{path}/t/data/{name}"])) == 1


@on("disk", "http")
def test_an_archive_is_no_record_unless_it_is_asked_for(store):
    path = store.put("photos.tgz", gzip.compress(tar([("cat/1.jpg", b"x")])))
    with pytest.raises(ShardsError, match=r"photos\.tgz is an archive"):
        records_of(Files(path, label="folder"))
    assert len(records_of(Files(path, match="*"))) == 1


@on("disk")
def test_numbered_frames_of_a_tar_stay_one_record(store):
    path = store.put("a.tar", tar([(f"clip{clip}.{frame}.jpg", b"x") for clip in range(2) for frame in range(3)]))
    assert [len(record) for record in records_of(Tar(path))] == [4, 4]


@on("disk")
def test_a_file_that_is_rewritten_during_an_epoch_is_an_error(store):
    path = put_all(store, ["1.jpg", "2.jpg"])
    os.utime(f"{path}/1.jpg", (time.time() + 1000,) * 2)
    loader = AsTheyAre(val=Files(path), on_error="shrink").loader("val")
    time.sleep(0.03)  # A disk's clock moves in ticks.
    os.chmod(f"{path}/2.jpg", 0o600)
    assert sum(map(len, loader)) == 2
    store.put("data/2.jpg", b"2\n")
    with pytest.raises(ShardsError, match=r"2\.jpg has changed since this run"):
        list(loader)
    assert records_of(Files(path))[1]["bytes"] == b"2\n"


@on("disk", "http")
@pytest.mark.parametrize("has_unicode", [True, False])
def test_shift_jis_names_keep_their_classes_apart(store, tmp_path, has_unicode):
    classes = ["表現", "表示"]  # The second byte of their first character is a backslash.
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number, name in enumerate(classes):
            info, unicode = zipfile.ZipInfo(f"QQQ{number}/1.jpg"), f"{name}/1.jpg"
            field = struct.pack("<BI", 1, zlib.crc32(unicode.encode("shift_jis"))) + unicode.encode()
            info.extra = struct.pack("<HH", 0x7075, len(field)) + field if has_unicode else b""
            archive.writestr(info, b"x")
    data = (tmp_path / "a.zip").read_bytes()
    for number, name in enumerate(classes):
        data = data.replace(b"QQQ%d" % number, name.encode("shift_jis"))
    files = Files(store.put("a.zip", data), label="folder")
    assert sorted(record["label"] for record in records_of(files)) == [0, 1]
    assert (files.classes == classes) == has_unicode


@on("disk")
def test_a_state_that_counted_a_copy_is_refused_with_a_cure_that_resumes_it(store):
    path = put_all(store, {"1.jsonl": b"1\n2\n", "1.jsonl.gz": gzip.compress(b"1\n2\n")})
    both = [f"{path}/1.jsonl", f"{path}/1.jsonl.gz"]
    state = ShardedDataModule(both).loader("train").state_dict()
    with pytest.raises(ResumeError, match=r"has changed.*1\.jsonl\.gz is left out.*in a list"):
        ShardedDataModule(path).loader("train").load_state_dict(state)
