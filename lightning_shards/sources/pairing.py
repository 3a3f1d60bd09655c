"""Pairs the files of the parts of an `Aligned` by their names."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from ..base.errors import DataError
from ..contract import IndexedSource

_CURE = 'If neither names nor the ends of files matter, pass Aligned(parts, by="position").'
_DIGITS, _SEPARATORS = b"0123456789", b" ._-/"
_LEADING_ZEROS = re.compile(rb"(?<![0-9])0+(?=[0-9])")
_EXTENSION = re.compile(rb"\.[0-9]*[a-zA-Z][a-zA-Z0-9]*$")
_MOST_NAMED = 3

Names = list[bytes]


def paired_by_name(parts: dict[str, IndexedSource]) -> dict[str, IndexedSource]:
    """Each part has its files in the order of the first one that it can be paired with.

    Those whose files are records all can. Files of many records can if the parts have as many of them.
    """
    firsts: dict[int | None, IndexedSource] = {}
    paired = dict(parts)
    for name, part in parts.items():
        if part.can_grow():
            first = firsts.setdefault(None if part.layout.file_is_record else len(part.stored_files()), part)
            if first is not part:
                paired[name] = _in_order_of(first, part)
                _check_lengths(first, paired[name])
    return paired


def _in_order_of(first: IndexedSource, part: IndexedSource) -> IndexedSource:
    closest = None
    for wanted, keys in _ways_to_compare(first, part):
        single = _once_in(wanted) & _once_in(keys)
        if len(single) == len(wanted) == len(keys):
            numbers = {key: number for number, key in enumerate(keys)}
            return part if keys == wanted else part.only([numbers[key] for key in wanted])
        if closest is None or len(single) > len(closest[0]):
            closest = single, wanted, keys
    assert closest is not None
    single, wanted, keys = closest
    # Shards may be named in unrelated ways. Their lengths are still compared.
    if not single and not part.layout.file_is_record:
        return part
    alone = "; ".join(filter(None, [_without_partner(first, wanted, single), _without_partner(part, keys, single)]))
    raise DataError(
        f"Aligned pairs files by name, and these have no partner, or more than one: {alone}. Add what is missing, or "
        f"leave them out. {_CURE}"
    )


def _ways_to_compare(*parts: IndexedSource) -> Iterator[list[Names]]:
    """Each gives a key for each file of each part. Later ones leave more of a name out."""
    names = [list(part.layout.names()) for part in parts]
    if any(len(set(some)) < len(some) for some in names):
        names = [[path.encode(errors="replace") for path in part.layout.file_names()] for part in parts]
    yield names
    yield (stems := [[_EXTENSION.sub(b"", name) for name in some] for some in names])
    yield list(map(_own_parts, stems))
    folders = [_own_parts([stem.rpartition(b"/")[0] for stem in some]) for some in stems]
    bases = [_own_parts([stem.rpartition(b"/")[2] for stem in some]) for some in stems]
    # Folders can tell files apart only if each part has several.
    if all(map(any, folders)):
        yield [list(map(b"/".join, zip(*both, strict=True))) for both in zip(folders, bases, strict=True)]
    else:
        yield bases


def _own_parts(names: Names) -> Names:
    """Less what they all end and start with. A number is never cut, or 10 and 11 would go with 20 and 21."""
    backwards = _less_common_start([name[::-1] for name in names])
    rests = _less_common_start([name[::-1] for name in backwards])
    return [_LEADING_ZEROS.sub(b"", rest.strip(_SEPARATORS)) for rest in rests]


def _less_common_start(names: Names) -> Names:
    start = os.path.commonprefix(names) or b""  # noqa: RUF071 - not by folders
    if any(name[len(start) : len(start) + 1].isdigit() for name in names):
        start = start.rstrip(_DIGITS)
    return [name[len(start) :] for name in names]


def _once_in(keys: Names) -> set[bytes]:
    return {key for key, count in Counter(keys).items() if count == 1}


def _without_partner(part: IndexedSource, keys: Sequence[bytes], paired: set[bytes]) -> str:
    paths = (path for path, key in zip(part.layout.file_names(), keys, strict=True) if key not in paired)
    more = len(keys) - len(paired) - _MOST_NAMED
    return ", ".join(islice(paths, _MOST_NAMED)) + f" and {more:,} more" * (more > 0)


def _check_lengths(first: IndexedSource, part: IndexedSource) -> None:
    """Those of single files are the parts' own, which no option lets differ."""
    counts, others = (np.diff(one.layout.file_bounds(one.core)) for one in (first, part))
    for at in np.flatnonzero(counts != others)[:1].tolist() if len(counts) > 1 else ():
        raise DataError(
            f"{first.stored_files()[at].name} has {counts[at]:,} records and {part.stored_files()[at].name} has "
            f"{others[at]:,}, so Aligned would pair the wrong records. Mend the files."
            + f" {_CURE}"
            * (first.records == part.records)
        )
