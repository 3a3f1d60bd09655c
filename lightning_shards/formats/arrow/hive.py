"""Values in folder names, such as `lang=en/`, by the rules of pyarrow's `partitioning="hive"`. Needs pyarrow."""

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ...base.errors import DataError
from ...storage.remote.urls import is_web, public_name, scheme_of, split_query

_NULL = "__HIVE_DEFAULT_PARTITION__"


class HivePartitions:
    """The keys of all files of a source. Each is an int32 if all its values are, and else a string."""

    def __init__(self, paths: Sequence[str], files: Sequence[str], only_inside: bool = False) -> None:
        """With `only_inside`, a file that is in none of the `paths` has no values."""
        self._only_inside = only_inside
        self._roots = {_folders(_name_of(path).rstrip("/" + os.sep) + "/") for path in paths}
        found: dict[str, set[str | None]] = {}
        for file in files:
            for key, value in self._texts(file).items():
                found.setdefault(key, set()).add(value)
        self._types = {key: _type_of(values) for key, values in found.items()}

    def values(self, file: str) -> dict[str, Any]:
        """A scalar for each key, which is null where the file's folders lack it."""
        texts = self._texts(file)
        return {
            key: pa.scalar(texts.get(key), pa.string()) if kind == pa.string() else _number(texts.get(key))
            for key, kind in self._types.items()
        }

    def describe(self, files: Sequence[str]) -> str:
        """It differs if the values of any file do."""
        return repr([sorted(self._texts(file).items()) for file in files])

    def _texts(self, file: str) -> dict[str, str | None]:
        """Of a folder that was given, only the folders inside it count. Of a file or a glob, all do."""
        folders = _folders(file)
        start = next((depth for depth in range(len(folders), 0, -1) if folders[:depth] in self._roots), 0)
        if self._only_inside and not start:
            return {}
        texts: dict[str, str | None] = {}
        for folder in folders[start:]:
            key, equals, value = folder.partition("=")
            if equals:
                try:
                    key, value = (unquote(part.encode().decode(), errors="strict") for part in (key, value))
                except UnicodeError:
                    raise DataError(f"{file}: the folder name {folder!r} is not UTF-8. Rename it.") from None
                texts.setdefault(key, None if value == _NULL else value)
        return texts


def _name_of(path: str) -> str:
    """As the names of the files in it start."""
    if scheme_of(path) in ("file", "local"):
        path = path.partition("://")[2].removeprefix("localhost")
        path = path if os.path.lexists(path) else unquote(path)
    return split_query(public_name(path))[0] if scheme_of(path) else os.path.abspath(os.path.expanduser(path))


def _folders(name: str) -> tuple[str, ...]:
    parts = split_query(name)[0].replace(os.sep, "/").split("/")[:-1]
    return tuple(map(unquote, parts) if is_web(name) else parts)


def _type_of(values: set[str | None]) -> Any:
    try:
        return pa.array(list(values), pa.string()).cast(pa.int32()).type
    except pa.ArrowInvalid:
        return pa.string()


def _number(text: str | None) -> Any:
    return pa.array([text], pa.string()).cast(pa.int32())[0]
