"""A Zarr store is a folder that counts as one file. The walk takes all that is in it, and that is joined here."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter

from ..storage.folder import StoredFolder
from ..storage.names import ZARR, ZARR_METADATA
from ..storage.remote.urls import split_query
from ..storage.stored import StoredFile
from .accounting import paths_below

_SLASH = re.compile(f"[/{re.escape(os.sep)}]")


def stores_of(names: list[str], root: str, suffixes: Sequence[str]) -> dict[str, str]:
    """For each file in a store, the store's name with its last slash.

    A store is the outermost folder, from `root` down, that has Zarr's metadata or its extension.
    """
    text = "\0".join(names).lower() if ZARR in suffixes else ""
    if "zarr" not in text and ".zgroup" not in text:
        return {}
    places = {name: split_query(name)[0] if "://" in name else name for name in names}
    folders = {name: place.removesuffix(os.path.basename(place)) for name, place in places.items()}
    marked = {folders[name] for name, place in places.items() if os.path.basename(place) in ZARR_METADATA}

    @cache
    def store_of(folder: str) -> str | None:
        above = (folder[: slash.end()] for slash in _SLASH.finditer(folder, len(root) - 1))
        return next((one for one in above if one in marked or one[:-1].lower().endswith(ZARR)), None)

    return {name: store for name, folder in folders.items() if (store := store_of(folder))}


def with_stores_joined(files: list[StoredFile], suffixes: Sequence[str]) -> list[StoredFile]:
    if ZARR not in suffixes:
        return files
    joined: list[StoredFile] = []
    for origin, group in groupby(files, attrgetter("origin")):
        some = list(group)
        if not origin or not (stores := stores_of([file.name for file in some], origin.root, suffixes)):
            joined += some
            continue
        by_name = defaultdict(list)
        for file in some:
            by_name[stores.get(file.name, file.name)].append(file)
        for name, held in by_name.items():
            if held[0].name in stores:
                members = dict(zip(paths_below(name, held), held, strict=True))
                held = [StoredFolder.of(name[:-1], members, None if name == origin.root else origin)]
            joined += held
    return joined
