"""Fetches a few items of a user's dataset for a glimpse, and leaves no trace of that."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..base.generators import borrowed_generators, seed_generators
from .glimpses import ITEMS, Fields, Glimpse, fields_of, glimpse_of

# After so many seconds it makes do with the items that it has. Fewer than `_FEWEST` would give false alarms.
_SECONDS, _FEWEST = 1.0, 16
_LARGEST_CACHE = 4096
_GOLDEN = 0x9E3779B97F4A7C15


def look_at(dataset: Any) -> dict[str, Glimpse]:
    length = len(dataset)
    spread = [(step * _GOLDEN % 2**64) * length >> 64 for step in range(ITEMS)]
    numbers = list(range(length)) if length <= ITEMS else spread
    if not numbers:
        return {}
    # Many fetches show which fields are random, even if they are seldom so.
    rounds: list[list[Fields]] = [[] for _ in range(1 if type(dataset) in (list, range) else 2 * ITEMS // len(numbers))]
    with borrowed_generators(), _undoing_lazy_changes(dataset):
        seed_generators(0)
        until = None
        for number in numbers:
            for items in rounds:
                items.append(_fields_at(dataset, number))
                # Not before the first, which may open something.
                until = until or time.monotonic() + _SECONDS
                if time.monotonic() > until:
                    break
            if len(rounds[-1]) < len(rounds[0]):
                break
    done = len(rounds[-1])
    seen = glimpse_of(*(items[:done] for items in rounds)) if done >= min(_FEWEST, length) else {}
    return {f"the {length} items": seen, f"the {length} indices": _of_subset(dataset, numbers)}


def _fields_at(dataset: Any, number: int) -> Fields:
    try:
        return fields_of(dataset[number])
    except Exception:
        # A bad record is the reader's to report.
        return {}


def _of_subset(dataset: Any, numbers: list[int]) -> Glimpse:
    """A `Subset` shows its order even if all that its items hold is augmented."""
    data, chosen = sys.modules.get("torch.utils.data"), numbers
    while data and isinstance(dataset, data.Subset) and len(dataset.indices) > max(chosen):
        dataset, chosen = dataset.dataset, [int(dataset.indices[number]) for number in chosen]
    return {} if chosen is numbers else glimpse_of(list(map(fields_of, chosen)))


@contextmanager
def _undoing_lazy_changes(dataset: Any) -> Iterator[None]:
    """Datasets open their files at the first fetch so that forked workers do not share them. That must still hold."""
    holders = [vars(one) for one in _nested(dataset, 4)]
    caches = [one for its in holders for one in its.values() if isinstance(one, dict | list)]
    before = [(one, one.copy()) for one in [*holders, *caches] if len(one) <= _LARGEST_CACHE]
    try:
        yield
    finally:
        # All or nothing, since attributes depend on each other.
        if any(_filled(now) != _filled(then) for now, then in before):
            for now, then in before:
                if isinstance(now, dict):
                    for key in now.keys() - set(then):
                        del now[key]
                    now.update(then)
                else:
                    now[:] = then


def _filled(holder: Any) -> int:
    return sum(value is not None for value in (holder.values() if isinstance(holder, dict) else holder))


def _nested(value: Any, depth: int) -> Iterator[Any]:
    """A dataset, and those that it is made of."""
    if isinstance(value, list | tuple):
        parts = value if len(value) <= _LARGEST_CACHE else ()
    elif hasattr(type(value), "__getitem__") and type(getattr(value, "__dict__", None)) is dict:
        yield value
        parts = list(vars(value).values())
    else:
        return
    for part in parts if depth else ():
        if not isinstance(value, list | tuple) or not isinstance(part, list | tuple):
            yield from _nested(part, depth - 1)
