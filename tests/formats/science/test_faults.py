"""What is damaged, unsafe or unclear is an error that names it."""

import json
import os
import pickle
import sys

import h5py
import numpy as np
import pytest
import zarr

from lightning_shards import Arrays, ShardedDataModule, ShardsError
from tests.formats.science.writers import KINDS, assert_gives, table, write
from tests.reading import indexed_of, read_all
from tests.storage.stores import on


def refused(data, pattern):
    with pytest.raises(ShardsError, match=pattern):
        read_all(data)


def some_file(path):
    return next(one for one in sorted((path / "x").rglob("3*")) if one.is_file()) if path.is_dir() else path


@on("local", "memory")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [slice(-9), *(pytest.param(slice(size), marks=pytest.mark.long) for size in (20, 0))])
def test_a_cut_file(tmp_path, store, kind, kept):
    path = write(tmp_path / "data", kind, table(40), (10, 6, 2))
    some_file(path).write_bytes(some_file(path).read_bytes()[kept])
    for file in filter(os.path.isfile, path.parent.rglob("*")):
        store.put(str(file.relative_to(path.parent)), file.read_bytes())
    refused(f"{store.url}/{path.name}", rf"{path.name}.*(cut or damaged|has 0 bytes)")


@pytest.mark.parametrize("kind", ["hdf5", "netcdf4"])
def test_a_damaged_chunk(tmp_path, kind):
    with h5py.File(path := write(tmp_path, kind, table())) as file:
        offset = file["x"].id.get_chunk_info(5).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 100)
        file.write(b"wrong")
    refused(path, rf"{path.name}, array 'x', rows \d+ to \d+ .*damaged")


def test_a_cut_blosc_chunk_is_not_read_past_its_end(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 500), np.uint8)
    options = {"chunks": (10, 500), "zarr_format": 2, "compressors": {"id": "blosc"}}
    zarr.create_array(path := tmp_path / "a.zarr", data=noise, **options)
    np.testing.assert_array_equal(read_all(path), noise)
    os.truncate(path / "2.0", 4000)
    refused(path, r"a\.zarr.*2\.0 is cut")


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_during_a_run(tmp_path, kind):
    data = indexed_of(path := write(tmp_path, kind, table(40), (10, 6, 2)))
    os.utime(some_file(path), ns=(1, 1))
    with pytest.raises(ShardsError, match=rf"{path.name}.*has changed"):
        list(data.read(0, len(data.counts)))


@pytest.mark.parametrize(("kind", "metadata"), [("zarr2", ".zarray"), ("zarr3", "zarr.json")])
def test_what_a_store_has_lost(tmp_path, kind, metadata):
    data = indexed_of(path := write(tmp_path, kind, table(40), (10, 6, 2)))
    some_file(path).unlink()
    with pytest.raises(ShardsError, match=r"a\.zarr/x/.*3.* cannot be opened"):
        list(data.read(0, len(data.counts)))
    (path / "x" / metadata).unlink()
    refused(path, r"a\.zarr, array 'x': it has chunks, but no")


@pytest.mark.parametrize(
    ("kind", "library", "extra"),
    [
        ("hdf5", "h5py", "hdf5"),
        ("netcdf3", "scipy.io", "netcdf"),
        ("netcdf4", "h5py", "netcdf"),
        ("zarr3", "zarr", "zarr"),
        ("safetensors", "safetensors", "safetensors"),
    ],
)
def test_a_missing_extra(tmp_path, monkeypatch, kind, library, extra):
    path = write(tmp_path, kind, table(10))
    monkeypatch.setitem(sys.modules, library, None)
    for module in ("hdf5", "zarr"):
        monkeypatch.delitem(sys.modules, f"lightning_shards.formats.science.{module}", raising=False)
    refused(path, rf"{path.name}.*{library}.*lightning-shards\[{extra}\]")


@pytest.mark.parametrize("kind", ["hdf5", "zarr3", "safetensors"])
def test_the_choice_of_arrays(tmp_path, kind):
    path = write(tmp_path, kind, table(20) | {"mean": np.ones(12)})
    refused(path, r"same first axis.*'id' \(20,\), 'mean' \(12,\), 'x' \(20, 6, 8\).*columns=")
    refused(Arrays(path, columns=["y"]), r"no array 'y'. Its arrays are \['id', 'mean', 'x'\]")
    refused(Arrays(path, "arrays"), "is for NumPy files")
    refused(Arrays(path, columns=["x"], max_record_bytes=100), "a record is larger")
    assert_gives(Arrays(path, columns=["id", "x"]), table(20))


def test_hdf5_reads_no_other_file(tmp_path):
    other = str(write(tmp_path, "hdf5", table(10), stem="other"))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update({"own": np.arange(10), "link": h5py.ExternalLink(other, "/"), "soft": h5py.SoftLink("/link/id")})
        file.update({"loop": h5py.SoftLink("/loop"), "single": 1})
        file.create_dataset("raw", (10,), "u1", external=[(other, 0, 10)])
        (layout := h5py.VirtualLayout((10,), "i4"))[:] = h5py.VirtualSource(other, "id", (10,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("references", (10,), h5py.ref_dtype)
        file.create_dataset("filtered", (10,), "u1", compression=32999, allow_unknown_filter=True)
    causes = dict.fromkeys(["link/id", "soft", "raw", "virtual"], "not followed")
    causes |= {"references": "references", "filtered": "hdf5plugin", "loop": "Its arrays", "single": "single value"}
    for name, cause in causes.items():
        refused(Arrays(path, columns=[name]), rf"a\.h5.*'{name}'.*{cause}")
    refused(path, "leave it out with columns")
    assert_gives(Arrays(path, columns=["own"]), {"own": np.arange(10)})


@pytest.mark.parametrize("codec", [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}])
def test_zarr_never_unpickles(tmp_path, codec):
    zarr.create_array(path := tmp_path / "a.zarr", data=np.arange(4), zarr_format=2, compressors=None)
    (path / ".zarray").write_text(json.dumps(json.loads((path / ".zarray").read_text()) | codec))
    (path / "0").write_bytes(pickle.dumps(np.arange(4)))
    refused(path, r"a\.zarr.*unpickled")


def test_weights_beside_the_data_are_not_read_as_data(tmp_path):
    write(folder := tmp_path / "data", "safetensors", table(10), stem="model")
    np.save(folder / "part-0.npy", np.arange(3))
    for data in (folder, Arrays(folder)):
        refused(data, r"several formats.*model\.safetensors.*part-0\.npy.*\*\*/\*\.npy")
    assert read_all(f"{folder}/**/*.npy") == [0, 1, 2]


def test_pictures_beside_a_few_files_of_arrays_are_the_data(tmp_path):
    for name in "a.jpg", "b.jpg", "model.safetensors", "maps.h5":
        (tmp_path / name).write_bytes(name.encode())
    (batch,) = ShardedDataModule(tmp_path, shuffle=False).loader("train")
    assert list(batch["bytes"]) == [b"a.jpg", b"b.jpg"]
