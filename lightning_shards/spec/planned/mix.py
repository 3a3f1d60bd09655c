"""A `Mix`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import OptionError
from ...contract import Chunk, IndexedSource, decodes_randomly
from ...plan import (
    Course,
    Cycles,
    MixPhase,
    MixPlan,
    OnePartPattern,
    PassPosition,
    Pattern,
    Plan,
    Ranges,
    Schedule,
    ScheduleByPart,
    Topology,
    key_of,
)
from ...reading.fetching import reader_of
from ...reading.reader import Reader
from ...sources.mix import MixLayout
from ..options import Options
from .data import PlannedData
from .source import explain_reading, plan_of


class PlannedMix(PlannedData):
    reads_by_step = True

    def __init__(
        self,
        mix: IndexedSource,
        layout: MixLayout,
        options: Options,
        seed: int,
        advances: bool,
        repeats: bool,
        lengths: Mapping[str, float] | None,
        course: Course | None,
    ) -> None:
        parts = {name: part if repeats else part.without_weights() for name, part in layout.named.items()}
        counts = layout.counts_for(lengths, repeats)
        self._mix, self._parts, self._is_estimated, self.records = mix, parts, bool(lengths), sum(counts)
        follows_weights = layout.has_weights and (repeats or self.records < layout.records_with_weight)
        self.weighs_tokens = follows_weights and layout.by_tokens
        self.weighs_records = follows_weights and not layout.by_tokens and sum(map(bool, layout.shares)) > 1
        buffer = options.buffer_bytes
        self.plan = Plan(self.records, None, buffer, True, options.shuffle, options.drop_last, seed)
        self._counts, self._advances, self._course, self._one_part = tuple(counts), advances, course, layout.one_part
        self._pattern = OnePartPattern(counts) if layout.one_part else Pattern([counts])
        self.weights_by_step = layout.schedule if advances else {}
        if options.sharding == "dispatch" and (layout.one_part or self.weights_by_step):
            raise OptionError('A Mix with a schedule or batches="one_part" needs sharding="auto", not "dispatch".')
        self._cycles = tuple(
            cycles_of(part, options, share_of_buffer(buffer, count, counts), key_of(seed, name))
            for (name, part), count in zip(parts.items(), counts, strict=True)
        )
        self._recent: tuple[PassPosition, MixPhase] | None = None
        self.sharding = "stride" if all(cycles.plan.stride for cycles in self._cycles) else "blocks"
        self.decodes_randomly = any(decodes_randomly(part.source) for part in parts.values())

    def schedule(self, position: PassPosition) -> Schedule:
        return self._plan_of(position).schedule(position) if self._one_part else super().schedule(position)

    def schedule_of(self, records: int, topology: Topology, drop_last: bool) -> Schedule:
        if not self._one_part:
            return super().schedule_of(records, topology, drop_last)
        schedule = ScheduleByPart(self._counts, topology, drop_last)
        for name, count, steps in zip(self._parts, self._counts, schedule.whole_steps, strict=True):
            if drop_last and count and not steps and schedule.steps:
                raise OptionError(
                    f'With batches="one_part", drop_last=True would leave the part {name!r} out: its {count:,} records '
                    f"in a pass cannot fill a step of {schedule.step_size:,}. Turn drop_last off, or lower batch_size."
                )
        return schedule

    def fingerprint(self) -> dict[str, Any]:
        return self._mix.fingerprint()

    def plans(self) -> list[tuple[IndexedSource, Plan]]:
        parts = zip(self._parts.values(), self._cycles, self._counts, strict=True)
        return [(part, cycles.plan) for part, cycles, count in parts if count]

    def drawn_per_pass(self) -> dict[str | None, int]:
        return dict(zip(self._parts, self._counts, strict=True))

    def explain_parts(self, topology: Topology) -> dict[str, tuple[str, float]]:
        """As `explain`, for each part."""
        parts = zip(self._parts.items(), self._cycles, self._counts, strict=True)
        return {
            name: explain_reading(part, cycles.plan, topology) if count else ("it is not read", 0.0)
            for (name, part), cycles, count in parts
        }

    def position_details(self, position: PassPosition) -> dict[str, Any]:
        """`drawn` is for people to read."""
        details = {"counts": list(self._counts)} if self._is_estimated else {}
        if 0 < len(position.buffers) < position.topology.world_size:
            return details
        return {
            "drawn": dict(zip(self._parts, self._plan_of(position).drawn(position), strict=True)),
            **details,
        }

    def reader(self, position: PassPosition, rank: int) -> Reader:
        return MixReader(
            self._phase(position),
            [PartToRead(*part) for part in self._parts.items()],
            rank,
            position.step,
            self.plan.buffer or 0,
        )

    def explain(self, topology: Topology) -> tuple[str, float]:
        reasons, cost = [], 0.0
        for (name, (reason, times)), count in zip(self.explain_parts(topology).items(), self._counts, strict=True):
            reasons.append(f"{name!r} gives {count:,} records of its {self._parts[name].records:,}, and {reason}")
            cost += times * count / self.plan.records
        return "; ".join(reasons), cost

    def _phase(self, position: PassPosition) -> MixPhase:
        recent = self._recent
        if recent is None or recent[0] != position.at(0):
            recent = self._recent = position.at(0), self._plan_of(position).phase(position)
        return recent[1]

    def _plan_of(self, position: PassPosition) -> MixPlan:
        """In evaluation, every pass is the same."""
        earlier, records = position.pass_number * self._advances, self.plan.records
        first_draws, pattern = [earlier * count for count in self._counts], self._pattern
        if self._course:
            first_draws, pattern = self._course.between(earlier * records, (earlier + 1) * records)
        return MixPlan(position.pass_number, self._cycles, pattern, tuple(first_draws), self.plan.drop_last)


def share_of_buffer(buffer: int, count: int, counts: Collection[int]) -> int:
    """By weight, but not so unevenly that a rare part mixes badly."""
    return max(buffer * count // sum(counts), buffer // (4 * len(counts)), 1)


def cycles_of(part: IndexedSource, options: Options, buffer: int, seed: int) -> Cycles:
    return Cycles.of(plan_of(part, options, buffer, seed), buffer, small=buffer // 4)


class PartToRead(NamedTuple):
    name: str | None
    source: IndexedSource
    ids: Ranges | None = None
    """The source's ids, if the plan numbers its records in another order."""


