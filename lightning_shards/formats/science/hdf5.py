"""HDF5 through h5py, and NetCDF 4, which is HDF5 with conventions."""

import os
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, BinaryIO

import h5py
from numpy.typing import NDArray

from ...storage.many_files import gc_paused
from ...storage.names import format_suffix
from ...storage.stored import Seekable, StoredFile
from .array import NamedArray, conventions_of, refusal
from .flat import FlatRows

_MOST_LINKS = 16
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_ELSEWHERE = "which is not followed, since it could lead to any file. Name the files that hold the values"


class Hdf5File:
    def __init__(self, stored: StoredFile) -> None:
        self._stored, self._bytes = stored, _OpenWhileUsed(stored)
        with self._bytes.in_use():
            self._file = h5py.File(self._bytes, "r", rdcc_nbytes=1 << 20)
            self._is_netcdf = format_suffix(stored.name).startswith(".nc") or "_NCProperties" in self._file.attrs

    def names(self) -> list[str]:
        """A soft link is only another name."""
        links: dict[str, Any] = {}
        with self._bytes.in_use():
            self._file.visititems_links(links.__setitem__)
            return [
                name
                for name, link in links.items()
                if isinstance(link, h5py.ExternalLink)
                or (isinstance(link, h5py.HardLink) and _is_array(self._at(name)))
            ]

    def array(self, name: str) -> NamedArray | None:
        with self._bytes.in_use():
            if not _is_array(dataset := self._at(name)):
                return None
            self._check(name, dataset)
            shape = dataset.shape or ()
            axes: tuple[str, ...] = (posixpath.basename(name),) if dataset.is_scale else ()
            if self._is_netcdf and shape and not axes:
                axes = tuple("".join(posixpath.basename(one.name) for one in dim.values()[:1]) for dim in dataset.dims)
            conventions = conventions_of(dataset.attrs) if self._is_netcdf else None
            if _is_flat(dataset):
                read = FlatRows(self._stored, dataset.id.get_offset(), dataset.dtype, shape[1:])
                return NamedArray(shape, read, 0, axes, conventions)
            text = h5py.check_string_dtype(dataset.dtype)
            is_text = text and text.length is None and (self._is_netcdf or text.encoding == "utf-8")
            rows = partial(self._rows, dataset.asstr("utf-8") if is_text else dataset)
            return NamedArray(shape, rows, dataset.chunks[0] if dataset.chunks else 0, axes, conventions)

    def _rows(self, dataset: Any, start: int, stop: int) -> NDArray[Any]:
        with self._bytes.in_use():
            return dataset[start:stop]

    def _at(self, name: str) -> Any:
        """Goes one link at a time, since h5py would follow an external one."""
        node, parts, followed = self._file, name.split("/"), 0
        while parts:
            if (part := parts.pop(0)) in ("", "."):
                continue
            link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
            if link is None or followed > _MOST_LINKS:
                return None
            if isinstance(link, h5py.ExternalLink):
                raise refusal(self._stored, name, f"it is an external link, {_ELSEWHERE}")
            if isinstance(link, h5py.SoftLink):
                node = self._file if link.path.startswith("/") else node
                parts, followed = link.path.split("/") + parts, followed + 1
            else:
                node = node[part]
        return node

    def _check(self, name: str, dataset: Any) -> None:
        if dataset.is_virtual or dataset.external:
            raise refusal(self._stored, name, f"it has virtual or external storage, {_ELSEWHERE}")
        if h5py.check_ref_dtype(dataset.dtype):
            raise refusal(self._stored, name, "it holds references, which a batch cannot. Name what they refer to")
        settings = dataset.id.get_create_plist()
        for code, *_ in map(settings.get_filter, range(settings.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise refusal(self._stored, name, f"h5py lacks its filter {code}. Install and import hdf5plugin")


def _is_array(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and _ONLY_A_DIMENSION not in str(node.attrs.get("NAME"))


def _is_flat(dataset: Any) -> bool:
    """Plain numbers in one piece can be read without h5py, which serves one thread at a time."""
    return (
        dataset.dtype.kind in "iuf"
        and dataset.id.get_offset() is not None
        and dataset.id.get_storage_size() == dataset.nbytes
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    )


@cache
def _lock_of(process: int) -> threading.Lock:
    return threading.Lock()


class _OpenWhileUsed(Seekable):
    """Between calls it holds no descriptor and no thread, so h5py's handle can be kept, and left behind by a fork."""

    def __init__(self, stored: StoredFile) -> None:
        super().__init__(stored.size)
        self._stored = stored
        self._stream: BinaryIO | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        # h5py holds its lock while it waits for a store. If the thread that talks to the store then collected one of
        # h5py's objects, it would wait for that lock for ever.
        with _lock_of(os.getpid()), gc_paused() if self._stored.concurrency > 1 else nullcontext():
            try:
                yield
            finally:
                stream, self._stream = self._stream, None
                if stream is not None:
                    stream.close()

    def readinto(self, buffer: Any) -> int:
        self._stream = self._stream or self._stored.open(self._at)
        self._stream.seek(self._at)
        count: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self._at += count
        return count
