"""The data of each split that `splits_from` names."""

import copy
import os
from collections.abc import Sequence
from functools import partial

from ..errors import DataError
from ..finding.selection import OnlyMediaError
from ..finding.split_folders import find_splits
from ..formats.files.source import Files
from ..storage.names import EVERY_FILE
from .contract.files import FileSource
from .detect import Data


def found_splits(folder: str | os.PathLike[str] | FileSource | Files, wanted: Sequence[str]) -> dict[str, Data]:
    """A source gives each split its format and its options."""
    if not isinstance(folder, FileSource | Files):
        try:
            return dict(find_splits(folder, wanted=wanted))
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


def take_classes_from_training(folder: Files) -> None:
    """Its own folders are the splits."""
    folder._training_split = partial(_training_split_of, folder)  # noqa: SLF001


def _training_split_of(folder: Files) -> Files:
    if not isinstance(training := found_splits(folder, ["train"]).get("train"), Files):
        raise DataError(f"{folder!r} has no training split to take classes from. Ask the source of that.")
    return training
