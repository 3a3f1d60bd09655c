"""The binary formats over HTTP, where each read is a request."""

import numpy as np
import pytest

from lightning_shards.formats.arrays import Arrays
from lightning_shards.formats.parquet import source as parquet
from lightning_shards.formats.parquet.source import Parquet
from lightning_shards.formats.tar.source import Tar
from tests.formats.test_parquet import save, simple
from tests.formats.test_tar import member, packed
from tests.reading import indexed_of, read_all
from tests.storage.http_server import HttpServer

ROWS = np.arange(3000).reshape(-1, 3)
CASES = {
    "groups.parquet": (Parquet, lambda path: save(path, simple(300), row_group_size=100)),
    "joined.parquet": (Parquet, lambda path: save(path, simple(2000))),
    "a.npy": (Arrays, lambda path: np.save(path, ROWS)),
    "stored.npz": (Arrays, lambda path: np.savez(path, x=ROWS, y=ROWS[:, 0])),
    "deflated.npz": (Arrays, lambda path: np.savez_compressed(path, x=ROWS, y=ROWS[:, 0])),
    "many.npz": (lambda path: Arrays(path, "arrays"), lambda path: np.savez(path, *ROWS[:100])),
    "a.tar": (Tar, lambda path: path.write_bytes(packed([member(f"{i}.x", bytes(70_000)) for i in range(4)]))),
}


@pytest.mark.parametrize("name", CASES)
def test_a_url_gives_the_records_and_fingerprint_of_the_local_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parquet, "_WHOLE_GROUP", 8 << 10)
    monkeypatch.setattr(parquet, "_JOINED_BLOCK", 16 << 10)
    source, write = CASES[name]
    write(tmp_path / name)
    with HttpServer(tmp_path) as server:
        local, remote = source(tmp_path / name), source(f"{server.url}/{name}")
        assert repr(read_all(remote)) == repr(read_all(local))
        assert indexed_of(remote).fingerprint() == indexed_of(local).fingerprint()


def test_indexing_a_tar_does_not_cost_a_request_for_each_image(tmp_path):
    (tmp_path / "a.tar").write_bytes(packed([member(f"{i}.jpg", bytes(150_000)) for i in range(60)]))
    with HttpServer(tmp_path) as server:
        assert indexed_of(Tar(f"{server.url}/a.tar")).records == 60
    assert len(server.requests) < 25
