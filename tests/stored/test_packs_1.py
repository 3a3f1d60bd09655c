"""A run beside packed indexes of version 1 gives the same results."""

import shutil
import sys

import pytest

from lightning_shards import JsonLines
from lightning_shards.contract.indexed import IndexedSource
from tests.reading import decoded
from tests.stored.packs_1.make import FIXED_FOLDER, HERE, write_data


@pytest.mark.skipif(sys.platform != "linux", reason="the stored indexes are of paths under /proc")
def test_stored_packs_change_no_result_and_are_left_alone(tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in (cache / "index-v1").rglob("*") if path.is_file()}

    records = write_data(tmp_path / "data", changed=True)
    cache = shutil.copytree(HERE / "cache", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    before = files()
    stored = IndexedSource(JsonLines(FIXED_FOLDER), cache)
    assert len(before) == 2 and files() == before
    assert [record for block in stored.read(0, len(stored.counts)) for record in decoded(stored, block)] == records
    assert stored.fingerprint() == IndexedSource(JsonLines(FIXED_FOLDER), tmp_path / "fresh").fingerprint()
