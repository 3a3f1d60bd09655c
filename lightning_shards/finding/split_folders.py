"""Finds the splits in a data set's folder or zip, by the names of files and folders as data hubs write them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..base.errors import DataError
from ..cache import default_cache_dir
from ..storage.names import (
    COMPRESSION_SUFFIXES,
    DATA_SUFFIXES,
    EVERY_FILE,
    format_suffix,
    is_zip,
    unzipped_name,
    without_compression,
)
from ..storage.remote.urls import is_web, public_name, redact, scheme_of, split_query
from ..storage.stored import LeftOut, StoredFile
from .accounting import by_path
from .copies import copies_among
from .discovery import find_files
from .left_out import COPY, NO_SPLIT, left_out_of, looks_like_a_part, summed_up
from .listings import listing_once
from .numbered import refuse_broken_series
from .selection import OnlyMediaError
from .split_names import SPLIT_WORDS, are_documents, plain_splits, read_name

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
    file: StoredFile

    @property
    def name(self) -> str:
        return self.root + "/".join(self.parts)


class FoundSplits(NamedTuple):
    paths: dict[str, list[str]]
    """Folders where a whole folder belongs to the split, and else files. Show them only through `redact`."""
    left_out: list[LeftOut]


def search_splits(
    folder: str | os.PathLike[str],
    suffixes: Sequence[str] = DATA_SUFFIXES,
    storage_options: Mapping[str, Any] | None = None,
    retry_for: float | None = None,
    wanted: Sequence[str] = ("train", "val", "test"),
    has_classes: bool = False,
    is_bare_path: bool = False,
) -> FoundSplits:
    """For each `wanted` split that a folder, zip or URL has, the paths to hand to a source."""
    written, are_records = os.fspath(folder), suffixes == EVERY_FILE
    with listing_once():
        with_zips = suffixes if are_records else [*suffixes, ".zip"] if suffixes else []
        files = find_files([written], with_zips, storage_options, retry_for)
        found = _without_spare_zips(_split_files(files))
        if are_records:
            # Beside folders of records, a "train.csv" describes them.
            found = [one for one in found if one.depth < len(one.parts) - 1] or found
        if not found and all(is_zip(file.name) for file in files):
            files = find_files([written], suffixes, storage_options, retry_for)
            found = _split_files(files)
    others = sorted({file.name for file in files}.difference(one.file.name for one in found))
    has_media = not are_records and any(origin.media for origin, _ in by_path(files))
    _refuse_no_splits(written, found, others, are_records, has_media)
    splits_in = defaultdict(set)
    for one in found:
        for end in range(1, len(one.parts)):
            splits_in[one.root, *one.parts[:end]].add(one.split)

    # A zip that was unpacked into a folder of its name leaves "train/train/cat", in which "train" is no class.
    doubled = {one.split for one in found if has_classes}
    doubled -= {one.split for one in found if doubled and one.parts[one.depth + 1 : -2][:1] != [one.parts[one.depth]]}

    def path_of(one: _SplitFile) -> str:
        parts = one.parts[: one.depth + 1 + (one.split in doubled)]
        return one.name if len(splits_in.get((one.root, *parts), ())) > 1 else one.root + "/".join(parts)

    paths, left_out = {}, [*left_out_of(files), *summed_up(NO_SPLIT, others)]
    for split in wanted:
        if ones := [one for one in found if one.split == split]:
            _refuse_configurations(written, split, ones)
            _refuse_kinds(written, split, ones)
            _refuse_media_beside(written, ones[0], files if is_bare_path else [])
            # A source does this for a folder, but trusts a list of files.
            listed = [] if are_records else [one.file for one in ones if path_of(one) == one.name]
            refuse_broken_series([file.name for file in listed], redact(written))
            copies = copies_among([one.file for one in ones], redact(written), default_cache_dir()) if listed else set()
            paths[split] = list(dict.fromkeys(path_of(one) for one in ones if one.file.name not in copies))
            left_out += summed_up(COPY, copies)
    _refuse_other_words(written, files, set(others), [split for split in wanted if split not in paths])
    _refuse_unknown_parts(files, paths, suffixes)
    return FoundSplits(
        {split: [_with_secrets(one, written) for one in some] for split, some in paths.items()}, left_out
    )


def _split_files(files: list[StoredFile]) -> list[_SplitFile]:
    below = [(file, origin.root) for origin, some in by_path(files) for file in some]
    paths = [_path_below(root, file.name) for file, root in below]
    told = splits_of([unquote(path) if is_web(root) else path for path, (_, root) in zip(paths, below, strict=True)])
    return [
        _SplitFile(place[0], root, path.split("/"), place[1], file)
        for (file, root), path, place in zip(below, paths, told, strict=True)
        if place
    ]


def _path_below(root: str, name: str) -> str:
    return split_query(name)[0].removeprefix(root).replace(os.sep, "/")


def _refuse_no_splits(
    written: str, found: list[_SplitFile], others: list[str], are_records: bool, has_media: bool
) -> None:
    """Other tables may well outnumber a "train.csv". Among documents, a lone word for a split is just a word."""
    if not found:
        raise (OnlyMediaError if has_media else DataError)(
            f"{redact(written)} has no splits: no file or folder in it has train, val, valid, validation, dev or test "
            f"as a word of its name (it holds {others[0]}). Rename them, or {_BY_HAND}."
        )
    if len(others) > len(found):
        plain = set(plain_splits({one.parts[one.depth] for one in found}).values())
        if len(plain) < (2 if are_records or are_documents(others) else 1):
            raise DataError(
                f"Most files of {redact(written)} are in no split, such as {others[0]}, though {found[0].name} has a "
                f"word for one. If they are all one set, give the folder as train=, with val=0.1. Or {_BY_HAND}."
            )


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


def _refuse_media_beside(written: str, one: _SplitFile, files: list[StoredFile]) -> None:
    """Such as "train/" beside "train_labels.csv". A picture or two only illustrate the tables."""
    above = one.root + "".join(f"{part}/" for part in one.parts[: one.depth])
    folders = [name for origin, some in by_path(files) if origin.media > len(some) for name in origin.media_folders]
    beside = {_path_below(above, name).split("/")[0] for name in folders if name.startswith(above)}
    for folder in sorted(beside - {one.parts[one.depth]}):
        if read_name(folder).split == one.split:
            raise DataError(
                f"{one.name} and the media files in {above}{folder} are both named for the {one.split} split, and "
                f"either may be its records. Name the source: splits_from=Files({redact(written)!r}) for the media, "
                f"or the tables' format, as in splits_from=Csv({redact(written)!r})."
            )


def _kind_of(name: str) -> tuple[str, ...]:
    words = re.split(r"[^a-z]+", re.sub(r"\b[0-9a-f-]{8,}\b", "", without_compression(name).lower().replace("_", "-")))
    return tuple(word for word in words if word and f".{word}" not in (*DATA_SUFFIXES, *COMPRESSION_SUFFIXES, ".zip"))


def _refuse_other_words(written: str, files: list[StoredFile], others: set[str], lacking: list[str]) -> None:
    """Such as "eval.jsonl", which would be left out while a split has no data."""
    for file in files if lacking else ():
        if file.name in others and file.origin and (split := _loosely(_path_below(file.origin.root, file.name))):
            meant = ["val", "test"] if split == "eval" else [split]
            if all(one in lacking for one in meant):
                raise DataError(
                    f"{redact(written)} has no {' or '.join(meant)} split by name, and {file.name} may be meant as "
                    f"one. Give it as {' or '.join(f'{one}=' for one in meant)}, or rename it."
                )


def _refuse_unknown_parts(files: list[StoredFile], paths: dict[str, list[str]], suffixes: Sequence[str]) -> None:
    """A source does this for those in a split's folder."""
    folders = tuple(f"{name}/" for names in paths.values() for name in names)
    for origin, _ in by_path(files):
        for name in origin.unknown:
            split = _loosely(_path_below(origin.root, name))
            if split in paths and looks_like_a_part(name, suffixes) and not name.startswith(folders):
                raise DataError(
                    f"{name} is named like a part of the {split} split, but has no extension that tells its format. "
                    f"Unpack or rename it, or {_BY_HAND}."
                )


