"""How many rows a policy will make of a pass, given a sample of its lengths."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..plan import Group, Ints, Item, shuffled
from .buffer import items_in
from .policy import Policy

_MOST_TRIED = 20_000


def rows_in_pass(policy: Policy, lengths: Ints, weights: NDArray[Any], per_step: int) -> int:
    """Each length stands for so many samples. A batch that is full by cost counts as `batch_size` rows."""
    samples = round(float(weights.sum()))
    if policy.longest is None or not samples:
        return samples
    if policy.splits:
        return math.ceil(round(float(lengths @ weights)) / policy.longest)
    lengths, count = np.minimum(np.where(lengths > 0, lengths, 1), policy.longest), min(samples, _MOST_TRIED)
    order = lengths.argsort(kind="stable")
    places = np.cumsum(weights[order]).searchsorted((np.arange(count) + 0.5) * (weights.sum() / count))
    tried = lengths[order][np.minimum(places, len(order) - 1)][shuffled(count, 0)]
    batches = _batches_of(policy, tried, per_step)
    rows = len(batches) * policy.batch_size if policy.by_cost else sum(map(len, batches))
    return round(rows * samples / count)


def _batches_of(policy: Policy, tried: Ints, per_step: int) -> list[Group]:
    """As one rank would form them, pool by pool."""
    lengths: dict[Item, int] = dict(enumerate(tried.tolist()))
    batches: list[Group] = []
    pool: list[Item] = []
    for start in range(0, len(tried), per_step):
        pool += range(start, min(start + per_step, len(tried)))
        if policy.is_pool(len(pool), sum(map(lengths.__getitem__, pool))):
            full, rest = policy.group(pool, lengths, 0)
            batches, pool = batches + full, items_in(rest)
    return [*batches, *(batch for some in policy.group(pool, lengths, 0) for batch in some)]
