"""Requests that survive a fork and an outage, and that fail without showing a credential."""

import math
import random
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from ...base.errors import DataError, OptionError
from . import waiting
from .backends import Backend, Page
from .connections import Route, connections
from .credentials import refuse_hidden, scrub
from .failures import Changed, Diagnosis, RangeIgnored, diagnose
from .replies import LEAST_PROGRESS, Entry, Part
from .urls import public_name, redact, split_query

RETRY_FOR = 600.0
RETRY_UNANSWERED_FOR = 30.0
"""A store that has never answered is more likely misspelled than down."""
FIRST_PAUSE = 0.25

_LONGEST_PAUSE = 20.0
_WARN_AFTER = 10.0
_WARN_EVERY = 60.0
# Not the global generator, on which a user's augmentations depend.
_JITTER = random.SystemRandom()

# By store, for all of a process's clients: each URL of a list has its own.
_answered: set[str] = set()
_warned_at: dict[str, float] = {}

_T = TypeVar("_T")


class Missing(DataError):
    """There is no such object or folder."""


class Denied(DataError):
    """A request has failed in a way that trying again does not mend."""


class Client:
    """The way to one store. It holds no connection, so it can be pickled, inherited and shared by threads."""

    def __init__(self, url: str, options: Mapping[str, Any], retry_for: float | None = None) -> None:
        if "::" in split_query(url)[0].partition("[")[0]:
            raise OptionError(
                f"{redact(url)} is a chained URL, which is not supported. Give the plain URL; "
                "to keep a local copy, set remote_cache."
            )
        refuse_hidden(url, options)
        self._route, self._retry_for = Route.to(url, options), retry_for
        self._store = f"{self._route.key} {public_name(url).partition('://')[2].partition('/')[0]}"

    @property
    def lists_trees(self) -> bool:
        return self._route.backend_class.lists_trees

    def stat(self, url: str) -> Entry:
        return self._persist(url, lambda backend: backend.stat(url))

    def children(self, folder: Entry, every_depth: bool = False) -> list[tuple[str, Entry]]:
        """What a folder holds, each with its name. `every_depth` needs a store that `lists_trees`."""

        def ask(token: Any, backend: Backend) -> Page:
            return (backend.tree_page if every_depth else backend.page)(folder, token)

        items, token = self._persist(folder.url, partial(ask, None))
        while token:
            more, token = self._persist(folder.url, partial(ask, token))
            items += more
        return items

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
                backend.read(entry, Part(at, stop, count, skip))
            if at < stop:
                raise ConnectionError(f"the reply ended at byte {at}")

        # The entry was listed, if only by another process.
        _answered.add(self._store)
        self._persist(entry.url, request, lambda: at, quit)

    def _persist(
        self,
        url: str,
        request: Callable[[Backend], _T],
        progress: Callable[[], int] = int,
        quit: threading.Event | None = None,
    ) -> _T:
        failures, since, reached, renewed = 0, 0.0, progress(), False
        while True:
            backend = None
            try:
                result = request(backend := connections.backend(self._route))
            except (Changed, RangeIgnored):
                raise
            except Exception as error:
                found = diagnose(error, self._store in _answered)
            else:
                _answered.add(self._store)
                return result
            # The rest is out here, where the library's exception, which may quote a credential, is no error's context.
            if found.is_reply:
                _answered.add(self._store)
            if found.expired and not renewed:
                connections.forget(self._route, backend)
                renewed = True
                continue
            if not failures or progress() - reached >= LEAST_PROGRESS:
                failures, since, reached = 0, waiting.now(), progress()
            failures += 1
            cause = scrub(found.cause, url, self._route.options)
            found = found._replace(cause=" ".join(cause.split()).rstrip("."))
            self._wait_or_raise(public_name(url), found, failures, waiting.now() - since, quit)

    def _wait_or_raise(
        self, name: str, found: Diagnosis, failures: int, waited: float, quit: threading.Event | None
    ) -> None:
        if found.missing:
            raise Missing(f"{name} does not exist.")
        if not found.passing:
            raise Denied(f"{name} cannot be read: {'. '.join(filter(None, [found.cause, found.cure]))}.")
        limit = self._retry_for
        if limit is None:
            limit = RETRY_FOR if self._store in _answered else RETRY_UNANSWERED_FOR
        if waited >= limit or waited + found.wait > limit:
            asked = f", and the server asks for a pause of {found.wait:.0f} s" if found.wait else ""
            attempts = (
                "1 attempt failed" if failures == 1 else f"{failures} attempts in {waited:.0f} s failed, the last"
            )
            raise DataError(
                f"{name} cannot be read: {attempts} with {found.cause}{asked}. {found.cure}, then start again or "
                f"resume. To wait longer than {limit:g} s, raise the source's retry_for."
            )
        backoff = min(FIRST_PAUSE * 2 ** min(failures - 1, 30), _LONGEST_PAUSE) * _JITTER.uniform(0.5, 1)
        seconds = min(found.wait + backoff, limit - waited)
        if waited + seconds >= _WARN_AFTER and waiting.now() - _warned_at.get(self._store, -math.inf) >= _WARN_EVERY:
            _warned_at[self._store] = waiting.now()
            warnings.warn(
                f"{name} cannot be read at the moment ({found.cause}). Trying again for up to {limit - waited:.0f} s "
                "more; the source's retry_for sets how long.",
                stacklevel=1,
            )
        if not waiting.pause(seconds, quit):
            raise DataError(f"{name} was closed while it could not be read: {found.cause}.")
