"""Data that has changed during the run. Each part goes on from where the versions before have left it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...contract import IndexedSource
from ...plan import Cycles, MixPhase, PassPosition, Plan, Rest, Schedule, Topology, key_of
from ...reading.fetching import reader_of
from ...reading.reader import Reader
from ...sources.arrivals import Arrived, find_arrivals, in_order_of_arrival
from ...sources.mix import mixture_of
from ..history import History, Version, parts_of
from ..options import Options
from .data import PlannedData
from .mix import MixReader, PartToRead, cycles_of, share_of_buffer
from .source import plan_of

_ANY_TOPOLOGY = Topology(1, 1, 1)


class PlannedAfterChanges(PlannedData):
    """Plans number a part's records in the order in which its files have arrived, so new files move none."""

    reads_by_step = True

    def __init__(self, now: PlannedData, data: IndexedSource, options: Options, seed: int, history: History) -> None:
        """`now` is the same data as if it had never changed."""
        self._now, self._options, self._seed, self._history = now, options, seed, history
        self.records, self.plan, self.sharding = now.records, now.plan, now.sharding
        self.decodes_randomly, self.weighs_tokens = now.decodes_randomly, now.weighs_tokens
        self.weighs_records, self.weights_by_step = now.weighs_records, now.weights_by_step
        parts, mix = parts_of(data), mixture_of(data)
        arrived = {name: find_arrivals(history.arrivals[name], part) for name, part in parts.items()}
        names = mix.named if mix else [None]
        self._parts = {
            name: PartToRead(
                shown, part, None if arrived[name][0].source is part else in_order_of_arrival(arrived[name]).ids
            )
            for shown, (name, part) in zip(names, parts.items(), strict=True)
        }
        self._cycles = self._through_versions(arrived)
        """At the start of each version."""
        self._recent: tuple[PassPosition, MixPhase] | None = None

    def schedule(self, position: PassPosition) -> Schedule:
        if not self._history.holds_in(position.pass_number):
            return self._now.schedule(position)
        version = self._history.versions[self._history.number_at(position)]
        return version.plan(position.pass_number, {}, self._options.drop_last).schedule(position)

    def schedule_of(self, records: int, topology: Topology, drop_last: bool) -> Schedule:
        return self._now.schedule_of(records, topology, drop_last)

    def reader(self, position: PassPosition, rank: int) -> Reader:
        if not self._history.holds_in(position.pass_number):
            return self._now.reader(position, rank)
        number = self._history.number_at(position)
        version, cycles = self._history.versions[number], self._cycles[number]
        parts, buffer = list(map(self._parts.get, version.shares)), self._options.buffer_bytes
        if not number and not version.is_mix:
            (part,), (first,) = parts, cycles.values()
            assert part is not None
            windows = first.plan.phase(position).windows(rank, position.step)
            return reader_of(part.source, windows if part.ids is None else map(part.ids.at, windows), buffer, part.name)
        recent = self._recent
        if recent is None or recent[0] != position.at(0):
            plan = version.plan(position.pass_number, cycles, self._options.drop_last)
            recent = self._recent = position.at(0), plan.phase(position)
        return MixReader(recent[1], parts, rank, position.step, buffer)

    def fingerprint(self) -> dict[str, Any]:
        return self._now.fingerprint()

    def plans(self) -> list[tuple[IndexedSource, Plan]]:
        return self._now.plans()

    def drawn_per_pass(self) -> dict[str | None, int]:
        return self._now.drawn_per_pass()

    def explain(self, topology: Topology) -> tuple[str, float]:
        return self._now.explain(topology)

    def _through_versions(self, arrived: Mapping[str, list[Arrived]]) -> list[dict[str, Cycles]]:
        versions, starts = self._history.versions, []
        left: dict[str, tuple[Cycles, int]] = {}
        for number, version in enumerate(versions):
            start = {
                name: self._cycles_at(number, name, arrived[name], *left.get(name, (None, 0)))
                for name in version.shares
                if name in arrived
            }
            starts.append(start)
            for following in versions[number + 1 :][: bool(start)]:
                for name, cycles in self._left_by(number, start, following).items():
                    left[name] = cycles, version.shares[name].arrivals
        return starts

    def _cycles_at(self, number: int, name: str, arrived: list[Arrived], left: Cycles | None, had: int) -> Cycles:
        """At the start of a version. `left` is from the last one with this part, which `had` so many arrivals."""
        version, buffer = self._history.versions[number], self._options.buffer_bytes
        share, options = version.shares[name], replace(self._options, sharding="stride" if version.stride else "auto")
        seed, source = self._seed, in_order_of_arrival(arrived[: share.arrivals]).source
        if version.is_mix:
            counts = [other.per_pass for other in version.shares.values()]
            buffer, seed = share_of_buffer(buffer, share.per_pass, counts), key_of(seed, name)
        elif not number:
            return Cycles(plan_of(source, options, buffer, seed), buffer)
        cycles = cycles_of(source, options, buffer, seed)
        if left is None:
            return cycles
        cycles, added = replace(cycles, rests=left.rests, whole=left.whole), arrived[had : share.arrivals]
        starts_afresh = not left.rests and (not left.whole or (version.once_each and share.at_first == source.records))
        if added and added[0].source.records and not starts_afresh:
            new = cycles_of(added[0].source, options, buffer, key_of(seed, "added", number))
            return cycles.with_added(new, source.records - new.plan.records)
        return cycles

    def _left_by(self, number: int, start: dict[str, Cycles], following: Version) -> dict[str, Cycles]:
        version, pass_number = self._history.versions[number], following.start[0]
        if number or version.is_mix:
            phase = version.plan(pass_number, start, self._options.drop_last).phase_after(
                following.before, _ANY_TOPOLOGY
            )
            return {name: left for name, left in zip(version.shares, phase.cycles_left(), strict=True) if left}
        ((name, cycles),) = start.items()
        if not following.before:
            return {}
        rest = Rest(*cycles.plan.left_of(pass_number, following.before))
        return {name: replace(cycles, rests=(rest,) if rest.left.total else (), whole=1)}
