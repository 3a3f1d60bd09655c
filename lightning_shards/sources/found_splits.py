"""The data of each split that `splits_from` names."""

import copy
import os
from collections.abc import Sequence

from ..storage.split_folders import find_splits
from .contract.files import FileSource
from .detect import Data


def found_splits(folder: str | os.PathLike[str] | FileSource, wanted: Sequence[str]) -> dict[str, Data]:
    """A source gives each split its format and its options."""
    if not isinstance(folder, FileSource):
        return dict(find_splits(folder, wanted=wanted))
    found: dict[str, Data] = {}
    access = folder._storage_options, folder._retry_for  # noqa: SLF001 - not for users
    for split, paths in find_splits(folder.paths[0], folder.suffixes, *access, wanted).items():
        source = found[split] = copy.copy(folder)
        source.paths = paths
    return found
