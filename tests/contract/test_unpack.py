import gzip
import json
import multiprocessing
import os
import resource
import signal
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from lightning_shards import Arrays, Arrow, Csv, JsonLines, Parquet, ShardedDataModule, Tar
from lightning_shards.base.errors import DataError, ResumeError
from lightning_shards.cache.checksums import size_on_disk
from lightning_shards.cache.folder import UNPACKED_COPIES, default_cache_dir, files_of
from lightning_shards.cli import main
from lightning_shards.storage.compression.zstd_frames import zstd
from lightning_shards.storage.unpacked import UnpackedFile
from tests.cache.test_index_cache import make_read_only
from tests.reading import indexed_of, read_all
from tests.storage.http_server import HttpServer

ROWS = [{"id": i, "text": f"record {i} " * (1 + i % 20)} for i in range(3000)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
TABLE = pa.table(
    {
        "id": range(3000),
        "text": [row["text"] if row["id"] % 9 else None for row in ROWS],
        "kind": pa.array([f"kind {i // 700}" for i in range(3000)]).dictionary_encode(),
        "tags": [[{"name": str(i), "at": 0.5}] * (i % 3) for i in range(3000)],
        "when": pa.array(range(3000), pa.timestamp("ms")),
    }
)


def copies():
    return sorted(Path(file.path) for file in files_of(UNPACKED_COPIES, default_cache_dir()))


def written(path, data):
    path.write_bytes(data)
    return path


def write_all(folder):
    (folder / "hive" / "lang=en").mkdir(parents=True)
    pq.write_table(TABLE, folder / "hive" / "lang=en" / "a.parquet", row_group_size=1000)
    feather.write_feather(TABLE, folder / "a.feather", chunksize=1000)
    np.savez_compressed(folder / "a.npz", x=np.arange(30_000).reshape(-1, 3), y=np.arange(10_000), z=np.zeros(2))
    written(folder / "a.jsonl.zst", zstd.compress(JSONL))
    written(folder / "a.tsv.gz", gzip.compress(b"a\tb\n" + b"1,5\t2\n" * 3000))
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jsonl", JSONL)
    with tarfile.open(folder / "a.tar.xz", "w:xz") as archive:
        archive.add(folder / "a.tsv.gz", "one.bin")


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        (JsonLines, "a.jsonl.zst", {}),
        (JsonLines, "a.zip", {}),
        (Csv, "a.tsv.gz", {}),
        (Tar, "a.tar.xz", {}),
        (Parquet, "hive", {}),
        (Parquet, "hive", {"partitioning": "hive", "columns": ["lang", "text"]}),
        (Arrow, "a.feather", {}),
        (Arrays, "a.npz", {"columns": ["y", "x"]}),
    ],
)
def test_a_copy_gives_the_same_records_from_blocks_that_can_all_be_entered(tmp_path, kind, name, options):
    write_all(tmp_path)
    source = kind(tmp_path / name, unpack=True, **options)
    assert repr(read_all(source)) == repr(read_all(kind(tmp_path / name, **options)))
    assert not indexed_of(source).joined.any()
    (copy,) = copies()
    made = copy.stat().st_ino
    plan = ShardedDataModule(source).plan()
    assert size_on_disk(plan.unpacked_bytes) == copy.stat().st_size
    assert "unpacked copies" in str(plan)
    assert copy.stat().st_ino == made


def test_files_that_need_no_copy_get_none(tmp_path):
    feather.write_feather(TABLE, tmp_path / "a.arrow", compression="uncompressed")
    assert read_all(Arrow(tmp_path / "a.arrow", unpack=True)) == TABLE.to_pylist()
    assert read_all(JsonLines(written(tmp_path / "a.jsonl", JSONL), unpack=True)) == ROWS
    assert not copies()


