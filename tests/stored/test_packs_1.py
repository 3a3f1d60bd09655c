"""Packed indexes of version 1 still open."""

import shutil
import sys

import pytest

from lightning_shards import JsonLines
from lightning_shards.sources.contract.indexed import IndexedSource
from tests.reading import decoded
from tests.stored.packs_1.make import FIXED_FOLDER, HERE, write_data


@pytest.mark.skipif(sys.platform != "linux", reason="the stored indexes are of paths under /proc")
def test_stored_packs_are_used_and_not_built_again(tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}

    records = write_data(tmp_path / "data", changed=True)
    cache = shutil.copytree(HERE / "cache", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    before = files()
    stored = IndexedSource(JsonLines(FIXED_FOLDER), cache)
    assert len(before) == 2 and files() == before
    assert [record for block in stored.read(0, len(stored.counts)) for record in decoded(stored, block)] == records
    assert stored.fingerprint() == IndexedSource(JsonLines(FIXED_FOLDER), tmp_path / "fresh").fingerprint()
