"""One rank's batches, epoch after epoch, and its position among them. `Loader` is the public face of this."""

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from ..base.checks import check_count
from ..base.errors import START_AFRESH, OptionError, ResumeError
from ..batching.batcher import Batch
from ..plan import PassPosition
from ..ranks.group import RankGroup, default_group
from ..reading.reach import condition_of
from ..reading.stats import Stats
from ..spec.estimates import with_estimates
from ..spec.spec import Spec
from ..workers.prefetcher import Prefetcher
from .chain import Chain
from .in_step import in_step
from .link import Batches, Pull, Stepping
from .resume import resumed
from .state import EpochPosition, saved_position
from .target import Target

_REMEMBERED_IDS = 1 << 20
_ON_THE_CPU = Target()


class BatchStream:
    def __init__(self, spec: Spec, epoch: int = 0, target: Target = _ON_THE_CPU) -> None:
        # This opens the data, so that an error in it shows at once.
        self.spec = with_estimates(spec)
        self.find_group: Callable[[BatchStream], RankGroup | None] = _default_group
        self.find_stepping: Callable[[], Stepping] = _own_stepping(self.spec)
        self.target = target
        self.find_target: Callable[[BatchStream], Target] = _own_target
        self.stats = Stats()
        self.recent: OrderedDict[int, Batch] = OrderedDict()
        """By batch index: the epoch's last batches, without their values."""
        self.expects_more = False
        """Whether another epoch is likely to follow, so that it is worth reading ahead into."""
        self.ends_with_pass = False
        """For the last epoch of `steps_per_epoch="auto"`: it goes on to the nearest end of a pass, and no further."""
        self._chain: Chain | None = None
        self._condition: list[Any] | None = None
        self.move_to(self.start_of(epoch))

    def move_to(self, start: EpochPosition) -> None:
        self.start = self.reached = start

    @property
    def epoch_steps(self) -> int | None:
        """The number of batches in a whole epoch, if that is known."""
        return None if self.ends_with_pass else self.spec.steps_per_epoch or self.spec.steps

    def steps_left(self, at: EpochPosition) -> int | None:
        per_epoch = self.spec.steps_per_epoch
        if self.ends_with_pass:
            return None
        return max(per_epoch - at.done, 0) if per_epoch else self.spec.steps_left(at.position)

    @property
    def _trains(self) -> bool:
        """If not, every epoch is the first pass, with the same batches and the same random draws."""
        return self.spec.hooks.split == "train"

    def fresh_pass(self, epoch: int) -> EpochPosition:
        history = self.spec.history
        if history and (self.spec.steps_per_epoch or (epoch, 0) < history.versions[-1].start):
            raise OptionError(
                f"The data has changed in this run, so where epoch {epoch} starts cannot be worked out. Go through the "
                "epochs in order, or load a state of that epoch."
            )
        return EpochPosition(epoch, 0, PassPosition(epoch * self._trains, self.spec.topology))

    def start_of(self, epoch: int) -> EpochPosition:
        check_count("epoch", epoch, 0)
        epoch, per_epoch = int(epoch), self.spec.steps_per_epoch
        if not per_epoch or not epoch or self.spec.history:
            return self.fresh_pass(epoch)
        if self.spec.synced:
            raise OptionError(
                f"With steps_per_epoch, where epoch {epoch} starts depends on the batches before it. "
                "Go through the epochs in order from 0, or leave epoch out and load a state."
            )
        pass_number, step = divmod(epoch * per_epoch, self.spec.length())
        return EpochPosition(epoch, 0, PassPosition(pass_number, self.spec.topology, step // self.spec.turns))

    def next_epoch(self, at: EpochPosition) -> EpochPosition:
        if not self._trains:
            return self.fresh_pass(at.epoch + 1)
        carries_on = self.spec.steps_per_epoch
        return EpochPosition(at.epoch + 1, 0, at.position if carries_on else at.position.next_pass())

    def batches(self, count: int | None) -> Iterator[Any]:
        """So many batches from `start`, or those left in the pass. `reached` is the position after the last."""
        start, options = self.start, self.spec.options
        self.spec.fit_first()
        self.recent.clear()
        if not options.persistent_workers:
            self._stop_workers()
        elif options.workers:
            self._catch_up_with_hooks(start.epoch)
        remembered = _REMEMBERED_IDS // (options.batch_size + 32) + 8
        steps = self.stats.timed(islice(self._from_chain(start, count), count))
        for done, (batch, position) in enumerate(steps, start.done):
            self.recent[done] = Batch(None, *batch[1:])
            if len(self.recent) > remembered:
                self.recent.popitem(last=False)
            # Lightning stops at len(), so nothing after the last yield would run.
            if done - start.done + 1 == count and not options.persistent_workers:
                self._stop_workers()
            self.reached = EpochPosition(start.epoch, done + 1, position)
            yield batch.value
        if not options.persistent_workers:
            self._stop_workers()

    def load(self, state: Mapping[str, Any], next_epoch: bool = False) -> EpochPosition:
        """Takes the state's seed, and gives its position on this topology, or that of the epoch after it."""
        self.close()
        at = saved_position(state)
        self.spec, at = resumed(self.spec, state, self.next_epoch(at) if next_epoch else at)
        if self.spec.fitting:
            self.spec.fitting.load(state)
        return at

    def keep_in_step(self, at: EpochPosition, accumulate: int, step: int | None = None) -> EpochPosition:
        """For a `Mix`'s schedule. `step` is the optimizer's at that position, if it is known."""
        if self.spec.data.weights_by_step:
            spec, at = in_step(self.spec, at, accumulate, step)
            if spec is not self.spec:
                self.close()
                self.spec = spec
        return at

    def left_out(self) -> list[int]:
        """In a prediction that can resume: the ids that have been read and give no sample. The caller empties it."""
        return getattr(self._chain and self._chain.batcher, "left_out", [])

    def worker_pids(self) -> list[int]:
        return self._chain.workers.executor.pids() if self._chain else []

    def close(self) -> None:
        self._stop_workers()
        chain, self._chain = self._chain, None
        if chain is not None:
            chain.batcher.report()

    def __getstate__(self) -> dict[str, Any]:
        finders = {"find_group": _default_group, "find_target": _own_target, "find_stepping": _own_stepping(self.spec)}
        return {**vars(self), "_chain": None, "_condition": None, "stats": Stats(), **finders}

    def _from_chain(self, start: EpochPosition, count: int | None) -> Batches:
        spec, options, position = self.spec, self.spec.options, start.position
        if position.carried() and not spec.collator.policy.splits:
            raise ResumeError(
                'This pass has trained on the start of some documents, and only Packing(..., too_long="split") can '
                f"give the rest of them. Keep that until the pass ends. {START_AFRESH}"
            )
        if (target := self.find_target(self)) != getattr(self._chain, "target", target):
            self.close()
        chain = self._chain = self._chain or self._new_chain(target)
        chain.begin_epoch(start.done, count, self.ends_with_pass)
        chain.workers.begin_epoch(start.epoch if spec.steps_per_epoch else None)
        tasks = chain.workers.tasks
        tasks.epoch, tasks.pass_of_epoch = start.epoch, None if spec.steps_per_epoch else position.pass_number
        # Threads share a dataset, which can be in only one epoch at a time.
        may_read_on = options.persistent_workers and not (options.uses_threads and spec.data.decodes_randomly)
        # "auto" forks its workers anew for each epoch, if they run code of the user's.
        may_read_on = may_read_on and not (options.chooses_workers and spec.user_code)
        ahead = self.expects_more and may_read_on and self._trains
        tasks.last_pass = math.inf if spec.steps_per_epoch else position.pass_number + ahead
        yield from chain.batches(position)

    def _catch_up_with_hooks(self, epoch: int) -> None:
        """Workers have run ahead, or on copies. If what the hooks go by has changed since, they start again."""
        # Where an epoch is a pass, a worker knows each task's epoch beforehand.
        last, self._condition = self._condition, condition_of(self.spec.user_code, self.spec.steps_per_epoch and epoch)
        if last != self._condition:
            # The samples that the ranks hold stay, as they do without workers.
            self._stop_workers() if self.spec.synced else self.close()

    def _new_chain(self, target: Target) -> Chain:
        stream: Any = weakref.ref(self)  # With a cycle, workers would outlive a loader that is dropped.
        find_group, find_stepping = lambda: stream().find_group(stream()), lambda: stream().find_stepping()
        batcher, workers = self.spec.batcher(partial(Prefetcher, self.spec, self.stats), find_group)
        return Chain(self.spec, Pull(batcher, find_group, find_stepping), workers, target)

    def _stop_workers(self) -> None:
        if self._chain is not None:
            self._chain.stop()


def _default_group(stream: BatchStream) -> RankGroup | None:
    return default_group(stream.spec.rank, stream.spec.world_size)


def _own_target(stream: BatchStream) -> Target:
    return stream.target


def _own_stepping(spec: Spec) -> Callable[[], Stepping]:
    """A program that has not said how it steps may well iterate on one rank only."""
    accumulate = spec.options.accumulate
    return partial(Stepping, accumulate or 1, may_talk=accumulate is not None)
