"""Checks of single options."""

from collections.abc import Sequence
from typing import Any

from .errors import OptionError


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_names(name: str, value: Any, example: str) -> list[str] | None:
    """Returns them as a list."""
    if value is None:
        return None
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    if not (is_list and all(isinstance(item, str) for item in value) and 0 < len(value) == len(set(value))):
        raise OptionError(f"{name}={value!r:.200} must be a list of different names, such as {example}.")
    return list(value)


def check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
