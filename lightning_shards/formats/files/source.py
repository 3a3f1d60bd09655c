"""`Files`."""

import glob
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from ...base.checks import check_choice, check_names
from ...base.errors import DataError, OptionError, printable
from ...cache import default_cache_dir
from ...contract import Index, Paths, PathSource, decoder
from ...finding import absolute, current_listings, find_files, has_braces, listing_once, path_in_zip, split_at_zip
from ...plan import Ints
from ...storage.names import EVERY_FILE
from ...storage.remote.cache import RemoteCache
from ...storage.remote.urls import is_remote, is_web, split_query
from ...storage.stored import StoredFile
from ...storage.zips.member import ZipMember
from .choice import Wanted, choose, patterns_of
from .folder_cache import list_folder
from .listing import FileListing, Found, RawFile, counted, doubts_about_listing, several_splits


class Files(PathSource):
    """Reads folders of images, audio or other files. A record is one whole file: `{"path": str, "bytes": bytes}`.

    Nothing is decoded, so do that in `transform`. All files are shuffled together, whatever `shuffle_buffer` is.

    Args:
        paths: A folder, glob, zip or URL, or a list of those. Hidden and system files are left out.
        match: Extensions or name patterns to take, in any letter case, such as "jpg" or ["*.wav", "*.flac"]. None means
            the images, audio and video, or all files if there are none of those.
        label: "folder" adds "label" to each record. The class is the file's first folder below the path, and the label
            is that folder's position in `classes`.
        classes: The folder names, in the order of their labels. None means sorted, as in torchvision's `ImageFolder`.
            For an evaluation split, None means the classes of the training split.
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
        classes = list(self._labelled().classes or ())
        if self._classes is None and (splits := several_splits(classes)):
            warnings.warn(
                printable(f"{self!r} takes the folders {' and '.join(splits)} as classes. ")
                + "Give one of them, or first pass this source as splits_from=.",
                stacklevel=2,
            )
        return classes

    @property
    def labels(self) -> Ints:
        """An array with each record's label, in the order of the ids. It needs `label="folder"`, and reads no file."""
        labels = self._labelled().labels
        assert labels is not None
        return labels

    def index(self, cache_dir: Path) -> Index:
        with listing_once():
            found = tuple(self._found(cache_dir))
            classes = self._classes_of(found, cache_dir) if self._wanted.by_folder else None
        doubts = partial(doubts_about_listing, repr(self), self._wanted, self._classes is not None)
        listing = FileListing(found, self.max_record_bytes, doubts, classes)
        if not listing:
            holds = counted(sum((Counter(one.chosen.left_out) for one in found), Counter()))
            raise DataError(f"{self!r} has no file that matches {list(self._wanted.patterns or ())}. It has {holds}.")
        _check_each_once(listing)
        if (listings := current_listings()) and listings.left_out:
            listing = listing.narrowed(n for n in range(len(listing)) if listing.path(n) not in listings.left_out)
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

    def _labelled(self) -> FileListing:
        if not self._wanted.by_folder:
            raise AttributeError(f'{self!r} has no classes or labels. Pass label="folder".')
        if self._training_split is not None:
            return self._training_split()._labelled()  # noqa: SLF001
        listing: FileListing = self._last or self.index(default_cache_dir()).details
        return listing

    def _found(self, cache_dir: Path) -> Iterator[Found]:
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
            wanted = self._wanted._replace(patterns=self._wanted.patterns or ("*",)) if is_named else self._wanted
            chosen, numbers = choose(root, [place[3] for place in places], wanted, in_zip)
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
            own = found if self in self._classes_from or not others else ()
            given = sorted({name for some in (*own, *their) for name, _ in some.chosen.folders})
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


def share_classes(training: Sequence[Files], evaluation: Sequence[Files]) -> None:
    """Gives all that have labels the same classes: those of the training data, unless they were given some."""
    labelled = [files for files in training if files._wanted.by_folder]  # noqa: SLF001 - this module's own
    for files in (*labelled, *evaluation):
        if list(files._classes_from) != labelled:  # noqa: SLF001
            files._classes_from, files._last = labelled, None  # noqa: SLF001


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
