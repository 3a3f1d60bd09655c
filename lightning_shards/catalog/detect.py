"""From what a user gives as a split to a source."""

import os
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from ..base.errors import DataError, OptionError
from ..cache import default_cache_dir
from ..contract import Data, FileSource, Source, paths_of
from ..finding import OnlyMediaError, absolute, advice_on, find_files, first_suffix_in, refuse_empty_shards
from ..formats.arrays import Arrays, refuse_bare_npz
from ..formats.arrow.saved_dataset import is_saved_metadata, is_saved_shard
from ..formats.arrow.source import Arrow
from ..formats.files.choice import Wanted
from ..formats.files.folder_cache import list_folder
from ..formats.files.source import Files
from ..formats.tar.source import Tar
from ..formats.text.source import TextLines
from ..storage.folder import suffix_of
from ..storage.names import MEDIA_KINDS, SCIENCE_SUFFIXES, format_suffix
from ..storage.remote.urls import is_remote
from ..storage.stored import StoredFile
from .registry import BY_SUFFIX, FILE_FORMATS


def check_data(data: object, option: str) -> None:
    """Refuses what is neither paths nor a source, without touching a file."""
    listed = data if isinstance(data, list | tuple) else [data]
    if not isinstance(data, Source) and not all(isinstance(path, str | os.PathLike) for path in listed):
        raise OptionError(
            f"{option} takes a path, a list of paths or a Source, not {type(data).__name__}. Wrap a dataset or "
            "a list of records in FromDataset(...), and a generator function in FromIterable(...)."
        )


def _deciding_files(paths: list[str]) -> list[StoredFile]:
    """A folder's Arrow files count only if it has no other data, or if `save_to_disk` wrote them."""
    files = find_files(paths, list(BY_SUFFIX))
    if not any(format_suffix(file.name) in Arrow.suffixes for file in _of_each_suffix(files)):
        return files
    arrow = [file for file in files if format_suffix(file.name) in Arrow.suffixes]
    files = [file for file in files if not is_saved_metadata(file.name)]
    if len(arrow) == len(files) or any(is_saved_shard(file.name) for file in arrow):
        return files
    return find_files(paths, [suffix for suffix in BY_SUFFIX if suffix not in Arrow.suffixes])


def as_source(data: Data, cache_dir: Path | None = None, *, text_by_default: bool = False) -> Source:
    """A source as it is, or the one that the files' extensions call for."""
    check_data(data, "The data")
    if isinstance(data, Source):
        return data._to_open(cache_dir or default_cache_dir())  # noqa: SLF001 - not for users
    paths = paths_of(data, "A split")
    examples: dict[type[FileSource], str] = {}
    if cache_dir is not None and all(_has_only_media(path, cache_dir) for path in paths):
        return Files(paths)
    try:
        files = _deciding_files(paths)
    except OnlyMediaError:
        return Files(paths)
    if all(format_suffix(file.name) in MEDIA_KINDS for file in _of_each_suffix(files)) or _lie_beside_media(files):
        return Files(paths)
    refuse_empty_shards(files)
    for file in _of_each_suffix([file for file in files if file.size] or files[:1]):
        source = BY_SUFFIX.get(suffix_of(file), TextLines if text_by_default else None)
        if source is None:
            raise _unknown_format(file.name)
        examples.setdefault(source, file.name)
    if len(examples) > 1:
        raise _several_formats(examples)
    (chosen,) = examples
    if chosen is Arrays:
        refuse_bare_npz(files)
    detected = chosen(paths)
    detected._is_detected = True  # noqa: SLF001 - not for users
    return detected


def _has_only_media(path: str, cache_dir: Path) -> bool:
    """Of a local folder, by its cached listing, which spares a search through millions of files for other formats."""
    if is_remote(path) or not os.path.isdir(path := absolute(path)) or first_suffix_in(path) not in MEDIA_KINDS:
        return False
    chosen = list_folder(path, Wanted(None, False), cache_dir)
    return chosen is not None and chosen.other_suffixes.keys().isdisjoint(BY_SUFFIX)


def _lie_beside_media(files: list[StoredFile]) -> bool:
    """As a model's weights do, or a map for each picture."""
    are_arrays = all(file.origin and suffix_of(file) in SCIENCE_SUFFIXES for file in _of_each_suffix(files))
    return are_arrays and len(files) <= sum(origin.media for origin in {file.origin for file in files} if origin)


def _of_each_suffix(files: list[StoredFile]) -> Iterator[StoredFile]:
    """One file stands for a folder or glob whose files all have its suffix."""
    for origin, group in groupby(files, attrgetter("origin")):
        yield (first := next(group))
        if origin is None or origin.suffixes != {format_suffix(first.name)}:
            yield from group  # noqa: B031 - the rest of it


def _unknown_format(name: str) -> DataError:
    names = ", ".join(source.__name__ for source in FILE_FORMATS)
    advice = advice_on(name) or f"Name it with one of {names}, as in TextLines(path), or give paths that leave it out."
    return DataError(f"The format of {name} does not follow from its extension. {advice}")


def _several_formats(examples: dict[type[FileSource], str]) -> DataError:
    found = ", ".join(f"{source.__name__} ({name})" for source, name in examples.items())
    # Beside tar shards, the other files describe them, as those of img2dataset do.
    calls = " or ".join(f"{source.__name__}(folder)" for source in ([Tar] if Tar in examples else examples))
    return DataError(
        f"The files are of several formats: {found}. Choose with a glob, or name the source: {calls} takes only "
        "the files of its format."
    )
