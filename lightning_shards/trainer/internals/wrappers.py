"""Wraps methods of a Trainer's parts for one run, where Lightning has no hook."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

_UNSET = object()


class Method(NamedTuple):
    owner: Any
    name: str


class Wrappers:
    """Only the given objects change, until `undo`."""

    def __init__(self) -> None:
        self._before: list[tuple[Any, str, Any]] = []

    def wrap(self, method: Method, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, and then the arguments."""
        self.set(method.owner, method.name, partial(wrapper, getattr(method.owner, method.name)))

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._before.append((owner, name, vars(owner).get(name, _UNSET)))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._before:
            owner, name, value = self._before.pop()
            if value is _UNSET:
                with suppress(AttributeError):
                    delattr(owner, name)
            else:
                setattr(owner, name, value)