def _loosely(path: str) -> str | None:
    return next(filter(None, (read_name(name).split for name in path.split("/"))), None)


def _with_secrets(name: str, written: str) -> str:
    """A file's name lacks the login and the query that its URL needs."""
    if scheme_of(name) is None:
        return name
    address, query = split_query(written)
    shown = public_name(address)
    # The two differ by the login, which lies before all that they have in common at their ends.
    common = len(os.path.commonprefix([address[::-1], shown[::-1]]))  # noqa: RUF071 - URLs
    return address[: len(address) - common] + name[len(shown) - common :] + query


def splits_of(paths: list[str]) -> list[tuple[str, int] | None]:
    """For each path below what the user wrote: its split, and how many folders lie above the first name that tells it.

    The outermost folder that is plainly a split decides, so a class may be named "train". Then comes a word of the
    file's name, and then one of a folder's. A name such as "Training" or "devset" counts if its split has no other.
    """
    split_up = [path.split("/") for path in paths]
    folders = plain_splits({name for names in split_up for name in names[:-1]})
    if len(set(folders.values())) < 2:
        folders = {name: split for name, split in folders.items() if name.lower().removesuffix(".zip") in SPLIT_WORDS}
    folders = {name: split for name, split in folders.items() if split != "eval"}
    found = [_place(names, folders, _told_by) for names in split_up]
    lacking = {"train", "val", "test"}.difference(place[0] for place in found if place)
    if lacking and None in found:
        plain = plain_splits({name for names in split_up for name in names})
        loose = {name: split for name, split in plain.items() if split in lacking}
        found = [place or _place(names, {}, loose.get) for place, names in zip(found, split_up, strict=True)]
    return found


def _place(names: list[str], folders: dict[str, str], tell: Callable[[str], str | None]) -> tuple[str, int] | None:
    told = [folders.get(name) or tell(name) for name in names[:-1]] + [tell(names[-1])]
    split = next(filter(None, [*map(folders.get, names[:-1]), *told[::-1]]), None)
    return (split, told.index(split)) if split else None


def _told_by(name: str) -> str | None:
    """A name with words for several splits, as "train_test.csv" has, tells nothing."""
    splits = {SPLIT_WORDS[word] for word in _BETWEEN_WORDS.split(name.lower()) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None
