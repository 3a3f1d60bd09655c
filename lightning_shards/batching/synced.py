"""Equal steps where the number of batches depends on the data.

Before each step the ranks report how many batches they have. From that, each works out the same next move: train,
read on, sort small shards together, send batches to a rank that has none, or form the pass's last batches. Each move
depends only on the states of the buffers, so a run that is resumed from those makes the same moves. With
`canonical_ranks`, a process has the buffers of several ranks.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from ..base.errors import DataError
from ..plan import BufferState, PassPosition, key_of
from ..ranks.group import RankError, RankGroup
from .batcher import Batch, Batcher, CollateJob, Collator, StepChunks, Turns, Workers
from .buffer import SampleBuffer
from .moves import Buffers, read_held
from .reports import ReportedBuffers, StepReport, pickled
from .skips import SkipCounts
from .split_packing import PieceBuffer


@dataclass(frozen=True)
class SyncSettings:
    turns: Turns
    reads_as: dict[int, int | None]
    """For each rank whose buffer this process has: its number in the plan, or None if it reads nothing."""
    seed: int
    records: int | None
    shuffle: bool
    drop_last: bool
    max_bad_share: float
    seeds_collate: bool
    is_rest: bool
    """Whether earlier runs have predicted some of the `records`. The others need not give a batch."""


class SyncedBatcher(Batcher):
    def __init__(self, workers: Workers, collator: Collator, settings: SyncSettings, group: RankGroup) -> None:
        self._workers, self._settings, self._group = workers, settings, group
        self._policy, self._split, self._size = collator.policy, collator.split, settings.turns.ranks
        self._kind = PieceBuffer if self._policy.splits else SampleBuffer
        self._unreported, self._skipped = SkipCounts(), SkipCounts()
        self._has_told_of_cuts, self._pass_number = False, 0
        self.left_out: list[int] = []

    @staticmethod
    def in_worker(step: StepChunks, collator: Collator) -> StepChunks:
        """It stops before collation, because samples may yet be regrouped, or go to another rank."""
        return step._replace(chunks=[chunk.detached() for chunk in step.chunks])

    def batches(self, position: PassPosition) -> Iterator[tuple[Batch, PassPosition]]:
        """A batch's value is a `CollateJob`."""
        settings, split, self._restarts = self._settings, self._split, True
        turn_at = partial(_turn_at, self._policy.takes_turns, settings.shuffle, settings.seed, position.pass_number)
        place = settings.seed, "collate", split, split.name, position.pass_number, len(position.past)
        while any(ready := self._agree(position, turn := turn_at(step := position.step))):
            taken, reports = self._buffers.take(ready, turn), tuple(self._reports.values())
            following = position.at(step + 1, ReportedBuffers(reports, step + 1, turn_at))
            for rank, played in settings.turns.left(position.played):
                group, chunk = taken[rank]
                job = CollateJob(
                    chunk.rows, group, (*place, step, settings.reads_as[rank], rank), settings.seeds_collate
                )
                after = position.within(played, ReportedBuffers(reports, step, turn_at), turn) if played else following
                batch = self._kind.batch_of(job, chunk, not ready[rank] or rank < position.played)
                yield batch._replace(place=job.place), after
            position = following
        self.errors_can_wait = True
        self._finish(position)

    def report(self) -> None:
        skipped, self._skipped = self._skipped, SkipCounts()
        if self._group.rank == 0:
            skipped.report(self._split)
            # Python shows a warning once if its text stays the same.
            self._tell_of_cuts(skipped, f"In pass {self._pass_number + 1}" if self._split == "train" else "In a pass")

    def _agree(self, position: PassPosition, turn: int | None) -> list[int]:
        """Makes the moves before a step, and gives the number of batches that each rank then has."""
        restart, self._restarts = self._restarts, False
        size, formed_last, may_team_up = self._size, False, not position.step
        wanted = dict.fromkeys(self._settings.reads_as, 1)
        while True:
            report = self._exchange(position, wanted, restart)
            ready, restart = list(map(report.ready.__getitem__, range(size))), False
            if position.played:
                return ready
            if may_team_up and not report.reading:
                may_team_up = False
                if teams := self._policy.teams([report.samples[rank] for rank in range(size)], sum(ready)):
                    self._buffers.team_up(teams)
                    continue
            # Stay one step ahead. If the last step has too few samples for every rank, the last two are split evenly.
            short = 2 * size - sum(ready)
            if all(ready) or (formed_last and sum(ready) < size and max(ready) <= 1):
                return ready
            if short <= 0 or formed_last:
                self._buffers.even_out(ready, turn)
            elif report.reading:
                wanted = {rank: ready[rank] + -(-short // report.reading) for rank in wanted}
            else:
                self._buffers.form_last(self._settings.drop_last)
                formed_last = True

    def _exchange(self, position: PassPosition, wanted: dict[int, int], restart: bool) -> StepReport:
        """An error in here is raised on every rank."""
        group, self.errors_can_wait = self._group, True
        for_others = StepReport.without_states if group.only_first_saves else None
        try:
            if restart:
                self._restart(position)
            own = self._read_on(position, wanted)
        except Exception as error:
            group.reduce(StepReport.of_error(group.rank, error), StepReport.merged, for_others)
            raise
        began = perf_counter()
        report = group.reduce(own, StepReport.merged, for_others)
        self._workers.waited_for_ranks(perf_counter() - began)
        for rank, text in sorted(report.errors.items()):
            raise RankError(f"Rank {rank} failed while loading data. {text}")
        for rank, state in (report.changed or own.changed).items():
            self._reports[rank] = position.step, state
        if report.skipped.bad and not self._skipped.bad and group.rank == 0:
            warnings.warn(f"Skipping bad records. The first: {report.skipped.examples[0]}", stacklevel=1)
        self._skipped.add(report.skipped)
        if self._skipped.too_long and not self._has_told_of_cuts and group.rank == 0:
            self._tell_of_cuts(self._skipped, "So far")
        self._skipped.check(self._settings.max_bad_share, self._settings.records, finished=False)
        self.errors_can_wait = False
        return report

    def _read_on(self, position: PassPosition, wanted: dict[int, int]) -> StepReport:
        ready, reading, samples, changed = {}, 0, {}, {}
        for rank, buffer in self._buffers.own.items():
            if (reads_as := self._settings.reads_as[rank]) is not None:
                buffer.fill(wanted[rank], position, self._steps, partial(self._read, reads_as))
                reading += not buffer.is_exhausted(position, self._steps)
            ready[rank] = len(buffer.queue)
            if not (position.step or reading):
                samples[rank] = len(buffer.state().items())
            if buffer.changed:
                changed[rank], buffer.changed = pickled(buffer.state()), False
        skipped, self._unreported = self._unreported, SkipCounts()
        return StepReport(ready, reading, samples, changed, skipped, {})

    def _tell_of_cuts(self, skipped: SkipCounts, when: str) -> None:
        if skipped.too_long:
            self._has_told_of_cuts = True
            warnings.warn(
                skipped.describe_cuts(self._split, self._policy.too_long, self._policy.longest, when), stacklevel=1
            )

    def _read(self, rank: int, position: PassPosition) -> StepChunks:
        step: StepChunks = self._workers.get(position, rank)
        self._unreported.add(step.skipped)
        self.left_out += step.left_out
        return step

    def _restart(self, position: PassPosition) -> None:
        settings, group, buffers = self._settings, self._group, {}
        self._steps = self._workers.steps(position)
        self.report()
        self._unreported, self._pass_number = SkipCounts(), position.pass_number
        knows_all = not (group.only_first_saves and group.rank)
        self._reports = dict.fromkeys(range(self._size) if knows_all else settings.reads_as, (0, b""))
        for number, (rank, reads_as) in enumerate(settings.reads_as.items()):
            if len(position.buffers) == len(settings.reads_as):
                state = position.buffers[number]
            elif position.buffers:
                state = position.buffers[reads_as or rank]
            else:
                ranks = position.topology.world_size
                state = BufferState(unbatched=tuple(one for one in position.carried() if ~one[0] % ranks == reads_as))
            if reads_as is not None:
                self._workers.expect(position.at(state.steps_read), reads_as)
            chunks = read_held(self._workers, position, state, self._policy.longest)
            key = key_of(settings.seed, position.pass_number, len(position.past), reads_as)
            buffers[rank] = self._kind(self._policy, key, settings.shuffle, state, chunks)
        self._buffers = Buffers(buffers, self._size, group)

    def _finish(self, position: PassPosition) -> None:
        skipped = self._skipped
        skipped.check(self._settings.max_bad_share, self._settings.records, finished=True)
        self.report()
        if not position.is_begun and self._size >= position.topology.world_size and not self._settings.is_rest:
            culprit = "`keep` or drop_last" if self._settings.drop_last else "`keep`"
            raise DataError(
                f"The {self._split} data gives no batch: of {skipped.read:,} records, {skipped.bad:,} are bad and "
                f"{skipped.too_long:,} too long, and {culprit} leaves out the rest."
            )


def _turn_at(takes_turns: bool, shuffle: bool, seed: int, pass_number: int, step: int) -> int | None:
    """Data that fits in one pool gives much the same batches in each pass, so their order has to differ."""
    if not takes_turns:
        return None
    # Turn 0 takes the costliest batch, so the first step keeps it.
    return step + key_of(seed, "turn", pass_number) if step and shuffle else step
