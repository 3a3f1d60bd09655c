"""Parses JSON records: many in one call, as `Rows`, and one by one where that call is in any doubt."""

import json
import re
import secrets
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, Self

import msgspec
import numpy as np

from ...contract import Columns, Numbers, Records, Rows, pick
from ...plan import Ints

Decode = Callable[[Any], Any]

_DTYPES: dict[type, Any] = {int: np.int64, float: np.float64, bool: np.bool_}
_FAILURES = ValueError, TypeError, AttributeError, OverflowError, RecursionError, msgspec.MsgspecError
# Lines are decoded as one array with this number between them. It is in every second place only if each line
# is exactly one value, since no line can know it, and the line break keeps it out of strings.
_MARK = secrets.randbits(48)
_BETWEEN = b"\n,%d," % _MARK
# Files joined with `cat` bring their byte order marks along, after the last one's line end.
_BYTE_ORDER_MARK = re.compile("\\A[\r\n]*\ufeff")

decode_one = msgspec.json.Decoder().decode


class JsonRows(Rows):
    """Parsing is put off until it is known whether records or columns are wanted."""

    def __init__(self, lines: list[Any], decode_line: Decode) -> None:
        self.lines, self.decode_line = lines, decode_line

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Ints) -> Rows:
        return JsonRows(pick(self.lines, rows), self.decode_line)

    def records(self) -> list[Any]:
        return decode_all(self.lines) or list(map(self.decode_line, self.lines))

    @classmethod
    def join(cls, parts: list[Self]) -> Rows:
        return JsonRows([line for part in parts for line in part.lines], parts[0].decode_line)

    def parsed(self) -> Rows:
        return Records(self.records())

    def for_collate(self) -> Rows:
        return decode_columns(self.lines) or self.parsed()


def decode_all(lines: list[Any], decode: Decode = decode_one) -> list[Any] | None:
    """The value of each line."""
    if len(lines) < 2:
        return None
    try:
        values = decode(_BETWEEN.join([b"[" + lines[0], *lines[1:-1], lines[-1] + b"]"]))
    except _FAILURES:
        return None
    whole = len(values) == 2 * len(lines) - 1 and values[1::2].count(_MARK) == len(lines) - 1
    return values[::2] if whole else None


def decode_columns(lines: list[Any]) -> Columns | None:
    """The objects' fields, with no dict for each line, if all have the first one's keys and types."""
    try:
        first = decode_one(lines[0])
        decode = _decoder(tuple(first), tuple(map(type, first.values())))
        objects = decode and decode_all(lines, decode)
        if not objects:
            return None
        fields = {
            key: _column(list(map(attrgetter(f"f{number}"), objects)), type(value), key)
            for number, (key, value) in enumerate(first.items())
        }
        return Columns(fields, len(lines))
    except _FAILURES:
        return None


def _column(values: list[Any], kind: type, name: str) -> Rows:
    # The default collate sees to it that ints among floats stay exact.
    if kind is str or (kind is float and int in set(map(type, values))):
        return Records(values)
    return Numbers(np.fromiter(values, _DTYPES[kind], len(values)), name)


@lru_cache(64)
def _decoder(keys: tuple[str, ...], kinds: tuple[type, ...]) -> Decode | None:
    if not all(kind in _DTYPES or kind is str for kind in kinds):
        return None
    names = [f"f{number}" for number in range(len(keys))]
    fields: Any = [(name, float | int if kind is float else kind) for name, kind in zip(names, kinds, strict=True)]
    rename = dict(zip(names, keys, strict=True))
    try:
        shape: Any = msgspec.defstruct("Record", fields, rename=rename, forbid_unknown_fields=True, gc=False)
    except ValueError:
        return None  # A key with a quote or a control character in it.
    return msgspec.json.Decoder(list[shape | int]).decode


def parse_or_explain(text: str) -> Any:
    """For a record that msgspec has refused. Python's json takes more (NaN, lone surrogates), and explains more."""
    try:
        return json.loads(_BYTE_ORDER_MARK.sub("", text, count=1))
    except json.JSONDecodeError as error:
        raise ValueError(_not_json(error)) from None
    except RecursionError:
        raise ValueError("the JSON value is nested too deeply") from None


def _not_json(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return "not valid JSON: there is a comma too many. Remove it"
    if text in ("[", "{"):
        return (
            f"not valid JSON: {text!r} starts a value that goes on over several lines. Write each record on one "
            "line (`jq -c`), or if the file is one array, name it .json"
        )
    place = max(error.pos - (len(error.doc) - len(error.doc.lstrip())), 0)
    near = text[max(place - 40, 0) : place + 40]
    return f"not valid JSON: {error.msg.removesuffix(' at')} at character {place + 1} of the record, in {near!r}"
