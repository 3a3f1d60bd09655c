"""What the two batchers have in common. Each has a half that runs in the workers, and a half that runs in the rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..base.errors import BadRecord
from ..base.generators import borrowed_generators, seed_generators, set_place
from ..contract import Chunk, Rows
from ..plan import Group, Ints, PassPosition, key_of
from .collate import CollateError
from .policy import Policy
from .skips import SkipCounts


class StepChunks(NamedTuple):
    """What the stages left of one step of the plan."""

    chunks: list[Chunk]
    skipped: SkipCounts
    is_padding: bool = False
    ended: bool = False
    """True once data of unknown length has no more for this reader."""
    left_out: Sequence[int] = ()
    """In a prediction that can resume: the ids of the records that give no sample, and are not bad."""


class PlannedWindow(NamedTuple):
    """The batches of one optimizer step, where the plan knows their records."""

    start: PassPosition
    batches: int
    """On each rank, unless the pass ends sooner."""
    divisor: int | None
    """What the loop divides each loss by. None if the step has other batches too, and these count as so many."""


class Batch(NamedTuple):
    value: Any
    ids: Ints
    is_padding: bool = False
    lengths: Ints | None = None
    """Where samples are measured: how many tokens of each record the batch has."""
    bad: tuple[tuple[str, str], ...] = ()
    """With `on_error="shrink"`: the place of each record that it lacks, and the message."""
    place: tuple[Any, ...] = ()
    """What random draws on the finished batch are seeded from."""
    has_no_label: bool = False
    """Set before it leaves the CPU."""
    loss_scale: float | PlannedWindow | None = 1.0
    """Or what it follows from. None if it is unknown."""


class CollateJob(NamedTuple):
    """A batch that the ranks have agreed on."""

    rows: Rows
    group: Group
    place: tuple[Any, ...]
    """What its random draws are seeded from."""
    seeds: bool
    """Whether that goes for the global generators too."""
    ids: Ints | None = None
    epoch: int = 0


@dataclass(frozen=True)
class Collator:
    """The user's `collate` hook, or else the policy's."""

    policy: Policy
    hook: Callable[[list[Any], Any], Any] | None
    split: Any
    hint: str | None = None
    """A note for the errors of the default collate."""
    locate: Callable[[int], str] | None = None
    """Names the record with an id, if each row is one record."""

    def __call__(self, rows: Rows, ids: Ints | None, group: Group = ()) -> Any:
        if self.hook is not None:
            outer = _CALLING_HOOK.set(self)
            try:
                return self.hook(self.policy.arrange(rows.records(), group), self.split.for_call(None, lambda: ids))
            except BadRecord as error:
                error.add_note("on_error cannot leave a record out in collate. For that, read it in transform.")
                raise
            finally:
                _CALLING_HOOK.reset(outer)
        try:
            return self.policy.collate_rows(rows, group)
        except CollateError as error:
            if self.locate and ids is not None and error.rows:
                error.args = (f"{error} See {' and '.join(self.locate(int(ids[row])) for row in error.rows)}.",)
            if self.hint:
                error.add_note(self.hint)
            raise

    def run(self, job: CollateJob) -> Any:
        set_place(*job.place)
        with borrowed_generators() if job.seeds else nullcontext():
            if job.seeds:
                seed_generators(key_of(*job.place))
            return self(job.rows, job.ids, job.group)


_CALLING_HOOK: ContextVar[Collator | None] = ContextVar("calling_hook", default=None)


def policy_in_use(holder: object) -> Policy | None:
    """For a `collate` hook that calls `super()`: the loader's own policy, which is fitted to the model."""
    collator = _CALLING_HOOK.get()
    return collator.policy if collator and getattr(collator.hook, "__self__", None) is holder else None


class Workers(Protocol):
    """A rank's workers, as a batcher sees them."""

    def steps(self, position: PassPosition) -> int:
        """How many steps the plan has for each rank in this phase."""

    def expect(self, position: PassPosition, rank: int) -> None:
        """Has them start on this rank's steps, if they have not yet."""

    def get(self, position: PassPosition, rank: int) -> Any:
        """What the batcher's `in_worker` made of a step, for one of the plan's ranks that this process reads for."""

    def read_again(self, position: PassPosition, rank: int, steps: list[int]) -> Iterator[Any]:
        """The same for some steps of any rank, made in this process."""

    def waited_for_ranks(self, seconds: float) -> None: ...


class Turns(NamedTuple):
    """A step has a batch for each of `ranks`. With `canonical_ranks`, a real rank has several of them in turn."""

    rank: int
    world_size: int
    ranks: int

    @property
    def mine(self) -> range:
        return range(self.rank, self.ranks, self.world_size)

    def left(self, played: int) -> list[tuple[int, int]]:
        """Each rank that this one has yet to play in a step, with how many are played after it, or 0 for all."""
        firsts = range(played - played % self.world_size, self.ranks, self.world_size)
        return [(first + self.rank, (first + self.world_size) % self.ranks) for first in firsts]


class Batcher(ABC):
    errors_can_wait = True
    """False while the other ranks would not learn of an error, and would go on waiting for this one."""

    @staticmethod
    @abstractmethod
    def in_worker(step: StepChunks, collator: Collator) -> Any:
        """What a worker sends to its rank for a step."""

    @abstractmethod
    def batches(self, position: PassPosition) -> Iterator[tuple[Batch, PassPosition]]:
        """The batches from this position to the end of the pass, each with the position after it."""

    def report(self) -> None:  # noqa: B027 - only some batchers leave anything out
        """Tells what was left out since the last time."""
