"""Which library reads a file, which of its arrays are chosen, and what is said when the library fails."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple

from ...base.errors import DataError, ShardsError
from ...storage.folder import StoredFolder
from ...storage.names import format_suffix
from ...storage.stored import StoredFile
from .array import ArrayFile, NamedArray, refusal

# For each format: its extra, and the module and the class that open it. They import their libraries.
_FORMATS = {
    "HDF5": ("hdf5", "hdf5", "Hdf5File"),
    "NetCDF 3": ("netcdf", "flat", "Netcdf3File"),
    "NetCDF 4": ("netcdf", "hdf5", "Hdf5File"),
    "Zarr": ("zarr", "zarr", "ZarrFolder"),
    "safetensors": ("safetensors", "flat", "SafetensorsFile"),
}
_BY_SUFFIX = {".h5": "HDF5", ".hdf5": "HDF5", ".nc": "NetCDF 4", ".safetensors": "safetensors"}


def format_of(stored: StoredFile, start: bytes) -> str | None:
    """By its first 9 bytes, or else by its extension. None for NumPy's own files."""
    if isinstance(stored, StoredFolder):
        return "Zarr"
    named = _BY_SUFFIX.get(format_suffix(stored.name))
    # That of safetensors starts with a number, which may look like anything.
    if named == "safetensors" and start[8:9] == b"{":
        return named
    if start.startswith((b"PK", b"\x93NUMPY")):
        return None
    if start.startswith(b"CDF"):
        return "NetCDF 3"
    return named or ("HDF5" if start.startswith(b"\x89HDF") else None)


class LibraryFile(NamedTuple):
    stored: StoredFile
    format: str

    def open(self) -> ArrayFile:
        _, module, opener = _FORMATS[self.format]
        with self.explained():
            file: ArrayFile = getattr(import_module(f".{module}", __package__), opener)(self.stored)
        return file

    def arrays(self, file: ArrayFile, columns: Sequence[str] | None) -> dict[str, NamedArray]:
        """These, or all data arrays. They have as many rows each."""
        with self.explained():
            arrays = {name: self._array(file, name) for name in columns or file.names()}
        chosen = arrays if columns else _data_arrays(arrays)
        if single := [name for name, array in chosen.items() if not array.shape]:
            raise refusal(self.stored, single[0], "it is a single value, which has no rows. Give it an axis")
        lengths, axes = {one.shape[0] for one in chosen.values()}, {one.axis for one in chosen.values() if one.axis}
        if len(lengths) != 1 or (len(axes) > 1 and not columns):
            fault = "its arrays must have the same first axis" if chosen else "it has no data array"
            shapes = ", ".join(
                f"{name!r} {one.shape}{f' along {one.axis}' * bool(one.axis)}" for name, one in arrays.items()
            )
            raise DataError(
                f"{self.stored.name}: {fault}. It has {shapes or 'no array at all':.2000}. Choose those that belong "
                "together with Arrays(..., columns=[...])."
            )
        return chosen

    @contextmanager
    def explained(self, place: str = "") -> Iterator[None]:
        name = self.stored.name
        try:
            yield
        except (ShardsError, MemoryError):
            raise
        except ImportError as error:
            cure = f"pip install 'lightning-shards[{_FORMATS[self.format][0]}]'"
            raise DataError(f"{name}: reading {self.format} needs a library ({error}). Run `{cure}`.") from error
        except Exception as error:  # The libraries and their codecs raise all kinds.
            self.stored.check()
            raise DataError(
                f"{name}{place} cannot be read as {self.format}, so it is probably cut or damaged ({error!s:.300}). "
                "Copy or download it again."
            ) from error

    def _array(self, file: ArrayFile, name: str) -> NamedArray:
        with self.explained(f", array {name!r}"):
            array = file.array(name)
        if array is None:
            raise DataError(
                f"{self.stored.name} has no array {name!r}. Its arrays are {file.names()!s:.2000}. Name in columns= "
                "only those that every file has."
            )
        return array


def _data_arrays(arrays: dict[str, NamedArray]) -> dict[str, NamedArray]:
    """Without single values and coordinates."""
    coordinates = {
        posixpath.join(posixpath.dirname(name), other) for name, one in arrays.items() for other in one.described_by()
    }
    coordinates |= {
        name for name, one in arrays.items() if len(one.shape) == 1 and one.axis == name.split("/")[-1] != ""
    }
    return {name: one for name, one in arrays.items() if one.shape and name not in coordinates}
