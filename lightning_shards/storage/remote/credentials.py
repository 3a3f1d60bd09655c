"""Keeps `storage_options` out of what is saved or shown, and refuses what is left of hidden credentials."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ...base.errors import OptionError
from .urls import HIDDEN, login_of, redact, split_query

# Any library may name its secrets in its own way, so it is the harmless that are listed.
_HARMLESS_NAMES = re.compile(
    r"endpoint(_url)?|region(_name)?|profile|project|account_name|host|port|addressing_style|signature_version"
    r"|.*timeout|max_.*|.*block_?size"
)
# gcsfs's ways of finding a token.
_HARMLESS_VALUES = ("anon", "google_default", "cloud")
_SHORTEST_SECRET = 4


def hidden_options(value: object, name: object = "") -> Any:
    """Storage options as plain values, with "***" for each that may be a secret."""
    if isinstance(value, Mapping):
        return {str(key): hidden_options(item, key) for key, item in value.items()}
    if value is None or type(value) is bool or (type(value) is str and value in _HARMLESS_VALUES):
        return value
    if type(value) in (str, int, float) and _HARMLESS_NAMES.fullmatch(str(name)):
        return redact(value) if isinstance(value, str) else value
    return HIDDEN


def is_hidden(text: str) -> bool:
    """Whether it is what is left of a value once its credentials are taken out."""
    return text == HIDDEN or f"/{HIDDEN}@" in text or f"?{HIDDEN}" in text


def hidden_among(options: object) -> list[str]:
    """The names of those that have to be given again."""
    return [name for name, value in _leaves(options) if isinstance(value, str) and is_hidden(value)]


def refuse_hidden(url: str, options: Mapping[str, Any]) -> None:
    """Without them, the request might go to another account's store, or get another object."""
    lacking = [f"the URL's {what}" for what, mark in [("login", "/***@"), ("query", "?***")] if mark in url]
    if lacking := lacking + hidden_among(options):
        raise OptionError(
            f"{redact(url)} comes from a saved config or a checkpoint, where {HIDDEN} stands for each credential. "
            f"Supply {' and '.join(lacking)}: in the config, as a flag, or with the source in "
            "load_from_checkpoint(path, train=...). To use the environment's credentials, remove the stars."
        )


def scrub(text: str, url: str, options: Mapping[str, object]) -> str:
    """A library's message, without anything from the URL's login and query or from the storage options."""
    words = [pair.partition("=")[2] or pair for pair in split_query(url)[1][1:].split("&")]
    words += login_of(url).split(":", 1)
    words += [*map(unquote, words), *(word for _, value in _leaves(options) for word in _spellings(value))]
    text = redact(text)
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET:
            text = text.replace(word, HIDDEN)
    return text


def _leaves(value: object, name: str = "storage_options") -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}.{key}")
    else:
        yield name, value


def _spellings(value: object) -> list[str]:
    if isinstance(value, bytes | bytearray):
        return [repr(bytes(value))[2:-1], *_spellings(value.decode(errors="replace"))]
    # A message may quote the token of "Bearer <token>" alone.
    return [value, repr(value)[1:-1], *value.split()[-1:]] if isinstance(value, str) else []
