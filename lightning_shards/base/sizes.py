"""Byte counts: as people write them, and as limits on lists."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from .errors import OptionError

_UNITS = ["B", "KB", "MB", "GB", "TB"]
T = TypeVar("T")


def parse_bytes(value: int | str, option: str) -> int:
    """A positive number of bytes from an int or from text such as "64MB". A KB is 1,024 bytes."""
    size = 0
    if isinstance(value, str):
        if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?\s*", value.upper()):
            size = int(float(match[1]) * 1024 ** _UNITS.index((match[2] or "") + "B"))
    elif isinstance(value, int) and not isinstance(value, bool):
        size = value
    if size < 1:
        raise OptionError(f'{option}={value!r} is not a size. Give a number of bytes, or text such as "64MB".')
    return size


def format_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(size / 1024**power, 1):g} {_UNITS[power]}"


def gathered(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Lists that end as soon as they reach the limit."""
    held, size = [], 0
    for item in items:
        held.append(item)
        size += size_of(item)
        if size >= limit:
            yield held
            held, size = [], 0
    if held:
        yield held
