"""The samples that one rank has read and not yet trained on."""

from collections.abc import Callable, Iterable
from itertools import chain, count
from typing import Any

import numpy as np

from ..contract import Chunk, concat_chunks
from ..plan import BufferState, Group, Ints, Item, PassPosition, Piece, key_of
from .batcher import Batch, StepChunks
from .fields import padded_size
from .policy import Policy


def items_in(groups: Iterable[Group]) -> list[Item]:
    return list(chain.from_iterable(chain.from_iterable(groups)))


class _Lengths(dict[Item, int]):
    def __missing__(self, piece: Piece) -> int:
        return piece[2] - piece[1]


class SampleBuffer:
    """Batches are formed from plan indexes alone. The samples stay in their chunks until a batch is taken."""

    def __init__(self, policy: Policy, key: int, shuffles: bool, state: BufferState, chunks: list[Chunk]) -> None:
        """The chunks hold at least the samples that the state names."""
        self._policy, self._key, self._shuffles = policy, key, shuffles
        self.queue, self.unbatched = list(state.queue), list(state.unbatched)
        self._steps_read, self._exhausted = state.steps_read, state.exhausted
        self.changed, self._repacks = True, state.repacks
        self._chunks: list[Chunk] = []
        self._lengths = _Lengths()
        self._rows: dict[Item, int] | None = None
        for chunk in chunks:
            self._store(chunk)
        if state.loose:
            self._repack(state.loose)

    def state(self) -> BufferState:
        return BufferState(self._steps_read, tuple(self.queue), tuple(self.unbatched), self._exhausted, self._repacks)

    def is_exhausted(self, position: PassPosition, steps: int) -> bool:
        return self._steps_read >= steps or self._exhausted >= position.topology.workers

    def samples(self, items: list[Item]) -> Chunk:
        """Ask for them before anything more is read or received, which frees those that have left the buffer."""
        held, rows = self._find(items)
        return held.take(rows)

    def _find(self, items: list[Item]) -> tuple[Chunk, Ints]:
        if self._rows is None:
            self._chunks = [concat_chunks(self._chunks)]
            self._rows = dict(zip(self._chunks[0].plan_index.tolist(), count()))
        return self._chunks[0], np.fromiter(map(self._rows.__getitem__, items), np.int64, len(items))

    @staticmethod
    def batch_of(value: Any, chunk: Chunk, is_padding: bool) -> Batch:
        return Batch(value, chunk.ids, is_padding, chunk.lengths)

    def fill(
        self, batches: int, position: PassPosition, steps: int, read: Callable[[PassPosition], StepChunks]
    ) -> None:
        """Reads on until it has so many batches, or has read all `steps` of its shard."""

        def can_read() -> bool:
            return not self.is_exhausted(position, steps)

        if len(self.queue) < batches and can_read():
            self._free()
        while len(self.queue) < batches and can_read():
            tokens = sum(map(self._lengths.__getitem__, self.unbatched))
            while True:
                step = read(position.at(self._steps_read))
                self._steps_read, self._exhausted = self._steps_read + 1, self._exhausted + 1 if step.ended else 0
                for chunk in step.chunks:
                    self.unbatched += (indexes := self._store(chunk))
                    tokens += sum(map(self._lengths.__getitem__, indexes))
                if self._policy.has_pool(len(self.unbatched), tokens) or not can_read():
                    break
            self._form()

    def export(self, groups: list[Group], unbatched: list[Item]) -> Any:
        """Samples that have just left the buffer, for another rank's `receive`."""
        self.changed = True
        items = items_in(groups) + unbatched
        return groups, unbatched, self._whole(items) if items else None

    def receive(self, exported: Any) -> None:
        groups, unbatched, chunk = exported
        if chunk is not None:
            self._free()
            self._store(chunk)
        self.unbatched += unbatched
        self._add(groups)

    def export_all(self) -> Any:
        self._unbatch()
        items, self.unbatched = self.unbatched, []
        return self.export([], items)

    def form_for(self, ranks: int) -> list[list[Group]]:
        """Forms the batches of so many ranks anew. It keeps the first one's, and returns those of the others."""
        self._unbatch()
        self._form()
        self.queue, *others = (self.queue[rank::ranks] for rank in range(ranks))
        return others

    def form_last(self, ranks: int, drop_last: bool) -> None:
        """Forms the last batches of a pass, as many as give every rank one in each step, if it can."""
        self._unbatch()
        policy = self._policy if drop_last else self._policy.for_last(self.unbatched, self._lengths, ranks)
        full, rest = self._group(policy)
        batches = full + rest
        if drop_last:
            batches = full + [batch for batch in rest if len(batch) == policy.batch_size]
            del batches[len(batches) - len(batches) % ranks :]
        while len(batches) % ranks:
            place = max(range(len(batches)), key=lambda place: (len(batches[place]), len(batches[place][0])))
            halves = _halves(batches[place])
            if halves is None:
                break
            batches[place : place + 1] = halves
        self.unbatched = []
        self._add(batches)

    def _whole(self, items: list[Item]) -> Chunk:
        """The samples as they were stored."""
        return self.samples(items)

    def _in_order(self, items: list[Item]) -> list[Item]:
        return sorted(items)

    def _store(self, chunk: Chunk) -> list[Item]:
        indexes: list[Item] = chunk.plan_index.tolist()
        self._lengths.update(zip(indexes, [1] * len(chunk) if chunk.lengths is None else chunk.lengths.tolist()))  # noqa: B905
        self._chunks.append(chunk)
        self._rows = None
        return indexes

    def _free(self) -> None:
        """Lets go of the samples that have left the buffer."""
        held = items_in(self.queue) + self.unbatched
        kept = self._whole(held) if held else None
        self._chunks, self._lengths, self._rows = [], _Lengths(), None
        if kept is not None:
            self._store(kept)

    def _add(self, groups: list[Group]) -> None:
        self.queue += groups
        self._repacks = False
        if self._policy.takes_turns:
            lengths = self._lengths
            self.queue.sort(key=lambda batch: -padded_size([lengths[pack[0]] for pack in batch]))
        self.changed = True

    def _unbatch(self) -> None:
        self.queue, self.unbatched = [], self._in_order(items_in(self.queue) + self.unbatched)

    def _form(self) -> None:
        repacks = self._policy.repacks and not self.queue and self.unbatched == sorted(self.unbatched)
        full, rest = self._group(self._policy)
        self.unbatched = self._in_order(items_in(rest))
        self._add(full)
        self._repacks = repacks

    def _repack(self, loose: tuple[int, ...]) -> None:
        """Fills the queue's packs, of which only the first samples are known. The other packs wait."""
        pool: list[Item] = sorted([*items_in(self.queue), *loose])
        groups = list(chain(*self._policy.group(pool, self._lengths, self._pool_key())))
        packs = {pack[0]: pack for group in groups for pack in group}
        if packs.keys() >= set(items_in(self.queue)):
            self.queue = [tuple(packs.pop(first) for (first,) in group) for group in self.queue]
            self.unbatched = sorted(chain(*packs.values()))
        else:
            # The hooks give other lengths now.
            self.queue, self.unbatched = [], pool
            self._form()

    def _group(self, policy: Policy) -> tuple[list[Group], list[Group]]:
        return policy.group(self.unbatched, self._lengths, self._pool_key())

    def _pool_key(self) -> int:
        return key_of(self._key, self._steps_read)


def _halves(batch: Group) -> list[Group] | None:
    def cut(items: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        return [items[: (len(items) + 1) // 2], items[(len(items) + 1) // 2 :]]

    if len(batch) > 1:
        return cut(batch)
    return [(pack,) for pack in cut(batch[0])] if len(batch[0]) > 1 else None
