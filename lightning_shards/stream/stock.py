"""The samples that one rank has read and not yet trained on."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from ..plan.hashing import key_of
from ..plan.position import Holding, Position
from .batching import Grouping, Packs
from .maker import Sample, Slot

# A batch as packs of samples.
Formed = list[list[Sample]]

_GOLDEN = 0x9E3779B97F4A7C15
_code, _length = attrgetter("code"), attrgetter("length")


def pick(length: int, turn: int | None) -> int:
    """Which batch of a queue to take: the first, or with a `turn`, the same quantile on every rank.

    Queues that take turns are sorted from the costliest down, and turn 0 takes the costliest.
    """
    return 0 if turn is None else (turn * _GOLDEN % 2**64) * length >> 64


class Stock:
    def __init__(self, grouping: Grouping, batch_size: int, key: int) -> None:
        self._grouping, self._batch_size, self._key = grouping, batch_size, key
        self.queue: list[Formed] = []
        self.loose: list[Sample] = []
        self.pulled = self.dry = 0
        self.changed = True

    def holding(self) -> Holding:
        queue = tuple(tuple([tuple(map(_code, pack)) for pack in batch]) for batch in self.queue)
        return Holding(self.pulled, queue, tuple(map(_code, self.loose)), self.dry)

    def restore(self, holding: Holding, samples: Iterable[Sample]) -> None:
        by_code = {sample.code: sample for sample in samples}
        self.queue = [[[by_code[code] for code in pack] for pack in batch] for batch in holding.queue]
        self.loose = [by_code[code] for code in holding.loose]
        self.pulled, self.dry = holding.pulled, holding.dry

    def fill(self, batches: int, position: Position, steps: int, pull: Callable[[Position], Slot]) -> None:
        """Reads on until it has so many batches, or has read all `steps` of its share."""
        while len(self.queue) < batches and not is_exhausted(self.pulled, self.dry, position, steps):
            tokens = sum(map(_length, self.loose))
            while True:
                slot = pull(position.at(self.pulled))
                self.pulled, self.dry = self.pulled + 1, self.dry + 1 if slot.ended else 0
                self.loose += slot.samples
                tokens += sum(map(_length, slot.samples))
                enough = self._grouping._is_pool(len(self.loose), tokens, self._batch_size)
                if enough or is_exhausted(self.pulled, self.dry, position, steps):
                    break
            self._form()

    def add(self, batches: list[Formed]) -> None:
        self.queue += batches
        if self._grouping._by_cost:
            self.queue.sort(key=lambda batch: -len(batch) * max(pack[0].length for pack in batch))
        self.changed = True

    def give(self, turn: int | None) -> Formed:
        self.changed = True
        return self.queue.pop(pick(len(self.queue), turn))

    def give_all(self) -> list[Sample]:
        samples = [*(sample for batch in self.queue for pack in batch for sample in pack), *self.loose]
        self.queue, self.loose, self.changed = [], [], True
        return samples

    def deal(self, samples: list[Sample], ranks: int) -> list[list[Formed]]:
        """Forms the batches of so many ranks. It keeps the first one's, and returns those of the others."""
        self.loose = sorted(samples, key=_code)
        self._form()
        self.queue, *hands = (self.queue[rank::ranks] for rank in range(ranks))
        return hands

    def regroup(self, samples: list[Sample], ranks: int, drop_last: bool) -> None:
        """Forms the last batches of a pass, as many as give every rank one in each step, if it can."""
        self.loose = sorted(samples, key=_code)
        grouping = self._grouping
        if not drop_last:
            grouping = grouping._levelled(list(map(_length, self.loose)), self._batch_size, ranks)
        full, rest = self._group(grouping)
        batches = full + rest
        if drop_last:
            batches = full + [batch for batch in rest if len(batch) == self._batch_size]
            del batches[len(batches) - len(batches) % ranks :]
        while len(batches) % ranks:
            place = max(range(len(batches)), key=lambda place: (len(batches[place]), len(batches[place][0])))
            halves = _halves(batches[place])
            if halves is None:
                break
            batches[place : place + 1] = halves
        self.loose = []
        self.add(batches)

    def _form(self) -> None:
        full, rest = self._group(self._grouping)
        self.loose = sorted((sample for batch in rest for pack in batch for sample in pack), key=_code)
        self.add(full)

    def _group(self, grouping: Grouping) -> tuple[list[Formed], list[Formed]]:
        def formed(batches: list[Packs]) -> list[Formed]:
            return [[[self.loose[place] for place in pack] for pack in batch] for batch in batches]

        lengths = list(map(_length, self.loose))
        full, rest = grouping._group(lengths, self._batch_size, key_of(self._key, self.pulled))
        return formed(full), formed(rest)


def is_exhausted(pulled: int, dry: int, position: Position, steps: int) -> bool:
    return pulled >= steps or dry >= position.topology.workers


def _halves(batch: Formed) -> list[Formed] | None:
    def cut(items: list[Any]) -> list[list[Any]]:
        return [items[: (len(items) + 1) // 2], items[(len(items) + 1) // 2 :]]

    if len(batch) > 1:
        return cut(batch)
    return [[pack] for pack in cut(batch[0])] if len(batch[0]) > 1 else None
