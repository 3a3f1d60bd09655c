"""Signs that data may be misread. Those here go by file names, and a file that the user named raises none."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import attrgetter
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from ..base.errors import printable
from ..finding import LOOSE_WORDS, folder_of, split_of
from ..storage.names import (
    compressed_twins,
    format_suffix,
    is_metadata,
    is_zip,
    shapes_of,
    unzipped_name,
    without_compression,
)
from ..storage.remote.urls import is_web, split_query
from ..storage.stored import Origin, StoredFile

if TYPE_CHECKING:
    from .files import FileSource

# Each name of a split has one of these in it. Searching for them spares most names a closer look.
_STEMS = {"train": ("train",), "val": ("val", "dev"), "test": ("test", "eval")}
# A few pictures beside some tables only illustrate them.
_MEDIA_TO_A_FILE = 10
_ZIP_FOLDER = re.compile(r"([^/\\]*)\.zip/", re.IGNORECASE)


class Doubt(NamedTuple):
    """A reading of the data that a program may mean, and more likely does not."""

    kind: str
    """Of the doubts of one kind about one source, only the first is shown, with the number of the others."""
    text: str
    """Whole sentences that name the file, the doubt, and the option that settles it either way."""


def warn_of(doubts: Iterable[str]) -> None:
    for text in doubts:
        warnings.warn(printable(text), stacklevel=1)


def one_of_each_kind(doubts: list[Doubt]) -> list[str]:
    by_kind = defaultdict(list)
    for doubt in doubts:
        by_kind[doubt.kind].append(doubt.text)
    return [first + (f" The same goes for {len(rest):,} more." if rest else "") for first, *rest in by_kind.values()]


def listing_doubts(source: "FileSource", files: Sequence[StoredFile]) -> Iterator[Doubt]:
    name = type(source).__name__
    by_origin = groupby(files, attrgetter("origin"))
    listed = [(origin, _paths_below(origin.root, group)) for origin, group in by_origin if origin]
    # Each zip that one path gave has an origin of its own.
    for (written, root), group in groupby(listed, lambda one: (one[0].written, one[0].root)):
        origins, lists = zip(*group, strict=True)
        paths = list(chain.from_iterable(lists))
        yield from _several_splits(written, paths)
        yield from _copies(written, root, paths)
        if source._is_detected and (media := max(origin.media for origin in origins)) > _MEDIA_TO_A_FILE * len(paths):
            yield Doubt(
                "media",
                f"{written} is read as {name}, from {paths[0]}{' and others' * (len(paths) > 1)}, and its {media:,} "
                f"media files are not. For those as records, pass Files({written!r}), and else {name}({written!r}).",
            )
        if any(".json" in origin.suffixes for origin in origins):
            yield from _metadata(written, root, paths)
        for origin in {id(origin): origin for origin in origins}.values():
            yield from _unnamed_parts(name, origin, paths[0])
            yield from _other_zips(source, origin, paths)
    if ".npz" in source.suffixes and ".zip" not in source.suffixes:
        yield from _zips_as_npz(name, files)


def why_fewer_files(files: Sequence[StoredFile], saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Sentences for the error of a resume, given both fingerprints. Empty unless metadata may be the reason."""
    # A source that is made of others puts the part's name before each key.
    counts = [(saved.get(key), count) for key, count in now.items() if key.split()[-1:] == ["files"]]
    origin = next((file.origin for file in files if file.origin and file.origin.metadata), None)
    if origin is None or not any(type(old) is type(new) is int and old > new for old, new in counts):
        return ""
    return (
        f"{origin.metadata[0]} is left out of {origin.written} as metadata, and the first release of lightning_shards "
        "read it as records. To resume a checkpoint of that release exactly, give the same files as then, in a list "
        f"or with a glob that spells out their extension, such as {origin.root + '**/*.*json*'!r}."
    )


def _paths_below(root: str, files: Iterable[StoredFile]) -> list[str]:
    start = len(root)
    if "://" not in root:
        return [file.name[start:] for file in files]
    paths = [split_query(file.name)[0][start:] for file in files]
    return list(map(unquote, paths)) if is_web(root) else paths


