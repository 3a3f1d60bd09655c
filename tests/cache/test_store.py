"""The store itself, and what holds for every kind of entry."""

import gzip
import os
import random
import tempfile
import threading
import time
import warnings
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from lightning_shards import Files, Holdout, JsonLines, ShardedDataModule, read_files
from lightning_shards.base.errors import OptionError
from lightning_shards.cache import store as store_module
from lightning_shards.cache.folder import INDEXES, KINDS, cache_path, files_of
from lightning_shards.cache.modes import read_bits
from lightning_shards.cache.store import EntryKey, Store
from lightning_shards.cli import main

KEY = EntryKey("name", "1")
PAGE = 16 << 10


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache", INDEXES)


@pytest.fixture
def public():
    """A folder that anyone may enter, which pytest's are not."""
    previous = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)
    os.umask(previous)


@pytest.mark.parametrize("size", [0, 1, PAGE - 1, PAGE, PAGE + 1, 3 * PAGE, 100_000])
def test_any_part_of_an_entry_comes_back_however_it_was_written(store, size):
    rng = random.Random(size)
    content = rng.randbytes(size)
    cuts = [0, *sorted(rng.choices(range(size + 1), k=5)), size]
    with closing(store.draft(KEY)) as draft:
        for number in range(6):
            draft.write(content[cuts[number] : cuts[number + 1]])
        assert store.get(KEY) is None
        assert draft.publish([])
    assert store.get(KEY) == content
    with closing(store.open(KEY)) as entry:
        for _ in range(50):
            offset, length = rng.randrange(size + 9), rng.randrange(2 * PAGE)
            assert entry.read(offset, length) == content[offset : offset + length]


def test_a_cut_or_changed_entry_is_absent(store):
    store.put(KEY, bytes(2 * PAGE + 5), [])
    (path,) = (Path(entry.path) for entry in store.entries())
    sound = path.read_bytes()
    places = [0, PAGE, *range(2 * PAGE, len(sound))]
    changed = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in places]
    for damaged in [*changed, *(sound[:at] for at in places), sound[PAGE:], sound + sound]:
        path.write_bytes(damaged)
        assert store.get(KEY) is None


def test_an_entry_of_another_stamp_or_version_is_absent(store, tmp_path):
    store.put(KEY, b"old", [])
    assert store.get(KEY._replace(stamp="2")) is None
    assert Store(tmp_path / "cache", INDEXES._replace(version=99)).get(KEY) is None
    store.put(KEY._replace(stamp="2"), b"new", [])
    assert (store.get(KEY), len(list(store.entries()))) == (None, 1)


def test_a_long_wait_for_a_lock_says_what_it_waits_for(store, monkeypatch):
    monkeypatch.setattr(store_module, "_PATIENCE", 0.05)
    is_held, has_warned, messages = threading.Event(), threading.Event(), []

    def other_job():
        with store.lock(KEY):
            is_held.set()
            has_warned.wait(60)

    monkeypatch.setattr(warnings, "warn", lambda message, **_: (messages.append(message), has_warned.set()))
    (thread := threading.Thread(target=other_job)).start()
    is_held.wait(60)
    with store.lock(KEY) as is_alone:
        assert not is_alone and not messages
    with store.lock(KEY, "indexing a.jsonl") as is_alone:
        assert is_alone
    thread.join()
    assert len(messages) == 1 and all(part in messages[0] for part in ("indexing a.jsonl", store.folder, "suspended"))


def modes_after_a_run(public, file_mode, folder_mode):
    """Of each kind's entries."""
    (data := public / "data").mkdir()
    rng = random.Random(0)
    lines = "".join(f'{{"user": "{rng.randbytes(50).hex()}"}}\n' for _ in range(11_000)).encode()
    (data / "a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    with zipfile.ZipFile(data / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/b.jsonl", lines)
    for path in data.iterdir():
        path.chmod(file_mode)
    data.chmod(folder_mode)
    cache = public / "cache"
    ShardedDataModule(
        JsonLines(data / "a.jsonl.gz", unpack=True), val=Holdout(0.1, group="user"), cache_dir=cache
    ).plan()
    ShardedDataModule(data / "b.zip", cache_dir=cache).plan()
    # A folder that has only just changed is not cached.
    while not list(cache.glob("listings-*/??/*")):
        time.sleep(0.05)
        Files(data / "*.gz").index(cache)
    return {kind.name: {os.stat(file.path).st_mode & 0o777 for file in files_of(kind, cache)} for kind in KINDS[:5]}


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "of_content", "of_listing"),
    [
        (0o644, 0o755, 0o644, 0o644),
        (0o600, 0o755, 0o600, 0o644),
        (0o644, 0o750, 0o640, 0o640),
        (0o644, 0o700, 0o600, 0o600),
    ],
)
def test_no_entry_is_more_readable_than_its_source(public, file_mode, folder_mode, of_content, of_listing):
    modes = modes_after_a_run(public, file_mode, folder_mode)
    assert modes.pop("listings") == {of_listing}
    assert modes == {kind: {of_content} for kind in modes}


def test_a_link_counts_as_its_target_and_another_group_or_a_url_gives_no_right(public):
    (public / "a").touch(0o640)
    (public / "link").symlink_to("a")
    group = (public / "a").stat().st_gid
    assert read_bits([str(public / "link")], group, 0o777) == 0o040
    assert read_bits([str(public / "a")], group + 1, 0o777) == read_bits(["s3://b/a"], group, 0o777) == 0


def test_no_entry_is_more_readable_than_the_cache_folder(public):
    (public / "cache").mkdir(0o750)
    (store := Store(public / "cache", INDEXES)).put(KEY, b"", [str(public)])
    assert [os.stat(entry.path).st_mode & 0o777 for entry in store.entries()] == [0o640]


def test_a_table_stays_as_private_as_its_most_private_file(public):
    for name, mode in ("a.jsonl", 0o600), ("b.jsonl", 0o644):
        (public / name).write_text("1\n")
        (public / name).chmod(mode)
        JsonLines(public / name).index(public / "cache")
    assert [os.stat(file.path).st_mode & 0o777 for file in files_of(INDEXES, public / "cache")] == [0o600]


def test_two_users_do_not_replace_each_others_private_entries(store, monkeypatch):
    store.put(KEY, b"mine", ["s3://b/a"])
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: 54321)
        assert store.get(KEY) is None
        store.put(KEY, b"theirs", ["s3://b/a"])
    assert store.get(KEY) == b"mine"


@pytest.mark.parametrize("cache_dir", ["s3://b/c", Path("s3://b/c"), "https://user:HUSH@127.0.0.1/c"])
def test_a_url_as_cache_dir_is_refused(tmp_path, monkeypatch, capsys, cache_dir):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text("1\n")
    with pytest.raises(OptionError, match=r"cache_dir is a URL.*local or mounted folder"):
        ShardedDataModule("a.jsonl", cache_dir=cache_dir).plan()
    with pytest.raises(OptionError, match="cache_dir is a URL"):
        read_files("a.jsonl", cache_dir=cache_dir)
    assert main(["index", "a.jsonl", "--cache-dir", str(cache_dir)]) != 0
    message = capsys.readouterr().err
    assert "is a URL" in message and "HUSH" not in message
    assert os.listdir() == ["a.jsonl"]
    assert cache_path("run:3") == tmp_path / "run:3"
