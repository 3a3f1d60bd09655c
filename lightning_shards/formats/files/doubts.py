"""Signs that a `Files` has taken the wrong files, or the wrong folders for classes."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ...finding import LOOSE_WORDS
from ...storage.names import MEDIA_KINDS
from .choice import Chosen, Wanted
from .listing import FileListing


def doubts_about_listing(label: str, wanted: Wanted, has_given_classes: bool, listing: FileListing) -> Iterator[str]:
    chosen = [found.chosen for found in listing.found]
    for one in chosen:
        yield from _of_folders(one, wanted, has_given_classes)
    if listing.classes and len(listing.classes) == 1 and not has_given_classes:
        yield (
            f"{label} has the one class {listing.classes[0]!r}, so every label is 0. Give the folder that has a "
            "subfolder for each class."
        )
    taken = sum((Counter(one.taken) for one in chosen), Counter())
    left_out = sum((Counter(one.left_out) for one in chosen), Counter())
    is_mixed = len({MEDIA_KINDS.get(suffix, suffix) for suffix in taken}) > 1
    if wanted.patterns is None and (is_mixed or ".zip" in left_out or left_out.total() > 3 * taken.total()):
        passed = f", and leaves out {counted(left_out)}" * bool(left_out)
        yield f"{label} takes {counted(taken)}{passed}. To choose, pass match=[extensions], or name the zips."


def _of_folders(chosen: Chosen, wanted: Wanted, has_given_classes: bool) -> Iterator[str]:
    if (splits := several_splits(name for name, _ in chosen.folders)) and not has_given_classes:
        kind = "classes" if wanted.by_folder else "one split"
        yield (
            f"{chosen.root} has the folders {' and '.join(splits)}, which are taken as {kind}. Give one of "
            "them, or pass the source as splits_from=."
        )
    if chosen.outside_folders:
        more = " and others" * (len(chosen.outside_folders) > 1)
        yield f"{chosen.root}{chosen.outside_folders[0]}{more} lie in no class's folder, and are left out."
    if chosen.unused_folders and wanted.by_folder and wanted.patterns is None and not has_given_classes:
        yield (
            f"{chosen.root}{chosen.unused_folders[0]} is no class, since it has no media file of its own. To keep its "
            "label, give classes=. For other extensions, give match=."
        )


def several_splits(folders: Iterable[str]) -> list[str]:
    """A folder for each split that they are named for, if that is more than one."""
    splits = {LOOSE_WORDS[name.lower()]: name for name in folders if name.lower() in LOOSE_WORDS}
    return list(splits.values()) if len(splits) > 1 else []


def counted(suffixes: Counter[str]) -> str:
    return ", ".join(f"{count:,} {suffix or 'with no extension'}" for suffix, count in suffixes.most_common(5))
