"""One worker's work: it reads a step, runs the stages, and hands the result to the batcher's half in the worker."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from time import perf_counter, process_time, thread_time
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import DataError
from ..base.generators import borrowed_generators, enter_context, generators_alone, seed_generators, set_place
from ..batching.batcher import CollateJob, StepChunks
from ..batching.planned import batches_of
from ..batching.skips import SkipCounts
from ..contract import Chunk, IndexedSource, concat_chunks
from ..plan import PassPosition, key_of, plan_index_of
from ..reading.reach import Watch
from ..reading.reader import Reader
from ..reading.stages.runner import RecordTimes, Skips, run_stages
from ..reading.stats import Seconds, WorkerStatus, decoding_status, set_status_writer
from ..sources.mix import mixture_of
from ..spec.planned.data import PlannedData
from ..spec.spec import Spec

# Records. Skipping costs the planning of each window on the way.
_MOST_SKIPPED = 1 << 22
_RANKS_SEARCHED, _RECORDS_SEARCHED = 8, 64


class ChangedInAWorkerError(Exception):
    """The rank would never see the change."""


class StepReader:
    """Reads the steps of one reader of the plan, in ascending order."""

    def __init__(self, data: PlannedData, start: PassPosition, rank: int, takes_turns: bool = False) -> None:
        """`takes_turns` says that other workers have most of this reader's steps."""
        self._data, self.start, self.rank, self._takes_turns = data, start, rank, takes_turns
        self.schedule = data.schedule(start)
        self._next_step = start.step
        self._reader: Reader | None = None

    @property
    def ended(self) -> bool:
        return self._reader is not None and self._reader.ended

    def reaches(self, position: PassPosition) -> bool:
        """Whether going on to that step is possible, and cheaper than starting there."""
        steps, rest = divmod(position.step - self._next_step, position.topology.workers)
        near = 0 <= steps * position.topology.batch_size <= _MOST_SKIPPED
        return near and not rest and position.at(self.start.step) == self.start

    def read(self, steps: range, count: int) -> list[Chunk]:
        """The `count` records of these steps."""
        topology = self.start.topology
        if self._reader is None:
            self._reader = self._data.reader(self.start.at(steps.start), self.rank)
            if self._takes_turns:
                self._reader.skip(0)
        elif steps.start > self._next_step:
            between = self.schedule.taken(steps.start) - self.schedule.taken(self._next_step)
            self._reader.skip(int(between[topology.reader(self.rank, steps.start)]))
        self._next_step = steps[-1] + topology.workers
        return self._reader.read(count, plan_index_of(topology, self.rank, steps.start, 0))

    def pause(self) -> None:
        if self._reader is not None:
            self._reader.pause()

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


class Task(NamedTuple):
    """Asks for a rank's step at a position, and for the same reader's next `steps - 1`."""

    position: PassPosition
    steps: int
    rank: int
    """In the plan."""
    worker: int = 0
    is_timed: bool = False
    """Whether a `DataMonitor` wants CPU times and the slowest records."""
    epoch: int = 0
    gpu_share: float = 0.0
    """Of its pictures, which are left for the GPU to decode."""


class RawSteps(NamedTuple):
    """The records of a step, or of several small ones as one chunk."""

    steps: range
    sizes: list[int]
    chunks: list[Chunk]
    ended: bool


class CollateTask(NamedTuple):
    job: CollateJob
    worker: int
    is_timed: bool
    epoch: int


@dataclass
class Result:
    """The answer to a task. After an error it holds the steps that came before it."""

    outputs: list[Any] = field(default_factory=list)
    error: Exception | None = None
    seconds: Seconds = field(default_factory=Counter)
    busy: Seconds = field(default_factory=Counter)
    """If it is timed: the part of those that was spent computing."""
    slowest: list[tuple[str, float]] = field(default_factory=list)
    longest_read: float = 0.0
    """In seconds. That read has loaded a window, if any has."""
    size: int = 0
    """Bytes sent between processes."""


