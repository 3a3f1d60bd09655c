"""Each format gives what its own library gives."""

import gzip
import shutil
from collections import Counter

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import xarray
import zarr

from lightning_shards import Arrays, Holdout, ShardedDataModule, ShardsError
from lightning_shards.formats.science import blocks
from lightning_shards.storage.stored import StoredFile
from tests.formats.science.writers import KINDS, assert_gives, save, table, write
from tests.reading import indexed_of, read_all
from tests.storage.stores import on

CHUNKED = ["hdf5", "netcdf4", "zarr2", "zarr3"]


def ids_of(data, split="train"):
    return [i for batch in data.loader(split) for i in batch["id"].tolist()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_bare_path_or_a_folder_gives_the_rows(tmp_path, kind):
    first = write(tmp_path / "data", kind, table(50), stem="part-2")
    write(tmp_path / "data", kind, table(30, 50), stem="part-10")
    assert_gives(first, table(50))
    both = {name: np.concatenate([values, table(30, 50)[name]]) for name, values in table(50).items()}
    for path in (tmp_path / "data", str(tmp_path / "data" / f"*{KINDS[kind]}")):
        assert_gives(path, both)
    assert_gives(Arrays(first, columns=["x", "id"]), dict(reversed(table(50).items())))


@pytest.mark.parametrize("kind", CHUNKED)
@pytest.mark.parametrize("chunks", [(60, 1, 8), pytest.param((7, 4, 3), marks=pytest.mark.long)])
def test_chunks_along_any_axis_also_from_a_copy(tmp_path, kind, chunks):
    path = write(tmp_path, kind, table(60), chunks)
    assert_gives(path, table(60))
    assert_gives(Arrays(path, unpack=True), table(60))
    assert not (indexed_of(path).offsets[:-1] % chunks[0]).any()


@pytest.mark.parametrize("chunks", [(25, 6, 8), (500, 1, 8), (100, 3, 4)])
def test_a_shuffled_epoch_reads_each_chunk_once(tmp_path, monkeypatch, chunks):
    data = ShardedDataModule(write(tmp_path, "zarr3", table(500), chunks), batch_size=16, shuffle_buffer="32KB")
    data.prepare_data()
    opened, real = Counter(), StoredFile.open
    monkeypatch.setattr(StoredFile, "open", lambda file, *span: opened.update([file.name]) or real(file, *span))
    assert sorted(ids_of(data)) == list(range(500))
    counts = [count for name, count in opened.items() if "/x/c/" in name]
    assert len(counts) == 500 * 48 // np.prod(chunks) and np.mean(counts) <= 1.25


def test_arrays_whose_chunks_end_at_different_rows_waste_little(tmp_path):
    lengths, values = {"a": 70, "b": 64, "c": 500}, np.zeros((5000, 32), np.float32)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name, rows in lengths.items():
            file.create_dataset(name, data=values, chunks=(rows, 32), compression="gzip")
    ends = indexed_of(path).offsets
    touched = sum(((ends[1:] - 1) // rows - ends[:-1] // rows + 1).sum() * rows for rows in lengths.values())
    assert len(ends) > 5 and touched <= 1.25 * 3 * 5000


def test_chunks_too_long_to_hold_are_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_LARGEST_BLOCK", 5000)
    path = write(tmp_path, "hdf5", table(), (120, 1, 1))
    assert indexed_of(path).sizes.max() <= 5000
    assert_gives(path, table())


def test_long_chunks_shuffle_from_a_copy_with_the_same_holdout(tmp_path):
    arrays = {"id": np.arange(4000), "in/x": np.zeros((4000, 16, 16), np.float32)}
    path, found = write(tmp_path, "hdf5", arrays, (2000, 1, 16)), []
    for unpack in (None, False):
        data = ShardedDataModule(Arrays(path, columns=["id", "/in/x"], unpack=unpack), val=Holdout(0.1), batch_size=64)
        found.append((ids_of(data), ids_of(data, "val")))
    (copied, val), (direct, same_val) = found
    assert val == same_val and sorted(copied + val) == list(range(4000)) and copied != direct


@pytest.mark.parametrize("kind", ["netcdf3", "netcdf4", "zarr2", "zarr3"])
def test_scale_offset_fill_text_and_coordinates_are_as_in_xarray(tmp_path, kind):
    heat = table(20)["x"].astype(float) * 30 + 270
    heat[3, 2] = np.nan
    fields = {"heat": (("time", "lat", "lon"), heat), "wind": (("time", "lat"), heat[:, :, 0].astype(np.float32))}
    fields |= {"dry": ("time", np.arange(20) % 3 == 0), "site": ("time", np.array(["Zürich", "Rio"] * 10, object))}
    hours = ("time", np.arange(20, dtype=np.int32), {"units": "hours since 2020-01-01"})
    data = xarray.Dataset(fields | {"crs": 4}, {"time": hours, "lat": np.arange(6.0), "height": ("lat", np.ones(6))})
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
    save(data, path := tmp_path / f"a{KINDS[kind]}", kind, {"heat": packed, "wind": {"_FillValue": -9.0}})
    options = {"engine": "zarr", "consolidated": False} if "zarr" in kind else {}
    with xarray.open_dataset(path, **options) as read:
        assert np.isnan(read["heat"][3, 2]).all() and np.isnan(read["wind"][3, 2])
        assert set(read_all(path)[0]) == set(fields)
        for names, unpack in [([*fields, "time"], False), (["heat", "wind", "dry", "time"], True)]:
            assert_gives(Arrays(path, columns=names, unpack=unpack), {name: read[name].values for name in names})


@pytest.mark.parametrize("kind", ["netcdf3", "netcdf4", "zarr3"])
def test_the_latest_of_files_that_count_time_from_their_own_starts(tmp_path, kind):
    for month in 1, 2:
        days = ("time", np.arange(10, dtype=np.int32), {"units": f"days since 2020-0{month}-01"})
        data = xarray.Dataset({"n": ("time", np.arange(10.0) + 10 * month)}, {"time": days})
        save(data, tmp_path / f"{month}{KINDS[kind]}", kind, {})
    data = ShardedDataModule(Arrays(tmp_path, columns=["n", "time"]), val=Holdout(0.2, latest="time"))
    (batch,) = data.loader("val")
    assert batch["n"].tolist() == [26, 27, 28, 29] and str(batch["time"][0]).startswith("2020-02-07")


def test_times_of_another_calendar(tmp_path):
    days = ("time", np.arange(3, dtype=np.int32), {"units": "days since 2020-02-29", "calendar": "360_day"})
    save(xarray.Dataset({}, {"time": days}), path := tmp_path / "a.nc", "netcdf4", {})
    assert [row["time"].day for row in read_all(Arrays(path, columns=["time"]))] == [29, 30, 1]


def test_netcdf3_with_fixed_and_widely_spaced_rows(tmp_path):
    fields = {"big": (("time", "y"), np.ones((5, 20_000), np.float32)), "small": ("time", np.arange(5, dtype="i2"))}
    data = xarray.Dataset(fields | {"fixed": (("z", "w"), np.arange(15.0).reshape(5, 3))})
    save(data, path := tmp_path / "a.nc", "netcdf3", {})
    assert_gives(Arrays(path, columns=list(data)), {name: data[name].values for name in data})
    with pytest.raises(ShardsError, match=r"same first axis.*'fixed' \(5, 3\) along z"):
        read_all(path)


def test_hdf5_groups_types_and_soft_links(tmp_path):
    arrays = {
        "a/big_endian": np.arange(24, dtype=">i4").reshape(12, 2),
        "a/b/flags": np.arange(12) % 2 == 0,
        "fixed": np.array([b"ab", b"c"] * 6),
        "pairs": np.array([(i, i / 2) for i in range(12)], [("n", "i2"), ("half", "f8")]),
        "text": np.array(["é" * i for i in range(12)], object),
    }
    with h5py.File(path := tmp_path / "a.hdf5", "w", userblock_size=512) as file:
        file.update(arrays | {"version": 3, "alias": h5py.SoftLink("/a/b")})
        file["a/big_endian"].attrs["scale_factor"] = 2  # It means nothing outside NetCDF.
        file.create_dataset("unwritten", (12,), "f4", fillvalue=7)
    assert_gives(path, dict(sorted(arrays.items())) | {"unwritten": np.full(12, 7, "f4")})
    assert_gives(Arrays(path, columns=["/alias/flags"]), {"/alias/flags": arrays["a/b/flags"]})


def test_hdf5_rows_of_different_lengths(tmp_path):
    with h5py.File(path := tmp_path / "a.h5ad", "w") as file:
        tokens = file.create_dataset("tokens", (9,), h5py.vlen_dtype("i4"))
        for row in range(9):
            tokens[row] = range(row + 1)
    assert [record["tokens"].tolist() for record in read_all(Arrays(path))] == [[*range(n + 1)] for n in range(9)]


def test_zarr_groups_shards_text_and_chunks_left_out(tmp_path):
    group, x = zarr.open_group(path := tmp_path / "no_extension", mode="w"), table(40)["x"]
    group.create_array("in/x", data=x, chunks=(5, 3, 8), shards=(20, 6, 8))
    group.create_array("sparse", shape=(40,), dtype="i8", chunks=(10,), fill_value=-1)[10:20] = 5
    group.create_array("text", shape=(40,), dtype=str)[:] = ["é" * i for i in range(40)]
    arrays = {name: group[name][:] for name in ("in/x", "sparse", "text")}
    arrays["text"] = arrays["text"].astype(object)
    assert_gives(path, arrays)
    assert_gives(shutil.make_archive(tmp_path / "a.zarr", "zip", path), arrays)
    for data in (path / "in" / "x", f"{path}/in/x/*", Arrays(path / "in" / "x", unpack=True)):
        np.testing.assert_array_equal(read_all(data), x)


def test_safetensors_types(tmp_path):
    kinds = [torch.bfloat16, torch.bool, torch.float16, torch.float64, torch.int64, torch.int8, torch.uint8]
    tensors = {str(kind): (torch.arange(30).view(10, 3) / 7).to(kind) for kind in kinds}
    safetensors.torch.save_file(tensors, path := tmp_path / "a.safetensors", {"note": "hello"})
    tensors["torch.bfloat16"] = tensors["torch.bfloat16"].float()
    assert_gives(path, {name: tensor.numpy() for name, tensor in tensors.items()})


def test_a_gzipped_file_needs_unpack(tmp_path):
    (path := tmp_path / "b.nc.gz").write_bytes(gzip.compress(write(tmp_path, "netcdf3", table()).read_bytes()))
    with pytest.raises(ShardsError, match=r"b\.nc\.gz is compressed.*unpack=True"):
        read_all(path)
    assert_gives(Arrays(path, unpack=True), table())


def test_splits_from_a_folder_of_stores(tmp_path):
    write(tmp_path / "data", "zarr2", table(30), stem="train")
    write(tmp_path / "data", "zarr2", table(10, 30), stem="val")
    data = ShardedDataModule(splits_from=tmp_path / "data", batch_size=8)
    assert sorted(ids_of(data)) == list(range(30)) and ids_of(data, "val") == list(range(30, 40))


@on("s3", pytest.param("http", marks=pytest.mark.long))
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.long] * (kind[-1] in "24")) for kind in KINDS])
def test_from_a_store_also_in_forked_workers(tmp_path, store, kind):
    path = write(tmp_path / "local", kind, table(60), (30, 6, 4))
    for file in (tmp_path / "local").rglob("*"):
        if file.is_file():
            store.put(f"data/{file.relative_to(path.parent)}", file.read_bytes())
    source = Arrays(f"{store.url}/data/{path.name}", storage_options=store.options)
    assert_gives(source, table(60))
    source = Arrays(f"{store.url}/data", storage_options=store.options)
    for data in (source, path):
        batches = list(ShardedDataModule(data, batch_size=10, num_workers=2).loader("train"))
        ids, x = (torch.cat([batch[name] for batch in batches]) for name in ("id", "x"))
        np.testing.assert_array_equal(x[ids.argsort()], table(60)["x"])
