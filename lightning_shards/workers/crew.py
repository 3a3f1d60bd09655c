"""The forked processes of `num_workers="auto"`. They share out the steps of one reader, and read each byte once."""

import os
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from multiprocessing.util import Finalize
from pathlib import Path
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from ..base.forks import open_descriptors, stop_sharing, tokenizers_told
from ..batching.messages import Reducers
from ..contract import IndexedSource
from ..spec.spec import Spec
from .pace import Reading
from .process import Errand, Relay, WorkerError, WorkerProcess, stop
from .ring import Parcel, Ring
from .worker import CollateTask, Result, Task, Worker

MOST_SPARE_TASKS = 12
"""Beyond two for each process."""
_NICE = 5
_SECONDS_TO_END = 0.2

_IN_EVERY_FORK: WeakValueDictionary[int, Any] = WeakValueDictionary()


def reading_of(spec: Spec) -> Reading:
    if not isinstance(spec.opened, IndexedSource):
        return Reading.BY_THE_RANK
    leaves = spec.opened.leaves()
    if all(leaf.index.random_access for leaf in leaves):
        return Reading.BY_EACH
    # Other sources may hold a connection, or a stream that would have to start again.
    are_files = spec.opened.is_built_in() and all(leaf.sizes is not None or leaf.index.random_access for leaf in leaves)
    return Reading.BY_ONE if are_files else Reading.BY_THE_RANK


def by_reference(spec: Spec) -> Reducers:
    """Raw records point to their source and its list of files, which every fork has already."""
    opened = [spec.opened, *spec.opened.leaves()] if isinstance(spec.opened, IndexedSource) else []
    sources = [*opened, *(source for source, _ in spec.data.plans())]
    sources += [part for source in opened for part in source.layout.parts().values()]
    known = [one for source in sources for one in (source, source.whole, source.layout)]
    _IN_EVERY_FORK.update({id(one): one for one in known})
    return dict.fromkeys(map(type, known), partial(_reduce, frozenset(map(id, known))))


def _reduce(known: frozenset[int], value: Any) -> Any:
    return (_look_up, (id(value),)) if id(value) in known else value.__reduce_ex__(5)


def _look_up(number: int) -> Any:
    return _IN_EVERY_FORK[number]


class Crew:
    """Only the training thread uses it. That thread also passes on what the reader has read, whenever it calls."""

    def __init__(self, worker: Worker, reading: Reading, reducers: Reducers, most: int) -> None:
        """It starts one process, which has the worker's place in the data."""
        self._worker, self._reading, self._turn = worker, reading, 0
        self._relay = Relay(Ring(2 * most + MOST_SPARE_TASKS + 2, lends_results=False), reducers)
        self._relay.ring.close_file()
        self.processes: list[WorkerProcess] = []
        self._by_descriptor: dict[int, WorkerProcess] = {}
        self._answers = select.poll()
        self._read: deque[tuple[Task, Parcel, list[Result]]] = deque()
        self.close = Finalize(self, stop, (self.processes, _SECONDS_TO_END), exitpriority=10)
        if reading is Reading.BY_ONE:
            worker.pause()
        self.grow_to(1)

    def grow_to(self, count: int) -> None:
        while len(self.processes) < count:
            reads_on = self._reading is Reading.BY_ONE and not self.processes
            prepare = partial(_prepare, self._worker, self._reading, reads_on, open_descriptors())
            in_flight = 3 + MOST_SPARE_TASKS // max(len(self.processes), 1)
            with tokenizers_told():
                process = WorkerProcess(get_context("fork"), self._worker, in_flight, prepare, self._relay)
            self.processes.append(process)
            self._by_descriptor[process.fileno()] = process
            self._answers.register(process, select.POLLIN)

    def rehearse(self, task: Task, read: list[memoryview]) -> list[Result]:
        """Has the first process do a task whose records were read and pickled here."""
        arrived: list[Result] = []
        self._finish(self.processes[0], task, self._relay.ring.put(self._relay.ring.lend(), read), arrived)
        return arrived

    def submit(self, task: Task | CollateTask, read: Result | None) -> list[Result]:
        """`read` is given where the rank reads. The result comes into the list."""
        arrived: list[Result] = []
        if isinstance(task, CollateTask) or self._reading is Reading.BY_EACH:
            self._in_turn().submit(task, arrived.append)
        elif read is not None:
            self._finish(self._in_turn(), task, self._relay.put(self._relay.ring.lend(), read), arrived)
        elif len(self.processes) == 1:
            self.processes[0].submit(task, arrived.append)
        else:
            job = Errand(task, self._relay.ring.lend(), only_reads=True)
            self.processes[0].send(job, partial(_note, self._read, task, arrived))
        return arrived

    def wait_for(self, arrived: list[Result], patience: float) -> Result:
        deadline = perf_counter() + patience
        while answered := self._answers.poll(0 if arrived else max(deadline - perf_counter(), 0) * 1000):
            for descriptor, _ in answered:
                self._by_descriptor[descriptor].receive()
            while self._read:
                self._finish(self._in_turn(), *self._read.popleft())
        if not arrived:
            raise WorkerError(f"A worker gave no answer in {patience:.0f} s.")
        return arrived.pop()

    def _in_turn(self) -> WorkerProcess:
        first = int(self._reading is Reading.BY_ONE and len(self.processes) > 1)
        self._turn += 1
        return self.processes[first + self._turn % (len(self.processes) - first)]

    def _finish(self, process: WorkerProcess, task: Task, records: Parcel, arrived: list[Result]) -> None:
        process.submit(task, partial(_finished, self._relay.ring, records, arrived.append), records)


# These two hold no crew, which so ends as soon as its loader is dropped.


def _note(read: deque[Any], task: Task, arrived: list[Result], records: Parcel, seconds: float) -> None:
    read.append((task, records, arrived))


def _finished(ring: Ring, records: Parcel, arrived: Callable[[Result], None], result: Result) -> None:
    ring.take_back(records.slot)
    arrived(replace(result, size=max(result.size, sum(records.sizes))))


def _prepare(worker: Worker, reading: Reading, reads_on: bool, descriptors: dict[int, os.stat_result]) -> None:
    stop_sharing(descriptors)
    worker.refuse_changes()
    if not reads_on:
        worker.forget(takes_turns=reading is Reading.BY_EACH)
    with suppress(OSError):
        # Training comes first, for cores and for memory. If a worker is killed, the run goes on.
        os.nice(_NICE)
        Path("/proc/self/oom_score_adj").write_text("1000")
