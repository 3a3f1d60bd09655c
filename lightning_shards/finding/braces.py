"""Expands `{a,b}` and `{000..127}` in a path or URL, as a shell does."""

import re

from braceexpand import braceexpand

from ..base.errors import DataError
from ..storage.remote.urls import has_login, is_remote, redact, split_query

_MOST = 1_000_000
_DEEPEST = 32
_RANGE = re.compile(r"\{(?:(-?\d+)\.\.(-?\d+)|[A-Za-z]\.\.[A-Za-z])(?:\.\.-?(\d+))?\n?\}")
# The library refuses a brace that has no partner, so it gets a character in its place that no path can hold.
_STAND_INS = {"{": "\ud800", "}": "\ud801"}
_RESTORED = {ord(stand_in): brace for brace, stand_in in _STAND_INS.items()}


def has_braces(path: str) -> bool:
    """Whether there is something to expand. Other braces, as in "{id}.csv", are part of a name."""
    if "{" not in path:
        return False
    pattern = _paired(_split(path)[1])
    return bool(_RANGE.search(pattern)) or _count(pattern) > 1


def expand_braces(path: str) -> list[str]:
    start, middle, query = _split(path)
    if _count(pattern := _paired(middle)) > _MOST:
        raise DataError(
            f"The braces in {redact(path)!r} stand for more than {_MOST:,} paths. Fix the range, or give the folder "
            "or a glob."
        )
    # A backslash is no escape, since Windows has it between folders.
    return [start + text.translate(_RESTORED) + query for text in braceexpand(pattern, escape=False)]


def _split(path: str) -> tuple[str, str, str]:
    """The middle part is the one to expand: a URL's login, host and query stay as they are."""
    if not is_remote(path):
        return "", path, ""
    address, query = split_query(path)
    host = address.index("@") if has_login(address) else address.index("://") + 3
    slash = address.find("/", host)
    return (address, "", query) if slash < 0 else (address[:slash], address[slash:], query)


def _paired(text: str) -> str:
    """With stand-ins for the braces that have no partner, and for those that lie too deep for a recursion."""
    signs, opened = [_STAND_INS.get(sign, sign) for sign in text], []
    for place, sign in enumerate(text):
        if sign == "{":
            opened.append(place)
        elif sign == "}" and opened:
            partner = opened.pop()
            if len(opened) < _DEEPEST:
                signs[partner], signs[place] = "{", "}"
    return "".join(signs)


def _count(pattern: str) -> int:
    """How many paths it stands for. The library would make a whole range before it gives the first of them."""
    choices = [[1]]  # For each brace that is open, how many texts each of its choices has so far.
    for sign in re.finditer(f"{_RANGE.pattern}|[{{,}}]", pattern):
        first, last, step = sign.groups()
        if sign[0] == "{":
            choices.append([1])
        elif sign[0] == ",":
            choices[-1] += [1] if choices[1:] else []
        elif sign[0] == "}":
            closed = choices.pop()
            choices[-1][-1] *= sum(closed)
        elif first:
            choices[-1][-1] *= abs(int(last) - int(first)) // (int(step or 1) or 1) + 1
        else:
            choices[-1][-1] *= len(list(braceexpand(sign[0])))
    return choices[0][0]
