"""The rank's chain: the batcher, and then links that each do one thing to every batch.

Only the training thread pulls from the chain, since the batcher may talk to the other ranks. A link that has a thread
or workers starts on a batch some steps before training needs it.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import torch

from ..base.torch_internals import pin_memory
from ..batching.batcher import Batch, Batcher
from ..plan import PassPosition
from ..spec.spec import Spec
from ..workers.prefetcher import Prefetcher

Batches = Iterator[tuple[Batch, PassPosition]]


class Link(ABC):
    """To add one, subclass this and name it in `LINKS`. Positions, resumes and the order of errors are seen to here."""

    ahead = 0
    """How many batches it starts on beyond the one that is needed."""

    def __init__(self, spec: Spec, workers: Prefetcher) -> None:
        self.spec, self.workers = spec, workers
        self._expected: PassPosition | None = None
        self._started: deque[tuple[Batch, Callable[[], Any], PassPosition]] = deque()
        self._end: Exception | Literal[True] | None = None

    @staticmethod
    @abstractmethod
    def is_wanted(spec: Spec) -> bool: ...

    @abstractmethod
    def start(self, batch: Batch) -> Callable[[], Any]:
        """Call the answer for the batch's new value."""

    def stop(self) -> None:  # noqa: B027 - only some links have threads
        """Ends its threads. They start again when they are needed."""

    def batches(self, before: Callable[[PassPosition], Batches], batcher: Batcher, position: PassPosition) -> Batches:
        """Asked for the position at which it left off, it goes on with what it has started."""
        if position is not self._expected:
            self._started.clear()
            self._coming, self._end = before(position), None
        while True:
            self._expected = None
            while self._end is None and len(self._started) <= self.ahead:
                self._start_next(batcher)
            if not self._started:
                break
            batch, value, position = self._started.popleft()
            batch, self._expected = Batch(value(), *batch[1:]), position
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
            self._started.append((step[0], self.start(step[0]), step[1]))


class Collate(Link):
    """For batches that the ranks agree on. A planned batch is collated by the worker that reads it."""

    def __init__(self, spec: Spec, workers: Prefetcher) -> None:
        super().__init__(spec, workers)
        self.ahead = workers.collates_ahead

    @staticmethod
    def is_wanted(spec: Spec) -> bool:
        return spec.synced

    def start(self, batch: Batch) -> Callable[[], Any]:
        return self.workers.collate(batch.value._replace(ids=batch.ids, epoch=self.workers.tasks.epoch))


class Pin(Link):
    """In a thread, a step ahead, if that runs no hook early in the training process."""

    def __init__(self, spec: Spec, workers: Prefetcher) -> None:
        super().__init__(spec, workers)
        self.ahead = int(spec.collates_in_workers if spec.synced else spec.options.num_workers > 0)
        self._thread: ThreadPoolExecutor | None = None

    @staticmethod
    def is_wanted(spec: Spec) -> bool:
        return spec.options.pins

    def start(self, batch: Batch) -> Callable[[], Any]:
        pin = partial(pin_memory, batch.value)
        if not self.ahead:
            return pin
        if self._thread is None:
            device = torch.accelerator.current_device_index()
            self._thread = ThreadPoolExecutor(1, "lightning-shards-pinner", _prepare_to_pin, (device,))
        return self._thread.submit(pin).result

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.shutdown()


def _prepare_to_pin(device: int) -> None:
    """Pinning starts a context on the thread's current device, which would be the first one on every rank."""
    torch.set_num_threads(1)  # For this thread only.
    torch.accelerator.set_device_index(device)


LINKS: list[type[Link]] = [Collate, Pin]


class Chain:
    def __init__(self, spec: Spec, batcher: Batcher, workers: Prefetcher) -> None:
        self.batcher, self.workers = batcher, workers
        self._links = [link(spec, workers) for link in LINKS if link.is_wanted(spec)]
        self.batches: Callable[[PassPosition], Batches] = batcher.batches
        """From a position to the end of the pass, each with the position after it."""
        for link in self._links:
            self.batches = partial(link.batches, self.batches, batcher)

    def stop(self) -> None:
        """Ends all workers and threads. They start again when they are needed."""
        self.workers.close()
        for link in self._links:
            link.stop()
