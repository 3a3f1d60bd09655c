"""Refuses files that do not belong in one source, or whose records cannot be in one batch."""

import os
import re
from typing import TYPE_CHECKING

from ...base.errors import DataError
from ...storage.datafile import DataFile
from .headings import TEXT, Heading, is_pandas_index

if TYPE_CHECKING:
    from .source import FileSource

Groups = list[tuple[Heading, list[DataFile]]]

_TARGETS = re.compile(r"(?<![a-z])(?:y|labels?|targets?|submission|solution)(?![a-z])", re.IGNORECASE)
_BEFORE_NUMBER = re.compile(r"\D*")
# Among more files than this, "y.npy" is a shard that is numbered by letter.
_FEW = 8
_TO_PAIR = "If row i of one belongs to row i of the other, pair them with Aligned({...})."


def refuse_other_tables(source: "FileSource", groups: Groups) -> None:
    """No hook makes these right. Files that the user has named one by one are meant."""
    if not groups:
        return
    heading, (first, *_) = groups[0]
    for other, files in groups:
        suspects = files if other.row is not None and len(files) <= _FEW else files[:1]
        for file in suspects:
            is_found = first.stored.origin or file.stored.origin
            if is_found and _is_other_table(heading, other, first, file, source._has_fixed_columns):
                raise DataError(
                    f"{first.name} has {heading}, and {file.name} has {other}. They do not look like parts of one "
                    f"table, and would be read end to end. Choose with a glob. {_TO_PAIR}{source._if_columns_differ} "
                    "To read both as they are, give a list of the files."
                )


def refuse_unlike_records(source: "FileSource", groups: Groups) -> None:
    """For records that go to the default collate as they are."""
    typed: dict[str, tuple[str, DataFile]] = {}
    for other, files in groups:
        heading, (first, *_) = groups[0]
        if heading.row != other.row or _names(heading) != _names(other):
            shared = [name for name in heading.types if all(name in one.types for one, _ in groups)]
            can_choose = source._has_fixed_columns and heading.row is None and shared
            choice = f" with {type(source).__name__}(..., columns={shared!r:.300}), or" if can_choose else ""
            raise DataError(
                f"{first.name} has {heading}, but {files[0].name} has {other}, so their records cannot be in one "
                f"batch. Take what you need{choice} in `transform`. {_TO_PAIR}{source._if_columns_differ}"
            )
        for name in (name for name, kind in other.types.items() if kind and not is_pandas_index(name)):
            before, file = typed.setdefault(name, (kind := other.types[name], files[0]))
            if (before == TEXT) != (kind == TEXT):
                raise DataError(
                    f"The column {name!r} is {before} in {file.name}, but {kind} in {files[0].name}, so their records "
                    "cannot be in one batch. Give it one type in `transform`, or leave it out with columns=[...]."
                )


def _is_other_table(heading: Heading, other: Heading, first: DataFile, file: DataFile, is_fixed: bool) -> bool:
    names = [os.path.basename(one.name) for one in (first, file)]
    one_has_targets = len({bool(_TARGETS.search(name)) for name in names}) > 1
    are_one_series = len({_BEFORE_NUMBER.findall(name)[0] for name in names}) == 1
    if heading.row is not None or other.row is not None:
        return one_has_targets or (heading.row != other.row and not are_one_series)
    ours, theirs = _names(heading), _names(other)
    if ours == theirs:
        return False
    if are_one_series:
        return is_fixed and ours.isdisjoint(theirs)
    return one_has_targets or 2 * len(ours & theirs) <= min(len(ours), len(theirs))


def _names(heading: Heading) -> set[str]:
    return {name for name in heading.types if not is_pandas_index(name)}
