"""What the user's hooks can reach: their objects' attributes, and the globals that their code names.

A worker has a copy of all that, or runs ahead of it. So a loader has to notice when it changes, and has to keep the
random generators in it from giving every worker the same draws.
"""

import io
import logging
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from time import perf_counter
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from isal import isal_zlib

from ..base.generators import is_generator, state_of
from ..plan import key_of

# The search is breadth first, so these limits leave out only what lies deep, or within the data itself.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_HASHED, _MOST_BYTES = 5000, 128, 100_000, 64 << 20
_MOST_AT_A_GLANCE, _BYTES_AT_A_GLANCE, _SHARE_OF_THE_TIME = 100, 4096, 0.01
# A hook runs these of an object without naming them.
_UNNAMED = "__call__", "__getitem__", "__getitems__", "forward"
# These attributes of a Trainer stay the same within an epoch.
_STEADY = {"current_epoch", "max_epochs", "max_steps", "global_rank", "local_rank", "world_size", "trainer"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_MADE_ANEW = MethodType, MappingProxyType
# Of a DataModule. Most of the run can be reached through these, and changes all the time.
_OF_THE_RUN = "trainer", "_shards_ties"
_BUILT_BY_THE_USER = "_built"
# The code of these packages reads no global that a user changes.
_LIBRARIES = "builtins", "lightning", "lightning_shards", "numpy", "pytorch_lightning", "torch", "transformers"
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def generators_in(roots: Iterable[Any]) -> tuple[tuple[Any, int], ...]:
    """Each with a key that follows from the seed that the user gave it."""
    found = filter(is_generator, _reachable(roots, set()))
    return tuple((one, key_of(number, _digest(state_of(one)))) for number, one in enumerate(found))


def condition_of(roots: Iterable[Any], epoch: int | None, at_a_glance: bool = False) -> list[Any]:
    """Values that differ once anything within reach has changed. The epoch counts as that, if code may look at it."""
    names: set[str] = set()
    values = list(islice(_reachable(roots, names), _MOST_AT_A_GLANCE if at_a_glance else None))
    condition = [_summary(value, names, at_a_glance) for value in values]
    return [*condition, epoch if names & {"epoch", "set_epoch"} else None]


class Watch:
    """Tells whether anything within reach has changed, at a cost that can be paid for each batch."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots, self._glance = roots, condition_of(roots, None, at_a_glance=True)
        self._whole, self._due = condition_of(roots, None), 0.0

    def is_same(self, thorough: bool = False) -> bool:
        """A change deep inside a large object may be seen some calls late, unless `thorough`."""
        if not thorough and perf_counter() < self._due:
            return condition_of(self._roots, None, at_a_glance=True) == self._glance
        began, is_same = perf_counter(), condition_of(self._roots, None) == self._whole
        self._due = began + (perf_counter() - began) / _SHARE_OF_THE_TIME
        return is_same


def _reachable(roots: Iterable[Any], names: set[str]) -> Iterator[Any]:
    """It adds to `names` those that the code on the way uses."""
    waiting, seen = deque(roots), dict[int, Any]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if isinstance(value := waiting.popleft(), _PLAIN):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += _inside(value, names)


def _inside(value: Any, names: set[str]) -> list[Any]:
    if isinstance(value, dict | list | tuple | set | deque):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, *_used_by(value.__func__, value.__self__, names, set())]
    if isinstance(value, FunctionType):
        return _used_by(value, None, names, set())
    if isinstance(value, type | ModuleType | logging.Logger) or _knows_the_epoch(value):
        return []
    if hasattr(kind := type(value), "set_epoch"):
        names.add("set_epoch")
    attributes, used = list(getattr(value, "__dict__", {}).items()), []
    if _is_the_users(kind):
        slots = [name for name, member in vars(kind).items() if isinstance(member, MemberDescriptorType)]
        attributes += [(name, getattr(value, name, None)) for name in slots]
        used = [one for name in _UNNAMED for one in _used_by(getattr(kind, name, None), value, names, set())]
    if kind.__module__.startswith("lightning_shards."):
        # What our own objects keep for themselves is none of the user's state, and may be large.
        attributes = [(name, item) for name, item in attributes if name[0] != "_" or name == _BUILT_BY_THE_USER]
    # What only that hook uses stays in the rank, and may change at each step, as an augmentation's parameters do.
    _used_by(getattr(kind, "transform_on_device", None), value, on_device := set[str](), set())
    attributes = [(name, item) for name, item in attributes if name in names or name not in on_device]
    return [item for name, item in attributes if name not in _OF_THE_RUN] + used


def _is_the_users(space: type | ModuleType) -> bool:
    """To follow all that an installed package names would lead through most of the program."""
    module = space if isinstance(space, ModuleType) else sys.modules.get(space.__module__)
    name, file = getattr(module, "__name__", ""), getattr(module, "__dict__", {}).get("__file__")
    return name == "__main__" or not (
        file is None or name.startswith("lightning_shards") or file.startswith(_INSTALLED)
    )


def _used_by(function: Any, holder: Any, names: set[str], done: set[Any]) -> list[Any]:
    """What a function names, of its globals and of its holder's class. The holder's other methods are followed."""
    if (
        not isinstance(function, FunctionType)
        or function in done
        or str(function.__module__).split(".")[0] in _LIBRARIES
    ):
        return []
    done.add(function)
    names.update(own := _names_in(function.__code__))
    used = [function.__globals__[name] for name in own if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    for space in [one for one in used if isinstance(one, type | ModuleType) and _is_the_users(one)]:
        used += [vars(space)[name] for name in own if name in vars(space)]
    for name in own if holder is not None else ():
        member = getattr(holder, name, None) if name == "trainer" else getattr(type(holder), name, None)
        member = member.fget if isinstance(member, property) else member
        used += _used_by(member, holder, names, done) if isinstance(member, FunctionType) else [member]
    return used


def _names_in(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return [*code.co_names, *inner]


def _knows_the_epoch(value: Any) -> bool:
    """A Trainer or a LightningModule."""
    return hasattr(type(value), "current_epoch") and hasattr(type(value), "global_step")


def _summary(value: Any, names: set[str], at_a_glance: bool) -> Any:
    if isinstance(value, _PLAIN):
        return value if value == value else "NaN"
    if _knows_the_epoch(value):
        follows_steps = any(name in vars(value) or hasattr(type(value), name) for name in names - _STEADY)
        return value.current_epoch, follows_steps and value.global_step
    if isinstance(value, io.IOBase) and value not in (sys.stdout, sys.stderr):
        # What a worker wrote would stay in its copy of the buffer.
        with suppress(OSError, ValueError):
            return value.tell() if value.writable() and not value.readable() else id(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        with suppress(TypeError, ValueError, RuntimeError):
            if value.nbytes <= (_BYTES_AT_A_GLANCE if at_a_glance else _MOST_BYTES) and not isinstance(
                value, np.memmap
            ):
                return isal_zlib.crc32(
                    np.asarray(value.detach() if isinstance(value, torch.Tensor) else value).tobytes()
                )
    elif isinstance(value, dict | list | tuple | set | deque):
        with suppress(TypeError):
            if not at_a_glance and len(value) <= _MOST_HASHED:
                return hash(tuple(value.items() if isinstance(value, dict) else value))
        return len(value)
    return None if isinstance(value, _MADE_ANEW) else id(value)


def _digest(state: Any) -> str:
    if isinstance(state, dict | tuple):
        return " ".join(map(_digest, state.values() if isinstance(state, dict) else state))
    return str(state.tolist() if hasattr(state, "tolist") else state)