def test_other_columns_get_another_copy(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a.parquet")
    for column in "id", "text":
        assert read_all(Parquet(path, [column], unpack=True)) == TABLE.select([column]).to_pylist()


def test_a_holdout_stays_the_same(tmp_path):
    rows = [{"id": i, "noise": os.urandom(100).hex()} for i in range(45_000)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    packed, copied = (ShardedDataModule(Parquet(path, unpack=unpack), val=0.01) for unpack in (False, True))
    assert [batch["noise"] for batch in packed.loader("val")] == [batch["noise"] for batch in copied.loader("val")]


def test_a_remote_file_is_downloaded_once(tmp_path):
    written(tmp_path / "a.jsonl.zst", zstd.compress(JSONL))
    with HttpServer(tmp_path) as server:
        indexed = indexed_of(JsonLines(f"{server.url}/a.jsonl.zst", unpack=True))
        server.requests.clear()
        assert sum(map(len, indexed.read(0, len(indexed.counts)))) == 3000
        assert not server.requests


def test_a_changed_file_replaces_its_copy_and_errors_name_the_users_file(tmp_path):
    path = written(tmp_path / "a.jsonl.gz", gzip.compress(JSONL))
    before = indexed_of(JsonLines(path, unpack=True))
    written(path, gzip.compress(b'{"id": 1}\n{oops\n'))
    with pytest.raises(DataError, match=r"a.jsonl.gz has changed"):
        list(before.read(0, 1))
    with pytest.raises(DataError, match=r"a.jsonl.gz, line 2"):
        list(ShardedDataModule(JsonLines(path, unpack=True)).loader("train"))
    assert [copy.read_bytes()[:16] for copy in copies()] == [b'{"id": 1}\n{oops\n']


def test_a_truncated_file_leaves_no_copy(tmp_path):
    with pytest.raises(DataError, match="truncated or corrupt"):
        indexed_of(JsonLines(written(tmp_path / "a.jsonl.gz", gzip.compress(JSONL)[:-9]), unpack=True))
    assert not copies()


def two_formats(folder):
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet")
    written(folder / "a.jsonl.gz", gzip.compress(JSONL))
    return JsonLines(folder / "a.jsonl.gz", unpack=True), Parquet(folder / "a.parquet", unpack=True)


@pytest.mark.parametrize("number", [0, 1])
def test_a_cut_copy_is_made_again(tmp_path, number):
    source = two_formats(tmp_path)[number]
    running = indexed_of(source)
    (copy,) = copies()
    os.truncate(copy, JSONL.index(b'{"id": 900,'))
    with pytest.raises(DataError, match="gone or cut"):
        list(running.read(0, len(running.counts)))
    assert read_all(source) == ROWS


@pytest.mark.parametrize("number", [0, 1])
def test_a_changed_byte_in_a_copy_is_refused_when_it_is_read_and_the_next_run_makes_it_again(tmp_path, number):
    source = two_formats(tmp_path)[number]
    indexed_of(source)
    (copy,) = copies()
    copy.write_bytes(copy.read_bytes().replace(b"record 2000", b"record 2001", 1))
    assert indexed_of(source).records == 3000, "a start does not read the copy"
    with pytest.raises(DataError, match=r"unpacked copy of .*a\.\w+.* is damaged.*makes a new copy"):
        list(ShardedDataModule(source, on_error="skip", shuffle=False).loader("train"))
    assert read_all(source) == ROWS


def test_a_read_only_cache_serves_its_copies_and_is_named_if_one_is_missing(tmp_path, monkeypatch):
    present, missing = two_formats(tmp_path)
    ShardedDataModule(present, cache_dir=tmp_path / "cache").plan()
    make_read_only(tmp_path / "cache", monkeypatch)
    assert len(list(ShardedDataModule(present, batch_size=1000, cache_dir=tmp_path / "cache").loader("train"))) == 3
    with pytest.raises(DataError, match=r"a.parquet cannot be unpacked.*Read-only.*a folder that can be written"):
        ShardedDataModule(missing, cache_dir=tmp_path / "cache").plan()
    assert not copies()


def in_processes(work, count=1):
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_processes_that_start_together_make_one_copy(tmp_path):
    class Noting(JsonLines):
        def _unpacked_content(self, file):
            (tmp_path / f"made-by-{os.getpid()}").touch()
            yield from super()._unpacked_content(file)

    source = Noting(written(tmp_path / "a.jsonl.gz", gzip.compress(JSONL * 20)), unpack=True)
    assert in_processes(lambda: indexed_of(source), 4) == [0] * 4
    assert len(list(tmp_path.glob("made-by-*"))) == len(copies()) == 1


def test_a_kill_leaves_no_copy_and_the_next_run_clears_up(tmp_path):
    class Killed(JsonLines):
        def _unpacked_content(self, file):
            yield JSONL[:100_000]
            os.kill(os.getpid(), signal.SIGKILL)

    path = written(tmp_path / "a.jsonl.gz", gzip.compress(JSONL))
    assert in_processes(lambda: indexed_of(Killed(path, unpack=True))) == [-signal.SIGKILL]
    assert [copy.suffix for copy in copies()] == [".tmp"]
    assert read_all(JsonLines(path, unpack=True)) == ROWS
    assert [copy.suffix for copy in copies()] == [""]


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    source = JsonLines(written(tmp_path / "a.jsonl.gz", gzip.compress(JSONL)), unpack=True)

    def on_a_small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(DataError, match=r"a.jsonl.gz cannot be unpacked into .*unpacked-v2.*Make room"):
            indexed_of(source)

    assert in_processes(on_a_small_disk) == [0]
    assert not copies()
    assert read_all(source) == ROWS


def test_the_command_makes_and_removes_copies(tmp_path, capsys):
    path = written(tmp_path / "a.jsonl.gz", gzip.compress(JSONL))
    assert main(["plan", str(path), "--unpack", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unpacked_bytes"] == len(JSONL)
    indexed = indexed_of(JsonLines(path, unpack=True))
    assert isinstance(indexed.index.details.files[0].stored, UnpackedFile)
    assert main(["cache", "clear"]) == 0
    assert not copies()
    with pytest.raises(DataError, match="If the cache was cleared"):
        list(indexed.read(0, 1))


def test_a_checkpoint_from_before_unpacking_is_refused(tmp_path):
    path = written(tmp_path / "a.jsonl", JSONL)
    loader = ShardedDataModule(path).loader("train")
    next(iter(loader))
    with pytest.raises(ResumeError, match="unpack"):
        ShardedDataModule(JsonLines(path, unpack=True)).loader("train").load_state_dict(loader.state_dict())
