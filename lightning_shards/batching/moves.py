"""Brings samples into the ranks' buffers: from each other, and after a resume from the steps that first read them."""

import pickle
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from ..base.errors import START_AFRESH, ResumeError
from ..contract import Chunk
from ..plan import BufferState, Group, PassPosition, pick, rows_by_step
from ..ranks.group import RankGroup
from .batcher import Workers
from .buffer import SampleBuffer, items_in
from .messages import pickled_whole


class Buffers:
    """Of `size` buffers, the one of rank n is in process `n % group.size`."""

    def __init__(self, own: dict[int, SampleBuffer], size: int, group: RankGroup) -> None:
        self.own, self._size, self._group = own, size, group
        self._sent_here: deque[bytes] = deque()

    def even_out(self, ready: list[int], turn: int | None) -> None:
        """Each rank without a batch gets one from the rank that has the most, while that one can spare it."""
        for receiver in [rank for rank, count in enumerate(ready) if not count]:
            sender = ready.index(max(ready))
            if ready[sender] > 1:
                if buffer := self.own.get(sender):
                    self._send(buffer.export([buffer.queue.pop(pick(ready[sender], turn))], []), receiver)
                self._deliver(sender, receiver)
                ready[sender] -= 1

    def team_up(self, teams: list[list[int]]) -> None:
        for leader, *others in teams:
            buffer = self._gather(leader, others)
            formed = iter(buffer.form_for(1 + len(others)) if buffer else ())
            for rank in others:
                if buffer:
                    self._send(buffer.export(next(formed), []), rank)
                self._deliver(leader, rank)

    def form_last(self, drop_last: bool) -> None:
        if buffer := self._gather(0, range(1, self._size)):
            buffer.form_last(self._size, drop_last)

    def take(self, ready: list[int], turn: int | None) -> dict[int, tuple[Group, Chunk]]:
        """A batch for each of this process's ranks. One that has none pads with a sample of the last that has."""
        taken = {}
        for rank, buffer in self.own.items():
            if ready[rank]:
                group = buffer.queue.pop(pick(ready[rank], turn))
                taken[rank] = group, buffer.samples(items_in([group]))
        if not all(ready):
            sender = max(rank for rank, count in enumerate(ready) if count)
            for receiver in (rank for rank, count in enumerate(ready) if not count):
                if sender in self.own:
                    first = taken[sender][0][0][0]
                    self._send((((first,),), self.own[sender].samples([first])), receiver)
                if receiver in self.own:
                    taken[receiver] = self._receive(sender)
        return taken

    def _gather(self, leader: int, others: Iterable[int]) -> SampleBuffer | None:
        """Moves all of the others' samples to the leader. It gives the leader's buffer, if that is here."""
        for rank in others:
            if rank in self.own:
                self._send(self.own[rank].export_all(), leader)
            self._deliver(rank, leader)
        return self.own.get(leader)

    def _deliver(self, sender: int, receiver: int) -> None:
        if receiver in self.own:
            self.own[receiver].receive(self._receive(sender))

    def _send(self, value: Any, rank: int) -> None:
        # Pickled within a process too, so that no two ranks share a sample that a hook could change.
        body = pickled_whole(value)
        if rank in self.own:
            self._sent_here.append(body)
        else:
            self._group.send(body, rank % self._group.size)

    def _receive(self, rank: int) -> Any:
        body = self._sent_here.popleft() if rank in self.own else self._group.receive(rank % self._group.size)
        return pickle.loads(body)


def read_held(workers: Workers, position: PassPosition, state: BufferState, longest: int | None) -> list[Chunk]:
    """Each comes from the step that first read it, with that step's random draws."""
    wanted: dict[int, dict[int, int]] = defaultdict(dict)
    for index in state.indexes():
        phase, plan_index = position.origin_of(index)
        wanted[phase][plan_index] = index
    chunks = [chunk for phase, names in wanted.items() for chunk in _read(workers, position.phase_start(phase), names)]
    if sum(map(len, chunks)) < sum(map(len, wanted.values())):
        raise ResumeError(
            "Some records that were kept before the checkpoint are left out now, so the hooks or the data have "
            f"changed. {START_AFRESH}"
        )
    if longest is not None:
        _check_lengths(chunks, state, longest)
    return chunks


def _read(workers: Workers, phase: PassPosition, names: dict[int, int]) -> list[Chunk]:
    """`names` gives the index that each wanted sample has now, by its plan index in that phase."""
    chunks = []
    for rank, held in groupby(rows_by_step(phase.topology, names), key=lambda place: place[0]):
        for step in workers.read_again(phase, rank, [step for _, step in held]):
            for chunk in step.chunks:
                found = {row: names[index] for row, index in enumerate(chunk.plan_index.tolist()) if index in names}
                if found:
                    chunks.append(replace(chunk.take(np.array(list(found))), plan_index=np.array([*found.values()])))
    return chunks


def _check_lengths(chunks: list[Chunk], state: BufferState, longest: int) -> None:
    lengths: dict[int, int] = {}
    for chunk in chunks:
        assert chunk.lengths is not None
        lengths.update(zip(chunk.plan_index.tolist(), chunk.lengths.tolist(), strict=True))
    differs = any(isinstance(item, tuple) and lengths[item[0]] != item[3] for item in state.items())
    packs = (pack for group in state.queue for pack in group)
    sizes = (sum(item[2] - item[1] if isinstance(item, tuple) else lengths[item] for item in pack) for pack in packs)
    if differs or max(sizes, default=0) > longest:
        raise ResumeError(
            "Some samples that were read before the checkpoint have another length now. The hooks or the separator "
            f'have changed, or a hook draws random numbers with worker_type="thread". {START_AFRESH}'
        )
