"""Rows of a fixed length, each filled with several samples."""

import warnings
from bisect import bisect_left, insort
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, Literal

from ..base.checks import check_choice, check_count
from ..plan import Group, Item, shuffled
from .hf_packs import for_transformers
from .policy import Batching, Lengths, Policy, in_batches, longest_first, policy_of
from .sequences import collate_packs
from .split_packing import cut_into_rows

_POOL_PACKS = 64


@dataclass(frozen=True)
class Packing(Batching):
    r"""For `batching=`: fills rows of a fixed length with several samples each, so that little is padding.

    A sample is a list, array or tensor of tokens, or a dict with "input_ids". `batch_size` counts rows, not samples.
    The loader then has no length, unless you set `steps_per_epoch`.

    Args:
        length: The number of tokens in a row.
        too_long: What to do with a sample that is longer than a row: "raise", "truncate", "skip" or "split". "split"
            joins all samples end to end and cuts wherever a row ends, so no token is lost, but even a short sample may
            be cut. With the other values, a sample is never spread over two rows.
        pad_id: The token with which the default `collate` fills the rest of a row.
        separator: A token to put after each sample, such as the tokenizer's `eos_token_id`.
        style: What a batch holds. "segments" gives `input_ids`, `position_ids` and `segment_ids`, and your model must
            use the last to keep samples from attending to each other. "hf" gives the arguments of a Hugging Face causal
            model, for `model(**batch)`. A model that does not build its attention mask from `position_ids` then lets
            samples attend to each other. A Trainer warns of the kinds that are known to, such as Bloom and Mamba.

    Example:
        >>> _ = Path("tokens.jsonl").write_text("[1, 2, 3]\n[4, 5]\n")
        >>> (batch,) = ShardedDataModule("tokens.jsonl", batching=Packing(8, separator=9)).loader("train")
        >>> batch["input_ids"]
        tensor([[1, 2, 3, 9, 4, 5, 9, 0]])
        >>> batch["segment_ids"]
        tensor([[1, 1, 1, 1, 2, 2, 2, 0]])
    """

    length: int
    too_long: Literal["raise", "truncate", "skip", "split"] = "raise"
    pad_id: int = 0
    _: KW_ONLY
    separator: int | None = None
    style: Literal["segments", "hf"] = "segments"

    def __post_init__(self) -> None:
        check_count("length", self.length, 1)
        check_choice("too_long", self.too_long, "raise", "truncate", "skip", "split")
        check_choice("style", self.style, "segments", "hf")
        if self.separator is not None:
            check_count("separator, the id of a token,", self.separator, 0)


class _PackingPolicy(Policy):
    longest: int
    # No other sample chose a pack that is taken out, so each chooses as before.
    repacks = True

    def __init__(self, options: Packing, batch_size: int) -> None:
        super().__init__(batch_size)
        self.longest, self.too_long, self._options = int(options.length), options.too_long, options
        self.separator = None if options.separator is None else int(options.separator)

    def is_pool(self, samples: int, tokens: int) -> bool:
        # Empty samples count too, or a run of them would never make a pool.
        return max(tokens, samples) >= max(_POOL_PACKS, 4 * self.batch_size) * self.longest

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        # Best fit, longest first.
        packs: list[list[Item]] = []
        room: list[tuple[int, int]] = []
        for sample in longest_first(pool, lengths):
            need = lengths[sample] or 1
            best = bisect_left(room, (need, 0))
            if best == len(room):
                room.append((self.longest, len(packs)))
                packs.append([])
            free, pack = room.pop(best)
            packs[pack].append(sample)
            insort(room, (free - need, pack))
        fullest = [tuple(packs[pack]) for _, pack in room]
        # The emptiest packs wait for the next pool. At least three quarters go, so that no sample waits for long.
        tight = sum(free <= self.longest // 100 for free, _ in room)
        count = max(tight, len(packs) * 3 // 4) // self.batch_size * self.batch_size
        mixed = [fullest[place] for place in shuffled(count, key).tolist()]
        return in_batches(mixed, self.batch_size), in_batches(fullest[count:], self.batch_size)

    def arrange(self, samples: list[Any], group: Group) -> list[Any]:
        rest = iter(samples)
        return [list(islice(rest, len(pack))) for pack in group]

    def collate(self, samples: list[Any]) -> Any:
        batch = collate_packs(samples, self.longest, self._options.pad_id)
        if self._options.style == "hf":
            return for_transformers(batch)
        if "attention_mask" in batch:
            warnings.warn(
                "The samples have an attention_mask, and a packed one is 1 for all samples of a row. A Hugging Face "
                'model would let them attend to each other. Pass Packing(..., style="hf"), or for a model that goes by '
                "segment_ids, leave attention_mask out of the samples.",
                stacklevel=1,
            )
        return batch


class _SplittingPolicy(_PackingPolicy):
    repacks = False

    def is_pool(self, samples: int, tokens: int) -> bool:
        return tokens >= self.capacity

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        return cut_into_rows(pool, lengths, self.longest, self.batch_size)


@policy_of.register
def _packing_policy(options: Packing, batch_size: int) -> Policy:
    return (_SplittingPolicy if options.too_long == "split" else _PackingPolicy)(options, batch_size)
