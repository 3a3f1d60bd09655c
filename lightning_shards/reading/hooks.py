"""The user's hooks, and the split that they are told of."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch

from ..base.errors import OptionError
from ..base.generators import hook_context, own_generator
from ..plan.hashing import Ints


class Split(str):
    r"""The `split` argument of the hooks: a string that is "train", "val", "test" or "predict", with a few attributes.

    Example:
        >>> _ = Path("words.txt").write_text("a\n")
        >>> class Shown(ShardedDataModule):
        ...     def transform(self, record, split):
        ...         return f"{split} {split.name} {split.rng.random() < 1}"
        >>> list(Shown(val={"news": "words.txt"}).loader("val", name="news"))
        [['val news True']]
    """

    name: str | None
    """The key of the evaluation set or `Mix` part that the record came from, or None."""
    device: Any = torch.device("cpu")
    """In `transform_on_device`, the `torch.device` that the batch is on."""
    _ids: Callable[[], Ints] | None

    def __new__(cls, split: str, name: str | None = None) -> Self:
        self = super().__new__(cls, split)
        self.name, self._ids = name, None
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (str(self), self.name)

    @property
    def epoch(self) -> int:
        """The epoch that the records are read for, from 0. In evaluation, it is that of training."""
        return hook_context().epoch

    @property
    def ids(self) -> list[int] | None:
        """The ids of the records of this call: one in `keep` and `transform`. None with `sharding="files"`."""
        return self._ids().tolist() if self._ids and hook_context().has_ids else None

    @property
    def rng(self) -> np.random.Generator:
        """A NumPy generator for augmentations. Its draws are the same after a resume, also in worker threads.

        It is seeded anew for each step, so read `split.rng` in every call of the hook, and do not store it.
        """
        return own_generator()

    def for_call(self, part: str | None, ids: Callable[[], Ints]) -> "Split":
        """For this package's own use: the same split for some records, with their `Mix` part as its `name`."""
        split = Split(self, self.name if part is None else part)
        split._ids = ids
        return split


@dataclass(frozen=True)
class Hooks:
    """The user's functions. None stands for the default, which can then be skipped or done in bulk."""

    split: Split
    transform: Callable[[Any, Split], Any] | None = None
    collate: Callable[[list[Any], Split], Any] | None = None
    keep: Callable[[Any, Split], bool] | None = None
    sample_length: Callable[[Any], int] | None = None
    transform_batch: Callable[[Any, Split], Any] | None = None
    transform_on_device: Callable[[Any, Split], Any] | None = None
    count_targets: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, holder: object, base: type, split: Split) -> Self:
        """The methods in which an object differs from its base class."""
        hooks = {field.name: getattr(holder, field.name) for field in fields(cls)[1:]}
        own = {name: hook for name, hook in hooks.items() if getattr(hook, "__func__", None) is not getattr(base, name)}
        for name, takes in (
            ("keep", "record"),
            ("transform_batch", "columns"),
            ("transform", "record"),
            ("collate", "samples"),
            ("transform_on_device", "batch"),
        ):
            if own.get(name) is not None and not _binds(own[name], 2):
                raise OptionError(
                    f"{type(holder).__name__}.{name} is called as {name}({takes}, split), and does not take those two "
                    f"arguments. Define it as `def {name}(self, {takes}, split)`. If it is not meant as the hook, "
                    "rename it."
                )
        if not _binds(own.get("count_targets"), 1):
            own.pop("count_targets", None)  # The subclass has had that name for something else.
        return cls(split, **own)

    def functions(self) -> list[Any]:
        """Those that may run in a worker."""
        return [hook for field in fields(self)[1:-2] if (hook := getattr(self, field.name))]

    @property
    def any_overridden(self) -> bool:
        return bool(self.transform or self.collate or self.keep or self.transform_batch)


def _binds(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-in functions have no signature.
    return True
