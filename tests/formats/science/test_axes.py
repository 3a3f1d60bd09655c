"""Named dimensions and times show files that do not belong together, or not in that order."""

import numpy as np
import pytest
import xarray

from lightning_shards import Arrays, ShardsError, Windows
from tests.formats.science.writers import KINDS, save
from tests.reading import indexed_of, read_all

pytestmark = pytest.mark.parametrize(
    ("kind", "unpack"), [("netcdf3", None), ("netcdf4", None), ("netcdf4", True), ("zarr2", None), ("zarr3", True)]
)


def month(number):
    days = np.datetime64(f"2020-{number:02}-01", "ns") + np.arange(4) * np.timedelta64(1, "D")
    fields = {"t": (("time", "lat", "lon"), np.arange(36.0).reshape(4, 3, 3)), "month": ("time", [number] * 4)}
    return xarray.Dataset(fields, {"time": days, "lat": np.arange(3.0)})


@pytest.fixture
def write(tmp_path, kind):
    def write(**files):
        (folder := tmp_path / "-".join(files)).mkdir()
        paths = [folder / f"{name}{KINDS[kind]}" for name in files]
        for path, data in zip(paths, files.values(), strict=True):
            if ("time" in data.dims and kind != "netcdf3") or kind.startswith("zarr"):
                save(data, path, kind, {})
            else:
                data.to_netcdf(path, engine="scipy" if kind == "netcdf3" else "h5netcdf")
        return folder, paths

    return write


def test_dimensions_in_another_order(write, unpack):
    folder, _ = write(a=month(1), b=month(2).transpose("time", "lon", "lat"))
    with pytest.raises(ShardsError, match=r"'t' has .*a\.\w+, but \['time', 'lon', 'lat'\] in .*b\.\w+, .*transpose\("):
        indexed_of(Arrays(folder, unpack=unpack))
    assert indexed_of(Arrays(folder, columns=["month"], unpack=unpack)).records == 8


def test_a_file_for_each_step(write, unpack):
    steps = [month(1)[["t"]].isel(time=step) for step in range(2)]
    folder, paths = write(a=steps[0], b=steps[1])
    for columns in None, ["t"]:
        with pytest.raises(ShardsError, match=r"a single 'time'.*one 'lat'.*expand_dims\('time'\)"):
            indexed_of(Arrays(folder, columns=columns, unpack=unpack))
    assert indexed_of(Arrays(paths, unpack=unpack)).records == 6
    cured, _ = write(c=steps[0].expand_dims("time"), d=steps[1].expand_dims("time"))
    np.testing.assert_array_equal([one["t"] for one in read_all(Arrays(cured, unpack=unpack))], month(1).t[:2])


def test_a_single_time_beside_an_axis_of_times(write, unpack):
    issued = {"issued": np.datetime64("2019-12-31", "ns")}
    folder, _ = write(a=month(1).assign_coords(issued), b=month(2).assign_coords(issued))
    assert indexed_of(Windows(Arrays(folder, unpack=unpack), 2)).records == 7


def test_windows_do_not_run_back_in_time(write, unpack):
    folder, paths = write(jan=month(1), feb=month(2))
    rows = Arrays(folder, unpack=unpack)
    with pytest.raises(ShardsError, match=r"jan\.\w+ starts at 2020-01-01.*feb\.\w+, which ends at 2020-02-04.*a list"):
        indexed_of(Windows(rows, 2))
    assert indexed_of(Windows(Arrays(paths, unpack=unpack), 2)).records == 7
    # None of these has a record with rows of both files.
    assert [indexed_of(one).records for one in (rows, Windows(rows, 2, stride=2), Windows(rows, 2, by="month"))] == [
        8,
        4,
        6,
    ]
