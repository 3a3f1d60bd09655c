"""A zip is read as its file, or as a folder."""

import gzip
import io
import pickle
import random
import tracemalloc
import zipfile
from functools import cache

import numpy as np
import pytest

from lightning_shards import Arrays, Block, Csv, FileSource, JsonLines, ShardedDataModule, ShardsError
from lightning_shards.finding.discovery import find_files
from lightning_shards.testing import check
from tests.finding.test_discovery import CLUTTER, DATA
from tests.finding.test_listings import listed, other_rank, requests
from tests.formats.awkward import arrays, parquet, tar
from tests.reading import indexed_of, read_all
from tests.storage.folders import names_of, put_all, zipped
from tests.storage.stores import on

here_and_there = on("disk", "http")
either_method = pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED], ids=["deflate", "stored"])


@cache
def texts(count=300, size=8000):
    """They compress to half, so that a zip of them has several seek points."""
    draw = random.Random(0)
    return [draw.randbytes(size // 2).hex() for _ in range(count)]


def lines(count=300):
    return "".join(f'"{text}"\n' for text in texts(count)).encode()


@on("disk", "file", "http", "s3", "hf", "memory")
def test_a_zip_of_one_file_is_read_as_that_file(store):
    url = store.put("data/a.csv.zip", zipped({"a.csv": "x,y\n1,2\n", "__MACOSX/._a.csv": "\0", "README": "no"}))
    for path in [url, f"{store.url}/data", f"{store.url}/data/*.zip", f"{url}/a.csv", f"{url}/*.csv"]:
        source = Csv(path, storage_options=store.options) if store.options else path
        assert read_all(source) == [{"x": "1", "y": "2"}], path


@here_and_there
@pytest.mark.parametrize("member", ["-", "a", "a.tsv.zip"])
def test_the_zips_name_tells_the_format_if_its_only_members_does_not(store, member):
    url = store.put("data/a b.tsv.zip", zipped({member: "x\ty\n1,0\t2\n"}))
    assert read_all(url) == read_all(f"{store.url}/data") == [{"x": "1,0", "y": "2"}]


@here_and_there
def test_a_zip_follows_the_rules_of_a_folder(store):
    store.put("all.zip", zipped({f"data/{name}": "1\n" for name in [*CLUTTER, "index.json", *reversed(DATA)]}))
    for pattern in ["", "/data", "/data/", "/data/*", "/**", "/d*", "/**/*"]:
        assert names_of(store, f"all.zip{pattern}", (".jsonl", ".json")) == DATA, pattern
    assert names_of(store, "a*.zip/data/part-*") == DATA[:2]
    assert names_of(store, "all.zip/data/sub/{deep/,}part-1.jsonl") == DATA[2:4]
    assert names_of(store, "all.zip/data/tail/é [1].jsonl") == DATA[4:]
    assert names_of(store, "all.zip/data/_temporary") == ["_temporary/0/part-2.jsonl"]


@on("disk", "s3")
def test_a_folder_may_have_the_name_of_a_zip(store):
    put_all(store, ["a.zip/0.jsonl"])
    assert names_of(store, "data/a.zip") == names_of(store, "data/a.zip/0.jsonl") == ["a.zip/0.jsonl"]


MEMBERS = {
    "a.jsonl": lines,
    "a.jsonl.gz": lambda: gzip.compress(lines(), 1),
    "a.json": lambda: b"[" + b",".join(lines().split()) + b"]",
    "a.txt": lines,
    "a.csv": lambda: b"text\n" + lines(),
    "a.tar": lambda: tar((f"{number}.txt", text.encode()) for number, text in enumerate(texts())),
    "a.parquet": lambda: parquet(*([{"text": text} for text in texts()[at : at + 50]] for at in range(0, 300, 50))),
    "a.npy": lambda: arrays(np.save, np.frombuffer("".join(texts()).encode(), "u1").reshape(300, -1)),
}


@here_and_there
@either_method
@pytest.mark.parametrize("name", MEMBERS)
def test_a_large_member_has_the_records_of_the_file_wherever_it_is_cut(store, tmp_path, name, method):
    (tmp_path / name).write_bytes(data := MEMBERS[name]())
    url = store.put("all.zip", zipped({"README": "first", f"sub/{name}": data}, method))
    assert np.array_equal(read_all(url), read_all(tmp_path / name))
    assert (~indexed_of(url).joined).sum() >= 3


@here_and_there
def test_a_zip_keeps_the_guarantees(store):
    members = {"large.jsonl": lines(150), "empty.jsonl": b""} | {f"{n}.jsonl": f'"{n}"\n' for n in range(5)}
    check(JsonLines(store.put("all.zip", zipped(members))), topologies=[(1, 0), (3, 0)])


@here_and_there
@pytest.mark.parametrize("options", [{"worker_type": "process"}, {"worker_type": "thread"}, {"sharding": "files"}])
def test_workers_read_a_zip(store, options):
    url = store.put("all.zip", zipped({"a.jsonl": lines(150), "b.jsonl": '"b"\n'}))
    data = ShardedDataModule(url, batch_size=16, num_workers=2, **options)
    assert sorted(text for batch in data.loader("train") for text in batch) == sorted([*texts(150), "b"])


def test_an_index_of_members_can_be_pickled_for_spawned_workers(store):
    indexed = indexed_of(store.put("all.zip", zipped({"a.jsonl": lines(150), "b.jsonl": '"b"\n'})))
    copy = pickle.loads(pickle.dumps(indexed))
    assert sum(map(len, copy.read(0, len(copy.counts)))) == 151


@either_method
def test_a_block_is_read_without_what_lies_before_it(store, method):
    indexed = indexed_of(store.put("all.zip", archive := zipped({"a.jsonl": lines(900)}, method)))
    requests(store)
    middle = len(indexed.counts) // 2
    assert list(indexed.read(middle, middle + 1))
    assert store.server.sent < len(archive) / 5 and len(store.server.requests) <= 3


def test_a_large_member_is_never_in_memory_whole(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"a.txt": (b"x" * 9999 + b"\n") * 6400}))
    tracemalloc.start()
    try:
        indexed = indexed_of(tmp_path / "a.zip")
        assert sum(map(len, indexed.read(0, len(indexed.counts)))) == 6400
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@either_method
def test_a_member_seeks_as_a_file_does(tmp_path, method):
    (tmp_path / "a.zip").write_bytes(zipped({"a.bin": (data := lines())}, method))
    (member,) = find_files([str(tmp_path / "a.zip")], [".bin"])
    draw = random.Random(1)
    with member.open(5, 100) as stream:
        assert stream.read(300) == data[5:305]
        for at, size in ((draw.randrange(len(data)), draw.randrange(700_000)) for _ in range(20)):
            assert (stream.seek(at), stream.read(size)) == (at, data[at : at + size])
        assert (stream.seek(-3, io.SEEK_END), stream.read(), stream.read()) == (len(data) - 3, data[-3:], b"")


