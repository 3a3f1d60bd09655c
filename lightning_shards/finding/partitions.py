"""Values in folder names, such as `lang=en/`, by the rules of pyarrow's `partitioning="hive"`."""

import os
import re
from collections.abc import Sequence
from urllib.parse import unquote

from ..base.errors import DataError
from ..storage.remote.urls import is_web, public_name, scheme_of, split_query
from ..storage.stored import StoredFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
_is_integer = re.compile("-?[0-9]{1,10}").fullmatch


class Partitions:
    """The keys of all files of a source."""

    def __init__(self, paths: Sequence[str], files: Sequence[str], only_inside: bool = False) -> None:
        """With `only_inside`, a file that is in none of the `paths` has no values."""
        self._only_inside = only_inside
        self._roots = {_folders(_name_of(path).rstrip("/" + os.sep) + "/") for path in paths}
        self.found: dict[str, set[str | None]] = {}
        for file in files:
            for key, value in self.texts(file).items():
                self.found.setdefault(key, set()).add(value)
        self.numbers = {key for key, values in self.found.items() if all(map(_fits_int32, values))}

    def plain_values(self, file: str) -> dict[str, int | str | None]:
        """None for a key that the file's folders lack."""
        texts = dict.fromkeys(self.found) | self.texts(file)
        return {key: int(text) if text and key in self.numbers else text for key, text in texts.items()}

    def texts(self, file: str) -> dict[str, str | None]:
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


def _fits_int32(text: str | None) -> bool:
    return text is None or (bool(_is_integer(text)) and -(2**31) <= int(text) < 2**31)


def partitioned_roots(files: Sequence[StoredFile]) -> list[str]:
    """Those of the folders and globs that found a file in such a folder."""
    found = ((file.origin.root, file.name) for file in files if file.origin)
    return list({root for root, name in found if "=" in unquote(name[len(root) :])})


def partitions_among(files: Sequence[StoredFile]) -> Partitions | None:
    roots = partitioned_roots(files)
    partitions = Partitions(roots, [file.name for file in files], only_inside=True) if roots else None
    return partitions if partitions and partitions.found else None
