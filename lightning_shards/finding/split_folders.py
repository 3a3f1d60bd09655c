"""Finds the splits in a data set's folder or zip, by the names of files and folders as data hubs write them."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..base.errors import DataError
from ..storage.names import (
    COMPRESSION_SUFFIXES,
    DATA_SUFFIXES,
    EVERY_FILE,
    compressed_twins,
    format_suffix,
    is_zip,
    unzipped_name,
    without_compression,
)
from ..storage.remote.urls import is_web, public_name, redact, scheme_of, split_query
from ..storage.stored import Origin, StoredFile
from .discovery import find_files
from .listings import listing_once

SPLIT_WORDS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "dev": "val", "test": "test"}
LOOSE_WORDS = SPLIT_WORDS | {"training": "train", "testing": "test", "eval": "test", "evaluation": "test"}
"""Enough for a warning, but not to choose a split's files: "eval" may mean either of two."""
_BETWEEN_WORDS = re.compile(r"[-._= 0-9]+")
_BY_HAND = "give the paths as train=, val= and test="


class _SplitFile(NamedTuple):
    """A file whose path tells its split."""

    split: str
    root: str
    parts: list[str]
    """Of its path below the root. A URL's stay escaped."""
    depth: int
    """Which of them tells the split."""

    @property
    def name(self) -> str:
        return self.root + "/".join(self.parts)


def find_splits(
    folder: str | os.PathLike[str],
    suffixes: Sequence[str] = DATA_SUFFIXES,
    storage_options: Mapping[str, Any] | None = None,
    retry_for: float | None = None,
    wanted: Sequence[str] = ("train", "val", "test"),
) -> dict[str, list[str]]:
    """For each `wanted` split that a folder, zip or URL has, the paths to hand to a source.

    They are folders where a whole folder belongs to the split, and else files. Files of no split are left out. A URL's
    login and query are in each path, so show them only through `redact`.
    """
    written = os.fspath(folder)
    with listing_once():
        with_zips = suffixes if suffixes == EVERY_FILE else [*suffixes, ".zip"] if suffixes else []
        files = find_files([written], with_zips, storage_options, retry_for)
        found = _without_spare_zips(_split_files(files))
        if suffixes == EVERY_FILE:
            # Beside folders of records, a "train.csv" describes them.
            found = [one for one in found if one.depth < len(one.parts) - 1] or found
        if not found and all(is_zip(file.name) for file in files):
            files = find_files([written], suffixes, storage_options, retry_for)
            found = _split_files(files)
    if not found:
        raise DataError(
            f"{redact(written)} has no splits: no file or folder in it has train, val, valid, validation, dev or test "
            f"as a word of its name (it holds {files[0].name}). Rename them, or {_BY_HAND}."
        )
    splits_in = defaultdict(set)
    for one in found:
        for end in range(1, len(one.parts)):
            splits_in[one.root, *one.parts[:end]].add(one.split)

    def path_of(one: _SplitFile) -> str:
        parts = one.parts[: one.depth + 1]
        return one.name if len(splits_in.get((one.root, *parts), ())) > 1 else one.root + "/".join(parts)

    paths = {}
    for split in wanted:
        if ones := [one for one in found if one.split == split]:
            _refuse_configurations(written, split, ones)
            _refuse_kinds(written, split, ones)
            paths[split] = list(dict.fromkeys(map(path_of, ones)))
    _refuse_other_words(written, files, [split for split in wanted if split not in paths])
    _refuse_doubtful(written, paths, {file.origin for file in files if file.origin})
    return {split: [_with_secrets(name, written) for name in names] for split, names in paths.items()}


def _split_files(files: list[StoredFile]) -> list[_SplitFile]:
    return [one for file in files if file.origin and (one := _split_file(file.name, file.origin.root))]


def _split_file(name: str, root: str) -> _SplitFile | None:
    path = split_query(name)[0].removeprefix(root).replace(os.sep, "/")
    plain = unquote(path) if is_web(name) else path
    return _SplitFile(split, root, path.split("/"), depth_of(split, plain)) if (split := split_of(plain)) else None


