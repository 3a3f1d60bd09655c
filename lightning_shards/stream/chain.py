"""The rank's chain: the batcher, and then links that each do one thing to every batch.

Only the training thread pulls from the chain, since the batcher may talk to the other ranks. A link that has a thread
or workers starts on a batch some steps before training needs it.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Literal

import torch

from ..base.errors import BadValuesError, DataError, cause_of
from ..base.generators import enter_context, generators_alone, set_place
from ..base.torch_internals import pin_memory
from ..batching.batcher import Batch, Batcher
from ..batching.fields import has_no_label
from ..contract import IndexedSource
from ..plan import PassPosition
from ..reading.stages.transform import HookError
from ..spec.spec import Spec
from ..workers.prefetcher import Prefetcher, Tasks
from .device import Mover
from .target import CPU, Target, gpu_share, pins

_DECODING_THREADS = 3

Batches = Iterator[tuple[Batch, PassPosition]]


@dataclass
class Pull:
    """What all links of a chain know."""

    batcher: Batcher
    left: float = math.inf
    """The batches that the epoch has yet to take."""


class Link(ABC):
    """To add one, subclass this and name it in `LINKS`. Positions, resumes and the order of errors are seen to here."""

    ahead = 0
    """How many batches it starts on beyond the one that is needed."""

    def __init__(self, spec: Spec, workers: Prefetcher, target: Target) -> None:
        self.spec, self.workers, self.target = spec, workers, target
        self._expected: PassPosition | None = None
        self._started: deque[tuple[Callable[[], Batch], PassPosition]] = deque()
        self._end: Exception | Literal[True] | None = None

    @staticmethod
    @abstractmethod
    def is_wanted(spec: Spec, target: Target) -> bool: ...

    @abstractmethod
    def start(self, batch: Batch) -> Callable[[], Batch]:
        """Call the answer for the changed batch."""

    def stop(self) -> None:  # noqa: B027 - only some links have threads
        """Ends its threads. They start again when they are needed."""

    def forget(self) -> None:
        """Drops what it has started."""
        self._expected = None

    def batches(self, before: Callable[[PassPosition], Batches], chain: Pull, position: PassPosition) -> Batches:
        """Asked for the position at which it left off, it goes on with what it has started."""
        if position is not self._expected:
            self._started.clear()
            self._coming, self._end = before(position), None
        # It gets ahead bit by bit, so that the first batch does not wait, and never into the next epoch.
        for given in count():
            self._expected = None
            while self._end is None and len(self._started) <= min(self.ahead, 2 * given, max(chain.left - 1, 0)):
                self._start_next(chain.batcher)
            if not self._started:
                break
            finish, position = self._started.popleft()
            batch, self._expected = finish(), position
            yield batch, position
        if isinstance(self._end, Exception):
            try:
                raise self._end
            finally:
                self._end = None

    def _start_next(self, batcher: Batcher) -> None:
        try:
            step = next(self._coming, None)
        except Exception as error:
            # The batches before it come first, unless the other ranks would be waiting for this one.
            if not batcher.errors_can_wait:
                raise
            self._end = error
            return
        if step is None:
            self._end = True
        else:
            self._started.append((self.start(step[0]), step[1]))


class Collate(Link):
    """For batches that the ranks agree on. A planned batch is collated by the worker that reads it."""

    def __init__(self, spec: Spec, workers: Prefetcher, target: Target) -> None:
        super().__init__(spec, workers, target)
        self.ahead = workers.collates_ahead

    @staticmethod
    def is_wanted(spec: Spec, target: Target) -> bool:
        return spec.synced

    def start(self, batch: Batch) -> Callable[[], Batch]:
        value = self.workers.collate(batch.value._replace(ids=batch.ids, epoch=self.workers.tasks.epoch))
        return lambda: batch._replace(value=value())


class Pin(Link):
    """For batches that something else takes to the device. It works in a thread, a step ahead."""

    ahead = 1
    _thread: ThreadPoolExecutor | None = None

    @staticmethod
    def is_wanted(spec: Spec, target: Target) -> bool:
        return target.device == CPU and pins(spec, target)

    def start(self, batch: Batch) -> Callable[[], Batch]:
        if self._thread is None:
            device = torch.accelerator.current_device_index()
            self._thread = ThreadPoolExecutor(1, "lightning-shards-pinner", _prepare_to_pin, (device,))
        return self._thread.submit(lambda: batch._replace(value=pin_memory(batch.value))).result

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.shutdown()


def _prepare_to_pin(device: int) -> None:
    """Pinning starts a context on the thread's current device, which would be the first one on every rank."""
    torch.set_num_threads(1)  # For this thread only.
    torch.accelerator.set_device_index(device)