def _several_splits(written: str, paths: list[str]) -> Iterator[Doubt]:
    text = "/".join(paths).lower()
    possible = [split for split, stems in _STEMS.items() if any(stem in text for stem in stems)]
    if len(possible) < 2:
        return
    # Names that differ only in their numbers are of one split.
    shapes = dict(zip(shapes_of(paths)[::-1], paths[::-1], strict=False))
    examples = {split: path for split in possible if (path := _example_of(split, shapes))}
    if len(examples) > 1:
        found = [f"{split} ({path})" for split, path in examples.items()]
        can_find = all(split_of(path) == split for split, path in examples.items())
        cure = "give their folder as splits_from=..., or " if can_find else ""
        yield Doubt(
            "several splits",
            f"{written} holds files of several splits, which are all read as one: {', '.join(found)}. To keep them "
            f"apart, {cure}give train=, val= and test= a path or a glob each. To read them together, give a list with "
            "a path or a glob for each.",
        )


def _example_of(split: str, shapes: dict[str, str]) -> str | None:
    likely = (path for stem in _STEMS[split] for shape, path in reversed(shapes.items()) if stem in shape.lower())
    return next((path for path in likely if split_of(path, LOOSE_WORDS) == split), None)


def _copies(written: str, root: str, paths: list[str]) -> Iterator[Doubt]:
    # Files of one extension, outside zips, are the common case, and none of them is another's copy.
    ending = paths[0][paths[0].rfind(".") :]
    text = "\0".join([*paths, ""])
    if text.count(ending + "\0") == len(paths) and ".zip/" not in text.lower():
        return
    pairs, by_name = compressed_twins(paths), {without_compression(path): path for path in paths}
    for path in filter(_ZIP_FOLDER.search, paths):
        # A zip is unpacked beside itself, or into a folder of its name.
        places = (_ZIP_FOLDER.sub(folder, without_compression(path), 1) for folder in ("", r"\1/"))
        pairs += [(by_name[place], path) for place in places if place in by_name][:1]
    for one, other in pairs:
        yield Doubt(
            "copies",
            f"{written} holds both {root}{one} and {root}{other}. If one is a compressed copy of the other, its "
            "records are seen twice: delete one, or choose with a glob. If they differ, give a list with a path or a "
            "glob for each.",
        )


def _unnamed_parts(source: str, origin: Origin, example: str) -> Iterator[Doubt]:
    if not origin.unnamed_parts:
        return
    # With the extension of a compression, if there is one.
    ending = "".join(PurePosixPath(example).suffixes[-1 - (without_compression(example) != example) :])
    everything = folder_of(origin.written) + "/**/*"
    for part in origin.unnamed_parts:
        yield Doubt(
            "no extension",
            f"{part} is left out of {origin.written}, because it has no extension. If it is data like the other "
            f"files, use {source}({everything!r}). If not, use {everything + ending!r}.",
        )


def _other_zips(source: "FileSource", origin: Origin, paths: list[str]) -> Iterator[Doubt]:
    """A zip whose file is there too is only where that came from."""
    taken = {os.path.basename(without_compression(path)) for path in paths} if origin.other_zips else set()
    for name in origin.other_zips:
        inner = unzipped_name(name)
        if inner not in taken and (source._is_detected or format_suffix(inner) in source.suffixes):
            yield Doubt(
                "zip left out",
                f"{name} is left out of {origin.written}, because a folder's zips are read only if it has no other "
                "data. Choose the files that you mean with a glob, or give a list of them.",
            )


def _metadata(written: str, root: str, paths: list[str]) -> Iterator[Doubt]:
    """A glob that spells out the extension takes them, unlike a folder."""
    for path in filter(is_metadata, paths):
        if not written.endswith(os.path.basename(path)):
            yield Doubt(
                "metadata",
                f"{written} also matches {root}{path}, which by its name describes the data, and is read as records. "
                "To leave it out, give the folder. If it is data, give a list of the files.",
            )


def _zips_as_npz(source: str, files: Sequence[StoredFile]) -> Iterator[Doubt]:
    for file in files:
        if is_zip(file.name):
            yield Doubt(
                "zip as npz",
                f"{file.name} is read as one .npz file, whose arrays are its members. To read each member as a file of "
                f"its own, use {source}('{split_query(file.name)[0]}/**/*.npy'). If it is a .npz file, name it so.",
            )
