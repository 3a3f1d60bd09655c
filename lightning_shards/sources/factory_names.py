"""Names a factory, so that ranks which run the same script can tell which of their sources are the same.

A name is a description and a serial number. The number tells apart factories whose difference cannot be seen.
The description keeps the numbers in step when one rank makes a source that the others do not.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEPTH, _WIDTH = 6, 1000
_LITERALS = (type(None), int, float, complex, range, slice, PurePath, Enum, np.generic)
_serials: dict[str, Iterator[int]] = {}


def describe(factory: Any) -> str:
    """A digest of the function and the values that it is bound to, without addresses."""
    return hashlib.sha256(ascii(_outline(factory, _DEPTH, True)).encode()).hexdigest()


def next_name(description: str) -> str:
    return f"{description} {next(_serials.setdefault(description, itertools.count()))}"


def _outline(value: Any, depth: int, opens_objects: bool) -> Any:
    if isinstance(value, _LITERALS):
        return repr(value)
    if isinstance(value, str | bytes):
        return len(value), value[:_WIDTH]
    if isinstance(value, type | ModuleType):
        return value.__name__
    kind = type(value).__qualname__
    if not depth:
        return kind
    outline = partial(_outline, depth=depth - 1, opens_objects=opens_objects)
    if isinstance(value, list | tuple):
        return kind, len(value), [outline(part) for part in value[:_WIDTH]]
    if isinstance(value, dict):
        return kind, len(value), [(outline(k), outline(v)) for k, v in itertools.islice(value.items(), _WIDTH)]
    if isinstance(value, np.ndarray):
        return value.shape, outline(np.asarray(value).flat[:_WIDTH].tolist())
    if isinstance(value, partial):
        return outline(value.func), outline(value.args), outline(value.keywords)
    if isinstance(value, MethodType):
        return outline(value.__func__), outline(value.__self__)
    if isinstance(value, FunctionType):
        bound = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                bound.append(cell.cell_contents)
        return value.__qualname__, value.__code__.co_firstlineno, [outline(part) for part in bound]
    fields = getattr(value, "__dict__", None)
    if opens_objects and isinstance(fields, Mapping):
        # One level only: further in are things that differ between ranks, such as a DataModule's Trainer.
        return kind, [(name, _outline(part, depth - 1, False)) for name, part in fields.items() if name[:1] != "_"]
    return kind


def name_of(function: Any) -> str:
    """For labels."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
