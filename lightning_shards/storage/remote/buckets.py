"""What S3, GCS and Azure share: flat keys, in which folders are only common prefixes."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from ..names import format_suffix
from .backends import Backend, Page
from .failures import BadStatus, Refused
from .replies import Entry
from .urls import split_query


class Key(NamedTuple):
    bucket: str
    name: str
    version: str | None = None
    """The one that the URL names."""


class KeyPage(NamedTuple):
    objects: list[tuple[str, int, str]]
    """The key, the size and the version of each."""
    prefixes: list[str]
    token: Any


class BucketBackend(Backend, ABC):
    """It lists by itself, since fsspec's listings drop keys with "//", and a folder that has an object's name."""

    def stat(self, url: str) -> Entry:
        key, found = self._key(url), None
        if not key.name:
            return Entry(url, is_folder=True)
        if not key.name.endswith("/"):
            try:
                found = Entry(url, False, *self._look_up(key))
            except BadStatus as error:
                if error.status == 403:
                    return self._by_listing(url, key, error)
                if error.status != 404:
                    raise
        # Some tools mark the folder "a/" with an empty object "a".
        if found and found.size:
            return found
        try:
            if self._has_keys_below(key):
                return Entry(url, is_folder=True)
        except BadStatus as error:
            # Whoever names files one by one needs no right to list, also if one of them is empty.
            if not (found and error.status in (401, 403) and format_suffix(url)):
                raise
        if found is None:
            raise FileNotFoundError
        return found

    def page(self, folder: Entry, token: Any) -> Page:
        """The folder that "a//b" has between its slashes has an empty name."""
        address, query = split_query(folder.url)
        address = address.removesuffix("/") + "/"
        key = self._key(address)
        objects, prefixes, token = self._keys(key, token, None)
        cut = len(key.name)
        files = [
            (name[cut:], Entry(address + name[cut:] + query, False, size, version))
            for name, size, version in objects
            if not name.endswith("/")
        ]
        folders = [(name[cut:-1], Entry(address + name[cut:] + query, True)) for name in prefixes if name[cut:]]
        return Page(files + folders, token)

    def _by_listing(self, url: str, key: Key, denial: BadStatus) -> Entry:
        """Under a policy for "team/*", a store denies the object "team", and S3 also any that it does not have."""
        try:
            if self._has_keys_below(key):
                return Entry(url, is_folder=True)
            exists = key.version or key.name in self._first_keys(key)
        except BadStatus as error:
            raise (error if error.passing else denial) from None
        raise denial if exists else FileNotFoundError

    def _has_keys_below(self, key: Key) -> bool:
        return bool(self._first_keys(key._replace(name=key.name.removesuffix("/") + "/")))

    def _first_keys(self, prefix: Key) -> list[str]:
        token = None
        while True:
            objects, prefixes, token = self._keys(prefix, token, 1)
            # A page may be empty and not the last.
            if objects or prefixes or not token:
                return [name for name, _, _ in objects] + prefixes

    def _keys(self, prefix: Key, token: Any, most: int | None) -> KeyPage:
        try:
            return self._list(prefix, token, most)
        except BadStatus as error:
            if error.status == 404:
                raise Refused("there is no such bucket. Check its name, the account and the endpoint") from None
            raise

    def _key(self, url: str) -> Key:
        bucket, name, version = self._fs.split_path(url)
        # The library's name lacks some of the slashes at its ends.
        return Key(bucket, name if version else url.partition("://")[2].partition(f"{bucket}/")[2], version)

    @abstractmethod
    def _look_up(self, key: Key) -> tuple[int, str]:
        """An object's size and version."""

    @abstractmethod
    def _list(self, prefix: Key, token: Any, most: int | None) -> KeyPage:
        """One page of the keys that start with the prefix, those with a further "/" grouped up to there."""
