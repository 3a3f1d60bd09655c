"""Writes arrays in each format, by its own library."""

import h5py
import numpy as np
import safetensors.numpy
import xarray
import zarr

from tests.reading import read_all

KINDS = {"hdf5": ".h5", "netcdf3": ".nc", "netcdf4": ".nc", "zarr2": ".zarr", "zarr3": ".zarr"}
KINDS |= {"safetensors": ".safetensors"}


def table(count=120, first=0):
    draw = np.random.default_rng(first)
    return {"id": np.arange(first, first + count, dtype=np.int32), "x": draw.random((count, 6, 8), np.float32)}


def write(folder, kind, arrays, chunks=(10, 6, 8), stem="a"):
    """Compressed, where the format can."""
    folder.mkdir(exist_ok=True, parents=True)
    path, cut = folder / f"{stem}{KINDS[kind]}", {name: chunks[: one.ndim] for name, one in arrays.items()}
    if kind == "hdf5":
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, chunks=cut[name], compression="gzip")
    elif kind == "safetensors":
        safetensors.numpy.save_file(arrays, path)
    elif kind.startswith("zarr"):
        group = zarr.open_group(path, mode="w", zarr_format=int(kind[-1]))
        for name, values in arrays.items():
            group.create_array(name, data=values, chunks=cut[name])
    else:
        data = xarray.Dataset({name: (("time", "lat", "lon")[: one.ndim], one) for name, one in arrays.items()})
        encoding = {name: {"chunksizes": cut[name], "zlib": True} for name in arrays} if kind == "netcdf4" else {}
        save(data, path, kind, encoding)
    return path


def save(data, path, kind, encoding):
    if kind.startswith("zarr"):
        data.to_zarr(path, zarr_format=int(kind[-1]), encoding=encoding, consolidated=kind == "zarr2")
    else:
        engine = "scipy" if kind == "netcdf3" else "h5netcdf"
        data.to_netcdf(path, engine=engine, encoding=encoding, unlimited_dims=["time"])


def assert_gives(data, arrays):
    records = read_all(data)
    assert list(records[0]) == list(arrays)
    for name, expected in arrays.items():
        found = [record[name] for record in records]
        if expected.dtype.kind in "OSUT":
            assert found == expected.tolist(), name
        else:
            np.testing.assert_array_equal(
                np.array(found), expected.astype(expected.dtype.newbyteorder("=")), strict=True
            )
