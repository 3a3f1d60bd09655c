"""Rows of a fixed length, each filled with several samples."""

from bisect import bisect_left, insort
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain, islice
from typing import Any, Literal

from ..base.checks import check_choice, check_count
from ..contract import Records, Rows
from ..plan import Group, Item, shuffled
from .hf_packs import for_transformers
from .policy import Batching, Lengths, Policy, check_pad_values, in_batches, longest_first, policy_of
from .sequences import Padding, collate_packs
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
        pad_id: The token with which the default `collate` fills the rest of a row. None means the pad id of the
            LightningModule's Hugging Face model, or else 0.
        separator: A token to put after each sample, such as the tokenizer's `eos_token_id`.
        style: What a batch holds. "segments" gives `input_ids`, `position_ids` and `segment_ids`, and your model must
            use the last to keep samples from attending to each other. "hf" gives the arguments of a Hugging Face causal
            model, for `model(**batch)`. None means "hf" if the LightningModule holds such a model, and else "segments".
            Unless you pass "segments", a Trainer refuses a Hugging Face model that lets samples attend to each other.
            It tries that in each split's first step, which runs uncompiled if `torch.compile` wraps the whole model.
        pad_values: What pads other fields that have a value for each token, by name. By default, targets such as
            "labels" and "ner_tags" get -100, and masks, weights and ids get 0.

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
    pad_id: int | None = None
    _: KW_ONLY
    separator: int | None = None
    style: Literal["segments", "hf"] | None = None
    pad_values: dict[str, int | float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        check_count("length", self.length, 1)
        check_choice("too_long", self.too_long, "raise", "truncate", "skip", "split")
        check_pad_values(self.pad_values)
        if self.style is not None:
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
        return self.collate_rows(Records(list(chain.from_iterable(samples))), tuple(samples))

    def collate_rows(self, rows: Rows, group: Group) -> Any:
        options, use = self._options, self._options.use
        padding = Padding(options.pad_id, use.pad_ids[:1], options.pad_values or {})
        batch = collate_packs(rows, list(map(len, group)), self.longest, padding, self.kinds)
        return for_transformers(batch) if options.style == "hf" or (not options.style and use.is_causal) else batch


class _PackingInOrder(_PackingPolicy):
    repacks = False

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        packs: list[list[Item]] = []
        room = 0
        for sample in pool:
            if (need := lengths[sample] or 1) > room:
                packs.append([])
                room = self.longest
            packs[-1].append(sample)
            room -= need
        batches = in_batches(list(map(tuple, packs)), self.batch_size)
        return batches[:-1], batches[-1:]


class _SplittingPolicy(_PackingPolicy):
    repacks = False

    def is_pool(self, samples: int, tokens: int) -> bool:
        return tokens >= self.capacity

    def group(self, pool: list[Item], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        return cut_into_rows(pool, lengths, self.longest, self.batch_size)


@policy_of.register
def _packing_policy(options: Packing, batch_size: int) -> Policy:
    if options.too_long == "split":
        return _SplittingPolicy(options, batch_size)
    return (_PackingInOrder if options.use.keeps_order else _PackingPolicy)(options, batch_size)
