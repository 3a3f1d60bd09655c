"""`num_workers="auto"`: works in the training thread, and forks workers once it has measured that they would gain.

Nobody has asked for them, so they must change nothing. They are used only if they repeat a batch that the rank has
made, and only while all that the hooks can reach stays as it was. Not every change can be seen, so with code of the
user's they are forked anew for each epoch. Whatever a worker fails at, the rank does itself.
"""

import pickle
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter, process_time
from weakref import WeakKeyDictionary

from ..base.errors import cause_of, printable
from ..base.machine import is_short_of_memory
from ..batching.messages import digest_of, pickled_apart
from ..reading.reach import Watch
from ..spec.spec import Spec
from . import pace
from .crew import MOST_SPARE_TASKS, Crew, by_reference, reading_of
from .executors import Executor
from .pace import Costs, Reading
from .worker import ChangedInAWorkerError, CollateTask, Result, Task, Worker

# Seconds. A run that loses less than that to loading is over before workers pay for their start.
_PERIOD, _LEAST_LOST = 0.25, 0.15
_FOR_A_TASK = 0.0003
_PATIENCE_AT_FIRST, _PATIENCE, _TIMES_THE_TASK = 3.0, 30.0, 20
_LONG_LIFE = 30.0
_SPARE_BYTES = 64 << 20
_TRIES_IN_SILENCE, _PERIODS_SLOWER = 3, 3

_CHANGES = (
    "what the hooks can reach keeps changing, as a counter, a cache or the Trainer's step does, and a worker would "
    "have a stale copy"
)
_DIFFERS = (
    "the hooks gave another batch for the same records. Have them keep no state, and draw only on split.rng or on the "
    "global generators"
)


@dataclass(eq=False)
class _Owed:
    """A task whose result has not been taken. It outlives the crew that it was given to."""

    task: Task | CollateTask
    read: Result | None = None
    """If the rank has read its records. An iterable would have to start again to give them twice."""
    crew: Crew | None = None
    arrived: list[Result] | None = None


