"""Arrays as pandas and Keras save them: in Fortran order, and with several splits in one .npz file."""

import gzip

import numpy as np
import pytest

from lightning_shards import Arrays, ShardedDataModule, ShardsError
from lightning_shards.formats import arrays
from lightning_shards.formats.numpy import fortran, npy
from tests.formats.test_arrays import FORMS, PADDED, SAVERS, TOKENS, assert_same_rows, npy_bytes
from tests.formats.test_arrow import assert_right_on_ranks
from tests.formats.windows import peak_of_a_pass, record_reads
from tests.reading import indexed_of, read_all
from tests.storage.http_server import HttpServer

FORTRAN = {
    "tokens": TOKENS,
    "images": FORMS["images"],
    "big-endian": FORMS["big-endian"],
    "strings": FORMS["strings"].reshape(-1, 2),
    "structured": FORMS["structured"].reshape(-1, 2).astype(PADDED),
    "wide": np.arange(30_000, dtype=np.float32).reshape(3, -1),
}
WRITERS = {
    "a.npy": np.save,
    "a.npy.gz": lambda path, array: path.write_bytes(gzip.compress(npy_bytes(array))),
    "stored.npz": lambda path, array: np.savez(path, x=array, y=np.arange(len(array))),
    "deflated.npz": lambda path, array: np.savez_compressed(path, x=array, y=np.arange(len(array))),
}
FILES = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture
def small_reads(monkeypatch):
    monkeypatch.setattr(arrays, "_DEFLATED_BLOCK", 1000)
    monkeypatch.setattr(Arrays, "_block_bytes", lambda self, file: 1000)
    for name, value in {"_SCATTERED": 3000, "_ONE_PASS": 3000, "_DISK_GAP": 1400, "_STORE_GAP": 1400}.items():
        monkeypatch.setattr(fortran, name, value)
    monkeypatch.setattr(npy, "CHUNK", 8000)


def save_fortran(path, array):
    """Returns the records."""
    WRITERS[path.name](path, np.asfortranarray(array))
    return [{"x": row, "y": np.int64(at)} for at, row in enumerate(array)] if path.suffix == ".npz" else list(array)


@FILES
@pytest.mark.parametrize("form", FORTRAN)
def test_an_array_in_fortran_order_gives_its_rows(tmp_path, small_reads, name, form):
    save_fortran(tmp_path / name, FORTRAN[form])
    rows = [record["x"] if name.endswith(".npz") else record for record in read_all(Arrays(tmp_path))]
    assert_same_rows(rows, FORTRAN[form])
    assert rows[0].flags.c_contiguous and rows[0].flags.writeable


@FILES
def test_fortran_rows_come_once_on_any_ranks_and_from_a_url(tmp_path, small_reads, name):
    records = save_fortran(tmp_path / name, TOKENS)
    assert_right_on_ranks(local := Arrays(tmp_path / name), records)
    with HttpServer(tmp_path) as server:
        assert repr(read_all(remote := Arrays(f"{server.url}/{name}"))) == repr(records)
        assert indexed_of(remote).fingerprint() == indexed_of(local).fingerprint()
    assert ("ascontiguousarray" in (indexed_of(local).index.advice or "")) == (name in ("a.npy.gz", "deflated.npz"))


def test_fortran_order_gives_the_batches_of_c_order(tmp_path):
    np.save(tmp_path / "c.npy", TOKENS.astype("f4"))
    np.save(tmp_path / "f.npy", np.asfortranarray(TOKENS.astype("f4")))
    loaders = [ShardedDataModule(tmp_path / name, batch_size=64).loader("train") for name in ("c.npy", "f.npy")]
    for ours, theirs in zip(*loaders, strict=True):
        assert ours.equal(theirs) and theirs.is_contiguous()


@FILES
def test_a_large_fortran_array_is_never_held_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(fortran, "_ONE_PASS", 8 << 20)
    WRITERS[name](tmp_path / name, np.zeros((100_000, 100), np.float32, order="F"))
    peak, records = peak_of_a_pass(Arrays(tmp_path))
    assert records == 100_000 and peak < 24 << 20


def test_a_block_of_a_tall_fortran_array_reads_only_its_own_bytes(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.zeros((50_000, 8), order="F"))
    indexed, opens = indexed_of(Arrays(tmp_path)), record_reads(monkeypatch)
    next(indexed.read(1, 2))
    assert [read for _, _, read in opens] == [indexed.sizes[1]]


def save_splits(save, path):
    splits = {"x_test": TOKENS[:70] + 1, "x_train": TOKENS, "y_train": TOKENS[:, 0], "y_test": TOKENS[:70, 1]}
    save(path, **splits, version=np.array(2), words=np.array([None, "pickled"]))
    return splits


@SAVERS
def test_columns_choose_the_arrays_of_a_npz_in_their_order(tmp_path, small_reads, save):
    splits = save_splits(save, tmp_path / "a.npz")
    for names in ["x_train", "y_train"], ["y_test", "x_test"]:
        records = [dict(zip(names, row, strict=True)) for row in zip(*map(splits.get, names), strict=True)]
        source = Arrays(tmp_path, columns=names)
        assert repr(read_all(source)) == repr(records)
        assert_right_on_ranks(source, records)
    whole = Arrays(tmp_path, "arrays", columns=["y_test", "x_train"])
    assert_same_rows(read_all(whole), [splits["y_test"], TOKENS])
    assert indexed_of(whole).locate(1).endswith("a.npz, array 'x_train'")


def test_other_columns_of_one_size_are_other_data(tmp_path):
    np.savez(tmp_path / "a.npz", a=TOKENS, b=TOKENS)
    one, other = (indexed_of(Arrays(tmp_path, columns=[name])).fingerprint() for name in "ab")
    assert one != other


def test_columns_that_cannot_be_read_are_named(tmp_path):
    save_splits(np.savez, tmp_path / "a.npz")
    np.save(tmp_path / "b.npy", TOKENS)
    for name, columns, message in [
        ("a.npz", ["x_train", "y"], r"a\.npz: it has no array 'y'.*'y_train'"),
        ("a.npz", ["x_train", "y_test"], r"a\.npz.*'x_train' has 900, 'y_test' has 70.*columns="),
        ("a.npz", None, r"a\.npz, array 'version'.*columns="),
        ("a.npz", "x_train", "must be a list"),
        ("b.npy", ["x"], r"b\.npy: columns= names the arrays of a \.npz"),
    ]:
        with pytest.raises(ShardsError, match=message):
            indexed_of(Arrays(tmp_path / name, columns=columns))
