"""Ways to form batches from samples by their lengths."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import OptionError
from ..plan.hashing import shuffled
from .checks import check_choice, check_count
from .sequences import collate_packs, collate_padded

# A batch as a list of packs, each a list of places in the pool. Without packing, a pack is one sample.
Packs = list[list[int]]

_POOL_SAMPLES = 2048
_POOL_PACKS = 64
# With so many batches to sort into, a rank pads too little for it to be worth moving samples.
_ENOUGH_BATCHES = 32


class Grouping(ABC):
    """A rank reads until it has a pool of samples, and forms batches from the pool."""

    _by_cost = False

    @abstractmethod
    def _is_pool(self, samples: int, tokens: int, batch_size: int) -> bool:
        """Whether this much is enough to form good batches from."""

    @abstractmethod
    def _group(self, lengths: Sequence[int], batch_size: int, key: int) -> tuple[list[Packs], list[Packs]]:
        """The pool as full batches, and as the batches that could be better with more samples."""

    def _teams(self, samples: Sequence[int], batches: int) -> list[list[int]]:
        """Ranks that should form their batches together, given each one's whole share and all their batches."""
        return []

    def _levelled(self, lengths: Sequence[int], batch_size: int, ranks: int) -> "Grouping":
        """How to group the last samples of a pass."""
        return self

    def _arrange(self, packs: list[list[Any]]) -> list[Any]:
        """What `collate` is given."""
        return [sample for pack in packs for sample in pack]


class ByCount(Grouping):
    def _is_pool(self, samples: int, tokens: int, batch_size: int) -> bool:
        return samples >= batch_size

    def _group(self, lengths: Sequence[int], batch_size: int, key: int) -> tuple[list[Packs], list[Packs]]:
        batches = _chunks([[place] for place in range(len(lengths))], batch_size)
        full = len(lengths) // batch_size
        return batches[:full], batches[full:]


class Batching(Grouping):
    """The base of `TokenBudget` and `Packing`."""

    too_long: str

    @property
    @abstractmethod
    def _longest(self) -> int: ...

    @abstractmethod
    def _collate(self, samples: list[Any]) -> Any: ...


@dataclass(frozen=True)
class TokenBudget(Batching):
    """Batches of samples of similar length, with at most `batch_size` samples.

    Args:
        max_tokens: The most that a batch's padded size (count x longest) may be.
        too_long: What to do with a sample that is longer than that on its own.
        pad_id: What the default collate pads `input_ids` with.
    """

    max_tokens: int
    too_long: Literal["raise", "truncate", "skip"] = "raise"
    pad_id: int = 0

    _by_cost = True

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens, 1)
        check_choice("too_long", self.too_long, "raise", "truncate", "skip")

    def _is_pool(self, samples: int, tokens: int, batch_size: int) -> bool:
        return samples >= _POOL_SAMPLES and (samples >= 16 * batch_size or tokens >= 16 * self.max_tokens)

    def _group(self, lengths: Sequence[int], batch_size: int, key: int) -> tuple[list[Packs], list[Packs]]:
        places = sorted(range(len(lengths)), key=lambda place: -lengths[place])
        full: list[Packs] = []
        start = 0
        while start < len(places):
            count = min(batch_size, self.max_tokens // max(lengths[places[start]], 1))
            batch = [[place] for place in places[start : start + count]]
            if len(batch) < count:
                return full, [batch]
            full.append(batch)
            start += count
        return full, []

    def _teams(self, samples: Sequence[int], batches: int) -> list[list[int]]:
        """Neighbours whose shares fit in one pool."""
        if batches >= _ENOUGH_BATCHES * len(samples):
            return []
        teams: list[list[int]] = []
        room = -1
        for rank, count in enumerate(samples):
            if count > room:
                teams.append([])
                room = _POOL_SAMPLES
            teams[-1].append(rank)
            room -= count
        return [team for team in teams if len(team) > 1]

    def _levelled(self, lengths: Sequence[int], batch_size: int, ranks: int) -> Grouping:
        """The smallest budget that takes no more steps, so that no rank is left with a much smaller batch."""

        def steps(budget: int) -> int:
            return -(-sum(map(len, TokenBudget(budget)._group(lengths, batch_size, 0))) // ranks)

        fewest, longest = steps(self.max_tokens), max([1, *lengths])
        budgets = range(longest, min(self.max_tokens, longest * batch_size) + 1)
        return TokenBudget(budgets[bisect_left(budgets, True, key=lambda budget: steps(budget) <= fewest)])

    @property
    def _longest(self) -> int:
        return self.max_tokens

    def _collate(self, samples: list[Any]) -> Any:
        return collate_padded(samples, self.pad_id)


@dataclass(frozen=True)
class Packing(Batching):
    """Fills packs with whole samples, `batch_size` packs to a batch.

    Args:
        length: The tokens in a pack.
        too_long: What to do with a sample that is longer than that.
        pad_id: What the default collate fills the rest of a pack's `input_ids` with.
    """

    length: int
    too_long: Literal["raise", "truncate", "skip"] = "raise"
    pad_id: int = 0

    def __post_init__(self) -> None:
        check_count("length", self.length, 1)
        check_choice("too_long", self.too_long, "raise", "truncate", "skip")

    def _is_pool(self, samples: int, tokens: int, batch_size: int) -> bool:
        # Empty samples count too, or a run of them would never make a pool.
        return max(tokens, samples) >= max(_POOL_PACKS, 4 * batch_size) * self.length

    def _group(self, lengths: Sequence[int], batch_size: int, key: int) -> tuple[list[Packs], list[Packs]]:
        # Best fit, longest first.
        packs: Packs = []
        room: list[tuple[int, int]] = []
        for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
            need = max(lengths[place], 1)
            best = bisect_left(room, (need, 0))
            if best == len(room):
                room.append((self.length, len(packs)))
                packs.append([])
            free, pack = room.pop(best)
            packs[pack].append(place)
            insort(room, (free - need, pack))
        fullest = [packs[pack] for _, pack in room]
        # The emptiest packs wait for the next pool. At least three quarters go, so that no sample waits for long.
        tight = sum(free <= self.length // 100 for free, _ in room)
        count = max(tight, len(packs) * 3 // 4) // batch_size * batch_size
        mixed = [fullest[place] for place in shuffled(count, key).tolist()]
        return _chunks(mixed, batch_size), _chunks(fullest[count:], batch_size)

    def _arrange(self, packs: list[list[Any]]) -> list[Any]:
        return packs

    @property
    def _longest(self) -> int:
        return self.length

    def _collate(self, samples: list[Any]) -> Any:
        return collate_packs(samples, self.length, self.pad_id)


def default_sample_length(sample: Any) -> int:
    tokens = sample.get("input_ids") if isinstance(sample, Mapping) else sample
    if isinstance(tokens, list) or getattr(tokens, "ndim", 0) > 0:
        return len(tokens)  # type: ignore[arg-type]
    raise OptionError(
        f"Batching by length needs each sample's length, which is unknown for this {type(sample).__name__}. Have "
        '`transform` return a list, array or tensor, or a dict with "input_ids", or override the `sample_length` hook.'
    )


def _chunks(packs: Packs, size: int) -> list[Packs]:
    return [packs[start : start + size] for start in range(0, len(packs), size)]
