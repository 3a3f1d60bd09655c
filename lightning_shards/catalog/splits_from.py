"""The data of each split that `splits_from` names, and the classes that all splits have in common."""

import copy
import os
from collections.abc import Iterable, Sequence
from functools import partial

from ..base.errors import DataError
from ..contract import Data, FileSource, PathSource, given_leaves
from ..finding import OnlyMediaError, find_splits
from ..formats.files.source import Files, share_classes
from ..storage.names import EVERY_FILE
from .registry import BY_SUFFIX


def found_splits(folder: str | os.PathLike[str] | PathSource, wanted: Sequence[str]) -> dict[str, Data]:
    """A source gives each split its format and its options."""
    if not isinstance(folder, PathSource):
        try:
            return dict(find_splits(folder, list(BY_SUFFIX), wanted=wanted))
        except OnlyMediaError:
            folder = Files(os.fspath(folder))
    found: dict[str, Data] = {}
    access = folder._storage_options, folder._retry_for  # noqa: SLF001 - not for users
    suffixes = folder.suffixes if isinstance(folder, FileSource) else EVERY_FILE
    for split, paths in find_splits(folder.paths[0], suffixes, *access, wanted).items():
        source = found[split] = copy.copy(folder)
        source.paths = paths
        if isinstance(source, Files):
            source._training_split = None  # noqa: SLF001
    return found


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
