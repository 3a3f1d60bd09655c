"""One worker process, and the rank's end of it.

torch's `DataLoader` is not used for this. Its workers share one pipe, on which they block for ever if their rank is
killed, and it reports a dead worker from a signal handler, which may interrupt the optimizer. Here each worker has
pipes of its own, and a death shows when the rank next asks that worker for a result.
"""

import gc
import os
import pickle
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch

from ..base.cancelling import ENDS, Unwanted
from ..base.errors import OptionError, ShardsError
from ..base.forks import keep_from_children
from ..base.generators import seed_generators
from ..base.torch_internals import set_worker_info
from ..batching.messages import Reducers, pickled_apart, pickled_whole
from ..storage.many_files import gc_paused
from .ring import Parcel, Ring
from .worker import CollateTask, Result, Task, Worker

_LOOK_FOR_RANK_EVERY = 0.5
_SECONDS_TO_END = 5.0
_PACKERS = 4
# Terminals and schedulers send these to every process of a job. What happens then is the rank's to decide.
_SIGNALS_FOR_THE_RANK = "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"


class WorkerError(ShardsError):
    """A worker has died, or has raised an error that cannot be pickled."""


class Errand(NamedTuple):
    task: Task | CollateTask
    slot: int | None
    """For the answer."""
    records: Parcel | None = None
    """What another process has read for the task."""
    only_reads: bool = False


class Relay(NamedTuple):
    """The way by which raw records get from the process that reads them to the others."""

    ring: Ring
    reducers: Reducers

    def put(self, slot: int | None, read: Result) -> Parcel:
        return self.ring.put(slot, parts_of(read, self.reducers))


def parts_of(result: Result, reducers: Reducers) -> list[memoryview]:
    if result.error is not None:
        result.error = _portable(result.error)
    try:
        return pickled_apart(result, reducers)
    except Exception as error:
        text = f"A batch cannot be sent from its worker ({error}). Have the hooks return what can be pickled."
        return pickled_apart(Result(error=WorkerError(text)), {})


