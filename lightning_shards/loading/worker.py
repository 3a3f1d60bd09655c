"""One worker's work: it reads a step, runs the stages, and hands the result to the batcher's half in the worker."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple

from ..batching.batcher import StepChunks
from ..batching.planned import finished
from ..errors import DataError
from ..generators import borrowed_generators, seed_generators
from ..plan.hashing import key_of
from ..plan.position import PassPosition, plan_index_of
from ..sources.chunk import Chunk, concat_chunks
from ..sources.indexed import IndexedSource
from ..torch_internals import pin_memory
from .reader import Reader
from .spec import Spec
from .stages.runner import Skips, run_stages
from .stats import Seconds, WorkerStatus, decoding_status, set_status_writer


class Task(NamedTuple):
    """Asks for the step at a position, and for the same worker's next `steps - 1`."""

    position: PassPosition
    steps: int


@dataclass
class Result:
    """The answer to a task. After an error it holds the steps that came before it."""

    task: Task
    outputs: list[Any] = field(default_factory=list)
    error: Exception | None = None
    seconds: Seconds = field(default_factory=Counter)
    longest_read: float = 0.0
    """In seconds. That read has loaded a window, if any has."""
    size: int = 0
    """Bytes sent between processes."""

    def pin_memory(self) -> "Result":
        """Only for outputs that are batches."""
        self.outputs = [batch._replace(value=pin_memory(batch.value)) for batch in map(finished, self.outputs)]
        return self


class Worker:
    """Gives the same output for a position whatever came before, but is fast when tasks follow each other."""

    def __init__(self, spec: Spec, rank: int, status: WorkerStatus | None = None) -> None:
        self._spec, self._rank, self._status = spec, rank, status
        self._seeds, self._joins, self._pads = spec.seeds_steps, spec.joins_windows, not spec.synced
        self._stages, self._skips, self._finish = spec.stages, spec.skips, spec.batcher_type.in_worker
        self._at_once = spec.steps_at_once
        self._reader: Reader | None = None
        self._expected: PassPosition | None = None

    def run(self, task: Task) -> Result:
        result, position, stride = Result(task), task.position, task.position.topology.workers
        self._result, self._clock = result, perf_counter()
        self._decoding: IndexedSource | None = None
        self._write_status = partial(self._status.write, position.step % stride) if self._status else lambda text: None
        set_status_writer(self._write_status)
        try:
            if position != self._expected:
                self.close()
                self._schedule = self._spec.data.schedule(position)
            steps = range(position.step, position.step + task.steps * stride, stride)
            for first in range(0, task.steps, self._at_once):
                self._steps(position, steps[first : first + self._at_once], result.outputs)
            self._expected = position.at(steps.stop)
            if steps.stop >= self._schedule.steps:
                self.close()
        except Exception as error:
            result.error = error
            self.close()
        return result

    def run_here(self, task: Task) -> Result:
        """Works in the training process, and leaves its generators as they were."""
        with borrowed_generators() if self._seeds else nullcontext():
            return self.run(task)

    def output_at(self, position: PassPosition) -> Any:
        result = self.run_here(Task(position, 1))
        if result.error is not None:
            raise result.error
        return result.outputs[0]

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = self._expected = None

    def _steps(self, phase: PassPosition, steps: range, outputs: list[Any]) -> None:
        """Reads and decodes the steps as one chunk, and then cuts that into batches."""
        sizes = [self._schedule.size(step, self._rank) for step in steps]
        if len(steps) == 1 or not all(sizes):
            for step, size in zip(steps, sizes, strict=True):
                outputs.append(self._step(phase, step, size))
            return
        (raw,) = self._read(phase, steps[0], sum(sizes))
        self._lap("read")
        skips = self._skips()
        try:
            done: Chunk | None = self._through_stages(raw, skips)
        except DataError:
            done = None  # It is raised again below, after the steps that come before it.
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            chunk = done.slice(start, stop) if done else self._through_stages(raw.slice(start, stop), skips)
            outputs.append(self._finish(StepChunks([chunk], skips.counts), self._spec.collator))
        self._lap("collate")

    def _step(self, phase: PassPosition, step: int, size: int) -> Any:
        spec = self._spec
        if self._seeds:
            split, place = spec.hooks.split, (phase.pass_number, len(phase.past), step, self._rank)
            seed_generators(key_of(spec.seed, split, split.name, *place))
        chunks = self._read(phase, step, size) if size else self._padding(phase.at(step)) if self._pads else []
        self._lap("read")
        skips = self._skips()
        chunks = [done for chunk in chunks if len((done := self._through_stages(chunk, skips)).ids)]
        ended = self._reader is not None and self._reader.ended
        output = self._finish(StepChunks(chunks, skips.counts, not size, ended), spec.collator)
        self._lap("collate")
        return output

    def _through_stages(self, chunk: Chunk, skips: Skips) -> Chunk:
        if chunk.source is not self._decoding:
            self._decoding = chunk.source
            self._write_status(decoding_status(chunk.source))
        return run_stages(self._stages, chunk, skips, self._lap)

    def _read(self, phase: PassPosition, step: int, size: int) -> list[Chunk]:
        if self._reader is None:
            self._reader = self._spec.data.reader(phase.at(step), self._rank)
        chunks = self._reader.read(size, plan_index_of(phase.topology, self._rank, step, 0))
        if len(chunks) > 1 and self._joins:
            return [concat_chunks(list(some)) for _, some in groupby(chunks, attrgetter("source"))]
        return chunks

    def _padding(self, position: PassPosition) -> list[Chunk]:
        """The record of the last rank that has one at this step."""
        rank = position.topology.world_size - self._schedule.padded - 1
        reader = self._spec.data.reader(position, rank)
        chunks = reader.read(1, plan_index_of(position.topology, rank, position.step, 0))
        reader.close()
        return chunks

    def _lap(self, stage: str) -> None:
        """Books the time since the last call."""
        result, now = self._result, perf_counter()
        result.seconds[stage] += now - self._clock
        if stage == "read":
            result.longest_read = max(result.longest_read, now - self._clock)
        self._clock = now
