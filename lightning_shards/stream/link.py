"""A link of the rank's chain does one thing to every batch, perhaps some steps before training needs it."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple

from ..batching.batcher import Batch, Batcher
from ..plan import PassPosition
from ..ranks.group import RankGroup, RankLostError
from ..spec.spec import Spec
from ..workers.prefetcher import Prefetcher
from .target import Target

Batches = Iterator[tuple[Batch, PassPosition]]


class Stepping(NamedTuple):
    """How an epoch's batches make optimizer steps."""

    accumulate: int = 1
    limit: float = math.inf
    """The epoch has no more batches than this."""
    carried: int | None = None
    """Where an accumulation may go on past this loader's end: the batches that it had at the epoch's start."""
    is_causal: bool = False
    """Whether the model shifts the first label of each row out."""
    may_talk: bool = False
    """Whether the ranks may wait for each other even where batches are planned."""


@dataclass
class Pull:
    """What all links of a chain know."""

    batcher: Batcher
    find_group: Callable[[], RankGroup | None]
    find_stepping: Callable[[], Stepping]
    done: int = 0
    """The batches that the epoch has taken."""
    end: float = math.inf
    """What that will be at its end."""
    read: int = 0
    """Those that the batcher has made for it."""
    last_pass_from: float = math.inf
    """A pass that ends after so many ends the epoch too."""


class Link(ABC):
    """To add one, subclass this and name it in `LINKS`. Positions, resumes and the order of errors are seen to here."""

    ahead = 0
    """How many batches it starts on beyond the one that is needed."""

    def __init__(self, spec: Spec, workers: Prefetcher, target: Target) -> None:
        self.spec, self.workers, self.target = spec, workers, target
        self.started: deque[tuple[Callable[[], Batch], PassPosition]] = deque()
        self.later: list[Link] = []
        self._expected: PassPosition | None = None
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

    def goes_on_at(self, position: PassPosition) -> bool:
        return position is self._expected

    def number(self, chain: Pull) -> int:
        """In the epoch, of the batch that it gives next."""
        return chain.done + sum([len(link.started) for link in self.later]) if self.later else chain.done

    def lead(self, given: int) -> int:
        """It gets ahead bit by bit, so that the first batch does not wait."""
        return min(self.ahead, 2 * given)

    def batches(self, before: Callable[[PassPosition], Batches], chain: Pull, position: PassPosition) -> Batches:
        """Asked for the position at which it left off, it goes on with what it has started."""
        started = self.started
        if not self.goes_on_at(position):
            started.clear()
            self._coming, self._end = before(position), None
        for given in count():
            self._expected = None
            # It never runs into the next epoch.
            while self._end is None and (
                not started or len(started) <= min(self.lead(given), chain.end - self.number(chain) - 1)
            ):
                self._start_next(chain.batcher)
            if not started:
                break
            finish, position = started.popleft()
            batch, self._expected = finish(), position
            yield batch, position
        if isinstance(self._end, Exception):
            try:
                raise self._end
            finally:
                self._end = None

    def _start_next(self, batcher: Batcher) -> None:
        try:
            if (step := next(self._coming, None)) is None:
                self._end = True
            else:
                self.started.append((self.start(step[0]), step[1]))
        except Exception as error:
            # The batches before it come first, unless the other ranks would be waiting for this one.
            if not batcher.errors_can_wait or isinstance(error, RankLostError):
                raise
            self._end = error
