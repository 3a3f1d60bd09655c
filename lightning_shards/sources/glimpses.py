"""A glimpse is a digest of a few items of data that is in no file. It tells if two copies are in the same order.

Items may be augmented, may be any object, and may round otherwise on another machine. So a glimpse is kept by field,
and has only the fields that are the same at each fetch and that tell items apart.
"""

import dataclasses
import hashlib
import re
import string
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..contract import Layout
from ..finding import current_listings

Glimpse = dict[str, str]
"""For each field, a letter for each item. The name starts with "=" for whole numbers and text, and else with "~"."""
Fields = dict[str, str]
"""The same, of one item."""

ITEMS = 32

_FIELDS, _FIELDS_SEEN, _VALUES, _DEPTH = 4, 32, 16, 3
_LETTERS = string.ascii_letters + string.digits
_ABSENT = "-"
_PATH = re.compile(r"(/|\w+://|\w:\\)[^\n?]*[/\\]([^\n?]+)(\?.*)?")


@dataclasses.dataclass(frozen=True)
class GlimpsedLayout(Layout):
    seen: Mapping[str, Glimpse]

    def glimpses(self) -> Mapping[str, Glimpse]:
        return self.seen


def glimpsed(source: object, look: Callable[[], Mapping[str, Glimpse]]) -> GlimpsedLayout:
    """It looks once while data is being opened, however many splits are held out of the source."""
    known = listings.on_disk if (listings := current_listings()) else {}
    if (key := ("glimpses", id(source))) not in known:
        known[key] = source, GlimpsedLayout(look())
    return known[key][1]


def glimpses_of(opened: object) -> dict[str, Glimpse]:
    """As plain values. Data that is not indexed here has none."""
    layout = getattr(opened, "layout", None)
    return {name: dict(glimpse) for name, glimpse in layout.glimpses().items() if glimpse} if layout else {}


def fields_of(item: Any) -> Fields:
    parts: Any = [("", item)]
    if isinstance(item, Mapping):
        parts = ((key, item[key]) for key in item if isinstance(key, str | int))
    elif dataclasses.is_dataclass(type(item)):
        parts = ((field.name, getattr(item, field.name)) for field in dataclasses.fields(item))
    elif isinstance(item, tuple | list) and not all(type(part) is float for part in item[:_VALUES]):
        parts = enumerate(item[:_VALUES])
    outlines = ((name, _outline(value, _DEPTH)) for name, value in islice(parts, _FIELDS_SEEN))
    return {f"{'=' if isinstance(one, int | bytes) else '~'}{name!s:.20}": _letter(one) for name, one in outlines}


def glimpse_of(*rounds: Sequence[Fields]) -> Glimpse:
    """Each round has the same items, fetched anew."""
    names = sorted({name for item in rounds[0] for name in item})
    texts = {name: {"".join(item.get(name, _ABSENT) for item in items) for items in rounds} for name in names}
    steady = {name: text for name, (text, *others) in texts.items() if not others and len({*text} - {_ABSENT}) > 1}
    return dict(islice(steady.items(), _FIELDS))


def differs(one: Glimpse, other: Glimpse) -> bool:
    """Arrays and floats may be augmented by rank or by epoch, so they count only if no other field is the same."""
    shares = {}
    for name in one.keys() & other.keys():
        if pairs := [pair for pair in zip(one[name], other[name], strict=False) if _ABSENT not in pair]:
            shares[name] = sum(a != b for a, b in pairs) / len(pairs)
    return any(share >= 1 / 4 and (name[0] == "=" or all(shares.values())) for name, share in shares.items())


def what_differs(one: Mapping[str, Glimpse], other: Mapping[str, Glimpse]) -> str | None:
    """Says so, with the cure, if the same source has other items in one than in the other."""
    for name in sorted(one.keys() & other.keys()):
        if differs(one[name], other[name]):
            return (
                f"{name} are others, or in another order, so records would be lost and repeated. Build the data the "
                "same way in every process: sort listings and sets, give each shuffle and random_split a fixed seed, "
                "and do not split by rank, since the sharding is done here."
            )
    return None


def _letter(outline: object) -> str:
    return _LETTERS[int.from_bytes(hashlib.blake2b(ascii(outline).encode(), digest_size=4).digest()) % len(_LETTERS)]


def _outline(value: Any, depth: int) -> Any:
    """A little of a value. Checkpoints hold letters of this, so it must not change."""
    if isinstance(value, str):
        # The data may move, and a URL may be signed anew.
        value = (path[2] if (path := _PATH.fullmatch(value[:4096])) else value).encode(errors="replace")
    if isinstance(value, bytes):
        return value[:256] + value[256:][-256:]
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return f"{round(value, 4) + 0.0:.2g}"
    if not depth:
        return None
    if isinstance(value, list | tuple):
        return [_outline(part, depth - 1) for part in (*value[:_VALUES], *value[:: len(value) // _VALUES + 1])]
    if isinstance(value, Mapping):
        names = sorted(name for name in islice(value, _FIELDS_SEEN) if isinstance(name, str))
        return [_outline(value[name], depth - 1) for name in names]
    if hasattr(type(value), "__array_interface__"):
        value = np.asarray(value)
    elif not (
        (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and value.layout == torch.strided
    ):
        return None
    flat = value.reshape(-1)
    some = flat[:_VALUES].tolist() + flat[:: len(flat) // _VALUES + 1].tolist()
    outlines = [_outline(number, 0) for number in some]
    return outlines if value.ndim else outlines[0]
