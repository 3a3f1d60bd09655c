"""Batches of samples of similar length."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from ..base.checks import check_choice, check_count
from ..plan import Group, Item
from .fields import Widths, widest, widths_of
from .policy import Batching, Lengths, Policy, check_pad_values, longest_first, policy_of
from .sequences import Padding, collate_padded

_POOL_SAMPLES = 2048
# With so many batches to sort into, a rank pads too little for it to be worth moving samples.
_ENOUGH_BATCHES = 32
_DEFAULT_BATCH_SIZE = 32
_BUDGETS_TRIED = 1024
# So that three times 0.1 fits in 0.3.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class TokenBudget(Batching):
    r"""For `batching=`: puts samples of similar length together, as many as fit in a budget of tokens.

    A sample is a list, array or tensor of tokens, or a dict with "input_ids". A dict may have several fields of uneven
    length, such as "input_ids" and "labels", or "chosen_input_ids" and "rejected_input_ids", also in nested dicts. Each
    is padded to its own longest. For anything else, override the hooks `sample_length` and `collate`. `batch_size`
    still limits the samples in a batch, so raise it to let the budget decide. The loader has no length, unless you set
    `steps_per_epoch`.

    Args:
        max_tokens: The limit on a batch's size with padding: its number of samples times the longest one's length, or
            times the sum of each field's longest. It is in the unit of `sample_length`, which may also be seconds.
        too_long: What to do with a single sample that is longer than `max_tokens`: "raise", "truncate" or "skip".
            Of several fields, "truncate" cuts the longest first.
        pad_id: The token with which the default `collate` pads `input_ids`. None means the pad id of the
            LightningModule's Hugging Face model, or else 0.
        padding_side: Where the padding goes. None means "left" when a causal Hugging Face model predicts, since
            generation continues from the end of each row, and else "right". A call that does not fit is refused.
        pool_size: How many samples a rank collects and sorts by length at a time. Fewer take less memory and give more
            padding. None means 2,048, or enough for 16 batches if that is more.
        pad_values: What pads other fields, by name. By default, targets such as "labels" and "ner_tags" get -100, and
            masks and weights get 0.

    Example:
        >>> _ = Path("tokens.jsonl").write_text("[1]\n[2, 2, 2, 2]\n[3, 3]\n")
        >>> data = ShardedDataModule(val="tokens.jsonl", batching=TokenBudget(4))
        >>> [batch["input_ids"].tolist() for batch in data.loader("val")]
        [[[2, 2, 2, 2]], [[3, 3], [1, 0]]]
    """

    max_tokens: int | float
    too_long: Literal["raise", "truncate", "skip"] = "raise"
    pad_id: int | None = None
    _: KW_ONLY
    padding_side: Literal["right", "left"] | None = None
    pool_size: int | None = None
    pad_values: dict[str, int | float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.max_tokens, float) and 0 < self.max_tokens < math.inf):
            check_count("max_tokens", self.max_tokens, 1)
        if self.pool_size is not None:
            check_count("pool_size", self.pool_size, 1)
        check_choice("too_long", self.too_long, "raise", "truncate", "skip")
        check_pad_values(self.pad_values)
        if self.padding_side is not None:
            check_choice("padding_side", self.padding_side, "right", "left")


class _BudgetPolicy(Policy):
    longest: int
    by_cost = takes_turns = pads_fields = True

    def __init__(self, options: TokenBudget, batch_size: int) -> None:
        super().__init__(batch_size)
        self.too_long, self._options = options.too_long, options
        self.longest = options.max_tokens if options.max_tokens % 1 else int(options.max_tokens)  # type: ignore[assignment]
        self.pool_size = options.pool_size and int(options.pool_size)
        self._may_warn = batch_size == _DEFAULT_BATCH_SIZE

    @property
    def capacity(self) -> int:
        return self.longest

    def is_pool(self, samples: int, tokens: int) -> bool:
        if self.pool_size:
            return samples >= self.pool_size
        return samples >= _POOL_SAMPLES and (samples >= 16 * self.batch_size or tokens >= 16 * self.longest)

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        samples = longest_first(pool, lengths)
        full: list[Group] = []
        start = 0
        if self._may_warn and len(samples) > 4 * self.batch_size:
            self._warn_if_capped(lengths[samples[len(samples) // 2]])
        if Widths in map(type, map(lengths.__getitem__, pool)):
            return self._in_turn(self._by_shape(samples, lengths), lengths)
        while start < len(samples):
            count = min(self.batch_size, max(int(self.longest / (lengths[samples[start]] or 1) + _ROUNDING), 1))
            batch = tuple(zip(samples[start : start + count]))
            if len(batch) < count:
                return full, [batch]
            full.append(batch)
            start += count
        return full, []

    def _by_shape(self, samples: list[Item], lengths: Lengths) -> list[Item]:
        """In strips by the field that varies most, and up and down each strip by the others.

        By their sum alone, (9, 1) would lie beside (1, 9).
        """
        total = np.array([lengths[sample] for sample in samples], np.int64)
        names = sorted(widest(map(lengths.__getitem__, samples)).fields)
        widths = np.array([[widths_of(lengths[sample]).get(name, 0) for name in names] for sample in samples])
        main = widths[:, widths.std(0).argmax()]
        order = np.argsort(-main, kind="stable")
        batches = np.cumsum(np.maximum(total[order] / self.longest, 1 / self.batch_size))
        # So many strips that a batch spans as many tokens across one as along it.
        strips = min(math.sqrt(batches[-1] * (main.std() + 1) / ((total - main).std() + 1)), batches[-1])
        strip = (batches * (math.ceil(strips) / batches[-1]) - _ROUNDING).astype(np.int64)
        along = (total - main)[order] * np.where(strip % 2, 1, -1)
        return [samples[place] for place in order[np.lexsort((along, strip))].tolist()]

    def _in_turn(self, samples: list[Item], lengths: Lengths) -> tuple[list[Group], list[Group]]:
        """Each batch takes the next samples for as long as they fit."""
        batches: list[list[tuple[Item]]] = []
        row = 0
        for sample in samples:
            length = lengths[sample]
            row = widest((row, length)) if Widths in (type(row), type(length)) else max(row, length)
            if not batches or len(batches[-1]) >= min(self.batch_size, int(self.longest / (row or 1) + _ROUNDING)):
                batches.append([])
                row = length
            batches[-1].append((sample,))
        return list(map(tuple, batches[:-1])), list(map(tuple, batches[-1:]))

    def collate(self, samples: list[Any]) -> Any:
        options = self._options
        padding = Padding(options.pad_id, options.use.pad_ids, options.pad_values or {})
        return collate_padded(samples, padding, options.padding_side, options.use.generates, self.kinds)

    def teams(self, samples: Sequence[int], batches: int) -> list[list[int]]:
        """Neighbours whose shards fit in one pool."""
        if batches >= _ENOUGH_BATCHES * len(samples):
            return []
        teams: list[list[int]] = []
        room = -1
        for rank, count in enumerate(samples):
            if count > room:
                teams.append([])
                room = self.pool_size or _POOL_SAMPLES
            teams[-1].append(rank)
            room -= count
        return [team for team in teams if len(team) > 1]

    def for_last(self, pool: list[Item], lengths: Lengths, ranks: int) -> Policy:
        """The smallest budget that takes no more steps, so that no rank is left with a much smaller batch."""

        def within(budget: float) -> Policy:
            policy = _BudgetPolicy(TokenBudget(budget), self.batch_size)
            policy._may_warn = False
            return policy

        def steps(budget: float) -> int:
            return -(-sum(map(len, within(budget).group(pool, lengths, 0))) // ranks)

        sizes = [lengths[sample] or 1 for sample in pool] or [1]
        fewest, longest = steps(self.longest), min(max(sizes), self.longest)
        most = min(self.longest, longest * self.batch_size)
        budgets: Sequence[float] = range(int(longest), int(most) + 1)
        if any(size % 1 for size in (*sizes, most)):
            budgets = [*np.linspace(longest, most, _BUDGETS_TRIED).tolist(), self.longest]
        best = bisect_left(budgets, True, key=lambda budget: steps(budget) <= fewest)
        # Several fields may make a row wider than any sample.
        return within(budgets[best] if best < len(budgets) else self.longest)

    def _warn_if_capped(self, median: float) -> None:
        if 2 * self.batch_size * median < self.longest:
            self._may_warn = False
            warnings.warn(
                f"Most batches use under half of TokenBudget({self.longest:,}), since batch_size={self.batch_size}, "
                "the default, caps their samples. Raise batch_size, or eval_batch_size, to let the budget decide.",
                stacklevel=1,
            )


class _BudgetInOrder(_BudgetPolicy):
    takes_turns = False

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        return self._in_turn(pool, lengths)

    def teams(self, samples: Sequence[int], batches: int) -> list[list[int]]:
        return []

    def for_last(self, pool: list[Item], lengths: Lengths, ranks: int) -> Policy:
        return self


@policy_of.register
def _budget_policy(options: TokenBudget, batch_size: int) -> Policy:
    return (_BudgetInOrder if options.use.keeps_order else _BudgetPolicy)(options, batch_size)
