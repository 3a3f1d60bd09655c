"""The rank's chain: the batcher, and then links that each do one thing to every batch.

Only the training thread pulls from the chain, since the batcher may talk to the other ranks. A link that has a thread
or workers starts on a batch some steps before training needs it.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from ..base.errors import BadValuesError, DataError, cause_of
from ..base.generators import enter_context, generators_alone, set_place
from ..base.torch_internals import pin_memory
from ..batching.batcher import Batch
from ..batching.fields import has_no_label
from ..contract import IndexedSource
from ..plan import PassPosition
from ..reading.stages.transform import HookError
from ..spec.spec import Spec
from ..workers.prefetcher import Prefetcher, Tasks
from .counting import CountTargets
from .device import Mover
from .link import Batches, Link, Pull
from .target import CPU, Target, gpu_share, pins

_DECODING_THREADS = 3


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


LINKS: list[type[Link]] = [Collate, CountTargets, OnDevice, Pin]


class Chain:
    def __init__(self, spec: Spec, pull: Pull, workers: Prefetcher, target: Target) -> None:
        self.batcher, self.workers, self.target, self._pull, self._spec = pull.batcher, workers, target, pull, spec
        workers.leave_pictures(gpu_share(spec, target))
        links = self._links = [link(spec, workers, target) for link in LINKS if link.is_wanted(spec, target)]
        self._batches: Callable[[PassPosition], Batches] = partial(_through_passes, spec, pull, workers.tasks)
        for place, link in enumerate(links, 1):
            link.later = links[place:]
            self._batches = partial(link.batches, self._batches, pull)

    def begin_epoch(self, done: int, count: int | None, ends_with_pass: bool) -> None:
        pull = self._pull
        if pull.done < pull.end and not self._spec.synced:
            # The last epoch was cut short, and what was started for it has had that epoch's hooks.
            for link in self._links:
                link.forget()
        pull.done, pull.end = done, math.inf if count is None else done + count
        pull.last_pass_from = (self._spec.steps_per_epoch or 0) / 2 if ends_with_pass else math.inf
        pull.read = done
        self.workers.tasks.left_in_epoch = (pull.end - done) / self._spec.turns

    def batches(self, position: PassPosition) -> Batches:
        """From a position on, each with the position after it."""
        for step in self._batches(position):
            self._pull.done += 1
            yield step

    def stop(self) -> None:
        """Ends all workers and threads. They start again when they are needed."""
        self.workers.close()
        for link in self._links:
            link.stop()


def _through_passes(spec: Spec, pull: Pull, tasks: Tasks, position: PassPosition) -> Batches:
    """To the end of the pass, or with `steps_per_epoch` through pass after pass."""
    share = 1 / spec.turns
    while True:
        for step in pull.batcher.batches(position):
            tasks.left_in_epoch -= share
            pull.read, position = pull.read + 1, step[1]
            yield step
        if not (spec.steps_per_epoch and position.is_begun) or pull.read >= pull.last_pass_from:
            return
        position = position.next_pass()
