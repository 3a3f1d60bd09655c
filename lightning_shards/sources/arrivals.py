"""Tells which of a source's files a checkpoint knew, and which have arrived since."""

import base64
import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import START_AFRESH, ResumeError, printable
from ..contract import KEY_BYTES, KEY_CONTENT, IndexedSource, Subset
from ..plan import Ranges, offsets_of

_GONE = -1


class Arrival(NamedTuple):
    """Files that joined a source together, as a checkpoint holds them."""

    facts: dict[str, Any]
    """The fingerprint of a source of only those."""
    keys: str | None
    """Each file's key, in base85. None if there are no files, or the run did not have `on_change="continue"`."""


class Arrived(NamedTuple):
    """The same files, found in the data of this run."""

    source: IndexedSource
    """Of only those, as it was planned with then."""
    ids: Ranges
    """What its records are in the source of all files."""


def keys_of(source: IndexedSource) -> str | None:
    return base64.b85encode(b"".join(source.layout.file_keys())).decode() if source.can_grow() else None


def arrival_of(source: IndexedSource) -> Arrival:
    return Arrival(source.fingerprint(), keys_of(source))


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    names = (name for name in {**saved, **now} if saved.get(name) != now.get(name))
    return "; ".join(f"{name} was {saved.get(name)!r} and is {now.get(name)!r}" for name in names)


def find_arrivals(saved: Sequence[Arrival], now: IndexedSource) -> list[Arrived]:
    """One for each that is saved, and one more if there are new files."""
    if not saved or [arrival.facts for arrival in saved] == [now.fingerprint()]:
        return [Arrived(now, Ranges.whole(now.records))]
    if not now.can_grow() or "content" not in saved[0].facts:
        raise _differs(now, saved[0].facts, now.fingerprint(), "Only a source of files may grow, and no Weighted one.")
    if saved[0].keys is None:
        groups = [_first_files(saved[0].facts, now)]
    else:
        groups = _by_key(saved, now)
        if gone := sum(group.count(_GONE) for group in groups):
            raise ResumeError(
                f"{now.label} lacks {gone:,} of the {sum(map(len, groups)):,} files that it had at the checkpoint, so "
                "the place in it no longer holds. Put them back, or give what is left as a Mix part with a new name. "
                f"{START_AFRESH}"
            )
    new = sorted(set(range(_file_count(now))).difference(*groups))
    found = [_of_files(now, numbers) for numbers in [*groups, *[new] * bool(new)]]
    for arrival, (source, _) in zip(saved, found, strict=False):
        if arrival.facts != source.fingerprint():
            raise _differs(now, arrival.facts, source.fingerprint(), "New files are left out of that comparison.")
    return found


def change_between_passes(saved: Sequence[Arrival], now: IndexedSource) -> str:
    """Checks and describes it. No place is at stake, so files may also go, unless a holdout has to be held to them."""
    was, has = saved[0].facts.get("classes"), now.fingerprint().get("classes")
    if was and has and was != has:
        raise _differs(
            now, {"classes": was}, {"classes": has}, "Labels would move. Give classes=, with all that may come."
        )
    if "holdout" not in saved[0].facts and not isinstance(now, Subset):
        if not (now.can_grow() and "content" in saved[0].facts):
            return f"it is now {now.label}"
        known = [number for group in _by_key(saved, now) for number in group]
        if gone := known.count(_GONE):
            new = _file_count(now) + gone - len(known)
            return f"{gone:,} of its {len(known):,} files are gone, and {new:,} are new"
    arrived = find_arrivals(saved, now)
    return f"it has {what_is_new(arrived[-1])}" if len(arrived) > len(saved) else "its files have another order"


def what_is_new(arrived: Arrived) -> str:
    return f"{arrived.source.records:,} more records, in {_file_count(arrived.source):,} new file(s)"


