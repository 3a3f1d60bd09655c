"""Tells the shape of JSON text: whether its objects span lines, and whether its only record holds the real ones."""

import json
import math
import re
from contextlib import suppress
from typing import NamedTuple

from ...base.errors import DataError
from .cursor import Cursor
from .field import listed, written

_DEEPEST, _MOST_KEYS, _MOST_INNER_KEYS = 4, 2000, 100
_MOST_NAMES = 11
_KEYS_OF_RECORDS = ("data", "records", "rows", "examples", "samples")
# An empty object is on one line, indented or not, so it tells nothing.
_SKIPPED = re.compile(rb"\s*(?:\{\}[ \t\r]*\n\s*)*")
_VISIBLE = re.compile(rb"\S")
_JOINED = re.compile(rb"\}\s*\{")


def is_spread(head: bytes, newline: bytes, named_lines: bool) -> bool:
    """Whether a file that starts so holds objects that line ends do not separate, and not lines, even broken ones."""
    skipped = _SKIPPED.match(head)
    start = skipped.end() if skipped else 0
    end = start + len(head[start:].partition(newline)[0])
    first, found = head[start:end].rstrip(), _VISIBLE.search(head, end)
    if not found:
        return bool(_JOINED.search(first) and _JOINED.match(first, _end_of_value(first) - 1))
    if not first.startswith((b"{", b"[")):
        return False
    following = found[0]
    if first + following in (b'{"', b"[{"):
        return True
    if named_lines or (first.endswith((b"}", b"]")) and following == first[:1]):
        return False
    if first.endswith((b"{", b"[")) or (first.endswith(b",") and following != b"{"):
        return True
    return len(first) < _end_of_value(head[start:])


def _end_of_value(data: bytes) -> int:
    """0 unless the data starts with a whole valid value."""
    try:
        return json.JSONDecoder().raw_decode(data.decode("latin-1"))[1]
    except (ValueError, RecursionError):
        return 0


class Outline(NamedTuple):
    shape: str
    """Is "array" or "wrapper" for an array of objects, or an object with one in it. "lists" for an object of other
    arrays, and "fields" if that is small and has plain values too, as a record may. "keyed" for one of many keys or of
    objects that are alike, and "columns" if pandas numbered those. Else empty."""
    arrays: list[str]
    """As values of `field`. The largest is first."""
    has_objects: bool = False
    """Whether any of those holds objects."""

    def advice(self) -> str:
        """What the record is, and how to read the records in it."""
        if self.shape == "array":
            return 'an array of objects. For its elements, use JsonLines(..., field="*").'
        if self.shape == "columns":
            return (
                "an object of columns, as pandas' to_json writes by default. Write the rows with "
                'to_json(path, orient="records", lines=True).'
            )
        if self.shape == "keyed":
            return (
                'an object that may hold records by key. For each of its values, use JsonLines(..., field="*"), or '
                'field="data.*" for those under "data". If they are columns from pandas, write the rows with '
                'to_json(path, orient="records", lines=True).'
            )
        return (
            f"an object with {'arrays' if self.arrays[1:] else 'an array'} under {listed(self.arrays)}. If the records "
            f"are in {'one of them' if self.arrays[1:] else 'it'}, name it: JsonLines(..., field={self.arrays[0]})."
        )


NO_OUTLINE = Outline("", [])


def outline_of(cursor: Cursor, is_large: bool) -> Outline:
    """Of the value at the cursor, as far as it is valid. Any arrays count in one that `is_large`."""
    walk = _Walk(cursor)
    with suppress(DataError):
        if cursor.peek() == b"[":
            cursor.enter_array()
            return Outline("array", [], True) if cursor.peek() == b"{" else NO_OUTLINE
        walk.object([])
    paths = sorted(walk.arrays, key=walk.arrays.__getitem__, reverse=True)
    arrays, has_objects = list(map(written, paths[:_MOST_NAMES])), walk.has_objects
    if set(walk.starts) == {b"{"} and len(set(walk.first_keys)) == 1:
        (first_key,) = set(walk.first_keys)
        if first_key is not None and first_key.isdecimal():
            return Outline("columns", arrays, has_objects)
        if first_key is not None and len(walk.first_keys) > 1:
            return Outline("keyed", arrays, has_objects)
    if has_objects:
        return Outline("wrapper", arrays, True)
    if arrays:
        are_records = is_large or set(walk.starts) <= {b"{", b"["} or paths[0][-1] in _KEYS_OF_RECORDS
        return Outline("lists" if are_records else "fields", arrays)
    return Outline("keyed", []) if is_large and walk.keys > _MOST_INNER_KEYS else NO_OUTLINE


class _Walk:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self.keys = cursor, 0
        self.arrays: dict[tuple[str, ...], float] = {}
        """The bytes of each that is not empty, by its keys."""
        self.has_objects = False
        self.starts: list[bytes] = []
        """The first character of each outermost value."""
        self.first_keys: list[str | None] = []
        """Of those that are objects."""

    def object(self, path: list[str]) -> str | None:
        """Goes through an object, or leaves it early, and gives its first key."""
        cursor, first = self._cursor, None
        array, began = None, 0
        for number, key in enumerate(cursor.keys(len(path) + 1)):
            if array:
                self.arrays[array], array = cursor.offset - len(f',"{key}":') - began, None
            first, start = key if first is None else first, cursor.peek()
            self.keys += 1
            if not path:
                self.starts.append(start)
            if start == b"[":
                cursor.enter_array()
                if (inner := cursor.peek()) != b"]":
                    array, began = (*path, key), cursor.offset
                    # If the text ends inside it, it is what made the record too large.
                    self.arrays[array] = math.inf
                    self.has_objects |= inner == b"{"
            elif start == b"{" and len(path) + 1 < _DEEPEST:
                inner_key = self.object([*path, key])
                if not path:
                    self.first_keys.append(inner_key)
            if self.keys >= _MOST_KEYS or (path and number >= _MOST_INNER_KEYS):
                break
        if array:
            self.arrays[array] = cursor.offset - began
        return first