class OnDevice(Link):
    """Copies the batch, decodes the pictures that were left for that, and calls `transform_on_device`."""

    def __init__(self, spec: Spec, workers: Prefetcher, target: Target) -> None:
        super().__init__(spec, workers, target)
        # A GPU decodes pictures faster for several threads than for one.
        self._threads = _DECODING_THREADS if spec.options.images and target.device.type == "cuda" else 1
        self.ahead, self._pins = self._threads + 1, target.device.type == "cuda" and pins(spec, target)
        self._mover: Mover | None = None

    @staticmethod
    def is_wanted(spec: Spec, target: Target) -> bool:
        return target.device != CPU or spec.hooks.transform_on_device is not None

    def start(self, batch: Batch) -> Callable[[], Batch]:
        mover = self._mover = self._mover or Mover(self.target.device, self._threads, self._pins)
        hook, epoch = self.spec.hooks.transform_on_device, self.workers.tasks.epoch
        # The step cannot look at labels on the device without waiting for it.
        rest = batch._replace(value=None, has_no_label=has_no_label(batch.value))
        value = mover.start(batch.value, hook and partial(_hooked, self.spec, hook, mover.device, rest, epoch))
        return partial(_on_device, self.spec, value, rest)

    def stop(self) -> None:
        mover, self._mover = self._mover, None
        if mover is not None:
            mover.stop()


def _on_device(spec: Spec, value: Callable[[], Any], rest: Batch) -> Batch:
    try:
        return Batch(value(), *rest[1:])
    except BadValuesError as error:
        assert isinstance(spec.opened, IndexedSource)
        ((record_id, cause),) = error.causes.items()
        cure = 'To go on without such records, pass on_error="shrink" and Images(..., device="auto").'
        raise DataError(f"{spec.opened.whole.locate(record_id)}: {cause_of(cause)} {cure}") from cause


def _hooked(
    spec: Spec, hook: Callable[[Any, Any], Any], device: torch.device, batch: Batch, epoch: int, value: Any
) -> Any:
    split = spec.hooks.split.for_call(None, lambda: batch.ids)
    split.device = device
    enter_context(spec.context._replace(epoch=epoch))
    set_place(spec.seed, "device", split, split.name, *batch.place)
    with generators_alone():
        value = hook(value, split)
    if value is None:
        raise HookError("`transform_on_device` returned None. Have it return the batch.")
    return value


LINKS: list[type[Link]] = [Collate, OnDevice, Pin]


class Chain:
    def __init__(self, spec: Spec, batcher: Batcher, workers: Prefetcher, target: Target) -> None:
        self.batcher, self.workers, self.target, self._pull = batcher, workers, target, Pull(batcher)
        workers.leave_pictures(gpu_share(spec, target))
        self._links = [link(spec, workers, target) for link in LINKS if link.is_wanted(spec, target)]
        self._share, self._synced = 1 / spec.turns, spec.synced
        self._batches: Callable[[PassPosition], Batches] = partial(_counted, batcher, workers.tasks, self._share)
        for link in self._links:
            self._batches = partial(link.batches, self._batches, self._pull)

    def begin_epoch(self, batches: int | None) -> None:
        if self._pull.left and not self._synced:
            # The last epoch was cut short, and what was started for it has had that epoch's hooks.
            for link in self._links:
                link.forget()
        self._pull.left = math.inf if batches is None else batches
        self.workers.tasks.left_in_epoch = self._pull.left * self._share

    def batches(self, position: PassPosition) -> Batches:
        """From a position to the end of the pass, each with the position after it."""
        for step in self._batches(position):
            self._pull.left -= 1
            yield step

    def stop(self) -> None:
        """Ends all workers and threads. They start again when they are needed."""
        self.workers.close()
        for link in self._links:
            link.stop()


def _counted(batcher: Batcher, tasks: Tasks, share: float, position: PassPosition) -> Batches:
    for step in batcher.batches(position):
        tasks.left_in_epoch -= share
        yield step
