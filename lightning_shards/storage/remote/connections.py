"""Which backend serves a URL, and one of each for a process."""

import asyncio
import os
import threading
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

from ...base.errors import DataError, OptionError
from .backends import Backend
from .urls import has_login, public_name, scheme_of

# By name, since each module imports its store's library.
_BACKENDS = {
    **dict.fromkeys(["http", "https"], "web.HttpBackend"),
    **dict.fromkeys(["s3", "s3a"], "s3.S3Backend"),
    **dict.fromkeys(["gs", "gcs"], "gcs.GcsBackend"),
    **dict.fromkeys(["az", "abfs", "abfss"], "azure.AzureBackend"),
    "hf": "hub.HubBackend",
}
_ANY_BACKEND = "backends.Backend"
_PACKAGES = {"hf": "huggingface_hub", "http": "'fsspec[http]'", "https": "'fsspec[http]'", "sftp": "paramiko"}


class Route(NamedTuple):
    """What it takes to connect to a store. It holds the credentials."""

    scheme: str
    backend_name: str
    options: Mapping[str, Any]
    key: str

    @classmethod
    def to(cls, url: str, options: Mapping[str, Any]) -> "Route":
        scheme = scheme_of(url) or ""
        if scheme in ("s3", "s3a") and has_login(url):
            cure = 'Use storage_options={"key": ..., "secret": ...}'
            raise DataError(f"{public_name(url)} cannot be read: an S3 URL takes no login. {cure}.")
        options = {**_file_system(scheme)._get_kwargs_from_urls(url), **options}
        # The Hub's buckets have no commits.
        name = _ANY_BACKEND if url.startswith("hf://buckets/") else _BACKENDS.get(scheme, _ANY_BACKEND)
        return cls(scheme, name, options, f"{scheme} {name} {options}")

    @property
    def backend_class(self) -> type[Backend]:
        module, _, name = self.backend_name.partition(".")
        return getattr(import_module(f".{module}", __package__), name)


class _Connections:
    """One process's file systems, and the event loop that they run on."""

    def __init__(self) -> None:
        self._inherited: list[dict[str, Backend]] = []
        self._backends: dict[str, Backend] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        # A child keeps its parent's for ever: collecting them would close connections that the parent still uses.
        self._inherited.append(self._backends)
        self._backends = {}
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def backend(self, route: Route) -> Backend:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="lightning-shards-io", daemon=True).start()
            if route.key not in self._backends:
                backend = route.backend_class(_file_system(route.scheme), route.options, self._loop)
                self._backends[route.key] = backend.or_generic(route.options)
            return self._backends[route.key]

    def forget(self, route: Route, backend: Backend | None) -> None:
        """The next backend loads the credentials anew. Of the threads that saw this one fail, only the first counts."""
        with self._lock:
            if backend is not None and self._backends.get(route.key) is backend:
                del self._backends[route.key]


connections = _Connections()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=connections.start_afresh)


def _file_system(scheme: str) -> Any:
    from fsspec.registry import get_filesystem_class, known_implementations

    try:
        return get_filesystem_class(scheme)
    except ValueError:
        raise OptionError(f"{scheme}:// is not a protocol that fsspec knows. Examples: s3, gs, az, https.") from None
    except ImportError as error:
        package = _PACKAGES.get(scheme, known_implementations[scheme]["class"].partition(".")[0])
        cure = str(error) if package == "fsspec" else f"Run `pip install {package}`"
        raise OptionError(f"{scheme}:// URLs need a package that cannot be imported. {cure.rstrip('.')}.") from error
