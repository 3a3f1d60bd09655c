"""Chooses one holdout's records among those that another has left, in all parts of the data together."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...cache import HOLDOUT_FIELDS, EntryKey, Store
from ...contract import IndexedSource
from ...plan import Draw, IdSet, Ints, Keys, Ranges, by_value, find, offsets_of
from ..field_hashes import field_hashes
from .ordered import Ordered
from .rules import folds_of, latest_of

if TYPE_CHECKING:
    from ..holdout import Holdout

# Where records overlap, so many times the reach of one stay together, and few are lost between the sides.
REACHES_TOGETHER = 4
_CHOICE_VERSION = 1


def choose(
    holdout: "Holdout", parts: Mapping[str, IndexedSource], taken: Mapping[str, IdSet]
) -> dict[str, list[Ranges | Ints]]:
    """For each part: the ids that the holdout takes, and those that were `taken` before."""
    names = sorted(parts)
    starts = offsets_of(np.array([parts[name].records for name in names], np.int64))
    is_taken = np.zeros(starts[-1], bool)
    for name, start in zip(names, starts, strict=False):
        for ids in taken[name].pieces() if taken else ():
            is_taken[start + ids] = True
    before = [taken[name].digest for name in sorted(taken)]
    is_held = _cached(holdout, [parts[name] for name in names], starts, is_taken, before)
    return {
        name: [_ids(side[start:stop], parts[name]) for side in (is_held, is_taken)]
        for name, start, stop in zip(names, starts, starts[1:], strict=False)
    }


def _cached(holdout: "Holdout", parts: Sequence[IndexedSource], starts: Ints, is_taken: Any, before: list[str]) -> Any:
    """Whether each record is held. That takes a bit to keep, and a sort and a hundred bytes to work out."""
    # The user may edit a `decode` of their own. And where a file is a record, its listing is quicker than its identity.
    parts = [part.before_stored() for part in parts]
    identities = [part.identity() if part.is_built_in() and not part.layout.file_is_record else None for part in parts]
    store = None if None in identities else Store(parts[0].cache_dir, HOLDOUT_FIELDS)
    key = EntryKey(ascii([identities, starts.tolist(), holdout, before, _CHOICE_VERSION]))
    if store and (content := store.get(key)):
        return np.unpackbits(np.frombuffer(content, np.uint8), count=len(is_taken)).view(bool)
    is_held = np.zeros_like(is_taken)
    if len(free := np.flatnonzero(~is_taken)):
        is_held[_among(free, holdout, parts, starts)] = True
    if store:
        store.put(key, np.packbits(is_held).tobytes(), (name for part in parts for name in part.layout.file_names()))
    return is_held


def _among(free: Ints, holdout: "Holdout", parts: Sequence[IndexedSource], starts: Ints) -> Ints:
    """Ids are numbered through all parts."""

    def locate(number: int) -> str:
        part = int(find(starts, np.array([number]))[0])
        return parts[part].locate(parts[part].first_id + number - int(starts[part]))

    ordered = None if holdout.latest is None else Ordered(holdout.latest)
    fields = [holdout.group, holdout.stratify, ordered]
    columns: Any = zip(*(field_hashes(part, fields) for part in parts), strict=True)
    groups, strata, words = (None if column[0] is None else np.concatenate(column, axis=-1) for column in columns)
    if ordered and words is not None:
        return latest_of(ordered.ranks(words, locate), groups, free, holdout.share)
    if groups is None and strata is None and len(parts) == 1:
        groups = _units(parts[0])
    groups = None if groups is None else groups[free]
    strata = np.zeros(len(free), np.uint64) if strata is None else strata[free]
    if holdout.fold is not None:
        return free[folds_of(groups, strata, round(1 / holdout.share), holdout.seed) == holdout.fold]
    share = min(holdout.share * int(starts[-1]) / len(free), 1.0)
    return free[by_value(groups, strata, Draw(share, holdout.seed), Draw(0.0, 0)).val]


def _units(data: IndexedSource) -> Keys | None:
    """What stands for the groups where no field is given."""
    layout = (data.layout.leading_part() or data).layout
    if layout.file_is_record:
        return layout.name_hashes()
    together = REACHES_TOGETHER * layout.overlapping()
    return np.arange(data.records, dtype=np.uint64) // np.uint64(together) if together else None


def _ids(is_in: Any, data: IndexedSource) -> Ranges | Ints:
    """Training leaves out the records that overlap those of ranges."""
    if not (data.layout.leading_part() or data).layout.overlapping():
        return np.flatnonzero(is_in)
    starts, ends = np.flatnonzero(np.diff(is_in, prepend=False, append=False)).reshape(-1, 2).T
    return Ranges(starts, ends - starts)
