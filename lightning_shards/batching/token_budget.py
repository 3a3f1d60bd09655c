"""Batches of samples of similar length."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ..checks import check_choice, check_count
from ..plan.buffers import Group
from ..plan.pieces import Item
from .policy import Batching, Lengths, Policy, longest_first, policy_of
from .sequences import collate_padded

_POOL_SAMPLES = 2048
# With so many batches to sort into, a rank pads too little for it to be worth moving samples.
_ENOUGH_BATCHES = 32


@dataclass(frozen=True)
class TokenBudget(Batching):
    """Batches of samples of similar length, with at most `batch_size` samples.

    Args:
        max_tokens: The most that a batch's padded size (count x longest) may be.
        too_long: What to do with a sample that is longer than that on its own.
        pad_id: What the default collate pads `input_ids` with.
        padding_side: "left" is for generation, which goes on from the end of each row.
    """

    max_tokens: int
    too_long: Literal["raise", "truncate", "skip"] = "raise"
    pad_id: int = 0
    _: KW_ONLY
    padding_side: Literal["right", "left"] = "right"

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens, 1)
        check_choice("too_long", self.too_long, "raise", "truncate", "skip")
        check_choice("padding_side", self.padding_side, "right", "left")


class _BudgetPolicy(Policy):
    longest: int
    by_cost = True

    def __init__(self, options: TokenBudget, batch_size: int) -> None:
        super().__init__(batch_size)
        self.longest, self.too_long, self._options = options.max_tokens, options.too_long, options

    @property
    def capacity(self) -> int:
        return self.longest

    def is_pool(self, samples: int, tokens: int) -> bool:
        return samples >= _POOL_SAMPLES and (samples >= 16 * self.batch_size or tokens >= 16 * self.longest)

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        samples = longest_first(pool, lengths)
        full: list[Group] = []
        start = 0
        while start < len(samples):
            count = min(self.batch_size, self.longest // max(lengths[samples[start]], 1))
            batch = tuple(zip(samples[start : start + count]))
            if len(batch) < count:
                return full, [batch]
            full.append(batch)
            start += count
        return full, []

    def collate(self, samples: list[Any]) -> Any:
        return collate_padded(samples, self._options.pad_id, self._options.padding_side == "left")

    def teams(self, samples: Sequence[int], batches: int) -> list[list[int]]:
        """Neighbours whose shards fit in one pool."""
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

    def for_last(self, pool: list[Item], lengths: Lengths, ranks: int) -> Policy:
        """The smallest budget that takes no more steps, so that no rank is left with a much smaller batch."""

        def within(budget: int) -> Policy:
            return _BudgetPolicy(TokenBudget(budget), self.batch_size)

        def steps(budget: int) -> int:
            return -(-sum(map(len, within(budget).group(pool, lengths, 0))) // ranks)

        fewest, longest = steps(self.longest), max([1, *map(lengths.__getitem__, pool)])
        budgets = range(longest, min(self.longest, longest * self.batch_size) + 1)
        return within(budgets[bisect_left(budgets, True, key=lambda budget: steps(budget) <= fewest)])


policy_of.register(TokenBudget, _BudgetPolicy)
