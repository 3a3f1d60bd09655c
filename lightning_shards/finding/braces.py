"""Expands `{a,b}` and `{000..127}` in a path or URL, as a shell does."""

import math
import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ..errors import DataError
from ..storage.remote.urls import has_login, is_remote, redact, split_query

_MOST = 1_000_000
_DEEPEST = 32
_NUMBERS = re.compile(r"([0-9]{1,255})\.\.([0-9]{1,255})(?:\.\.([1-9][0-9]{0,17}))?")
_LETTERS = re.compile(r"[a-z]\.\.[a-z]|[A-Z]\.\.[A-Z]")


class _Texts(NamedTuple):
    """Some texts, counted before they are made."""

    number: int
    items: Iterator[str]


def has_braces(path: str) -> bool:
    """Whether there is something to expand. Other braces, as in "{id}.csv", are part of a name."""
    if "{" not in path:
        return False
    pattern = _split(path)[1]
    return (texts := _expanded(pattern)).number > 1 or next(texts.items) != pattern


def expand_braces(path: str) -> list[str]:
    start, pattern, query = _split(path)
    texts = _expanded(pattern)
    if texts.number > _MOST:
        raise DataError(
            f"The braces in {redact(path)!r} stand for more than {_MOST:,} paths. Fix the range, or give the folder "
            "or a glob."
        )
    return [start + text + query for text in texts.items]


def _split(path: str) -> tuple[str, str, str]:
    """The middle part is the one to expand: a URL's login, host and query stay as they are."""
    if not is_remote(path):
        return "", path, ""
    address, query = split_query(path)
    host = address.index("@") if has_login(address) else address.index("://") + 3
    slash = address.find("/", host)
    return (address, "", query) if slash < 0 else (address[:slash], address[slash:], query)


def _expanded(text: str, depth: int = 0) -> _Texts:
    factors, used = [], 0
    for start, stop, commas in _outer_pairs(text) if depth < _DEEPEST else []:
        if commas:
            bounds = zip([start, *commas], [*commas, stop], strict=True)
            group = _one_after_another([_expanded(text[left + 1 : right], depth + 1) for left, right in bounds])
        elif (span := _span(text[start + 1 : stop])) is not None:
            group = span
        else:
            continue
        factors += [_Texts(1, iter([text[used:start]])), group]
        used = stop + 1
    factors.append(_Texts(1, iter([text[used:]])))
    return _Texts(math.prod(factor.number for factor in factors), _joined(factors))


def _outer_pairs(text: str) -> list[tuple[int, int, list[int]]]:
    """Where each pair of braces that lies in no other opens and closes, and where its own commas are."""
    opened: list[tuple[int, list[int]]] = []
    pairs: list[tuple[int, int, list[int]]] = []
    for sign in re.finditer("[{,}]", text):
        if sign[0] == "{":
            opened.append((sign.start(), []))
        elif opened and sign[0] == ",":
            opened[-1][1].append(sign.start())
        elif opened:
            start, commas = opened.pop()
            while pairs and pairs[-1][0] > start:
                pairs.pop()
            pairs.append((start, sign.start(), commas))
    return pairs


def _span(text: str) -> _Texts | None:
    if match := _NUMBERS.fullmatch(text):
        ends = match[1], match[2]
        width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 1
        (first, last), step, style = map(int, ends), int(match[3] or 1), f"0{width}"
    elif _LETTERS.fullmatch(text):
        first, last, step, style = ord(text[0]), ord(text[-1]), 1, "c"
    else:
        return None
    values = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    # len() fails for a huge range.
    return _Texts(abs(last - first) // step + 1, (format(value, style) for value in values))


def _one_after_another(choices: list[_Texts]) -> _Texts:
    return _Texts(sum(choice.number for choice in choices), (text for choice in choices for text in choice.items))


def _joined(factors: list[_Texts]) -> Iterator[str]:
    # A generator, since `product` uses up its arguments as soon as it is called.
    yield from map("".join, product(*(factor.items for factor in factors)))
