"""Where a source's records lie, as questions. The rest of the package asks these, and never what kind a source is."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ..plan import FileShapes, Ints, Keys, Ranges
from ..storage.stored import LeftOut, StoredFile
from .rows import Rows

if TYPE_CHECKING:
    from .indexed import IndexedSource

# Bytes of a file's key, by which a checkpoint knows it: the digest of its content, and then a hash of its name.
KEY_CONTENT, KEY_BYTES = 8, 12
# The facts of a fingerprint that `as_saved` goes by: the files are read from copies, their names give other pairs than
# their positions, or their header is one that earlier runs took for tokens.
FACTS_OF_FORM = UNPACK_FACT, PAIRS_FACT, HEADER_FACT = "unpack", "pairs", "header"
LARGE_BLOCKS = "in large blocks"
"""The value of the first of those, for copies that were not asked for."""
# Given a part's name and the part.
ChangeOfPart = Callable[[str, "IndexedSource"], "IndexedSource"]


class Fetchable(Protocol):
    """A raw record that is a whole file. A reader fetches it ahead of its step."""

    number: int

    def fetch(self, quit: threading.Event) -> int:
        """Gives its size."""


class Layout:
    """These answers are for data that is in no file. A source gives better ones with a subclass, as `Index.details`.

    A wrapper has the layout of what it wraps. So `data` is always the `core` of an indexed source.
    """

    file_is_record = False
    """If so, raw records are `Fetchable`."""
    is_remote = False
    """Whether fetching those is slow from the start."""
    classes: tuple[str, ...] | None = None

    def parts(self) -> Mapping[str, "IndexedSource"]:
        """The sources that this one is made of."""
        return {}

    # Files and places.

    def stored_files(self) -> list[StoredFile]:
        """Those that hold many records each."""
        return [file for part in self.parts().values() for file in part.layout.stored_files()]

    def file_names(self) -> Iterable[str]:
        return (file.name for file in self.stored_files())

    def names(self) -> Iterator[bytes]:
        """Of the same files, without the folder that was given."""
        return (os.path.basename(name).encode(errors="replace") for name in self.file_names())

    def left_out(self) -> list[LeftOut]:
        """Where a file is a record: the others in its folders. Otherwise the origins of `stored_files` have them."""
        return []

    def file_of(self, block: int) -> str | None:
        """The file that has all of this block."""
        return None

    def place(self, data: "IndexedSource", number: int) -> tuple[str | None, str]:
        """A record's file, and where it is in that."""
        return None, ""

    # Reading.

    def raw_records(self, numbers: Iterable[int]) -> list[Any]:
        """With random access: what `decode` takes."""
        return list(numbers)

    def picked(self, data: "IndexedSource", ids: Ints, on_open: Callable[[str], None]) -> Iterator[Rows] | None:
        """The raw records with these ascending ids, if there is a quicker way to them than `read`."""
        return None

    # Tables.

    def columns(self) -> list[str]:
        """Those of the first file."""
        return []

    def order_columns(self, order: Sequence[str]) -> None:
        """From now on, records have their columns in this order, unless the user has chosen one."""

    def check_columns(self, is_training: bool, as_they_are: bool) -> None:
        """Raises if the files lack a column that they need. `as_they_are` says that no hook makes records alike."""

    def steps_back(self) -> Iterator[tuple[int, str]]:
        """The first block of each file that is known to start before the one ahead of it ends, and a clause on that."""
        return iter(())

    # Holdouts.

    def held_out(self, side: str, val: Any, test: Any) -> Ranges | None:
        """If it has a rule of its own for these `Holdout`s: the ids of a side, or for "train" those that it lacks."""
        return None

    def leading_part(self) -> "IndexedSource | None":
        """If record i is made of record i of each part: the one whose files a holdout goes by."""
        return None

    def first_records(self, data: "IndexedSource") -> Keys | None:
        """A hash of each file's, by which a holdout knows the file however it is named or saved. None if no files."""
        return None

    def overlapping(self) -> int:
        """How many of the records that follow one have some of its content."""
        return 0

    def units(self, data: "IndexedSource") -> FileShapes | None:
        """The stretches of records that `by_blocks` chooses among. None leaves that to the blocks."""
        return None

    def listed_field(self, field: str | int) -> tuple[Sequence[Any], Ints] | None:
        """If a field is known without reading: its distinct values, and which of them each record has."""
        return None

    def name_hashes(self) -> Keys:
        """Where a file is a record: of each one's path below its root, so that the data may move."""
        raise NotImplementedError

    def identity(self, data: "IndexedSource") -> Any:
        """Plain values that change whenever a record may, to cache by. None if there are none."""
        parts = [part.identity() for part in self.parts().values()]
        return (data.label, parts) if parts and None not in parts else None

    def glimpses(self) -> Mapping[str, dict[str, str]]:
        """Of data in no file, whose fingerprint is only its length: what `sources/glimpses.py` compares, by name."""
        parts = self.parts().items()
        return {f"{what} of {name!r}": one for name, part in parts for what, one in part.layout.glimpses().items()}

    # Files that join the source later. Only the first of these two is asked of every layout.

    def can_grow(self, data: "IndexedSource") -> bool:
        return False

    def as_ranks_see_files(self) -> Iterable[tuple[str, object]]:
        """Each file's name, with what a rank on another machine knows it by."""
        return ()

    def file_keys(self) -> list[bytes]:
        raise NotImplementedError

    def file_bounds(self, data: "IndexedSource") -> Ints:
        """The id of each file's first record, followed by the number of records."""
        raise NotImplementedError

    def only(self, data: "IndexedSource", files: list[int]) -> "IndexedSource":
        """The source as it was when it had just these files, in this order."""
        raise NotImplementedError

    def files_with(self, fingerprint: Mapping[str, Any]) -> list[int] | None:
        """The files that together have this fingerprint, if they can be found without their keys."""
        return None

    # Other forms of the same data. Each of these gives `data` itself where nothing is to change.

    def with_parts(self, data: "IndexedSource", change: ChangeOfPart) -> "IndexedSource":
        return data

    def for_shuffle(self, data: "IndexedSource", buffer: int) -> "IndexedSource":
        """The form in which to shuffle it, in windows of so many bytes. Records keep their ids."""
        return data

    def as_saved(self, data: "IndexedSource", facts: Mapping[str, Any]) -> "IndexedSource":
        """The form that it had in the run with this fingerprint, where the user has not chosen one."""
        return data

    def as_released(self, data: "IndexedSource") -> "IndexedSource":
        """With the records that 0.1.0 took it to have, which that release's checkpoints count."""
        return data

    # Reports.

    def doubts(self, data: "IndexedSource") -> list[str]:
        """What the user has accepted, and should know the cost of, as whole sentences."""
        return [text for part in self.parts().values() for text in part.doubts()]

    def left_over(self) -> tuple[int, int] | None:
        """Where records are cut from a run of tokens: how many are in no record, and how many there are."""
        return None

    def short_series(self) -> list[tuple[int, int]]:
        """For each source that cuts records from series of rows: how many are too short, and how many there are."""
        return [counts for part in self.parts().values() for counts in part.layout.short_series()]

    def lost_to_boundaries(self, val: Any, test: Any) -> list[tuple[int, int]]:
        """For the same sources: the series that these `Holdout`s leave no training, and the records on no side."""
        return [counts for part in self.parts().values() for counts in part.layout.lost_to_boundaries(val, test)]
