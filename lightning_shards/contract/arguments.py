"""Constructor arguments as plain values without secrets, for checkpoints, and the way back."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import numpy as np

from ..base.errors import OptionError
from ..storage import redact
from ..storage.remote.credentials import hidden_among, hidden_options, is_hidden
from ..storage.remote.urls import HIDDEN

_OBJECT, _WITHHELD = "lightning_shards_object", "withheld"
# The attribute. It is missing if an argument is no plain value, such as a function or a dataset.
_KEPT = "_shards_arguments"
_PLAIN = (type(None), bool, int, float, str, bytes)


class KeepsArguments:
    """The base of sources and batching objects, so that `load_from_checkpoint` can make them again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        with suppress(TypeError, ValueError):
            signature = inspect.signature(cls.__init__)
            named: dict[str, Any] = {}
            for name, value in list(signature.bind(self, *args, **kwargs).arguments.items())[1:]:
                kind = signature.parameters[name].kind
                if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
                    return self
                named |= value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
            object.__setattr__(self, _KEPT, storable(cls._in_plain_values(named), only_plain=True))
        return self

    @classmethod
    def _in_plain_values(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments


def storable(value: Any, *, as_text: bool = False, only_plain: bool = False) -> Any:
    """What loads with `weights_only=True` and holds no credential. Objects of other kinds are left as they are.

    With `as_text`, a source is its repr, for loggers. With `only_plain`, any other object is a `ValueError`.
    """

    def convert(value: Any) -> Any:
        if type(value) is dict:
            return {key: (hidden_options if key == "storage_options" else convert)(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        if type(value) is str or isinstance(value, os.PathLike):
            text = os.fspath(value)
            return redact(text) if ":/" in text or "storage_options" in text else text
        if isinstance(value, KeepsArguments):
            arguments = vars(value).get(_KEPT)
            if arguments is not None and not as_text:
                return {_OBJECT: _name_of(type(value)), "arguments": arguments}
            if not only_plain:
                return repr(value)
        if only_plain and type(value) not in _PLAIN:
            return convert(value.item()) if isinstance(value, np.number | np.bool_) else _refuse(value)
        return value

    return convert(value)


def restored(value: Any, name: str) -> Any:
    """The way back, with early word of what is missing, which is an error once it is used. `name` is the argument's."""
    if type(value) is dict and _OBJECT in value:
        # Only classes that are imported already: a checkpoint must not choose code to run.
        kind = next((kind for kind in _kinds(KeepsArguments) if _name_of(kind) == value[_OBJECT]), None)
        if kind is None:
            raise OptionError(
                f"In this checkpoint, {name} holds a {value[_OBJECT]}, and no such class has been imported. Import it "
                f"first, or pass the argument again: load_from_checkpoint(path, {name}=...)."
            )
        arguments = dict(value["arguments"])
        # Earlier checkpoints say only that there were options.
        if arguments.pop(_WITHHELD, False):
            arguments["storage_options"] = {_WITHHELD: HIDDEN}
        arguments = restored(arguments, name)
        return kind(**arguments)
    if type(value) is dict:
        if hidden_among(value.get("storage_options")):
            _warn(name, "had storage_options, whose credentials are never saved")
        return {key: restored(item, name) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(restored(item, name) for item in value)
    if type(value) is str and value != HIDDEN and is_hidden(value):
        _warn(name, f"is {value}, whose login and query are never saved")
    elif type(value) is str and any(value.startswith(f"{kind.__name__}(") for kind in _kinds(KeepsArguments)):
        _warn(name, f"was {value}, of which only this text is saved")
    return value


def holds_objects(value: Any) -> bool:
    """Whether `restored` has anything to make."""
    if type(value) is dict:
        return _OBJECT in value or any(map(holds_objects, value.values()))
    return type(value) in (list, tuple) and any(map(holds_objects, value))


def _name_of(kind: type) -> str:
    """Our own classes go by their public names, so that their modules may move."""
    module = "lightning_shards" if kind.__module__.startswith("lightning_shards.") else kind.__module__
    return f"{module}.{kind.__qualname__}"


def _kinds(base: type) -> Iterator[type]:
    """The newest first, for a class that a notebook has defined again."""
    subclasses: list[type] = base.__subclasses__()
    for kind in reversed(subclasses):
        yield kind
        yield from _kinds(kind)


def _refuse(value: Any) -> None:
    raise ValueError(f"{type(value).__name__} is no plain value")


def _warn(name: str, what: str) -> None:
    warnings.warn(
        f"In this checkpoint, {name} {what}. Pass it again: load_from_checkpoint(path, {name}=...).", stacklevel=1
    )