@pytest.mark.parametrize("path", ["all.zip", "all.zip/*.jsonl", ""])
def test_another_rank_asks_nothing_and_gets_no_credential(store, path):
    store.put("data/all.zip", zipped({"a.jsonl": "1\n"}))
    url = f"{store.url.replace('://', '://me:hidden@')}/data/{path}?sig=hidden"
    first = listed(url)
    assert b"hidden" not in pickle.dumps(first.to_share())
    requests(store)
    with other_rank(first).in_use():
        indexed = indexed_of(url)
        assert requests(store) == 0 and "hidden" not in indexed.locate(0)
        assert read_all(url) == [1]


def test_a_zip_goes_through_the_remote_cache(store):
    source = JsonLines(store.put("all.zip", zipped({"a.jsonl": lines()})), remote_cache="100MB")
    read_all(source), requests(store)
    assert read_all(source) == texts() and store.server.sent < 100


@here_and_there
@either_method
@pytest.mark.parametrize(("name", "count"), [("a.jsonl", 2), ("a.jsonl", 300), ("a.npy", 300)])
def test_a_member_that_fails_its_checksum_is_refused(store, method, name, count):
    archive = bytearray(zipped({name: MEMBERS[name]() if name == "a.npy" else lines(count)}, method))
    archive[archive.rindex(b"PK\1\2") + 16] ^= 1
    with pytest.raises(ShardsError, match=f"all.zip/{name}.*corrupt"):
        indexed_of(store.put("all.zip", bytes(archive)))


