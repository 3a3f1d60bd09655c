"""Which folders can be classes, and where the training folder of an evaluation folder lies."""

import re
from collections.abc import Sequence

from ...base.errors import DataError
from ...finding import folder_of, read_name, several_splits
from ...storage.remote.urls import split_query

_EVALUATION_WORD = re.compile("validation|valid|val|dev|testing|test|evaluation|eval", re.IGNORECASE)


def check_classes(label: str, classes: Sequence[str]) -> None:
    """For those that the folders gave. The user's own `classes` may be anything."""
    if len(classes) == 1:
        raise DataError(
            f"{label} has the one class {classes[0]!r}, so every label would be 0. Give the folder that has a "
            "subfolder for each class. If you mean it, pass classes=."
        )
    if found := several_splits([f"{name}/" for name in classes], are_records=True):
        raise DataError(
            f"{label} would take the folders {' and '.join(name[:-1] for name in found.values())} as classes. Give one "
            "of them, or first pass this source as splits_from=. If they are classes, pass classes=."
        )


def training_paths_beside(path: str) -> list[str]:
    """Where the training data of "pets/test" or "seg_test.zip" may be."""
    match = re.fullmatch(r"(.*[/\\]|)([^/\\]*)", folder_of(path), re.DOTALL)
    if match is None or read_name(match[2]).split in (None, "train"):
        return []
    names = (_EVALUATION_WORD.sub(word, match[2], 1) for word in ("train", "Train", "training", "Training", "TRAIN"))
    return [match[1] + name + split_query(path)[1] for name in names]