def _portable(error: Exception) -> Exception:
    """The error in a form that survives pickling, with the worker's traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = WorkerError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In the worker process:\n{trace}")
    return copy


class WorkerProcess:
    def __init__(
        self, context: Any, worker: Worker, in_flight: int, prepare: Callable[[], None], relay: Relay | None = None
    ) -> None:
        """Starts it. It calls `prepare` first."""
        self._ring = Ring(in_flight)
        self._awaited: deque[Callable[[Parcel, float], None]] = deque()
        its_tasks, self._tasks = context.Pipe(duplex=False)
        self._results, its_results = context.Pipe(duplex=False)
        arguments = worker, self._ring, relay, prepare, os.getpid(), its_tasks, its_results
        self.process = context.Process(target=_work, args=arguments, name="lightning-shards-worker", daemon=True)
        try:
            with gc_paused():
                self.process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise OptionError(
                f"Workers that start by {context.get_start_method()!r} get a pickled copy of the DataModule and its "
                f"sources, and that failed: {error}. In place of a lambda or a nested function or class, use one at "
                'the top level of a module, with functools.partial for its arguments. Or set worker_type="thread".'
            ) from error
        finally:
            its_tasks.close()
            its_results.close()
            self._ring.close_file()

    def submit(
        self, task: Task | CollateTask, arrived: Callable[[Result], None], records: Parcel | None = None
    ) -> None:
        """`receive` calls `arrived`."""
        self.send(Errand(task, self._ring.lend(), records), partial(_open, self._ring, arrived))

    def send(self, job: Errand, answered: Callable[[Parcel, float], None]) -> None:
        self._awaited.append(answered)
        with suppress(OSError):  # `receive` says what has happened.
            self._tasks.send_bytes(pickled_whole(job))

    def fileno(self) -> int:
        """It can be read when `receive` would not wait."""
        return int(self._results.fileno())

    def receive(self) -> None:
        """Waits for the next answer."""
        try:
            parcel, seconds = pickle.loads(self._results.recv_bytes())
        except (EOFError, OSError):
            self.process.join(1)
            if self.process.exitcode is None:
                raise
            raise WorkerError(_why_it_ended(self.process.pid, self.process.exitcode)) from None
        self._awaited.popleft()(parcel, seconds)

    def ask_to_end(self) -> None:
        with suppress(OSError):
            self._tasks.send_bytes(b"")
        self._tasks.close()


def _open(ring: Ring, arrived: Callable[[Result], None], parcel: Parcel, seconds: float) -> None:
    began = perf_counter()
    result: Result = ring.take(parcel)
    result.seconds["transfer"] += seconds + perf_counter() - began
    result.size = sum(parcel.sizes)
    arrived(result)


def as_in_a_dataloader(worker: Worker, number: int, count: int) -> None:
    """Hooks may build on the seed and the `get_worker_info()` that a `DataLoader` with a new generator gives."""
    seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=torch.Generator())) + number
    seed_generators(seed)
    set_worker_info(id=number, num_workers=count, seed=seed, dataset=worker)


def stop(workers: list[WorkerProcess], patience: float = _SECONDS_TO_END) -> None:
    """Each may finish the task that it is at, if that is quick."""
    deadline = time.monotonic() + patience
    try:
        for worker in workers:
            worker.ask_to_end()
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join(1)
        workers.clear()


def _why_it_ended(pid: int, code: int) -> str:
    if code >= 0:
        return f"A worker (process {pid}) ended with exit code {code}. Its own output, above, has the cause."
    name = signal.Signals(-code).name
    cause = "Native code in a hook or a decoder has crashed. Try num_workers=0 to find it"
    if name == "SIGKILL":
        cause = "If nobody killed it, the machine is out of memory: lower num_workers or shuffle_buffer"
    return f"A worker (process {pid}) was killed by {name}. {cause}."


def _work(
    worker: Worker,
    ring: Ring,
    relay: Relay | None,
    prepare: Callable[[], None],
    rank: int,
    tasks: Connection,
    results: Connection,
) -> None:
    # The rank's garbage may hold pinned or GPU tensors, and freeing one in a fork is a CUDA error.
    gc.freeze()
    gc.enable()
    keep_from_children(tasks, results)
    for signum in (getattr(signal, name) for name in _SIGNALS_FOR_THE_RANK if hasattr(signal, name)):
        if signal.getsignal(signum) != signal.SIG_IGN:
            # Not SIG_IGN, which the programs that a hook runs would inherit.
            signal.signal(signum, lambda *_: None)
    signal.set_wakeup_fd(-1)
    torch.set_num_threads(1)
    prepare()

    todo, done, ended = SimpleQueue[Any](), SimpleQueue[Any](), threading.Event()
    threading.Thread(target=_take_tasks, args=(tasks, todo, ended, rank), daemon=True).start()
    threading.Thread(target=_send_results, args=(done, results), daemon=True).start()
    packers = ThreadPoolExecutor(_PACKERS)
    ENDS.set((ended,))
    with suppress(Unwanted):
        while (job := todo.get()) and not ended.is_set():
            done.put(_answer(pickle.loads(job), worker, ring, relay, packers))


def _answer(
    job: Errand, worker: Worker, ring: Ring, relay: Relay | None, packers: ThreadPoolExecutor
) -> Callable[[], Any]:
    """Call it for the parcel, and the seconds that packing took."""
    if relay is not None and job.only_reads and isinstance(job.task, Task):
        # All other workers wait for this one, and copying records is most of its work.
        packed = packers.submit(relay.put, job.slot, worker.read(job.task))
        return lambda: (packed.result(), 0.0)
    result = worker.run(job.task, relay.ring.look_at(job.records) if relay and job.records else None)
    began = perf_counter()
    answer = ring.put(job.slot, parts_of(result, {})), perf_counter() - began
    return lambda: answer


def _take_tasks(tasks: Connection, todo: SimpleQueue[Any], ended: threading.Event, rank: int) -> None:
    """Also ends the process when its rank is gone. The pipe cannot tell, since forked workers inherit its other end."""
    with suppress(EOFError, OSError, psutil.NoSuchProcess):
        process = psutil.Process(rank)
        while True:
            while not tasks.poll(_LOOK_FOR_RANK_EVERY):
                if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                    os._exit(1)
            if not (job := tasks.recv_bytes()):
                ended.set()
                todo.put(None)
                time.sleep(2 * _SECONDS_TO_END)
                break
            todo.put(job)
    os._exit(1)


def _send_results(done: SimpleQueue[Any], results: Connection) -> None:
    with suppress(OSError):
        while True:
            results.send_bytes(pickle.dumps(done.get()()))
