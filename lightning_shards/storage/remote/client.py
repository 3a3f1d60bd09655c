"""Requests that survive a fork and a bad connection, and that fail without showing a credential."""

import asyncio
import errno
import os
import random
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ...errors import DataError, OptionError
from .backends import Backend, Changed, Entry, HttpBackend, RangeIgnored, Refused, S3Backend
from .urls import public_name, redact, scheme_of, scrub, split_query

ATTEMPTS = 8
"""How many requests in a row may bring nothing."""
FIRST_PAUSE = 0.25

_BACKENDS: dict[str, type[Backend]] = {"http": HttpBackend, "https": HttpBackend, "s3": S3Backend, "s3a": S3Backend}
_PACKAGES = {"hf": "huggingface_hub", "http": "'fsspec[http]'", "https": "'fsspec[http]'", "sftp": "paramiko"}
# Not the global generator, on which a user's augmentations depend.
_JITTER = random.SystemRandom()

_T = TypeVar("_T")


class Missing(DataError):
    """There is no such object or folder."""


class Client:
    """The way to one store. It holds no connection, so it can be pickled, inherited and shared by threads."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if "::" in split_query(url)[0].partition("[")[0]:
            raise OptionError(
                f"{redact(url)} is a chained URL, which is not supported. Give the plain URL; "
                "to keep a local copy, set remote_cache."
            )
        self._scheme = scheme_of(url) or ""
        self._options = {**_file_system(self._scheme)._get_kwargs_from_urls(url), **options}
        self._key = f"{self._scheme} {self._options}"

    def stat(self, url: str) -> Entry:
        return self._persist(url, lambda backend: backend.stat(url))

    def children(self, url: str) -> dict[str, Entry]:
        return self._persist(url, lambda backend: backend.children(url))

    def read(
        self, entry: Entry, start: int, stop: int, take: Callable[[bytes], None], skip: bool, quit: threading.Event
    ) -> None:
        """Hands `take` each byte of the range once, going on where a connection broke. `quit` ends the retries."""
        at = start

        def count(data: bytes) -> None:
            nonlocal at
            take(data)
            at += len(data)

        def request(backend: Backend) -> None:
            if at < stop:
                backend.read(entry, at, stop, count, skip)
            if at < stop:
                raise ConnectionError(f"the reply ended at byte {at}")

        self._persist(entry.url, request, lambda: at, quit)

    def _persist(
        self,
        url: str,
        request: Callable[[Backend], _T],
        progress: Callable[[], int] = int,
        quit: threading.Event | None = None,
    ) -> _T:
        failures = 0
        while True:
            before = progress()
            try:
                return request(_connections.backend(self._key, self._scheme, self._options))
            except (Changed, RangeIgnored):
                raise
            except Exception as error:
                kind, final = type(error), _is_final(error)
                cause = scrub(str(error), url, self._options).rstrip(".") or "no reply in time"
            # Raised out here, where the library's exception, which may quote a credential, is not its context.
            name = public_name(url)
            if issubclass(kind, FileNotFoundError):
                raise Missing(f"{name} does not exist.")
            if issubclass(kind, Refused):
                raise DataError(f"{name} cannot be read: {cause}.")
            if final:
                raise DataError(
                    f"{name} cannot be read ({kind.__name__}: {cause}). Check the URL, the credentials and "
                    "storage_options; a signed URL may have expired."
                )
            failures = 0 if progress() > before else failures + 1
            pause = FIRST_PAUSE * 2 ** (failures - 1) * _JITTER.uniform(0.5, 1)
            if failures == ATTEMPTS or (quit or threading.Event()).wait(pause):
                raise DataError(
                    f"{name} cannot be read: {failures} attempts in a row failed, the last with {kind.__name__}: "
                    f"{cause}. Check the server and the network, then start again or resume."
                )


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

    def backend(self, key: str, scheme: str, options: Mapping[str, Any]) -> Backend:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="lightning-shards-io", daemon=True).start()
            if key not in self._backends:
                self._backends[key] = _BACKENDS.get(scheme, Backend)(_file_system(scheme), options, self._loop)
            return self._backends[key]


_connections = _Connections()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_connections.start_afresh)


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


def _is_final(error: Exception) -> bool:
    """Whether the fault is in the request. What is not known to be is taken for the network's."""
    wrong = PermissionError | ValueError | TypeError | KeyError | ImportError | NotImplementedError
    # s3fs turns a 400 into EINVAL.
    if isinstance(error, wrong) or getattr(error, "errno", None) == errno.EINVAL:
        return True
    # By name, since the cloud libraries are optional: NoCredentialsError, ProfileNotFound, ParamValidationError.
    return any(word in type(error).__name__ for word in ("Credential", "Profile", "Param"))
