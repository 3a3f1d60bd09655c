"""Which split a file belongs to, by the names of files and folders as data hubs write them."""

import os
import re
from collections.abc import Mapping
from itertools import chain

from ..storage.names import is_zip

SPLIT_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test"}
LOOSE_WORDS = SPLIT_WORDS | {"training": "train", "testing": "test", "eval": "test", "evaluation": "test"}
"""Enough for a warning, but not to choose a split's files: "eval" may mean either of two."""
_BETWEEN_WORDS = re.compile(r"[-._= 0-9]+")


def split_of(relative_path: str, words: Mapping[str, str] = SPLIT_WORDS) -> str | None:
    """Gives "train", "val", "test" or None, for a file's path below what the user wrote.

    A folder or zip that is named just "train" decides first, then a word of the file's name, and then a word of a
    folder's, as in "train2017". Inner folders come before outer ones.
    """
    inner_first = _names_in(relative_path)[::-1]
    whole = (words.get(name.partition(".")[0] if is_zip(name) else name) for name in inner_first[1:])
    return next(filter(None, chain(whole, (_told_by(name, words) for name in inner_first))), None)


def depth_of(split: str, relative_path: str) -> int:
    """How many folders lie above the outermost name that tells the file's split."""
    names = _names_in(relative_path)
    return next((depth for depth, name in enumerate(names) if _told_by(name, SPLIT_WORDS) == split), len(names) - 1)


def _names_in(path: str) -> list[str]:
    return path.lower().replace(os.sep, "/").split("/")


def _told_by(name: str, words: Mapping[str, str]) -> str | None:
    """A name with words for several splits, as "train_test.csv" has, tells nothing."""
    splits = {words[word] for word in _BETWEEN_WORDS.split(name) if word in words}
    return splits.pop() if len(splits) == 1 else None
