"""The base of every source that is given paths."""

import copy
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Self

from ...base.errors import DataError, OptionError
from ...base.sizes import parse_bytes
from ...storage.remote.urls import redact
from ..source import Paths, Source


class PathSource(Source):
    """What `FileSource` and `Files` share: paths, and how to get at them."""

    _short_name: ClassVar[str | None] = None
    """For the command's `--format`. None means the class's name in lower case."""
    _evaluation_files: frozenset[str] = frozenset()
    """The names of files that its paths give, and that it leaves to `val` or `test`."""

    def __init__(
        self,
        paths: Paths,
        max_record_bytes: int | str,
        storage_options: dict[str, Any] | None,
        remote_cache: int | str | None,
        retry_for: float | None,
    ) -> None:
        self.paths = paths_of(paths, type(self).__name__)
        self.max_record_bytes = parse_bytes(max_record_bytes, "max_record_bytes")
        if not isinstance(storage_options, Mapping | None):
            raise OptionError(f"storage_options takes a dict, not {type(storage_options).__name__}.")
        # Private, which keeps them out of `scan_options`: they say how to get at the bytes, not what these mean.
        self._storage_options = dict(storage_options or {})
        self._remote_cache = None if remote_cache is None else parse_bytes(remote_cache, "remote_cache")
        is_number = isinstance(retry_for, Real) and not isinstance(retry_for, bool)
        if retry_for is not None and not (is_number and retry_for >= 0):
            raise OptionError(f"retry_for takes a number of seconds, 0 or more, not {retry_for!r}.")
        self._retry_for = None if retry_for is None else float(retry_for)

    def __repr__(self) -> str:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return f"{type(self).__name__}({redact(self.paths[0])!r}{more})"

    @abstractmethod
    def _file_names(self, cache_dir: Path) -> Iterable[str]:
        """Of the files that it would read now. It indexes none."""

    @abstractmethod
    def _shared_with(self, other: Source, cache_dir: Path) -> dict[str, str]:
        """The files of which both would make the same records: the other's name for each, by this one's."""

    @abstractmethod
    def _named_outright(self, cache_dir: Path) -> tuple[set[str], int]:
        """The files that no folder or glob gave, and the number of all."""

    @abstractmethod
    def _several_splits(self, cache_dir: Path) -> Iterator[tuple[str, dict[str, str]]]:
        """Each folder or glob for which `several_splits` finds any, with those."""

    def _without(self, names: Iterable[str], split: str, cache_dir: Path) -> Self:
        """A copy for training that leaves these files to an evaluation split."""
        rest = copy.copy(self)
        rest._evaluation_files = taken = self._evaluation_files.union(names)
        named, count = self._named_outright(cache_dir)
        if stuck := named & taken or (taken if len(taken) >= count else None):
            raise DataError(
                f"The train and {split} data share {min(stuck)}, so the model would be scored on records that it "
                f"trains on. Give each files of its own, or hold a share of train out with {split}=0.1. To score on "
                "the training data on purpose, give both the same paths."
            )
        return rest


def paths_of(paths: Paths, taker: str) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(listed, Sequence) or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise OptionError(f"{taker} takes a path or a list of paths, not {redact(repr(paths)):.100}.")
    if not listed:
        raise OptionError(f"{taker} was given an empty list of paths. Did a glob match nothing?")
    return [os.fspath(path) for path in listed]


def file_names_of(source: Source, cache_dir: Path) -> Iterable[str]:
    """Listed anew, by a copy, since listing may leave something in a source."""
    return copy.copy(source)._file_names(cache_dir) if isinstance(source, PathSource) else ()
