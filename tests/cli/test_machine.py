"""`cache` and `doctor`."""

import json
import os
import resource
import shutil
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest

from lightning_shards.base import machine
from lightning_shards.cache.folder import SEEK_TABLES
from lightning_shards.cache.jobs import Job
from lightning_shards.cache.node_store import NodeStore
from lightning_shards.cache.store import EntryKey, Store
from lightning_shards.cli import doctor
from lightning_shards.finding.discovery import find_files
from lightning_shards.storage.remote.cache import RemoteCache


def held(result):
    return {kind: usage["files"] for kind, usage in result.json["holds"].items() if usage["files"]}


def test_clear_takes_only_our_files_that_no_job_is_using(cli, numbers, tmp_path):
    cache = tmp_path / "cache"
    (numbers / "large.jsonl").write_text(f'"{"x" * (1 << 20)}"\n')
    assert cli("index", numbers, "--cache-dir", cache, "--json").json["records"] == 1004
    entry = next(cache.glob("index-*/??/*"))
    file = find_files([str(numbers)], [])[0]
    RemoteCache.under(cache, 1 << 20).put(file, {0: b"x" * file.size})
    (store := Store(cache, SEEK_TABLES)).put(EntryKey("a"), b"", [])
    live = NodeStore.find_or_build(cache, "source", Job([], None), lambda stream: stream.write(b"items") and "ab12")
    shutil.copy(live.items.path, live.items.path.with_stem("dead"))
    (abandoned := cache / f"index-v2/drafts/{'0' * 32}.abcdefgh.tmp").touch()
    os.utime(abandoned, (0, 0))
    foreign = [cache / "notes.txt", cache / "index-v2/mine.index", cache / f"{'0' * 32}.index", entry.with_stem("a")]
    for path in foreign:
        path.write_text("mine")
    with closing(store.draft(EntryKey("b"))) as running:
        before = {"indexes": 2, "seek_tables": 1, "drafts": 2, "remote_pages": 1, "shared_stores": 2}
        assert held(cli("cache", "--cache-dir", cache, "--json")) == before
        result = cli("cache", "clear", "--cache-dir", cache, "--json")
        assert running.publish([])
    assert (result.status, result.json["removed"]["files"]) == (0, 6)
    assert held(result) == {"drafts": 1, "shared_stores": 1}
    assert live.items.path.read_bytes() == b"items"
    assert all(path.exists() for path in foreign)


def test_clear_takes_what_earlier_versions_left(cli, tmp_path):
    cache, name = tmp_path / "cache", "0123456789abcdef" * 2
    for version in "release_1", "packs_1":
        shutil.copytree(Path(__file__).parents[1] / "stored" / version / "cache", cache, dirs_exist_ok=True)
    copy = f"unpacked-v1/{name}-{name[:16]}.copy"
    ours = [f"listings-v1/{name}.listing", f"fields-v1/{name}.npy", f"remote-v1/01/{name[2:]}", copy]
    ours += [f"{copy}.{name}.draft", "index-v1/drafts/tmpabcdefgh.tmp"]
    others = {f"models-v1/{name}.npy", f"index-vectors/{name}.index", f"index-v1/{name}.index.lock"}
    for path in (cache / one for one in [*ours, *others]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (0, 0))
    assert held(cli("cache", "clear", "--cache-dir", cache, "--json")) == {}
    assert {str(path.relative_to(cache)) for path in cache.rglob("*") if path.is_file()} == others


def test_clear_reports_what_it_cannot_remove(cli, numbers, monkeypatch):
    def refuse(path, missing_ok):
        raise PermissionError(13, "Permission denied")

    cli("index", numbers)
    monkeypatch.setattr("pathlib.Path.unlink", refuse)
    status, out, _ = cli("cache", "clear")
    assert status == 1
    assert "Removed 0 files" in out and "1 file could not be removed" in out and "Permission denied" in out


def test_a_cache_that_was_never_used_is_empty(cli):
    assert held(cli("cache", "--json")) == held(cli("cache", "clear", "--json")) == {}


def checks(result):
    return {check["name"]: check for check in result.json["checks"]}


@pytest.mark.parametrize(
    "quota", [{"cpu.max": "50000 100000"}, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}]
)
def test_doctor_gives_each_tight_limit_its_cure(cli, tmp_path, monkeypatch, quota):
    (tmp_path / "cpu").mkdir()
    for name, text in quota.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(doctor, "_INFINIBAND", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 8192))
    found = checks(cli("doctor", "--json"))
    cures = {"cores": "--cpus", "open files": "ulimit -n 8192", "locked memory": "ulimit -l"}
    for name, cure in cures.items():
        assert found[name]["status"] == "warning" and cure in found[name]["cure"]
    assert found["cores"]["value"].startswith("0.5 usable")
    assert "ulimit -n 8192" in cli("doctor").out


def test_doctor_fails_on_a_wrong_version_but_not_on_a_missing_extra(cli, monkeypatch):
    versions = {"lightning-shards": "1.0", "lightning": "2.6.1"}
    monkeypatch.setattr(doctor, "_installed", versions.get)
    monkeypatch.setattr(metadata, "requires", lambda name: ["lightning>=2.6", 'pyarrow>=16; extra == "parquet"'])
    result = cli("doctor", "--json")
    assert (result.status, checks(result)["pyarrow"]["status"]) == (0, "note")
    versions["lightning"] = "2.5.0"
    result = cli("doctor", "--json")
    assert (result.status, checks(result)["lightning"]["cure"]) == (1, "Run: pip install 'lightning>=2.6'")


def test_doctor_lists_each_package_once(cli, monkeypatch):
    needs = ['xarray; extra == "parquet"', 'xarray; extra == "s3"', 'lightning-shards[s3]; extra == "parquet"']
    monkeypatch.setattr(metadata, "requires", lambda name: needs)
    names = [check["name"] for check in json.loads(cli("doctor", "--json").out)["checks"]]
    assert names[-2:] == ["lightning-shards", "xarray"] and len(set(names)) == len(names)
