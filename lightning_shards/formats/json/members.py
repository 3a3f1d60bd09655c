"""The members of an object as records, for a `field` that ends in `*`."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from .cursor import Spans

_KEY = re.compile(rb'\s*+("(?:[^"\\]++|\\.)*+")\s*+:\s*+')


def as_record(member: bytes) -> bytes:
    """`"k": {"a": 1}` as `{"a": 1, "__key__": "k"}`. What is not valid JSON stays so, and fails when decoded."""
    if not (found := _KEY.match(member)):
        return b"{%s}" % member if member.strip() else member
    value = member[found.end() :].rstrip()
    if not (value.startswith(b"{") and value.endswith(b"}")):
        return b'{"value": %s, "__key__": %s}' % (value, found[1])
    inside = value[1:-1]
    return b'{%s%s"__key__": %s}' % (inside, b"" if not inside or inside.isspace() else b", ", found[1])


class MemberKeys:
    """Finds repeated keys. It keeps 8 bytes for each key, and so can only tell which are worth a second look."""

    def __init__(self, encoding: str) -> None:
        self._encoding, self._hashes = encoding, array("q")
        self._held: list[bytes] = []

    def add(self, spans: Spans) -> None:
        self._held.append(spans.text)
        if len(spans.starts) > 1:
            text = b"".join(self._held)
            *starts, rest = (spans.starts - spans.starts[0]).tolist()
            self._hashes.extend([hash(key) for start in starts if (key := self._key(text, start)) is not None])
            self._held = [text[rest:]]

    def repeated_hashes(self) -> set[int]:
        hashes = np.frombuffer(self._hashes, np.int64)
        hashes.sort()
        return set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())

    def replaced(self, members: Iterable[tuple[int, bytes]], hashes: set[int]) -> Iterator[int]:
        """The offset of each member whose key comes again later."""
        last: dict[str, int] = {}
        for offset, member in members:
            if (key := self._key(member, 0)) is not None and hash(key) in hashes:
                if key in last:
                    yield last[key]
                last[key] = offset

    def _key(self, text: bytes, start: int) -> str | None:
        if found := _KEY.match(text, start):
            with suppress(ValueError):
                key = found[1].decode(self._encoding)
                return str(json.loads(key)) if "\\" in key else key[1:-1]
        return None
