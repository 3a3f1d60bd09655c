"""Checks of single options."""

from typing import Any

from .errors import OptionError


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