def _without_spare_zips(files: list[_SplitFile]) -> list[_SplitFile]:
    """Beside "train.csv", a "train.csv.zip" is where it came from, and a "train.zip" is that or holds its images."""
    unzipped = {without_compression(one.name) for one in files}
    data = {
        one.name
        for one in files
        if not is_zip(one.name)
        or (format_suffix(unzipped_name(one.name)) in DATA_SUFFIXES and one.name[: -len(".zip")] not in unzipped)
    }
    with_data = {one.split for one in files if one.name in data}
    return [one for one in files if one.name in data or one.split not in with_data]


def _refuse_configurations(written: str, split: str, files: list[_SplitFile]) -> None:
    folders = {"/".join(one.parts[: one.depth]): one.root for one in files}
    if len(folders) > 1:
        names = ", ".join(repr(name or ".") for name in list(folders)[:20]) + (" and more" if len(folders) > 20 else "")
        example = next(root + name for name, root in folders.items() if name)
        raise DataError(
            f"{redact(written)} holds {len(folders):,} configurations that each have a {split} split: {names}. Give "
            f"the folder of one, such as {example!r}, or {_BY_HAND}."
        )


def _refuse_kinds(written: str, split: str, files: list[_SplitFile]) -> None:
    """Such as "x_train.npy" and "y_train.npy". The names of shards differ only in numbers and hashes."""
    kinds = {_kind_of(one.parts[one.depth]): one.parts[one.depth] for one in files}
    if len(kinds) > 1:
        raise DataError(
            f"{redact(written)} has {' and '.join(list(kinds.values())[:2])} for the {split} split, and their names do "
            f"not say that they are parts of one thing. Give {split}= the paths that you mean, or to pair their "
            "records, Aligned(parts=...)."
        )


def _kind_of(name: str) -> tuple[str, ...]:
    words = re.split(r"[^a-z]+", re.sub(r"\b[0-9a-f-]{8,}\b", "", name.lower().replace("_", "-")))
    return tuple(word for word in words if word and f".{word}" not in (*DATA_SUFFIXES, *COMPRESSION_SUFFIXES, ".zip"))


def _refuse_other_words(written: str, files: list[StoredFile], lacking: list[str]) -> None:
    """Such as "eval.jsonl", which would be left out while a split has no data."""
    for file in files if lacking else ():
        path = split_query(file.name)[0].removeprefix(file.origin.root if file.origin else "")
        if not split_of(path) and (split := split_of(path, LOOSE_WORDS)):
            meant = ["val", "test"] if split_of(path, {"eval": "test", "evaluation": "test"}) else [split]
            if all(one in lacking for one in meant):
                raise DataError(
                    f"{redact(written)} has no {' or '.join(meant)} split by name, and {file.name} may be meant as "
                    f"one. Give it as {' or '.join(f'{one}=' for one in meant)}, or rename it."
                )


def _refuse_doubtful(written: str, paths: dict[str, list[str]], origins: set[Origin]) -> None:
    """A source warns of these in a folder, but trusts a list of files."""
    for names in paths.values():
        for one, other in compressed_twins(names):
            raise DataError(
                f"{redact(written)} holds both {one} and {other}. If one is a compressed copy of the other, delete "
                f"it. If they differ, {_BY_HAND}."
            )
    folders = tuple(f"{name}/" for names in paths.values() for name in names)
    for origin in origins:
        for name in origin.unnamed_parts:
            if (part := _split_file(name, origin.root)) and not part.name.startswith(folders):
                raise DataError(
                    f"{name} is named like a part of the {part.split} split, but has no extension. Give it one, or "
                    f"{_BY_HAND}."
                )


def _with_secrets(name: str, written: str) -> str:
    """A file's name lacks the login and the query that its URL needs."""
    if scheme_of(name) is None:
        return name
    address, query = split_query(written)
    shown = public_name(address)
    # The two differ by the login, which lies before all that they have in common at their ends.
    common = len(os.path.commonprefix([address[::-1], shown[::-1]]))  # noqa: RUF071 - URLs
    return address[: len(address) - common] + name[len(shown) - common :] + query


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
