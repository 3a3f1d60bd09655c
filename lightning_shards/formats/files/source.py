"""`Files`."""

import copy
import glob
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import unquote

from ...base.checks import check_choice, check_names
from ...base.errors import DataError, OptionError
from ...cache import default_cache_dir
from ...contract import Index, Paths, PathSource, Source, decoder
from ...finding import (
    absolute,
    current_listings,
    find_files,
    has_braces,
    left_out_of,
    listing_once,
    path_in_zip,
    remembered,
    several_splits,
    split_at_zip,
    summed_up,
)
from ...finding.left_out import EVALUATION
from ...plan import Ints
from ...storage.names import EVERY_FILE
from ...storage.remote.cache import RemoteCache
from ...storage.remote.client import Denied, Missing
from ...storage.remote.urls import is_remote, is_web, split_query
from ...storage.stored import StoredFile
from ...storage.zips.member import ZipMember
from .choice import Wanted, choose, patterns_of, unpacked
from .classes import check_classes, training_paths_beside
from .folder_cache import list_folder
from .listing import FileListing, Found, RawFile

_SECOND = 10**9
_MOST_PAIRS = 1000


class Files(PathSource):
    """Reads folders of images, audio or other files. A record is one whole file: `{"path": str, "bytes": bytes}`.

    Decode it with `Images`, or in `transform`. All files are shuffled together, whatever `shuffle_buffer` is.

    Args:
        paths: A folder, glob, zip or URL, or a list of those. Hidden and system files are left out.
        match: Extensions or name patterns to take, in any letter case, such as "jpg", "cat/*" or ["*.wav", "*.flac"].
            None means the images, audio and video, or all files if there are none of those.
        label: "folder" adds "label" to each record. The class is the file's first folder below the path, and the label
            is that folder's position in `classes`.
        classes: The folder names, in the order of their labels. None means sorted, as in torchvision's `ImageFolder`.
            For an evaluation split, None means the classes of the training split, or else those of a
            folder such as `train` beside it.
        max_record_bytes: A larger file is a bad record.
        storage_options: For URLs: credentials and other arguments of the file system. See `FileSource`.
        remote_cache: For URLs: how much of what is downloaded to keep on disk. See `FileSource`.
        retry_for: For URLs: for how many seconds to retry a failing request. See `FileSource`.

    Example:
        >>> for kind in "cat", "dog":
        ...     Path("pets", kind).mkdir(parents=True)
        ...     _ = Path("pets", kind, "1.jpg").write_bytes(kind.encode())
        >>> pets = Files("pets", label="folder")
        >>> pets.classes, pets.labels.tolist()
        (['cat', 'dog'], [0, 1])
        >>> (batch,) = ShardedDataModule(pets, shuffle=False).loader("train")
        >>> batch["bytes"], batch["label"]
        ([b'cat', b'dog'], tensor([0, 1]))
    """

    def __init__(
        self,
        paths: Paths,
        *,
        match: str | list[str] | None = None,
        label: Literal["folder"] | None = None,
        classes: list[str] | None = None,
        max_record_bytes: int | str = "256MB",
        storage_options: dict[str, Any] | None = None,
        remote_cache: int | str | None = None,
        retry_for: float | None = None,
    ) -> None:
        super().__init__(paths, max_record_bytes, storage_options, remote_cache, retry_for)
        if label is not None:
            check_choice("label, if it is not None,", label, "folder")
        if classes is not None and label is None:
            raise OptionError('classes names the folders of label="folder". Pass that too.')
        self._match, self._label = check_names("match", [match] if isinstance(match, str) else match, '["jpg"]'), label
        if not all(self._match or ()):
            raise OptionError('match has an empty pattern. "*" takes every file.')
        self._wanted = Wanted(patterns_of(self._match) if self._match else None, label is not None)
        self._classes = check_names("classes", classes, '["cat", "dog"]')
        self._classes_from: Sequence[Files] = ()
        self._training_split: Callable[[], Files] | None = None
        """If this is a DataModule's `splits_from`."""
        self._last: FileListing | None = None

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their labels. It needs `label="folder"`, and only lists the folders."""
        return list(self._labelled().classes or ())

    @property
    def labels(self) -> Ints:
        """An array with each record's label, in the order of the ids. It needs `label="folder"`, and reads no file."""
        labels = self._labelled().labels
        assert labels is not None
        return labels

    def index(self, cache_dir: Path) -> Index:
        with listing_once():
            found = self._found(cache_dir)
            self._check_has_files(found)
            classes = self._classes_of(found, cache_dir) if self._wanted.by_folder else None
        taken_out = summed_up(EVALUATION, self._evaluation_files)
        listing = FileListing(found, self.max_record_bytes, _time_of_listing(found), classes, taken_out)
        _check_each_once(listing)
        listings = current_listings()
        if left_out := self._evaluation_files.union(listings.left_out if listings else ()):
            listing = listing.narrowed(n for n in range(len(listing)) if listing.path(n) not in left_out)
        self._last = listing
        return listing.index()

    @decoder(random=False)
    def decode(self, raw: RawFile) -> dict[str, Any]:
        return raw.record()

    def locate(self, index: Index, block: int, row: int) -> str:
        path: str = index.details.path(row)
        return path

    def __getstate__(self) -> dict[str, Any]:
        """Workers read by the index."""
        return {**vars(self), "_last": None}

    def _file_names(self, cache_dir: Path) -> Iterable[str]:
        listing: FileListing = self.index(cache_dir).details
        return listing.file_names()

    def _shared_with(self, other: Source, cache_dir: Path) -> dict[str, str]:
        if not isinstance(other, Files):
            return {}
        ours, theirs = self._found(cache_dir), other._found(cache_dir)  # noqa: SLF001
        if len(ours) * len(theirs) < _MOST_PAIRS and not any(a.may_share_with(b) for a in ours for b in theirs):
            return {}
        known = {key: path for one in theirs for key, path in zip(one.identities(), one.paths(), strict=True)}
        pairs = (pair for one in ours for pair in zip(one.identities(), one.paths(), strict=True))
        return {path: known[key] for key, path in pairs if key in known}

    def _named_outright(self, cache_dir: Path) -> tuple[set[str], int]:
        found = self._found(cache_dir)
        return {file.name for one in found for file in one.stored or () if not file.origin}, sum(map(len, found))

    def _without(self, names: Iterable[str], split: str, cache_dir: Path) -> Self:
        rest = super()._without(names, split, cache_dir)
        for found in self._found(cache_dir) if self._wanted.by_folder and not self._classes else ():
            left = {name.partition("/")[0] for name in rest._names_left(found)}  # noqa: SLF001
            for name in dict(found.chosen.folders).keys() - left:
                raise DataError(
                    f"{found.chosen.root}{name} is {split} data, and would be a class of {self!r} with no file. Move "
                    "it out of the training folder, or give Files a list of the classes' folders."
                )
        return rest

    def _several_splits(self, cache_dir: Path) -> Iterator[tuple[str, dict[str, str]]]:
        for found in self._found(cache_dir):
            splits = found.chosen.splits
            if splits and self._evaluation_files:
                splits = several_splits(self._names_left(found), are_records=True)
            if splits and not self._classes and not (found.stored and found.stored[0].origin is None):
                yield found.chosen.root, splits

    def _names_left(self, found: Found) -> list[str]:
        pairs = zip(unpacked(found.chosen.names), found.paths(), strict=True)
        return [name for name, path in pairs if path not in self._evaluation_files]

    def _check_has_files(self, found: Sequence[Found]) -> None:
        if not any(found):
            others = sum((Counter(one.chosen.other_suffixes) for one in found), Counter())
            holds = ", ".join(f"{count:,} {suffix or 'with no extension'}" for suffix, count in others.most_common(5))
            raise DataError(f"{self!r} has no file that matches {list(self._wanted.patterns or ())}. It has {holds}.")
        for fault in filter(None, (one.chosen.fault for one in found)):
            raise DataError(fault)

    def _labelled(self) -> FileListing:
        if not self._wanted.by_folder:
            raise AttributeError(f'{self!r} has no classes or labels. Pass label="folder".')
        if self._training_split is not None:
            return self._training_split()._labelled()  # noqa: SLF001
        listing: FileListing = self._last or self.index(default_cache_dir()).details
        return listing

    def _found(self, cache_dir: Path) -> tuple[Found, ...]:
        access = self._storage_options, self._retry_for, self._remote_cache
        return remembered((self.paths, self._wanted, access, cache_dir), lambda: tuple(self._find(cache_dir)))

    def _find(self, cache_dir: Path) -> Iterator[Found]:
        folders = [
            (path, _is_on_disk(path) and list_folder(absolute(path), self._wanted, cache_dir)) for path in self.paths
        ]
        for is_listed, some in groupby(folders, lambda folder: bool(folder[1])):
            paths, listed = zip(*some, strict=True)
            yield from map(Found, listed) if is_listed else self._found_by_objects(paths, cache_dir)

    def _found_by_objects(self, paths: Sequence[str], cache_dir: Path) -> Iterator[Found]:
        """Files in zips and stores, and those that the user has named, each need an object."""
        kept = None if self._remote_cache is None else RemoteCache.under(cache_dir, self._remote_cache)
        access = self._storage_options, self._retry_for
        files = find_files(paths, EVERY_FILE, *access, cache_dir=cache_dir, remote_cache=kept)
        for (root, in_zip, is_named), some in groupby(
            zip(map(_place_of, files), files, strict=True), lambda pair: pair[0][:3]
        ):
            places, stored = zip(*some, strict=True)
            chosen, numbers = choose(root, [place[3] for place in places], self._wanted, in_zip, are_named=is_named)
            chosen.left_out.extend(left_out_of(stored))
            yield Found(chosen, [stored[number] for number in numbers])

    def _classes_of(self, found: Sequence[Found], cache_dir: Path) -> tuple[str, ...]:
        others = [one for one in self._classes_from if one is not self]
        given = next(filter(None, (one._classes for one in (self, *others))), None)  # noqa: SLF001
        if given is None:
            try:
                their = [some for one in others for some in one._found(cache_dir)]  # noqa: SLF001
            except DataError as error:
                raise DataError(
                    f"{self!r} takes its classes from the training data, and {error} Or give classes=."
                ) from None
            if not self._classes_from:
                their = list(self._training_folder_beside(cache_dir))
            own = found if self in self._classes_from or not their else ()
            given = sorted({name for some in (*own, *their) for name, _ in some.chosen.folders})
            check_classes(repr(self), given)
        known = set(given)
        for root, name in (
            (one.chosen.root, name) for one in found for name, _ in one.chosen.folders if name not in known
        ):
            whose = "`classes`" if self._classes else "the training data's classes"
            raise DataError(
                f"{root} has the folder {name!r}, which is not among {whose} ({', '.join(given[:5])}"
                f"{', ...' * (len(given) > 5)}). Each file needs a folder that is named for its class. Leave some out "
                'with match="cat/*", or leave label= out for files that have none.'
            )
        return tuple(given)

    def _training_folder_beside(self, cache_dir: Path) -> Sequence[Found]:
        """A test folder may lack a class, and its labels must still be those of training."""
        beside = copy.copy(self)
        for path in training_paths_beside(self.paths[0] if is_remote(self.paths[0]) else absolute(self.paths[0])):
            beside.paths = [path]
            with suppress(Missing, Denied):
                return beside._found(cache_dir)  # noqa: SLF001
        return ()


