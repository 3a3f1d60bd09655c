"""Equal steps where the number of batches depends on the data.

Before each step the ranks exchange the states of their buffers. From those, each works out the same next move: train,
read on, sort small shards together, send batches to a rank that has none, or form the pass's last batches. Each move
depends only on the states, so a run that is resumed from them makes the same moves.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ..errors import DataError
from ..generators import borrowed_generators, seed_generators
from ..plan.hashing import key_of
from ..plan.position import BufferState, Group, PassPosition
from ..sources.chunk import Chunk
from ..torch_internals import pin_memory
from .batcher import Batch, Batcher, Collator, StepChunks, Workers
from .buffer import SampleBuffer, is_exhausted, items_in, pick
from .held import read_held
from .messages import Message, pack
from .rank_group import RankError, RankGroup, SingleRank
from .skips import SkipCounts
from .split_packing import PieceBuffer


@dataclass(frozen=True)
class SyncSettings:
    rank: int | None
    """This rank's number in the plan, or None if it reads nothing."""
    seed: int
    records: int | None
    shuffle: bool
    drop_last: bool
    max_bad_share: float
    seeds_collate: bool
    pins: bool


class SyncedBatcher(Batcher):
    def __init__(self, workers: Workers, collator: Collator, settings: SyncSettings, group: RankGroup | None) -> None:
        """Without a group, the rank goes through its own shard alone."""
        self._workers, self._collator, self._settings = workers, collator, settings
        self._policy, self._split = collator.policy, collator.split
        self._group, self._alone = group or SingleRank(), group is None
        self._expected: PassPosition | None = None
        self._unreported, self._skipped = SkipCounts(), SkipCounts()
        self._has_told_of_cuts, self._pass_number = False, 0

    @staticmethod
    def in_worker(step: StepChunks, collator: Collator) -> StepChunks:
        """It stops before collation, because samples may yet be regrouped, or go to another rank."""
        return step._replace(chunks=[chunk.detached() for chunk in step.chunks])

    def batches(self, position: PassPosition) -> Iterator[tuple[Batch, PassPosition]]:
        if self._alone and len(position.buffers) > 1:
            position = position._replace(buffers=(position.buffers[self._settings.rank or 0],))
        while batch := self._next(position):
            position = self._expected = position.at(position.step + 1, tuple(self._states))
            yield batch, position

    def report(self) -> None:
        skipped, self._skipped = self._skipped, SkipCounts()
        if self._group.rank == 0:
            skipped.report(self._split)
            # Python shows a warning once if its text stays the same.
            self._tell_of_cuts(skipped, f"In pass {self._pass_number + 1}" if self._split == "train" else "In a pass")

    def _next(self, position: PassPosition) -> Batch | None:
        """None at the end of the pass."""
        restart, self._expected = position is not self._expected, None
        size, turn = self._group.size, self._turn(position)
        wanted, formed_last, may_team_up = 1, False, not position.step
        while True:
            self._exchange(position, wanted, restart)
            restart = False
            ready = [len(state.queue) for state in self._states]
            reading = sum(not self._is_exhausted(rank, position) for rank in range(size))
            if may_team_up and not reading:
                may_team_up = False
                if teams := self._policy.teams([len(state.items()) for state in self._states], sum(ready)):
                    self._team_up(teams)
                    continue
            # Stay one step ahead. If the last step has too few samples for every rank, the last two are split evenly.
            short = 2 * size - sum(ready)
            if all(ready) or (formed_last and sum(ready) < size and max(ready) <= 1):
                break
            if short <= 0 or formed_last:
                self._even_out(ready, turn)
            elif reading:
                wanted = ready[self._group.rank] + -(-short // reading)
            else:
                if self._gather(0, range(1, size)):
                    self._buffer.form_last(size, self._settings.drop_last)
                formed_last = True
        if not any(ready):
            self._finish(position)
            return None
        return self._take(position, ready, turn)

    def _turn(self, position: PassPosition) -> int | None:
        """Data that fits in one pool gives much the same batches in each pass, so their order has to differ."""
        if not self._policy.by_cost:
            return None
        # Turn 0 takes the costliest batch, so the first step keeps it.
        if not position.step or not self._settings.shuffle:
            return position.step
        return position.step + key_of(self._settings.seed, "turn", position.pass_number)

    def _is_exhausted(self, rank: int, position: PassPosition) -> bool:
        state, reads = self._states[rank], rank < position.topology.world_size
        return not reads or is_exhausted(state.steps_read, state.exhausted, position, self._steps)

    def _exchange(self, position: PassPosition, wanted: int, restart: bool) -> None:
        try:
            if restart:
                self._restart(position)
            if self._settings.rank is not None:
                self._buffer.fill(wanted, position, self._steps, self._read)
        except Exception as error:
            self._group.exchange(f"{type(error).__name__}: {error}")
            raise
        # Built-in types, which pickle several times faster. A state is left out if it follows from the last one.
        buffer = self._buffer
        reports = self._group.exchange((tuple(buffer.state()) if buffer.changed else None, vars(self._unreported)))
        buffer.changed, self._unreported = False, SkipCounts()
        for rank, report in enumerate(reports):
            if isinstance(report, str):
                raise RankError(f"Rank {rank} failed while loading data. {report}")
            state, skipped = report[0], SkipCounts(**report[1])
            if state:
                self._states[rank] = BufferState(*state)
            if skipped.bad and not self._skipped.bad and self._group.rank == 0:
                warnings.warn(f"Skipping bad records. The first: {skipped.examples[0]}", stacklevel=1)
            self._skipped.add(skipped)
        if self._skipped.too_long and not self._has_told_of_cuts and self._group.rank == 0:
            self._tell_of_cuts(self._skipped, "So far")
        self._skipped.check(self._settings.max_bad_share, self._settings.records, finished=False)

    def _tell_of_cuts(self, skipped: SkipCounts, when: str) -> None:
        if skipped.too_long:
            self._has_told_of_cuts = True
            warnings.warn(
                skipped.describe_cuts(self._split, self._policy.too_long, self._policy.longest, when), stacklevel=1
            )

    def _read(self, position: PassPosition) -> StepChunks:
        step: StepChunks = self._workers.get(position)
        self._unreported.add(step.skipped)
        return step

    def _restart(self, position: PassPosition) -> None:
        self._steps = self._workers.steps(position)
        self._states = [*position.buffers, *[BufferState()] * self._group.size][: self._group.size]
        self.report()
        self._unreported, self._pass_number = SkipCounts(), position.pass_number
        state, settings = self._states[self._group.rank], self._settings
        if not position.buffers:
            ranks = position.topology.world_size
            state = BufferState(unbatched=tuple(one for one in position.carried() if ~one[0] % ranks == settings.rank))
        chunks = read_held(self._workers, position, state, self._policy.longest)
        key = key_of(settings.seed, position.pass_number, len(position.past), settings.rank)
        kind = PieceBuffer if self._policy.splits else SampleBuffer
        self._buffer = kind(self._policy, key, settings.shuffle, state, chunks)

    def _even_out(self, ready: list[int], turn: int | None) -> None:
        """Each rank without a batch gets one from the rank that has the most, while that one can spare it."""
        for receiver in [rank for rank, count in enumerate(ready) if not count]:
            sender = max(range(len(ready)), key=ready.__getitem__)
            if ready[sender] > 1:
                if self._group.rank == sender:
                    self._send(self._buffer.export([self._buffer.queue.pop(pick(ready[sender], turn))], []), receiver)
                elif self._group.rank == receiver:
                    self._buffer.receive(self._receive(sender))
                ready[sender] -= 1

    def _team_up(self, teams: list[list[int]]) -> None:
        for leader, *others in teams:
            if self._gather(leader, others):
                for rank, groups in zip(others, self._buffer.form_for(1 + len(others)), strict=True):
                    self._send(self._buffer.export(groups, []), rank)
            elif self._group.rank in others:
                self._buffer.receive(self._receive(leader))

    def _gather(self, leader: int, others: Iterable[int]) -> bool:
        """Moves all of the others' samples to the leader. True on the leader."""
        for rank in others:
            if self._group.rank == rank:
                self._send(self._buffer.export_all(), leader)
            elif self._group.rank == leader:
                self._buffer.receive(self._receive(rank))
        return self._group.rank == leader

    def _take(self, position: PassPosition, ready: list[int], turn: int | None) -> Batch:
        me = self._group.rank
        self._states = [state.without(pick(len(state.queue), turn)) for state in self._states]
        sender = None if all(ready) else max(rank for rank, count in enumerate(ready) if count)
        if sender is not None and not ready[me]:
            group, chunk = self._receive(sender)
        else:
            group = self._buffer.queue.pop(pick(ready[me], turn))
            chunk = self._buffer.samples(items_in([group]))
        # A rank without a batch pads with one of the sender's samples.
        for receiver in (rank for rank, count in enumerate(ready) if not count and me == sender):
            self._send(((group[0][:1],), self._buffer.samples([group[0][0]])), receiver)
        began = perf_counter()
        value = self._collate(chunk, group, position)
        self._workers.spent("collate", perf_counter() - began)
        return self._buffer.batch_of(value, chunk, is_padding=not ready[me])

    def _collate(self, chunk: Chunk, group: Group, position: PassPosition) -> Any:
        settings = self._settings
        with borrowed_generators() if settings.seeds_collate else nullcontext():
            if settings.seeds_collate:
                place = position.pass_number, len(position.past), position.step, settings.rank, self._group.rank
                seed_generators(key_of(settings.seed, "collate", self._split, self._split.name, *place))
            value = self._collator(chunk.rows, group)
        return pin_memory(value) if settings.pins else value

    def _finish(self, position: PassPosition) -> None:
        skipped = self._skipped
        skipped.check(self._settings.max_bad_share, self._settings.records, finished=True)
        self.report()
        if not position.step and not position.past and self._group.size >= position.topology.world_size:
            culprit = "`keep` or drop_last" if self._settings.drop_last else "`keep`"
            raise DataError(
                f"The {self._split} data gives no batch: of {skipped.read:,} records, {skipped.bad:,} are bad and "
                f"{skipped.too_long:,} too long, and {culprit} leaves out the rest."
            )

    def _send(self, value: Any, rank: int) -> None:
        self._group.send(pack(value, share=False).body, rank)

    def _receive(self, rank: int) -> Any:
        return Message(self._group.receive(rank), []).open()
