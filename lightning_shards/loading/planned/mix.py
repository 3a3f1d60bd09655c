"""A `Mix`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...plan.hashing import key_of
from ...plan.mixture import MixPhase, MixPlan, part_plan
from ...plan.position import PassPosition
from ...plan.schedule import Topology
from ...plan.source import Plan
from ...sources.chunk import Chunk
from ...sources.contract.source import decoding_of
from ...sources.indexed import IndexedSource
from ...sources.mix import MixLayout
from ..options import Options
from ..reader import Reader, WindowReader
from .data import PlannedData
from .source import explain_reading, plan_of


class PlannedMix(PlannedData):
    reads_by_step = True

    def __init__(
        self, mix: IndexedSource, options: Options, seed: int, advances: bool, lengths: Mapping[str, float] | None
    ) -> None:
        layout: MixLayout = mix.index.details
        parts, self.weighs_tokens = layout.parts, layout.by_tokens
        counts = layout.counts_for(lengths) if layout.by_tokens and lengths else layout.counts
        self._mix, self.records = mix, mix.records
        self._parts: dict[str, IndexedSource] = parts
        buffer = options.buffer_bytes
        self.plan = Plan(mix.records, None, buffer, True, options.shuffle, options.drop_last, seed)
        # The parts share the buffer: by weight, but not so unevenly that a rare part mixes badly.
        buffers = [max(buffer * count // mix.records, buffer // (4 * len(counts)), 1) for count in counts]
        plans = [
            part_plan(plan_of(part, options, size, key_of(seed, name)), small=size // 4)
            for (name, part), size in zip(parts.items(), buffers, strict=True)
        ]
        self._mix_plan = MixPlan(tuple(plans), tuple(counts), advances, options.drop_last)
        self._recent: tuple[PassPosition, MixPhase] | None = None
        self.sharding = "stride" if all(plan.stride for plan in plans) else "blocks"
        self.decodes_randomly = any(decoding_of(part.source).random for part in parts.values())

    def fingerprint(self) -> dict[str, Any]:
        return self._mix.fingerprint()

    def plans(self) -> list[tuple[IndexedSource, Plan]]:
        parts = zip(self._parts.values(), self._mix_plan.parts, self._mix_plan.counts, strict=True)
        return [(part, plan) for part, plan, count in parts if count]

    def drawn_per_pass(self) -> dict[str | None, int]:
        return dict(zip(self._parts, self._mix_plan.counts, strict=True))

    def explain_parts(self, topology: Topology) -> dict[str, tuple[str, float]]:
        """As `explain`, for each part."""
        parts = zip(self._parts.items(), self._mix_plan.parts, self._mix_plan.counts, strict=True)
        return {
            name: explain_reading(part, plan, topology) if count else ("it is not read", 0.0)
            for (name, part), plan, count in parts
        }

    def position_details(self, position: PassPosition) -> dict[str, Any]:
        """Not read back yet. It is what a resume with other weights would have to start from."""
        return {"drawn": dict(zip(self._parts, self._phase(position).drawn(position.as_past()), strict=True))}

    def reader(self, position: PassPosition, rank: int) -> Reader:
        return _MixReader(self._phase(position), self._parts, rank, position.step)

    def explain(self, topology: Topology) -> tuple[str, float]:
        reasons, cost = [], 0.0
        for (name, (reason, times)), count in zip(
            self.explain_parts(topology).items(), self._mix_plan.counts, strict=True
        ):
            reasons.append(f"{name!r} gives {count:,} records of its {self._parts[name].records:,}, and {reason}")
            cost += times * count / self._mix.records
        return "; ".join(reasons), cost

    def _phase(self, position: PassPosition) -> MixPhase:
        recent = self._recent
        if recent is None or recent[0] != position.at(0):
            recent = self._recent = position.at(0), self._mix_plan.phase(position)
        return recent[1]


class _MixReader:
    ended = False

    def __init__(self, phase: MixPhase, parts: dict[str, IndexedSource], rank: int, step: int) -> None:
        self._phase, self._parts, self._start = phase, list(parts.items()), (rank, step)
        self._labels, self._held = phase.labels(rank, step), np.zeros(0, np.int64)
        self._readers: dict[int, WindowReader] = {}

    def read(self, count: int, plan_index: int) -> list[Chunk]:
        while len(self._held) < count:
            self._held = np.concatenate([self._held, next(self._labels)])
        labels, self._held = self._held[:count], self._held[count:]
        chunks: list[Chunk] = []
        for number, some in enumerate(np.bincount(labels).tolist()):
            if some:
                if number not in self._readers:
                    name, source = self._parts[number]
                    self._readers[number] = WindowReader(source, self._phase.windows(number, *self._start), name)
                chunks += self._readers[number].read(some, plan_index)
                plan_index += some
        return chunks

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
