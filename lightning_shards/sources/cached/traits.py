"""What tells functions apart whose results differ too rarely for a sample to show.

Their code and other values are left out. Those change when a function is mended or counts its calls, and a build that
was stopped should then go on.
"""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ..factory_names import name_of

_DEPTH = 4


def traits_of(function: Any) -> list[str]:
    """Its name, and the vocabulary of each tokenizer that it holds, to which a token may have been added."""
    tokenizers = {id(one): one for one in _tokenizers_in(function, _DEPTH)}.values()
    vocabularies = (ascii(sorted(one.get_vocab().items())).encode() for one in tokenizers)
    return [name_of(function), *sorted(hashlib.blake2b(one, digest_size=8).hexdigest() for one in vocabularies)]


def _tokenizers_in(value: Any, depth: int) -> Iterator[Any]:
    if callable(getattr(type(value), "get_vocab", None)):
        yield value
    for held in _held_by(value) if depth else ():
        yield from _tokenizers_in(held, depth - 1)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        codes = [value.__code__, *filter(inspect.iscode, value.__code__.co_consts)]
        held = [*(value.__defaults__ or ()), *(value.__globals__.get(name) for one in codes for name in one.co_names)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is not assigned yet.
                held.append(cell.cell_contents)
        return held
    is_plain = inspect.ismodule(value) or inspect.isclass(value) or hasattr(type(value), "get_vocab")
    return [] if is_plain else list(getattr(value, "__dict__", {}).values())
