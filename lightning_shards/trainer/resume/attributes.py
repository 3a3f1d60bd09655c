"""Numbers that training has changed on the DataModule, such as the strength of an augmentation.

Lightning does not call `on_train_epoch_start` again in a resumed epoch, so the hooks would go by the first values.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from ...spec.options import Options
from ...spec.spec import Spec

_MOST_IN_A_LIST = 64
# A resume may change these.
_OPTIONS = {*(field.name for field in fields(Options)), "eval_batch_size"}


class Attributes:
    def __init__(self, spec: Spec) -> None:
        self._holder: Any = next((hook.__self__ for hook in spec.hooks.functions() if hasattr(hook, "__self__")), None)
        self._first = self._numbers()

    def changes(self) -> dict[str, list[Any]]:
        """Each with its first value and its present one."""
        first = self._first
        return {name: [first.get(name), now] for name, now in self._numbers().items() if now != first.get(name)}

    def restore(self, changes: Mapping[str, list[Any]]) -> None:
        """But for those that the program now starts with another value."""
        for name, (first, last) in changes.items():
            if self._holder is not None and self._first.get(name) in (first, last):
                self._first[name] = first
                setattr(self._holder, name, last)

    def _numbers(self) -> dict[str, Any]:
        """Text may be a credential, and so is never stored."""
        own = getattr(self._holder, "__dict__", {})
        found = {name: _as_numbers(value) for name, value in list(own.items()) if name not in _OPTIONS}
        return {name: value for name, value in found.items() if value is not None}


def _as_numbers(value: Any) -> Any:
    if type(value) in (list, tuple) and len(value) <= _MOST_IN_A_LIST:
        items = type(value)(map(_as_numbers, value))
        return None if None in items or not items else items
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if type(value) in (bool, int, float) else None