class MixReader:
    """It reads a step at a time. The records of a part that is None are left out."""

    ended = False

    def __init__(self, phase: MixPhase, parts: Sequence[PartToRead | None], rank: int, step: int, buffer: int) -> None:
        self._parts, self._steps, self._windows = parts, phase.slots.by_part(rank, step), phase.windows(rank, step)
        self._readers: dict[int, Reader] = {}
        self._buffer = buffer
        self._skipped = np.zeros(len(parts), np.int64)

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        for number, some in enumerate(next(self._steps).tolist()):
            if some and (part := self._parts[number]):
                chunks += self._reader(number, part).read(some, plan_index)
            plan_index += some
        return chunks

    def skip(self, count: int) -> None:
        while count:
            self._skipped += (by_part := next(self._steps))
            count -= int(by_part.sum())

    def pause(self) -> None:
        for reader in self._readers.values():
            reader.pause()

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _reader(self, number: int, part: PartToRead) -> Reader:
        if number not in self._readers:
            windows = self._windows(number) if part.ids is None else map(part.ids.at, self._windows(number))
            self._readers[number] = reader_of(part.source, windows, self._buffer // len(self._parts), part.name)
        if self._skipped[number]:
            self._readers[number].skip(int(self._skipped[number]))
            self._skipped[number] = 0
        return self._readers[number]