def in_order_of_arrival(arrived: Sequence[Arrived]) -> Arrived:
    """All of them as one. Its source is only for planning."""
    if len(arrived) == 1:
        return arrived[0]
    sources, ids = zip(*arrived, strict=True)
    whole = copy.copy(sources[0])
    whole.counts, whole.joined = (
        np.concatenate([one.counts for one in sources]),
        np.concatenate([one.joined for one in sources]),
    )
    whole.sizes = None if whole.sizes is None else np.concatenate([one.sizes for one in sources])
    whole.offsets, whole.records = offsets_of(whole.counts), int(whole.counts.sum())
    return Arrived(
        whole, Ranges(*(np.concatenate([getattr(one, name) for one in ids]) for name in ("starts", "counts")))
    )


def _file_count(source: IndexedSource) -> int:
    return int(source.index.fingerprint["files"])


def _by_key(saved: Sequence[Arrival], now: IndexedSource) -> list[list[int]]:
    """The numbers of the files of each arrival. Names only decide between files of the same content."""
    packed = [base64.b85decode(arrival.keys or "") for arrival in saved]
    groups = [[keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)] for keys in packed]
    wanted, free = dict(enumerate(key for group in groups for key in group)), dict(enumerate(now.layout.file_keys()))
    found = {}
    for length in KEY_BYTES, KEY_CONTENT:
        numbers = defaultdict(list)
        for number in reversed(free):
            numbers[free[number][:length]].append(number)
        for place, key in list(wanted.items()):
            if numbers[key[:length]]:
                found[place] = numbers[key[:length]].pop()
                del wanted[place], free[found[place]]
    names = {key[KEY_CONTENT:] for key in wanted.values() if not now.layout.file_is_record}
    for number in (number for number, key in free.items() if key[KEY_CONTENT:] in names):
        raise ResumeError(
            f"{printable(now.stored_files()[number].name)} has changed since the checkpoint, so which of its "
            f"records were seen is no longer known. Put it back, and write new records to a new file. {START_AFRESH}"
        )
    places = count()
    return [[found.get(next(places), _GONE) for _ in group] for group in groups]


def _first_files(facts: Mapping[str, Any], now: IndexedSource) -> list[int]:
    """Of a checkpoint that has only a fingerprint of all its files together."""
    if (numbers := now.layout.files_with(facts)) is not None:
        return numbers
    raise _differs(
        now,
        facts,
        now.fingerprint(),
        'A file has changed or is gone, or the new ones cannot be told apart: a run without on_change="continue" does '
        "not list its files. In that case, resume on the old files with it, save, and then add the new ones.",
    )


def _of_files(now: IndexedSource, numbers: list[int]) -> Arrived:
    some, chosen, bounds = now.only(numbers), np.array(numbers, np.int64), now.layout.file_bounds(now.core)
    ids = Ranges(bounds[chosen], np.diff(bounds)[chosen])
    if isinstance(now, Subset) and isinstance(some, Subset):
        held = np.diff(now.listed.below(bounds))[chosen].sum()
        if held != len(some.listed) or not all(now.listed.has(ids.at(piece)) for piece in some.listed.pieces()):
            raise ResumeError(
                f"With the new files of {now.label}, the holdout takes other records of the old ones, as it does with "
                "stratify, latest and some folds. Leave the new files out, or with stratify give them as a Mix part of "
                f"their own. {START_AFRESH}"
            )
        ids = Ranges(now.below(ids.starts), now.below(ids.ends) - now.below(ids.starts))
    return Arrived(some, Ranges(ids.starts[ids.counts > 0], ids.counts[ids.counts > 0]).joined())


def _differs(source: IndexedSource, saved: Mapping[str, Any], now: Mapping[str, Any], why: str) -> ResumeError:
    return ResumeError(
        f"{source.label} has changed since the checkpoint ({differences(saved, now)}), so the place in it no longer "
        f"holds. {why} {START_AFRESH}"
    )
