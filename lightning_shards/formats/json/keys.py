"""The keys of a file's first record, and records with their keys in the order of another file's."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from ...contract import Fit

_first_value = json.JSONDecoder().raw_decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_is_wording = re.compile(r"(?:[^\W\d]|[- ])+").fullmatch
_MOST_FIELDS = 32


def first_keys(text: bytes, encoding: str) -> list[str]:
    """Empty, unless the text starts with a whole object."""
    with suppress(ValueError, RecursionError):
        if (text := text.lstrip()).startswith(b"{"):
            return list(_first_value(text.decode(encoding, "replace"))[0])
    return []


def are_data(keys: list[str]) -> bool:
    """Whether an object's keys look like file names, ids or a vocabulary, and not like the names of fields."""
    return len(keys) > _MOST_FIELDS or 2 * sum(not _is_wording(key) for key in keys) > len(keys) > 1


def fitted(raw: bytes, fit: Fit | None, added: dict[str, Any]) -> bytes:
    """With those of the `added` values that it lacks. Anything but a valid object is left for `decode`."""
    with suppress(ValueError, TypeError, RecursionError, msgspec.MsgspecError):
        return msgspec.json.encode(_arranged(_members(raw), fit, added))
    # Python's json takes more, such as NaN.
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(record := json.loads(raw), dict):
            return json.dumps(_arranged(record, fit, added)).encode()
    return raw


def _arranged(members: dict[str, Any], fit: Fit | None, added: dict[str, Any]) -> dict[str, Any]:
    for key, value in added.items():
        members.setdefault(key, value)
    return {key: members[key] for key in fit.names(members)} if fit else members
