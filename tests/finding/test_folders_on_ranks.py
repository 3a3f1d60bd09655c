"""Data sets as they are published, on 1 and 3 ranks and across a resume."""

import gzip

import pytest

from lightning_shards import JsonLines, Mix, ShardedDataModule
from lightning_shards.base.errors import ResumeError
from lightning_shards.contract.doubts import why_fewer_files
from lightning_shards.testing import check
from tests.reading import indexed_of
from tests.storage.folders import put_all, zipped
from tests.storage.stores import on

pytestmark = on("disk")


def lines(start, stop):
    return b"".join(b"%d\n" % number for number in range(start, stop))


PUBLISHED = {
    "metadata": ("", {"a.jsonl": lines(0, 25), "index.json": b"-1\n", "z/b.jsonl": lines(25, 50)}),
    "empty text": ("", {"0.jsonl": lines(0, 25), "1.jsonl": b"", "2.jsonl": lines(25, 50)}),
    "braces": ("/{08..09}.jsonl", {"08.jsonl": lines(0, 25), "09.jsonl": lines(25, 50), "10.jsonl": b"-1\n"}),
    "zipped file": ("/a.jsonl.zip", {"a.jsonl.zip": zipped({"a.jsonl": lines(0, 50)})}),
    "zipped folder": ("", {"a.zip": zipped({"a.jsonl": lines(0, 9), "b/c.jsonl": lines(9, 50), "state.json": "-1"})}),
}


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(("path", "files"), PUBLISHED.values(), ids=PUBLISHED)
def test_the_ranks_get_each_record_once(store, monkeypatch, path, files, world_size):
    monkeypatch.setattr(JsonLines, "_block_bytes", lambda self, file: 10)
    data = ShardedDataModule(put_all(store, files) + path, batch_size=4)
    loaders = [data.loader("train", rank=rank, world_size=world_size) for rank in range(world_size)]
    assert sorted(int(record) for loader in loaders for batch in loader for record in batch) == list(range(50))
    check(data, topologies=[(world_size, 0), (4 - world_size, 0)])


def saved_in_mid_epoch(data):
    """The state, and the batches that follow it."""
    loader = ShardedDataModule(data, batch_size=4).loader("train")
    batches = iter(loader)
    next(batches)
    return loader.state_dict(), [batch.tolist() for batch in batches]


def resumed(data, state):
    loader = ShardedDataModule(data, batch_size=4).loader("train")
    loader.load_state_dict(state)
    return [batch.tolist() for batch in loader]


def reason_for_refusing(data, state):
    with pytest.raises(ResumeError, match="files was") as refusal:
        resumed(data, state)
    indexed = indexed_of(data)
    reason = why_fewer_files(indexed.stored_files(), state["data"], indexed.fingerprint())
    assert str(refusal.value).endswith(reason)
    return reason


@pytest.mark.parametrize("wrap", [lambda paths: paths, lambda paths: Mix({"one": paths})], ids=["alone", "mix"])
@pytest.mark.parametrize("pattern", ["", "/*"])
def test_a_state_in_which_metadata_was_a_record_is_refused_with_a_cure_that_resumes_it(store, pattern, wrap):
    files = {"a.jsonl": lines(0, 9), "index.json": b"-1\n", "z/b.ndjson.gz": gzip.compress(lines(9, 20))}
    url = put_all(store, files)
    # The first release took these files from the folder, and a state does not hold their names.
    state, rest = saved_in_mid_epoch(wrap([f"{url}/{name}" for name in files]))
    reason = reason_for_refusing(wrap(url + pattern), state)
    assert f"{url}/index.json is left out as metadata" in reason and "in a list" in reason
    assert resumed(wrap([f"{url}/{name}" for name in files]), state) == rest


def test_metadata_is_not_blamed_for_another_change(store):
    url = put_all(store, {"a.jsonl": lines(0, 9), "index.json": b"-1\n"})
    state, _ = saved_in_mid_epoch(url)
    store.put("data/b.jsonl", b"9\n")
    assert "metadata" not in reason_for_refusing(url, state)