class Auto(Executor):
    def __init__(self, spec: Spec, worker: Worker, queues: int) -> None:
        self._spec, self._worker, self._queues = spec, worker, max(queues, 1)
        self._reading, self._cores = reading_of(spec), spec.options.cores
        self._crew: Crew | None = None
        self._watch: Watch | None = None
        self._costs, self._alone = Costs(), Costs()
        """Of this period, and of the last ones without workers."""
        self._left_at: tuple[float, float] | None = None
        self._is_cold, self._has_told, self.cores = True, False, self._cores
        self._lost = self._not_before = self._since = self._longest = self._relaying = 0.0
        self._failures = self._most = self._slower = 0
        self._limit, self._owed = sys.maxsize, WeakKeyDictionary[_Owed, None]()

    def submit(self, task: Task | CollateTask) -> Callable[[], Result]:
        self._owed[owed := _Owed(task)] = None
        if self._crew is not None:
            began = perf_counter()
            self._hand_out(owed, self._crew)
            spent = perf_counter() - began
            self._costs.waited, self._costs.outside = self._costs.waited + spent, self._costs.outside - spent
        return partial(self._timed, owed)

    def begin_epoch(self, epoch: int | None) -> None:
        self._left_at = None
        for owed in self._owed:
            if epoch is not None and isinstance(owed.task, Task):
                owed.task = owed.task._replace(epoch=epoch)
        if self._crew is None or not self._spec.user_code:
            return
        began = perf_counter()
        self._crew.close()
        try:
            self._watch = Watch(self._spec.user_code)
            self._crew = Crew(self._worker, self._reading, by_reference(self._spec), self._most)
            self._crew.grow_to(self.count)
            for owed in list(self._owed):
                self._hand_out(owed, self._crew)
        except Exception as error:
            self._give_up(_failed(error))
        self._costs.waited += perf_counter() - began

    def close(self) -> None:
        self._dismiss()
        self._worker.close()

    def pids(self) -> list[int]:
        return [one.process.pid for one in self._crew.processes] if self._crew else []

    def _hand_out(self, owed: _Owed, crew: Crew) -> None:
        if self._reading is Reading.BY_THE_RANK and owed.read is None and isinstance(owed.task, Task):
            owed.read = self._worker.read(owed.task)
        owed.crew, owed.arrived = crew, crew.submit(owed.task, owed.read)

    def _timed(self, owed: _Owed) -> Result:
        del self._owed[owed]
        task, costs, had_crew, began, busy = owed.task, self._costs, self._crew, perf_counter(), process_time()
        if had_crew is not None and owed.crew is had_crew:
            result = self._from_crew(owed, had_crew)
        elif had_crew is None and self._watch is not None and isinstance(task, Task) and not self._has_read_ahead(owed):
            result = self._try_crew(task, self._watch)
        else:
            result = self._worker.run_here(task, owed.read)
        (last, last_busy), self._left_at = self._left_at or (began, busy), (perf_counter(), process_time())
        if costs is self._costs and result.error is None:
            waited, computed = self._left_at[0] - began, self._left_at[1] - busy
            work = result.seconds.total() - result.seconds["read"]
            costs.outside += began - last
            costs.waited += waited
            costs.reading += result.seconds["read"]
            # A library that has several threads here has one in a worker.
            costs.work += work if had_crew else work * max(computed / waited, 1)
            costs.cpu += self._left_at[1] - last_busy
            costs.loading_cpu += computed
            costs.receiving += _FOR_A_TASK
            costs.steps += len(result.outputs) if isinstance(task, Task) else 0
            self._longest = max(self._longest, work, computed)
            self._review(costs, result)
        return result

    def _has_read_ahead(self, owed: _Owed) -> bool:
        return any(one.crew is not None for one in (owed, *self._owed))

    def _review(self, costs: Costs, result: Result) -> None:
        if self._is_cold:
            # The first task pays for imports and the first window, and the first period of workers for their start.
            if self._crew is None or costs.seconds >= _PERIOD:
                self._costs, self._is_cold = Costs(), False
        elif self._crew is None and costs.seconds >= _PERIOD and costs.steps:
            self._costs, self._lost = Costs(), self._lost + costs.waited
            self._alone = costs = costs.after(self._alone)
            self._most = min(pace.most_workers(costs, self._reading, self._cores), self._limit)
            if perf_counter() >= self._not_before and self._lost >= _LEAST_LOST and self._count_for(costs):
                self._watch = Watch(self._spec.user_code)
        elif self._crew is not None and costs.seconds >= 2 * _PERIOD and costs.steps >= self.count:
            self._costs = Costs()
            self._review_crew(costs, self._crew, result.size)

    def _count_for(self, costs: Costs) -> int:
        """0 if workers would not gain."""
        count = self._most and pace.workers_needed(costs, self._reading, self._cores, self._most)
        return count if count and pace.gain(costs, self._reading, self._cores, count) >= pace.LEAST_GAIN else 0

    def _try_crew(self, task: Task, watch: Watch) -> Result:
        """Does the task here, and then has a first worker repeat it."""
        options, self._costs, self._watch = self._spec.options, Costs(), None
        if sys.platform != "linux" or options.multiprocessing_context not in (None, "fork"):
            self._give_up("processes cannot be forked here. Give num_workers a number", for_good=True)
            return self._worker.run_here(task)
        read, reducers, result = self._worker.read(task), by_reference(self._spec), None
        try:
            began = perf_counter()
            # Copies, since the hooks may write to their records.
            raw = [memoryview(bytearray(part)) for part in pickled_apart(read, reducers)]
            relaying = perf_counter() - began
            if (result := self._worker.run_here(task, read)).error is not None:
                return result
            began = perf_counter()
            parts = [bytearray(part) for part in pickled_apart([output[0] for output in result.outputs], {})]
            packed = perf_counter()
            made, scale = pickle.loads(parts[0], buffers=parts[1:]), self._alone.steps / task.steps
            receiving = self._alone.receiving + (perf_counter() - packed) * scale
            costs = replace(
                self._alone, relaying=relaying * scale, packing=(packed - began) * scale, receiving=receiving
            )
            if not (count := self._count_for(costs)):
                self._give_up(None)
            elif not watch.is_same(thorough=True):
                self._give_up(_CHANGES if self._failures >= _TRIES_IN_SILENCE else None)
            elif is_short_of_memory():
                self._give_up("the machine is short of memory")
            else:
                self._crew = crew = Crew(self._worker, self._reading, reducers, self._most)
                again = crew.wait_for(
                    crew.rehearse(task, raw), max(_PATIENCE_AT_FIRST, _TIMES_THE_TASK * self._longest)
                )
                if again.error is not None:
                    raise again.error
                if digest_of([output[0] for output in again.outputs]) != digest_of(made):
                    self._give_up(_DIFFERS, for_good=True)
                    return result
                if self._reading is not Reading.BY_THE_RANK:
                    self._worker.close()
                self._relaying, self._watch = relaying / task.steps, watch
                self._is_cold, self._since = True, perf_counter()
                self._resize(crew, count, again.size)
        except Exception as error:
            self._give_up(_failed(error), for_good=True)
        return result or self._worker.run_here(task, read)

    def _from_crew(self, owed: _Owed, crew: Crew) -> Result:
        if self._watch is None or owed.arrived is None or not self._watch.is_same():
            self._give_up(_CHANGES if self._failures >= _TRIES_IN_SILENCE else None)
            return self._worker.run_here(owed.task, owed.read)
        try:
            result = crew.wait_for(owed.arrived, max(_PATIENCE, _TIMES_THE_TASK * self._longest))
        except Exception as error:
            result = Result(error=error)
        if result.error is None:
            return result
        self._dismiss()
        # If it fails here too, it is the data's or the hook's fault, and this error has the better traceback.
        if (own := self._worker.run_here(owed.task, owed.read)).error is None:
            self._give_up(_failed(result.error))
        return own

    def _review_crew(self, costs: Costs, crew: Crew, size: int) -> None:
        alone = self._alone
        is_slower = costs.waited / costs.steps > alone.waited / alone.steps
        self._slower = self._slower + 1 if is_slower and self.count >= self._needed(costs) else 0
        if is_short_of_memory():
            # A fork copies each page in which it touches a Python object, and so in time a whole list of records.
            self._limit = self.count // 2
            self._give_up("the machine is short of memory")
        elif self._slower >= _PERIODS_SLOWER:
            self._give_up(None, cost=perf_counter() - self._since)
        elif costs.waited > pace.LEAST_GAIN / 2 * costs.seconds:
            try:
                self._resize(crew, max(self._needed(costs), self.count), size)
            except OSError:
                self._most = self.count

    def _needed(self, costs: Costs) -> int:
        scale = costs.steps / self._alone.steps
        known = replace(costs, cpu=self._alone.loading_cpu * scale, relaying=self._relaying * costs.steps)
        return pace.workers_needed(known, self._reading, self._cores, self._most)

    def _resize(self, crew: Crew, count: int, size: int) -> None:
        crew.grow_to(count)
        # Spare tasks bridge the reading of a window.
        tasks = 2 * count + min(_SPARE_BYTES // max(size, 1), MOST_SPARE_TASKS)
        self.count, self.ahead, self.cores = count, -(-tasks // self._queues), min(self._cores, self._most)

    def _give_up(self, why: str | None, for_good: bool = False, cost: float = 0.0) -> None:
        """It tries again later, and each time waits twice as long."""
        self._dismiss()
        self._failures = 1 if 0 < self._since < perf_counter() - _LONG_LIFE and not cost else self._failures + 1
        pause = max(_PERIOD, _TIMES_THE_TASK * cost) * 2 ** min(self._failures - 1, 20)
        self._not_before, self._since = float("inf") if for_good else perf_counter() + pause, 0.0
        self.cores = 0.0 if why else self.cores
        if why and not self._has_told:
            self._has_told = True
            warnings.warn(
                printable(f"Workers would load the {self._spec.hooks.split} data faster, but are not used: {why}. ")
                + "The batches are the same without them. To silence this, pass num_workers=0.",
                stacklevel=1,
            )

    def _dismiss(self) -> None:
        crew, self._crew, self._watch = self._crew, None, None
        self._costs, self._is_cold, self._left_at = Costs(), True, None
        self.count = self.ahead = self._slower = 0
        if crew is not None:
            crew.close()


def _failed(error: Exception) -> str:
    if isinstance(error, ChangedInAWorkerError):
        return _CHANGES
    return f"a forked process cannot do the work ({cause_of(error):.300})"
