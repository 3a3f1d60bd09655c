"""What the names of files and folders say about splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from ..storage.names import COMPRESSION_SUFFIXES, DATA_SUFFIXES, MEDIA_KINDS, format_suffix, shapes_of

SPLIT_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test"}
LOOSE_WORDS = (
    SPLIT_WORDS
    | {"training": "train"}
    | dict.fromkeys(["testing", "testa", "testb", "devtest", "newstest"], "test")
    | dict.fromkeys(["eval", "evaluation", "holdout", "heldout"], "eval")
)
"""An "eval" may be either val or test."""

_FILLERS = "data", "dataset", "set", "split", "part", "shard", "of", "images", "imgs", "files"
_ENDINGS = {
    suffix.strip(".0123456789")
    for suffix in (*DATA_SUFFIXES, *COMPRESSION_SUFFIXES, *MEDIA_KINDS, ".zip", ".bin", ".tgz")
}
_GLUED = re.compile(rf"({'|'.join(LOOSE_WORDS)})({'|'.join(_FILLERS)})")
_HASH = re.compile(r"(?<![a-z0-9])(?=[a-f]*[0-9])[0-9a-f-]{8,}(?![a-z0-9])")
_EVALUATION_STEMS = re.compile("val|dev|test|h[eo]ldout", re.IGNORECASE)
_CAPITAL = re.compile("(?<=[A-Za-z])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z](?![A-Z]))")
# Among more folders than this, one that is named "train" and one that is named "test" are classes.
_MOST_SPLITS = 20


class SplitName(NamedTuple):
    split: str | None
    """None also if it has words for several, as "train_test.csv" has."""
    rest: tuple[str, ...]
    """Its other words, without numbers, extensions and words such as "data"."""


@lru_cache(4096)
def read_name(name: str) -> SplitName:
    """It also finds the split in "TrainData", "KDDTest", "testA" and "devset.csv"."""
    spaced = _HASH.sub(" ", _CAPITAL.sub(" ", name).lower())
    words = [match[1] if (match := _GLUED.fullmatch(word)) else word for word in re.findall(r"[^\W\d_]+", spaced)]
    splits = {LOOSE_WORDS[word] for word in words if word in LOOSE_WORDS}
    rest = tuple(word for word in words if word not in LOOSE_WORDS and word not in _FILLERS and word not in _ENDINGS)
    return SplitName(splits.pop() if len(splits) == 1 else None, rest)


def plain_splits(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that says no more than that, or that has a twin, as "x_train" has in "x_test" or "x".

    In other names, such as "how to train a dog.txt", the word is likely just a word.
    """
    read = {name: read_name(name) for name in names}
    splits_with = defaultdict(set)
    for split, rest in read.values():
        splits_with[rest].add(split)
    plain = {name: split for name, (split, rest) in read.items() if split and (not rest or len(splits_with[rest]) > 1)}
    return _twins_among([name for name, one in read.items() if not one.split]) | plain


def _twins_among(names: list[str]) -> dict[str, str]:
    """Such as "xtrain" and "xtest", where only the other name shows that a word ends."""
    found, present = dict[str, str](), set(names)
    for name in (name for name in names if "train" in name):
        for word, split in SPLIT_WORDS.items():
            if split != "train" and (twin := name.replace("train", word)) in present:
                found |= {name: "train", twin: split}
    return found


def are_documents(paths: Iterable[str]) -> bool:
    """Whether their names may be titles."""
    return all(format_suffix(path) in (".txt", ".text") for path in paths)


def several_splits(paths: list[str], are_records: bool = False) -> dict[str, str]:
    """A path of each split, and under "" one of none, if evaluation data lies among other data. Else it is empty.

    The paths have slashes, and start below what the user wrote. With `are_records`, each file is one record.
    """
    if not _EVALUATION_STEMS.search("/".join(paths)):
        return {}
    # Names that differ only in their numbers are of one split.
    shapes = shapes_of(paths)
    counts, examples = Counter(shapes), dict(zip(shapes[::-1], paths[::-1], strict=True))
    files = Counter[str]()
    for shape, count in counts.items():
        files[shape.rpartition("/")[2]] += count
    folders = {name for shape in counts for name in shape.split("/")[:-1]}
    # In a corpus of source code, a "test" is as ordinary as among classes.
    if are_records or {*DATA_SUFFIXES, ".bin"}.isdisjoint(map(format_suffix, files)):
        by_folder, by_file = _splits_among_classes(counts), _if_most(plain_splits(files), files)
    else:
        by_folder, by_file = _splits_among(folders), _splits_among_files(files)
    found: dict[str, str] = {}
    for shape in counts:
        *above, name = shape.split("/")
        found.setdefault(next(filter(None, map(by_folder.get, above)), by_file.get(name, "")), examples[shape])
    return found if len(found) > 1 and found.keys() - {"train", ""} else {}


def _splits_among(names: Iterable[str]) -> dict[str, str]:
    """Any word for a split counts where all names have one, or beside a plain "train"."""
    read = {name: read_name(name) for name in names}
    worded = {name: one.split for name, one in read.items() if one.split}
    return worded if len(worded) == len(read) or SplitName("train", ()) in read.values() else plain_splits(read)


def _splits_among_files(files: Counter[str]) -> dict[str, str]:
    splits = _splits_among(files)
    if not are_documents(files):
        return splits
    return _if_most(splits, files) or {name: split for name, split in splits.items() if not read_name(name).rest}


def _splits_among_classes(shapes: Iterable[str]) -> dict[str, str]:
    """A lone "train" or "test" among several folders is a class."""
    levels = defaultdict(set)
    for shape in shapes:
        for depth, name in enumerate(shape.split("/")[:-1]):
            levels[depth].add(name)
    found: dict[str, str] = {}
    for names in levels.values():
        splits = plain_splits(names)
        if len(names) <= (_MOST_SPLITS if len(set(splits.values())) > 1 else 2):
            found |= splits
    return found


def _if_most(splits: dict[str, str], files: Mapping[str, int]) -> dict[str, str]:
    return splits if 2 * sum(files[name] for name in splits) > sum(files.values()) else {}
