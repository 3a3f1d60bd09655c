"""The data of one split, kept apart from that of the others."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..base.errors import DataError, ShardsError
from ..catalog.detect import as_source
from ..contract import Data, Index, PathSource, Source, file_names_of, given_leaves, paths_of
from ..finding import absolute, listing_once, may_overlap
from ..storage.remote.client import Missing
from ..storage.remote.urls import is_remote
from .aligned import Aligned
from .mix import Mix
from .wrapper import Wrapper


@dataclass(frozen=True)
class SplitData(Source):
    """It stands for the data until that is opened, since not every rank may touch the files, and not yet."""

    data: Data
    split: str
    evaluation: tuple[tuple[str, Data], ...] = ()
    """The paths and file sources whose files training must not read, each after its split."""
    may_divide: bool = False
    """True if `keep` may divide those files, so that training needs them too."""

    def index(self, cache_dir: Path) -> Index:
        raise NotImplementedError

    def _made_of(self) -> Iterable[Data]:
        return [self.data]

    def _to_open(self, cache_dir: Path) -> Source:
        with listing_once():
            return as_source(_with_leaves(self.data, lambda leaf: self._apart(leaf, cache_dir)), cache_dir)

    def _apart(self, leaf: Data, cache_dir: Path) -> Data:
        # A source of the user's own may fetch its files when it is indexed. Otherwise, that raises this again.
        with suppress(Missing):
            given = source = as_source(leaf, cache_dir, text_by_default=leaf is not self.data)
            if isinstance(source, PathSource):
                takes_out = not self.may_divide or any(source._several_splits(cache_dir))  # noqa: SLF001
                for split, names in shared_files(source, self.evaluation if takes_out else (), cache_dir):
                    source = source._without(names, split, cache_dir)  # noqa: SLF001 - not for users
                for written, found in source._several_splits(cache_dir):  # noqa: SLF001
                    self._refuse_splits(written, found)
            return leaf if source is given and leaf is not self.data else source
        return leaf

    def _refuse_splits(self, written: str, found: dict[str, str]) -> None:
        if self.split == "train" or "train" in found or len(found.keys() - {""}) > 1:
            files = ", ".join(f"{path} ({split or 'no split'})" for split, path in found.items())
            raise DataError(
                f"{written} is given as {self.split} data, and holds files of several splits: {files}. Give the folder "
                "as splits_from=..., or give val= and test= their files, which takes those out of train. To read them "
                "all as one split, give a list with a path or a glob for each."
            )


def file_leaves(data: Data | None) -> list[Data]:
    """The paths and the sources of files in some data."""
    return [leaf for leaf in given_leaves(data) if isinstance(leaf, PathSource) or not isinstance(leaf, Source)]


def written_paths(data: Data | None) -> set[str]:
    lists = (leaf.paths if isinstance(leaf, PathSource) else paths_of(leaf, "A split") for leaf in file_leaves(data))  # type: ignore[arg-type]
    return {path.rstrip("/") if is_remote(path) else absolute(path) for paths in lists for path in paths}


def has_file(leaf: Data, file: Path, cache_dir: Path) -> bool:
    """Whether it reads this local file, by any name. Data that is absent or in a store is not looked for."""
    with suppress(ShardsError):
        if not all(map(is_remote, written_paths(leaf))):
            names = file_names_of(as_source(leaf, cache_dir, text_by_default=True), cache_dir)
            return any(os.path.exists(name) and file.samefile(name) for name in names)
    return False


def shared_files(
    source: PathSource, evaluation: Sequence[tuple[str, Data]], cache_dir: Path
) -> Iterator[tuple[str, dict[str, str]]]:
    """For each evaluation source that reads some of this one's files: its split, and its names by this one's."""
    for split, leaf in evaluation:
        if not may_overlap(source.paths, paths := written_paths(leaf)):
            continue
        # Test data need not be there during training. A store that fails must not pass for one that lacks it.
        with suppress(Missing if any(map(is_remote, paths)) else ShardsError):
            other = as_source(leaf, cache_dir, text_by_default=True)
            shared, gone = source._shared_with(other, cache_dir), source._evaluation_files  # noqa: SLF001
            if names := {ours: theirs for ours, theirs in shared.items() if ours not in gone}:
                yield split, names


def _with_leaves(data: Data, change: Callable[[Data], Data]) -> Data:
    """A copy if a leaf changes, since the user may have given the same source for another split."""
    if isinstance(data, Mix | Aligned):
        parts = {name: _with_leaves(part, change) for name, part in data.parts.items()}
        if any(parts[name] is not part for name, part in data.parts.items()):
            data = copy.copy(data)
            data.parts = parts
        return data
    if isinstance(data, Wrapper):
        if (inner := _with_leaves(data.source, change)) is not data.source:
            data = copy.copy(data)
            data.source = inner
        return data
    return change(data)
