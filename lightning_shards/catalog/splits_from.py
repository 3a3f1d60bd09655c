"""The data of each split that `splits_from` names, and the classes that all splits have in common."""

import copy
import os
from collections.abc import Iterable, Sequence
from functools import partial

from ..base.errors import DataError
from ..contract import Data, FileSource, PathSource, given_leaves
from ..finding import FoundSplits, OnlyMediaError, search_splits
from ..formats.files.source import Files, share_classes
from ..storage.names import EVERY_FILE
from ..storage.stored import LeftOut
from .registry import BY_SUFFIX

_Folder = str | os.PathLike[str] | PathSource


def found_splits(folder: _Folder, wanted: Sequence[str]) -> dict[str, Data]:
    """A source gives each split its format and its options."""
    folder, searched = _search(folder, wanted)
    if not isinstance(folder, PathSource):
        return dict(searched.paths)
    found: dict[str, Data] = {}
    for split, paths in searched.paths.items():
        source = found[split] = copy.copy(folder)
        source.paths = paths
        if isinstance(source, Files):
            source._training_split = None  # noqa: SLF001
    return found


def in_no_split(folder: _Folder, wanted: Sequence[str]) -> list[LeftOut]:
    return _search(folder, wanted)[1].left_out


def _search(folder: _Folder, wanted: Sequence[str]) -> tuple[_Folder, FoundSplits]:
    """A bare path whose splits are media comes back as a source."""
    if not isinstance(folder, PathSource):
        try:
            return folder, search_splits(folder, list(BY_SUFFIX), wanted=wanted, is_bare_path=True)
        except OnlyMediaError:
            folder = Files(os.fspath(folder))
    access = folder._storage_options, folder._retry_for  # noqa: SLF001 - not for users
    suffixes = folder.suffixes if isinstance(folder, FileSource) else EVERY_FILE
    is_labelled = isinstance(folder, Files) and folder._label is not None  # noqa: SLF001
    return folder, search_splits(folder.paths[0], suffixes, *access, wanted, is_labelled)


def take_classes_from_training(folder: object) -> None:
    """Its own folders are the splits."""
    if isinstance(folder, Files):
        folder._training_split = partial(_training_split_of, folder)  # noqa: SLF001


def _training_split_of(folder: Files) -> Files:
    if not isinstance(training := found_splits(folder, ["train"]).get("train"), Files):
        raise DataError(f"{folder!r} has no training split to take classes from. Ask the source of that.")
    return training


def share_classes_with(training: Data | None, evaluation: Iterable[Data]) -> None:
    """Gives all labelled files the classes of the training data."""
    share_classes(_files_in([training]), _files_in(evaluation))


def has_classes(data: Data) -> bool:
    return bool(_files_in([data]))


def _files_in(sets: Iterable[Data | None]) -> list[Files]:
    return [leaf for data in sets for leaf in given_leaves(data) if isinstance(leaf, Files)]
