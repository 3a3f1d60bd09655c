"""What each of these formats gives: arrays by name, of which any rows can be read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...base.errors import DataError
from ...storage.stored import StoredFile

# What xarray needs to undo NetCDF's packing.
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "_Encoding", "dtype")
_TIME = ("units", "calendar")
_FILLS = ("_FillValue", "missing_value")


@dataclass(frozen=True)
class NamedArray:
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]
    """The rows from one number to another, as they are stored."""
    chunk_rows: int = 0
    """How many rows are decompressed together. 0 if the array has no chunks."""
    axes: tuple[str, ...] = ()
    """The names of its dimensions, if it has any."""
    conventions: Mapping[str, Any] | None = None
    """What `conventions_of` gave, if the array follows NetCDF's."""

    @property
    def axis(self) -> str:
        return "".join(self.axes[:1])

    @property
    def is_time(self) -> bool:
        return "units" in (self.conventions or {})

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Unpacked, and in native byte order: torch takes no other."""
        values = self.read(start, stop)
        kind = object if values.dtype.kind == "T" else values.dtype.newbyteorder("=")
        values = values.astype(kind, order="C", copy=False)
        return values if self.conventions is None else _unpacked(values, self.conventions)

    def described_by(self) -> list[str]:
        """The names of its coordinates."""
        return " ".join(str((self.conventions or {}).get(key, "")) for key in ("coordinates", "bounds")).split()


class ArrayFile(Protocol):
    def names(self) -> list[str]:
        """The paths of all arrays, with no leading slash."""

    def array(self, name: str) -> NamedArray | None: ...


def refusal(stored: StoredFile, name: str, cause: str) -> DataError:
    return DataError(f"{stored.name}, array {name!r}: {cause}, or leave it out with columns=[...].")


def conventions_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def plain(key: str, value: Any) -> Any:
        value = value.flat[0] if isinstance(value, np.ndarray) and value.size == 1 else value
        return value.decode() if isinstance(value, bytes) and key not in _FILLS else value

    is_time = " since " in str(attributes.get("units"))
    keys = (*_PACKING, *_TIME * is_time, "coordinates", "bounds")
    return {key: plain(key, attributes[key]) for key in keys if key in attributes}


def _unpacked(values: NDArray[Any], conventions: Mapping[str, Any]) -> NDArray[Any]:
    """Times too, since each file may count them from a start of its own."""
    packing = {key: value for key, value in conventions.items() if key in (*_PACKING, *_TIME)}
    if isinstance(fill := packing.get("_FillValue"), float | np.floating) and math.isnan(fill):
        del packing["_FillValue"]
    is_text = values.dtype == "S1" and values.ndim > 1
    if not packing and not is_text:
        return values
    if not len(values):  # xarray cannot decode no times of some calendars.
        return _unpacked(np.zeros((1, *values.shape[1:]), values.dtype), conventions)[:0]
    import xarray

    packed = xarray.Dataset({"values": ([f"axis{axis}" for axis in range(values.ndim)], values, packing)})
    decoded = xarray.decode_cf(packed, is_text, decode_coords=False, decode_timedelta=False)
    return decoded.variables["values"].values
