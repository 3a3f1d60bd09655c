"""Zarr 2 and 3, through zarr, which gets its bytes from the files that were listed."""

import asyncio
import json
import posixpath
import re
from functools import partial
from typing import Any

import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.storage import MemoryStore

from ...finding import in_background
from ...storage.folder import StoredFolder, read_range
from ...storage.names import ZARR_METADATA
from .array import NamedArray, conventions_of, refusal

_CHUNK = re.compile(r"(?:(.*?)/)??(?:c[./])?[0-9]+(?:[./][0-9]+)*")
_PICKLE = re.compile(r'"(numcodecs\.)?pickle"')


class ZarrFolder:
    """Consolidated metadata is passed over, since it may be out of date."""

    def __init__(self, stored: StoredFolder) -> None:
        self._stored = stored

    def names(self) -> list[str]:
        """With those that have chunks and no metadata, so that they do not go missing unseen."""
        paths = self._stored.members
        described = {posixpath.dirname(path) for path in paths if posixpath.basename(path) in ZARR_METADATA}
        names = [name for name in sorted(described) if self._metadata(name)]
        starts = tuple(posixpath.join(name, "") for name in names)
        strays = (_CHUNK.fullmatch(path) for path in paths if not path.startswith(starts))
        return names + sorted({match[1] or "" for match in strays if match})

    def array(self, name: str) -> NamedArray | None:
        if (metadata := self._metadata(path := name.strip("/"))) is None:
            if path in self.names():
                raise refusal(self._stored, name, "it has chunks, but no zarr.json or .zarray. Copy the store again")
            return None
        codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
        if _PICKLE.search(json.dumps(codecs)):
            raise refusal(self._stored, name, "it would have to be unpickled, which can run code. Save it as numbers")
        last = codecs[1] or (codecs[2] or [{}])[-1]
        store = _ListedStore(self._stored, is_blosc=isinstance(last, dict) and "blosc" in map(last.get, ("id", "name")))
        array = zarr.open_array(store, path=path, mode="r", zarr_format=metadata["zarr_format"])
        attributes: dict[str, Any] = dict(array.attrs)
        axes = metadata.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
        if axes and metadata["zarr_format"] == 2 and array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
        elif axes and "_FillValue" in attributes:
            from xarray.backends.zarr import FillValueCoder

            attributes["_FillValue"] = FillValueCoder.decode(attributes["_FillValue"], array.dtype)

        def read(start: int, stop: int) -> Any:
            return array[start:stop]

        # A single value of xarray's has an empty list of them.
        conventions = conventions_of(attributes) if axes or not array.shape else None
        names = tuple(axis or "" for axis in axes or ())
        return NamedArray(array.shape, read, sum(array.chunks[:1]), names, conventions)

    def _metadata(self, name: str) -> dict[str, Any] | None:
        """None if no array has this name."""
        for base in ("zarr.json", ".zarray"):
            if file := self._stored.members.get(posixpath.join(name, base)):
                metadata = json.loads(read_range(file, 0, file.size))
                return None if metadata.get("node_type") == "group" else metadata
        return None


class _ListedStore(MemoryStore):  # type: ignore[misc]
    """Opening and reading an array only call `get`, so the base supplies the rest of the interface."""

    def __init__(self, stored: StoredFolder, is_blosc: bool) -> None:
        super().__init__(read_only=True)
        self._members, self._is_blosc = stored.members, is_blosc

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if (file := self._members.get(key)) is None:
            return None
        start, stop = 0, file.size
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif isinstance(byte_range, SuffixByteRequest):
            start = file.size - byte_range.suffix
        if not 0 <= start < stop <= file.size:
            raise ValueError(f"{key} is cut")
        read = partial(read_range, file, start, stop)
        data = await asyncio.wrap_future(in_background(read)) if file.concurrency > 1 else read()
        # Blosc trusts the size in its header, and would read past the end of a chunk that is shorter.
        is_framed = self._is_blosc and posixpath.basename(key) not in ZARR_METADATA
        if is_framed and max(int.from_bytes(data[12:16], "little"), 16) > len(data):
            raise ValueError(f"{key} is cut")
        return prototype.buffer.from_bytes(data)
