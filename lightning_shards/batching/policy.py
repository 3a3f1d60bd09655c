"""How samples are grouped into batches. A policy is a file with its options, its `Policy`, and one `register`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import singledispatch
from numbers import Real
from typing import Any, NamedTuple, Self

from ..base.errors import OptionError
from ..contract import KeepsArguments, Rows
from ..plan import Group, Item
from .collate import collate, collate_rows
from .fields import FieldKinds

Lengths = Mapping[Item, int]
_SMALL_POOL = 12


class Use(NamedTuple):
    """What the batches are for. It decides the options that the user has left as None."""

    pad_ids: tuple[int, ...] = ()
    """Those of the Hugging Face models."""
    is_causal: bool = False
    """Whether one of them is a causal language model."""
    generates: bool = False
    keeps_order: bool = False
    """Whether the samples must come in the order in which they are read."""


class Batching(KeepsArguments, ABC):
    """The base of `Pad`, `TokenBudget` and `Packing`, which are the options that users give."""

    use = Use()
    by_length = True
    """Whether the samples' lengths decide which of them make a batch."""

    @abstractmethod
    def __init__(self) -> None:
        """LightningCLI's parser would take a dict of policies for the arguments of a concrete class."""

    def used_as(self, use: Use) -> Self:
        fitted = copy.copy(self)
        object.__setattr__(fitted, "use", use)
        return fitted


def check_pad_values(values: Any) -> None:
    is_numbers = isinstance(values, Mapping) and all(isinstance(value, Real) for value in values.values())
    if values is not None and not is_numbers:
        raise OptionError(f'pad_values takes a number for each field, such as {{"upos": -100}}, not {values!r}.')


class Policy(ABC):
    """A rank reads until it has a pool of samples, and forms batches from the pool."""

    longest: int | None = None
    """The length that no sample may exceed. None if samples are not measured."""
    too_long = "raise"
    separator: int | None = None
    pool_size: int | None = None
    """The samples in a pool, if the user has set that."""
    by_cost = False
    """Whether a batch is full by its cost, and not by its number of rows."""
    takes_turns = False
    """Whether the ranks take batches of similar cost at each step, and not in the order in which they were formed."""
    repacks = False
    """Whether the samples of any of a pool's packs, grouped on their own, make those same packs."""
    pads_fields = False
    """Whether each field is padded to its own longest, so that a sample's length is that of all of them."""
    has_small_pools = False
    """Whether a few batches make a pool, though more would waste less."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.kinds = batch_size, FieldKinds()

    @property
    def splits(self) -> bool:
        """Whether a sample may lie in several batches."""
        return self.too_long == "split"

    @property
    def capacity(self) -> int:
        """The records or tokens in a full batch."""
        return self.batch_size * (self.longest or 1)

    def has_pool(self, samples: int, tokens: int) -> bool:
        if self.has_small_pools and not self.pool_size:
            batches = max(tokens / self.capacity, samples / self.batch_size if self.by_cost else 0)
            return batches >= _SMALL_POOL or self.is_pool(samples, tokens)
        return self.is_pool(samples, tokens)

    @abstractmethod
    def is_pool(self, samples: int, tokens: int) -> bool:
        """Whether this much is enough to form good batches from."""

    @abstractmethod
    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        """The pool as full batches, and as the batches that could be better with more samples."""

    @abstractmethod
    def collate(self, samples: list[Any]) -> Any:
        """The default for the `collate` hook."""

    def arrange(self, samples: list[Any], group: Group) -> list[Any]:
        """What `collate` is given for a batch's samples."""
        return samples

    def collate_rows(self, rows: Rows, group: Group) -> Any:
        """The same as `collate`, for a policy that has a way with less work per sample."""
        return self.collate(self.arrange(rows.records(), group))

    def teams(self, samples: Sequence[int], batches: int) -> list[list[int]]:
        """Ranks that should form their batches together, given each one's whole shard and all their batches."""
        return []

    def for_last(self, pool: list[Item], lengths: Lengths, ranks: int) -> "Policy":
        """How to group the last samples of a pass."""
        return self


class ByCount(Policy):
    def is_pool(self, samples: int, tokens: int) -> bool:
        return samples >= self.batch_size

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        batches, full = in_batches(list(zip(pool)), self.batch_size), len(pool) // self.batch_size
        return batches[:full], batches[full:]

    def collate(self, samples: list[Any]) -> Any:
        return collate(samples)

    def collate_rows(self, rows: Rows, group: Group) -> Any:
        return collate_rows(rows)


@singledispatch
def policy_of(batching: Batching | None, batch_size: int) -> Policy:
    if batching is not None:
        raise OptionError(f"batching takes Pad(...), TokenBudget(...) or Packing(...), not {batching!r}.")
    return ByCount(batch_size)


def in_batches(packs: list[tuple[Item, ...]], size: int) -> list[Group]:
    return [tuple(packs[start : start + size]) for start in range(0, len(packs), size)]


def longest_first(pool: list[Item], lengths: Lengths) -> list[Item]:
    """Samples of one length keep their order."""
    return sorted(pool, key=lengths.__getitem__, reverse=True)
