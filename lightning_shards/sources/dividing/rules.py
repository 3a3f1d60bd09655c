"""Which records are a fold, or the latest. Checkpoints and trained models refer to this, so it never changes."""

import numpy as np

from ...plan import Ints, Keys, key_of, offsets_of, scramble


def folds_of(groups: Keys | None, strata: Keys, count: int, seed: int) -> Ints:
    """Each record's fold. A group's stratum is its first record's."""
    if groups is None:
        return _dealt(strata, count, seed)
    keys, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    firsts = np.full(len(keys), len(groups))  # `return_index` would take a stable sort, which is much slower.
    np.minimum.at(firsts, group_of, np.arange(len(groups)))
    # Groups of like size are dealt together, so that the folds are even in records too.
    order = np.lexsort((scramble(keys, key_of(seed, "groups")), -sizes))
    folds = np.empty_like(order)
    folds[order] = _dealt(strata[firsts[order]], count, seed)
    return folds[group_of]


def _dealt(strata: Keys, count: int, seed: int) -> Ints:
    """As cards are, stratum after stratum. So the folds differ by one at most, in each stratum and in all."""
    order = np.argsort(scramble(strata, key_of(seed, "strata")), kind="stable")
    starts = np.arange(0, len(order), count)
    # A round starts at a random fold, or data with a period would give each fold one phase. But a round that two
    # strata share has to go on where the last such round stopped.
    is_in_one = strata[order[starts]] == strata[order[np.minimum(starts + count, len(order)) - 1]]
    is_in_one &= starts + count <= len(order)
    shifts = (scramble(starts, key_of(seed, "rounds")) % np.uint64(count)).astype(np.int64) * is_in_one
    folds = np.empty_like(order)
    folds[order] = ((shifts[:, None] + np.arange(count)) % count).ravel()[: len(order)]
    return folds


def latest_of(ranks: Ints, groups: Keys | None, free: Ints, share: float) -> Ints:
    """Those of the `free` ids that have the highest ranks in their group, and are about that share of all its records.

    Equal ranks go together. A group gives its highest rank at least, but never its lowest.
    """
    group_of = np.zeros_like(ranks) if groups is None else np.unique(groups, return_inverse=True)[1]
    wanted, span = share * np.bincount(group_of), len(ranks)
    keys = (group_of * span + ranks)[free]
    values, counts = np.unique(keys, return_counts=True)
    owners, offsets = values // span, offsets_of(counts)
    later = offsets[owners.searchsorted(owners, "right")] - offsets[1:]
    is_held = ((later == 0) | (later + counts / 2 <= wanted[owners])) & (np.diff(owners, prepend=-1) == 0)
    cuts = np.full(len(wanted), len(wanted) * span)
    np.minimum.at(cuts, owners[is_held], values[is_held])
    return free[keys >= cuts[group_of[free]]]