@here_and_there
def test_a_zip_that_changes_is_refused_in_a_run_and_indexed_again_after(store):
    url = store.put("all.zip", zipped({"a.jsonl": "1\n"}))
    indexed = indexed_of(url)
    store.put("all.zip", zipped({"0.txt": "", "a.jsonl": "2\n"}))
    with pytest.raises(ShardsError, match=r"all\.zip has changed"):
        list(indexed.read(0, 1))
    assert read_all(url) == [2]


def encrypted():
    archive = bytearray(zipped({"a.csv": "x\n"}))
    archive[archive.rindex(b"PK\1\2") + 8] |= 1
    return bytes(archive)


@here_and_there
@pytest.mark.parametrize(
    ("archive", "inner", "message"),
    [
        (zipped({"a.csv": "x\n"})[:-9], "", r"all\.zip is not a whole zip"),
        (encrypted(), "", r"all\.zip/a\.csv is encrypted.*Unzip it"),
        (zipped({"a.csv": "x\n"}, zipfile.ZIP_BZIP2), "", r"a\.csv is packed with bzip2"),
        (zipped({"a.csv": "x\n", "./a.csv": "y\n"}), "", r"a\.csv is in the zip twice"),
        (zipped({"a.csv.zip": "x", "b.csv.zip": "x"}), "", "A zip inside a zip"),
        (zipped({"a.csv.zip": "x"}), "", "A zip inside a zip"),
        (zipped({"a.pt": "x", "b.pt": "x"}), "", r"all\.zip/a\.pt.*Files"),
        (zipped({"a.csv": "x", "b.jsonl": "1"}), "", "several formats"),
        (zipped({"a.parquet": ""}), "", r"all\.zip/a\.parquet has 0 bytes"),
        (zipped({"a.parquet": "x", "_delta_log/0.json": "{}"}), "", r"all\.zip is a Delta table"),
        (zipped({}), "", r"all\.zip holds no data file"),
        (zipped({"sub/a.csv": "x"}), "/a.csv", r"all\.zip/a\.csv does not exist.* holds 'sub/'"),
        (zipped({"a.jsonl": "1\n{\n"}), "", r"all\.zip/a\.jsonl, line 2"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[-20:],
)
def test_what_cannot_be_read_is_named(store, archive, inner, message):
    with pytest.raises(ShardsError, match=message):
        list(ShardedDataModule(store.put("all.zip", archive) + inner).loader("train"))


@on("disk")
def test_a_zip_without_data_is_an_error_if_it_is_asked_for_and_else_passed_over(store):
    url = put_all(store, {"a.zip": zipped({"a.jsonl": "1\n"}), "b.zip": zipped({"a.pdf": "x", "b.pdf": "x"})})
    with pytest.raises(ShardsError, match=r"b\.zip holds no data file"):
        read_all(JsonLines(f"{url}/*.zip"))
    store.put("data/c.zip", zipped({"notes": "2\n"}))
    assert read_all(JsonLines(url)) == [1] and read_all(JsonLines(f"{url}/c.zip")) == [2]


@on("disk")
def test_a_gzip_file_with_the_name_of_a_zip_is_read_as_it_is(store):
    assert read_all(JsonLines(store.put("a.zip", gzip.compress(b"1\n")))) == [1]


@on("disk")
def test_arrays_takes_a_zip_of_npy_files_for_a_npz_file(store):
    url = store.put("data/a.zip", arrays(np.savez, x=np.arange(2), y=np.arange(2, 4)))
    assert read_all(Arrays(url)) == [{"x": 0, "y": 2}, {"x": 1, "y": 3}]
    for data in [url, Arrays(f"{url}/**/*.npy"), Arrays(f"{store.url}/data")]:
        with pytest.raises(ShardsError, match=r"x\.npy has rows.*y\.npy has rows"):
            read_all(data)


class FirstBytes(FileSource):
    suffixes = (".bin",)

    def scan(self, file):
        yield Block(1, 0, 2)

    def read_blocks(self, file, blocks):
        with file.open() as stream:
            yield [stream.read(2)]


@on("disk")
def test_a_users_format_gets_the_zip_that_is_named_and_the_members_that_are(store):
    url = store.put("data/a.zip", zipped({"a.bin": "in"}))
    assert read_all(FirstBytes(url)) == read_all(FirstBytes(f"{store.url}/data/*.zip")) == [b"PK"]
    assert read_all(FirstBytes(f"{url}/*")) == read_all(FirstBytes(f"{store.url}/data")) == [b"in"]