class Worker:
    """Gives the same output for a task whatever came before, but is fast when a rank's tasks follow each other."""

    def __init__(self, spec: Spec, status: WorkerStatus | None = None) -> None:
        self._spec, self._status = spec, status
        self._seeds, self._joins, self._pads = spec.seeds_steps, spec.joins_windows, not spec.synced
        self._seeds_records = spec.seeds_records
        self._stages, self._skips, self._finish = spec.stages, spec.skips, spec.batcher_type.in_worker
        self._at_once, self._context = spec.steps_at_once, spec.context
        self._readers: dict[int, StepReader] = {}
        self._times, self._cpu_clock = RecordTimes(), thread_time if spec.options.uses_threads else process_time
        self._watch: Watch | None = None
        self._refuses_changes = False
        self._takes_turns, self._set_aside = False, list[StepReader]()

    def run(self, task: Task | CollateTask, read: Result | None = None) -> Result:
        """Given what `read` returned for the task, here or in another worker, it does only the rest."""
        result = self._begin(task, read)
        try:
            if isinstance(task, CollateTask):
                self._write_status("in the collate hook")
                result.outputs.append(self._spec.collator.run(task.job))
                self._lap("collate")
                return result
            for raw in self._raw_steps(task) if read is None else read.outputs:
                self._finish_steps(task, raw, result.outputs)
        except Exception as error:
            result.error = error
            self.close()
        result.slowest = self._times.take()
        if self._refuses_changes and result.error is None:
            self._watch = self._watch or Watch(self._spec.user_code)
            result.error = None if self._watch.is_same() else ChangedInAWorkerError()
        return result

    def read(self, task: Task) -> Result:
        """The first half of `run`, in which no hook and no decoder runs. The outputs are `RawSteps`."""
        result = self._begin(task, None)
        try:
            for raw in self._raw_steps(task):
                result.outputs.append(raw)
        except Exception as error:
            result.error = error
            self.close()
        return result

    def run_here(self, task: Task | CollateTask, read: Result | None = None) -> Result:
        """Works in the training process, and leaves its generators as they were."""
        if not self._seeds:
            return self.run(task, read)
        enter_context(self._context)
        with generators_alone(), borrowed_generators():
            return self.run(task, read)

    def output_at(self, position: PassPosition, rank: int, epoch: int) -> Any:
        result = self.run_here(Task(position, 1, rank, epoch=epoch))
        if result.error is not None:
            raise result.error
        return result.outputs[0]

    def pause(self) -> None:
        """Afterwards, a fork can read on from where this one is."""
        for reader in self._readers.values():
            reader.pause()

    def refuse_changes(self) -> None:
        """In a fork that nobody has asked for: a task that changes what the hooks can reach is then an error."""
        self._refuses_changes = True
        # In its first task a dataset may well open its files, or be told the epoch.
        self._watch = None if self._spec.data.decodes_randomly else Watch(self._spec.user_code)

    def forget(self, takes_turns: bool) -> None:
        """In a fork that does not read on. To close the rank's readers would wait for threads that it lacks."""
        self._set_aside, self._readers, self._takes_turns = list(self._readers.values()), {}, takes_turns

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _begin(self, task: Task | CollateTask, read: Result | None) -> Result:
        self._result = Result() if read is None else replace(read, outputs=[])
        self._clock = perf_counter()
        self._busy_until = self._cpu_clock() if task.is_timed else None
        self._decoding: IndexedSource | None = None
        self._write_status = partial(self._status.write, task.worker) if self._status else lambda text: None
        set_status_writer(self._write_status)
        enter_context(self._context._replace(epoch=task.epoch, gpu_share=getattr(task, "gpu_share", 0.0)))
        return self._result

    def _raw_steps(self, task: Task) -> Iterator[RawSteps]:
        position, stride = task.position, task.position.topology.workers
        if task.rank in self._readers and not self._readers[task.rank].reaches(position):
            self._readers.pop(task.rank).close()
        if task.rank not in self._readers:
            self._readers[task.rank] = StepReader(self._spec.data, position, task.rank, self._takes_turns)
        reader = self._readers[task.rank]
        every = range(position.step, position.step + task.steps * stride, stride)
        for first in range(0, task.steps, self._at_once):
            steps = every[first : first + self._at_once]
            sizes = [reader.schedule.size(step, reader.rank) for step in steps]
            if all(sizes):
                yield self._raw(reader, steps, sizes)
            else:
                yield from (self._raw(reader, steps[at : at + 1], [size]) for at, size in enumerate(sizes))
        if every.stop >= reader.schedule.steps:
            self._readers.pop(task.rank).close()

    def _raw(self, reader: StepReader, steps: range, sizes: list[int]) -> RawSteps:
        size = sum(sizes)
        chunks = self._read(reader, steps, size) if size else self._padding(reader, steps) if self._pads else []
        self._lap("read")
        return RawSteps(steps, sizes, chunks, reader.ended)

    def _finish_steps(self, task: Task, read: RawSteps, outputs: list[Any]) -> None:
        """Several steps are decoded as one chunk, which is then cut into batches."""
        if len(read.steps) == 1:
            outputs.append(self._step(task.position.at(read.steps.start), task.rank, read))
            return
        (raw,), sizes = read.chunks, read.sizes
        skips, bounds = self._skips(), pairwise(accumulate(sizes, initial=0))
        try:
            done: Chunk | None = self._through_stages(raw, skips)
        except DataError:
            done = None  # It is raised again below, after the steps that come before it.
        if done:
            outputs.extend(batches_of(done, bounds, self._spec.collator))
        else:
            for start, stop in bounds:
                chunk = self._through_stages(raw.slice(start, stop), skips)
                outputs.append(self._finish(StepChunks([chunk], skips.counts), self._spec.collator))
        self._lap("collate")

    def _step(self, at: PassPosition, rank: int, read: RawSteps) -> Any:
        spec, split, chunks, (size,) = self._spec, self._spec.hooks.split, read.chunks, read.sizes
        set_place(*(place := (spec.seed, split, split.name, at.pass_number, len(at.past), at.step, rank)))
        if self._seeds:
            seed_generators(key_of(*place))
        skips = self._skips()
        skips.times = None if self._busy_until is None else self._times
        skips.seed_record = self._seed_record if self._seeds_records else None
        chunks, is_padding = self._samples(chunks, skips), not size
        if self._pads and not chunks:
            chunks, is_padding = [self._stand_in(at, rank, skips, read.chunks[0].part)], True
        step = StepChunks(chunks, skips.counts if size else SkipCounts(), is_padding, read.ended)
        if spec.unbroken and spec.synced:
            others = {*skips.bad_ids}.union(*(chunk.ids.tolist() for chunk in chunks))
            step = step._replace(left_out=[one for raw in read.chunks for one in raw.ids.tolist() if one not in others])
        output = self._finish(step, spec.collator)
        self._lap("collate")
        return output

    def _seed_record(self, stage: str, record_id: int) -> None:
        split = self._spec.hooks.split
        set_place(*(place := (self._spec.seed, split, split.name, stage, record_id)))
        if self._seeds:
            seed_generators(key_of(*place))

    def _samples(self, chunks: list[Chunk], skips: Skips) -> list[Chunk]:
        return [done for chunk in chunks if len((done := self._through_stages(chunk, skips)).ids)]

    def _stand_in(self, own: PassPosition, own_rank: int, skips: Skips, part: str | None) -> Chunk:
        """A good sample for a batch whose records are all bad: the reader's next, or else one of the next pass."""
        needs_part = (mix := mixture_of(self._spec.opened)) and mix.one_part
        data, topology, later = (self._spec.unbroken or self._spec).data, own.topology, own.next_pass()
        steps, most = data.schedule(later).steps, _RECORDS_SEARCHED // topology.batch_size + 1
        most += _RECORDS_SEARCHED * bool(needs_part)
        ranks = range(0, topology.world_size, -(-topology.world_size // _RANKS_SEARCHED))
        others = ((later.at(first), rank) for first in (0, steps // 2, steps - 1) for rank in (own_rank, *ranks))
        for start, rank in (own.at(own.step + topology.workers), own_rank), *others:
            with closing(StepReader(data, start, rank)) as reader:
                for at in range(start.step, reader.schedule.steps, topology.workers)[:most]:
                    size = reader.schedule.size(at, rank)
                    raws = self._read(reader, range(at, at + 1), size) if size else []
                    raws = [raw for raw in raws if raw.part == part or not needs_part]
                    for chunk in self._samples(raws, self._skips()):
                        return chunk.slice(0, 1)
        raise DataError(
            f"A {self._spec.hooks.split} batch has only bad records, and so have the others that were tried for it. "
            f"Mend the data. The first: {skips.counts.examples[0]}"
        )

    def _through_stages(self, chunk: Chunk, skips: Skips) -> Chunk:
        if chunk.source is not self._decoding:
            self._decoding = chunk.source
            self._write_status(decoding_status(chunk.source))
        return run_stages(self._stages, chunk, skips, self._lap)

    def _read(self, reader: StepReader, steps: range, size: int) -> list[Chunk]:
        chunks = reader.read(steps, size)
        if len(chunks) > 1 and self._joins:
            return [concat_chunks(list(some)) for _, some in groupby(chunks, attrgetter("source"))]
        return chunks

    def _padding(self, own: StepReader, steps: range) -> list[Chunk]:
        """The record of the last rank that has one at this step."""
        ranks = own.start.topology.world_size
        rank = int(np.count_nonzero(own.schedule.sizes(steps.start * ranks + np.arange(ranks)))) - 1
        with closing(StepReader(self._spec.data, own.start, rank)) as reader:
            return reader.read(steps, 1)

    def _lap(self, stage: str) -> None:
        """Books the time since the last call."""
        result, now = self._result, perf_counter()
        result.seconds[stage] += now - self._clock
        if stage == "read":
            result.longest_read = max(result.longest_read, now - self._clock)
        self._clock = now
        if self._busy_until is not None:
            since, self._busy_until = self._busy_until, self._cpu_clock()
            result.busy[stage] += self._busy_until - since