def share_classes(training: Sequence[Files], evaluation: Sequence[Files]) -> None:
    """Gives all that have labels the same classes: those of the training data, unless they were given some."""
    labelled = [files for files in training if files._wanted.by_folder]  # noqa: SLF001 - this module's own
    for files in (*labelled, *evaluation):
        if list(files._classes_from) != labelled:  # noqa: SLF001
            files._classes_from, files._last = labelled, None  # noqa: SLF001


def _time_of_listing(found: Sequence[Found]) -> int:
    """A file server's clock may be ahead of this one."""
    now, newest = time.time_ns(), max(one.chosen.newest for one in found)
    return newest + _SECOND if newest > now else now


def _is_on_disk(path: str) -> bool:
    """Whether it is a folder or glob that leads into no zip."""
    if is_remote(path):
        return False
    is_glob = glob.has_magic(path) and not (has_braces(path) or split_at_zip(path) or os.path.lexists(absolute(path)))
    return is_glob or os.path.isdir(absolute(path))


def _place_of(file: StoredFile) -> tuple[str, bool, bool, str]:
    """Its root, whether that is in a zip, whether the user has named the file, and its name below the root."""
    address = split_query(file.name)[0]
    if file.origin is None:
        root = address[: max(address.rfind("/"), address.rfind(os.sep)) + 1]
    elif isinstance(file, ZipMember) and len(file.origin.root) <= len((inside := path_in_zip(file))[0]) + 1:
        return f"{inside[0]}/", True, False, inside[1]
    else:
        root = file.origin.root
    name = address[len(root) :].replace(os.sep, "/")
    root, name = map(unquote, (root, name)) if is_web(address) else (root, name)
    return root, False, file.origin is None, name


def _check_each_once(listing: FileListing) -> None:
    roots = sorted(found.chosen.root for found in listing.found)
    if any(map(str.startswith, roots[1:], roots)):
        for path, count in Counter(map(listing.path, range(len(listing)))).most_common(1):
            if count > 1:
                raise DataError(f"{path} is named twice, so it would be seen twice. Name it once.")
