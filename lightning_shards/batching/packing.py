"""Rows of a fixed length, each filled with whole samples."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from ..checks import check_choice, check_count
from ..plan.hashing import shuffled
from ..plan.position import Group
from .policy import Batching, Lengths, Policy, in_batches, longest_first, policy_of
from .sequences import collate_packs

_POOL_PACKS = 64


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


class _PackingPolicy(Policy):
    longest: int

    def __init__(self, options: Packing, batch_size: int) -> None:
        super().__init__(batch_size)
        self.longest, self._pad_id = options.length, options.pad_id

    def is_pool(self, samples: int, tokens: int) -> bool:
        # Empty samples count too, or a run of them would never make a pool.
        return max(tokens, samples) >= max(_POOL_PACKS, 4 * self.batch_size) * self.longest

    def group(self, pool: list[int], lengths: Lengths, key: int) -> tuple[list[Group], list[Group]]:
        # Best fit, longest first.
        packs: list[list[int]] = []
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
        return collate_packs(samples, self.longest, self._pad_id)


policy_of.register(Packing, _PackingPolicy)
