"""The option `field`: how it is written, and the way to its value in a document."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ...base.errors import DataError, OptionError
from .cursor import Cursor

DOCUMENT = "."
_KEY = r"(?:[^.\\]|\\[.*\\])+"
_LISTED = 10

_Found = TypeVar("_Found")


class Field(NamedTuple):
    keys: tuple[str, ...]
    each: bool
    """Whether it ends in `*`."""


def parse_field(text: object) -> Field:
    if not isinstance(text, str) or not re.fullmatch(rf"{_KEY}(?:\.{_KEY})*", text):
        raise OptionError(
            f'field={text!r} must be keys with dots between them, such as "data" or "a.b", or "*", or "." for the '
            "whole document. Put a backslash before a dot, a star or a backslash that is part of a key."
        )
    parts = re.findall(_KEY, text)
    if "*" in parts[:-1]:
        raise OptionError(f'field={text!r} can have "*" only at its end. Take the rest in `transform`.')
    each = parts[-1] == "*"
    return Field(tuple(re.sub(r"\\(.)", r"\1", part) for part in parts[: len(parts) - each]), each)


def written(keys: Sequence[str], each: bool = False) -> str:
    """The value of `field` for these keys, in quotes."""
    parts = [r"\*" if key == "*" else re.sub(r"[.\\]", r"\\\g<0>", key) for key in keys]
    text = ".".join(parts + ["*"] * each)[:200]
    return json.dumps(text, ensure_ascii=not text.isprintable())


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (" and more" if len(names) > _LISTED else "")


def read_field(cursor: Cursor, field: Field, read: Callable[[int], _Found]) -> _Found:
    """Goes through the one document, and calls `read` with the depth when the cursor is at the field's value."""
    if cursor.peek() not in b"[{":
        raise cursor.fault(
            f"field={written(*field)} needs a JSON object or array, but the file starts with {cursor.ahead()!r}. "
            "Remove any text before the document."
        )
    found = _descend(cursor, field, 0, read)
    if isinstance(found, DataError):
        raise found
    if cursor.peek():
        raise cursor.fault(
            f"more follows the end of the JSON document, but field={written(*field)} needs one document to a file. "
            "If each line is a record, leave field= out and take the key in `transform`."
        )
    return found


def _descend(cursor: Cursor, field: Field, depth: int, read: Callable[[int], _Found]) -> _Found | DataError:
    """It returns an error and does not raise it, since of two equal keys only the last counts."""
    start, keys = cursor.peek(), field.keys[:depth]
    if depth == len(field.keys):
        if start == b"[" or (start == b"{" and field.each):
            return read(depth + 1)
        if start == b"{":
            return _misfit(
                cursor, field, keys, f"is an object. For each of its values, use field={written(keys, True)}"
            )
        return _misfit(cursor, field, keys, "is neither an array nor an object. Name the key that holds the records")
    if start == b"[":
        return _misfit(cursor, field, keys, f"is an array. For its elements, use field={written(keys, not keys)}")
    if start != b"{":
        return _misfit(cursor, field, keys, "is not an object. Name the key that holds the records")
    found: _Found | DataError | None = None
    others: list[str] = []
    for key in cursor.keys(depth + 1):
        if key == field.keys[depth]:
            found = _descend(cursor, field, depth + 1, read)
        elif len(others) <= _LISTED:
            others.append(written([*keys, key]))
    if found is None:
        choices = f"Choose among {listed(others)}" if others else "It is empty"
        return _misfit(cursor, field, keys, f"has no key {field.keys[depth]!r}. {choices}")
    return found


def _misfit(cursor: Cursor, field: Field, keys: Sequence[str], cause: str) -> DataError:
    return cursor.fault(f"field={written(*field)} does not fit: {written(keys) if keys else 'the document'} {cause}.")
