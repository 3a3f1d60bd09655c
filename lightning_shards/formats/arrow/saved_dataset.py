"""The folders that Hugging Face's `datasets` writes, where only some of the Arrow files are the data."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec

from ...base.errors import DataError
from ...storage.remote.client import Missing
from ...storage.remote.file import RemoteFile
from ...storage.remote.urls import scheme_of, split_query
from ...storage.stored import StoredFile
from .ranges import fetch

_STATE = "state.json"
_METADATA = (_STATE, "dataset_info.json", "dataset_dict.json")
_LARGEST_STATE = 16 << 20
_SAVED = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
_CACHED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedState(msgspec.Struct):
    data: list[_SavedFile] = msgspec.field(name="_data_files")
    indices: list[_SavedFile] | None = msgspec.field(name="_indices_data_files", default=None)


def is_saved_shard(name: str) -> bool:
    return _SAVED.fullmatch(_base(name)) is not None


def is_saved_metadata(name: str) -> bool:
    return _base(name) in _METADATA


def without_leftovers(
    files: list[StoredFile], paths: Sequence[str], find: Callable[[str], list[StoredFile]]
) -> list[StoredFile]:
    """Less those that their folder's state.json does not list. A file that the user named always stays.

    `map`, `filter` and `shuffle` leave cache-*.arrow files in the folder, and a second `save_to_disk` leaves the
    shards of the first. `find` lists one path.
    """
    named = set(map(_base, paths))
    has_patterns = any(re.search(r"[*?\[{]", split_query(path)[0]) and not os.path.exists(path) for path in paths)
    folders: dict[str, dict[str, StoredFile]] = defaultdict(dict)
    for file in files:
        folders[os.path.dirname(split_query(file.name)[0])][_base(file.name)] = file
    left_out: set[str] = set()
    for folder, found in folders.items():
        if named.issuperset(found):
            continue
        saved = [file for file in found.values() if is_saved_shard(file.name)]
        listed = _listed_beside(saved[0], find) if saved else None
        if listed is None:
            _refuse_cached(folder, [base for base in found if base not in named], len(found))
            continue
        if not has_patterns and (missing := sorted(listed.difference(found))):
            raise DataError(
                f"{folder} lacks {missing[0]}, which its {_STATE} lists. Copy or download the folder again. To read "
                "only the files that are there, give a list of them."
            )
        # A glob that matches none of the listed files asks for the others.
        if not listed.isdisjoint(found):
            left_out.update(file.name for base, file in found.items() if base not in listed and base not in named)
    return [file for file in files if file.name not in left_out]


def _base(path: str) -> str:
    return os.path.basename(split_query(path)[0])


def _listed_beside(file: StoredFile, find: Callable[[str], list[StoredFile]]) -> set[str] | None:
    """None if the folder has no state.json."""
    address, query = split_query(file.entry.url if isinstance(file, RemoteFile) else file.name)
    try:
        (stored,) = find(address.removesuffix(_base(address)) + _STATE + query)
    except DataError as error:
        if scheme_of(address) and not isinstance(error, Missing):
            raise
        return None
    try:
        state = msgspec.json.decode(fetch(stored, 0, min(stored.size, _LARGEST_STATE)), type=_SavedState)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DataError(
            f"{stored.name} should list the files of the data set, and does not ({error}). Copy or download it "
            "again, or give a list of the files."
        ) from None
    if state.indices:
        raise DataError(
            f"{stored.name} says that only some rows of the files beside it are in the data set. Load it with the "
            "version of `datasets` that saved it, call flatten_indices(), and save it again."
        )
    return {entry.filename for entry in state.data}


def _refuse_cached(folder: str, found: list[str], count: int) -> None:
    """With no state.json, as in the cache of `load_dataset`, nothing says which files are wanted."""
    cached = list(filter(_CACHED.fullmatch, found))
    if 0 < len(cached) < count:
        raise DataError(
            f"{folder} holds {cached[0]} beside other Arrow files. `datasets` keeps the results of map, filter and "
            "shuffle under such names, so records would be seen twice. Choose with a glob, or give a list of files."
        )
