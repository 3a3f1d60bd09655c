"""Everything that decides one rank's batches. The plan, the stages and the batcher are chosen here, and only here."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeVar

from ..base.checks import check_count
from ..base.errors import OptionError
from ..base.generators import HookContext
from ..batching.batcher import Batcher, Collator, Turns, Workers
from ..batching.fields import FieldKinds
from ..batching.planned import PlannedBatcher, Shrinking
from ..batching.policy import policy_of
from ..batching.sequences import default_sample_length
from ..batching.synced import SyncedBatcher, SyncSettings
from ..contract import Data, IndexedSource
from ..plan import Course, PassPosition, Schedule, Topology
from ..ranks.group import RankGroup, SingleRank
from ..reading.hooks import Hooks
from ..reading.images.options import Images
from ..reading.images.stage import DecodeImages
from ..reading.reach import generators_in
from ..reading.stages.decode import Decode, to_batch, to_columns, to_records
from ..reading.stages.measure import FieldLengths, Measure, to_samples
from ..reading.stages.runner import Skips, SkipsBad, Stage
from ..reading.stages.transform import PerRecord, TransformBatch
from ..sources.arrivals import keys_of
from ..sources.holdout import Side
from ..sources.mix import mixture_of
from .field_kinds import sampled_shapes
from .history import History, parts_of
from .options import Options
from .planned.changed import PlannedAfterChanges
from .planned.columns import check_columns, locator_of, order_columns
from .planned.data import PlannedData
from .planned.opening import Opened, in_saved_form, knows_its_length, open_data, plan_data

_W = TypeVar("_W", bound=Workers)

# With `batching`, a step of the plan has so many records, whatever the batch size. Checkpoints refer to these.
_RECORDS_PER_STEP = 64
_RECORDS_PER_STEP_IN_BULK = 512
_RECORDS_AT_ONCE = 2048
_SEVERAL_CALLS = (
    "A batch may hold rows from several calls of `transform_batch`. If that pads to its longest record, pad to a fixed "
    "length, or return lists and use batching=Pad() or TokenBudget(...)."
)


def _no_length(sample: Any) -> int:
    return 0


class Estimates(NamedTuple):
    """From a sample of the data. `estimates.py` makes them, and checkpoints hold them."""

    lengths: dict[str, float] | None = None
    """For a `Mix`: the tokens or the samples that a record of each part adds to the batches, on average."""
    rows: int | None = None
    """For `steps_per_epoch="auto"`: those of all batches in a pass."""
    rows_under: list[Any] | None = None
    """The batching for which that holds."""
    part_rows: list[list[float]] | None = None
    """At each step of a `Mix`'s schedule: the rows of a batch that a record of each part fills, on average."""
    course: list[Any] | None = None
    """The `Course` with which the run began to follow that."""
    plain_weights: bool | None = None
    """True in a run that began before format 3: weights count records before `keep`, and hold in evaluation too."""


class Fits(Protocol):
    """A DataModule that has the hook `fit_data`."""

    def text(self) -> str:
        """The result as a state holds it. The first call may run the hook, or wait for the rank that does."""

    def load(self, state: Mapping[str, Any]) -> bool: ...

    def join(self, trainer: Any) -> None: ...


@dataclass(frozen=True, eq=False)
class Spec:
    """Making one touches no file. The data is opened when it is first needed."""

    given: Data | Side | Opened
    options: Options
    hooks: Hooks
    rank: int = 0
    world_size: int = 1
    seed: int = 0
    estimates: Estimates = Estimates()  # noqa: RUF009 - it is immutable
    epoch_steps: int | None = None
    """After a resume with another accumulation, this stands in for `steps_per_epoch`."""
    history: History | None = None
    """If the data has changed during the run."""
    side: Side | None = None
    """What was given, if the data has holdouts."""
    fitting: Fits | None = None
    unbroken: "Spec | None" = None
    """In a prediction that can resume: the spec of all its records, while `given` has those that are left."""

    def __post_init__(self) -> None:
        check_count("world_size", self.world_size, 1)
        check_count("rank", self.rank, 0)
        if self.rank >= self.world_size:
            raise OptionError(f"rank={self.rank} does not exist with world_size={self.world_size}. Ranks count from 0.")
        for name in "rank", "world_size", "seed":
            object.__setattr__(self, name, int(getattr(self, name)))
        if (ranks := self.batch_ranks) % self.world_size:
            sizes = ", ".join(str(size) for size in range(1, ranks + 1) if not ranks % size)
            raise OptionError(
                f"canonical_ranks={ranks} cannot be shared evenly among {self.world_size} ranks. It can among {sizes}."
            )

    def but(self, **changes: Any) -> "Spec":
        """With other values for these fields. It keeps the data open."""
        is_same = all(getattr(self, name) == value for name, value in changes.items())
        return self if is_same else replace(self, given=self.opened, **changes)

    def with_draw_in_use(self) -> "Spec":
        """A state of an earlier release may have been loaded since this was made."""
        side = self.side and self.side.as_in_use()
        return self if side is None or side == self.side else replace(self, given=side, side=side)

    def in_form_of(self, facts: Mapping[str, Any], may_have_grown: bool = False) -> "Spec":
        """With what is chosen automatically about the data as it was in the run with this fingerprint."""
        opened = in_saved_form(self.opened, facts, may_have_grown)
        if opened is self.opened:
            return self
        if isinstance(opened, IndexedSource):
            order_columns(opened, self.options.columns_from, self.options.cache_path)
        return replace(self, given=opened)

    def with_estimates(self, **values: Any) -> "Spec":
        return self.but(estimates=self.estimates._replace(**values))

    # The plan.

    @cached_property
    def opened(self) -> Opened:
        return self.given if isinstance(self.given, Opened) else open_data(self.given, self.options)

    @cached_property
    def data(self) -> PlannedData:
        self.check_has_a_step()
        return self._data

    @cached_property
    def _data(self) -> PlannedData:
        # Ranks that agree on each step drop what is left at the end, which the plan cannot foresee.
        planned = replace(self.options, drop_last=False) if self.synced else self.options
        lengths, plain_weights = self.estimates.lengths, bool(self.estimates.plain_weights)
        if self.synced and (mix := mixture_of(self.opened)) and mix.one_part:
            raise OptionError(
                'Mix(batches="one_part") needs batches that are planned, and `keep`, TokenBudget, Packing, '
                'on_error="skip" and sharding="dispatch" regroup the samples. Use Pad, and on_error="shrink".'
            )
        course = Course.load(self.estimates.course)
        data = plan_data(self.opened, planned, self.hooks.split, self.seed, lengths, plain_weights, course)
        if self.history is None:
            return data
        assert isinstance(self.opened, IndexedSource)
        return PlannedAfterChanges(data, self.opened, planned, self.seed, self.history)

    def fingerprint(self) -> dict[str, Any]:
        """Also of data that fills no step."""
        return self._data.fingerprint()

    @cached_property
    def file_keys(self) -> dict[str, str | None]:
        """By part."""
        assert isinstance(self.opened, IndexedSource)
        return {name: keys_of(part) for name, part in parts_of(self.opened).items()}

    @property
    def drops_everything(self) -> bool:
        records = self._data.records
        drops = bool(self.options.drop_last) and self.has_length
        return drops and records is not None and not self.schedule(records).steps

    def check_has_a_step(self) -> None:
        if self.drops_everything:
            raise OptionError(
                f"drop_last=True leaves no step: {self._data.records:,} records cannot fill {self.batch_ranks} x "
                f"{self.options.batch_size} (ranks x batch_size). Lower batch_size, or turn drop_last off."
            )

    @cached_property
    def topology(self) -> Topology:
        """Of the readers, which is not that of the batches under dispatch or `batching`."""
        options, records = self.options, self.options.batch_size
        if options.batches_by_length:
            is_stored = not self.dispatches and isinstance(self.opened, IndexedSource) and self.opened.stored()
            in_bulk = self.hooks.transform_batch or is_stored
            records = _RECORDS_PER_STEP_IN_BULK if in_bulk and not self._follows_schedule else _RECORDS_PER_STEP
            records = min(records, self.collator.policy.pool_size or records)
        if options.canonical_ranks:
            return Topology(options.canonical_ranks, 1, records)
        return Topology(1 if self.dispatches else self.world_size, max(options.workers, 1), records)

    @property
    def _follows_schedule(self) -> bool:
        """Then samples must not wait for long between being read and being trained on."""
        return self.hooks.split == "train" and bool((mix := mixture_of(self.opened)) and mix.schedule)

    @property
    def dispatches(self) -> bool:
        return self.options.sharding == "dispatch" and self.world_size > 1

    @property
    def batch_ranks(self) -> int:
        """The number of batches in a step of the plan."""
        return self.options.canonical_ranks or self.world_size

    @property
    def turns(self) -> int:
        """How many of those each rank gets."""
        return self.batch_ranks // self.world_size

    # The number of steps.

    @cached_property
    def has_length(self) -> bool:
        """Whether the number of batches is known beforehand."""
        leaves_out = self.hooks.keep or self.options.on_error == "skip"
        return knows_its_length(self.opened) and not (leaves_out or self.options.batches_by_length)

    @cached_property
    def steps(self) -> int | None:
        """The number of batches that each rank gets in a whole pass, if that is known."""
        records = self.data.records
        return self.steps_for(records) if records is not None and self.has_length else None

    @property
    def estimates_steps(self) -> bool:
        """Where the length is known, "auto" is a plain pass."""
        return self.options.steps_per_epoch == "auto" and not self.has_length

    @property
    def steps_per_epoch(self) -> int | None:
        """None if an epoch is a pass, and for "auto" until there is an estimate."""
        given, rows = self.options.steps_per_epoch, self.estimates.rows
        if self.estimates_steps:
            return self.epoch_steps or (rows and max(self.steps_for(rows), 1))
        return (self.epoch_steps or given * self.turns) if isinstance(given, int) else None

    def steps_for(self, rows: int) -> int:
        return self.schedule(rows).steps * self.turns

    def length(self) -> int:
        if self.steps is None:
            raise TypeError("The number of batches depends on the data, so there is no length.")
        return self.steps

    def steps_left(self, position: PassPosition) -> int | None:
        """In the pass, if that is known."""
        if not self.has_length:
            return None
        if self.dispatches:
            return self.schedule(self.data.plan.left_after((*position.past, position.as_past()))).steps
        return (self.data.schedule(position).steps - position.step) * self.turns - position.played // self.world_size

    def schedule(self, records: int) -> Schedule:
        """Of the batches that so many records make."""
        topology = Topology(self.batch_ranks, 1, self.options.batch_size)
        return self._data.schedule_of(records, topology, self.options.drop_last)

    # The stages.

    def fit_first(self) -> None:
        """Before a hook runs or a worker starts. Not in `setup`, after which a model's weights may yet be loaded."""
        for stored in self.opened.stored() if isinstance(self.opened, IndexedSource) else ():
            stored.fill(self.options.cores)
        if self.fitting:
            self.fitting.text()

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return self.stages_for(self.hooks, self.measure if self.options.batching else None, self.options.images)

    @property
    def measure(self) -> Measure:
        policy, owner = self.collator.policy, type(self.options.batching).__name__
        default: Callable[[Any], int] = default_sample_length
        if policy.pads_fields:
            default = FieldLengths(policy.kinds, policy.by_cost, self.hooks.collate is not None)
        length, longest = self.hooks.sample_length or default, policy.longest or sys.maxsize
        needs_answers = self.hooks.split != "predict" and self.hooks.collate is None
        return Measure(length, longest, policy.too_long, policy.separator, owner, policy.kinds, needs_answers)

    @staticmethod
    def stages_for(hooks: Hooks, measure: Measure | None, images: Images | None = None) -> tuple[Stage, ...]:
        split, keep = hooks.split, hooks.keep
        stages: list[Stage]
        if hooks.transform_batch:
            before = [PerRecord(split, keep, keeps_form=True)] if keep else []
            stages, keep = [Decode(to_columns), *before, TransformBatch(split, hooks.transform_batch)], None
        else:
            stages = [Decode(to_records if hooks.any_overridden or images else to_samples if measure else to_batch)]
        if keep or hooks.transform or measure:
            stages.append(PerRecord(split, keep, hooks.transform, measure))
        return (*stages, DecodeImages(images, split, hooks.collate is not None)) if images else tuple(stages)

    @property
    def skips(self) -> type[Skips]:
        return Skips if self.options.on_error == "raise" else SkipsBad

    @property
    def seeds_steps(self) -> bool:
        """Threads share the global generators with training, so seeding them would only disturb it."""
        return not self.options.uses_threads and (self.data.decodes_randomly or self.hooks.any_overridden)

    @property
    def seeds_records(self) -> bool:
        """In evaluation, so that a score does not depend on the ranks or the batch size."""
        return self.hooks.split != "train" and bool(
            self.hooks.keep or self.hooks.transform or self.data.decodes_randomly
        )

    @property
    def user_code(self) -> list[Any]:
        """The hooks, and the source if it may run code of the user's."""
        return self.hooks.functions() + ([self.opened.source] if self.data.decodes_randomly else [])  # type: ignore[union-attr]

    @cached_property
    def context(self) -> HookContext:
        return HookContext(0, self.data.has_ids, () if self.options.uses_threads else generators_in(self.user_code))

    @property
    def joins_windows(self) -> bool:
        """Whether a step that lies in two windows is decoded as one chunk. Random draws would show the difference."""
        return bool(self.hooks.transform_batch) or not self.data.decodes_randomly

    @property
    def steps_at_once(self) -> int:
        """Where no code of the user's could tell, small steps are read and decoded together, to spare the calls."""
        leaves_out = self.synced or self.options.on_error != "raise"
        may_draw = self.hooks.any_overridden or self.data.decodes_randomly or self.options.images
        if leaves_out or may_draw or self.data.reads_by_step:
            return 1
        return max(_RECORDS_AT_ONCE // self.options.batch_size, 1)

    # The batcher.

    @property
    def synced(self) -> bool:
        """Whether the ranks settle each step among themselves."""
        return self.dispatches or not self.has_length

    @cached_property
    def collator(self) -> Collator:
        policy, hooks = policy_of(self.options.batching, self.options.batch_size), self.hooks
        if self.options.batching:
            stages = self.stages_for(hooks, Measure(hooks.sample_length or _no_length), self.options.images)
            policy.kinds = FieldKinds(partial(sampled_shapes, (self.unbroken or self).opened, stages))
        policy.has_small_pools = self._follows_schedule
        locate = None if self.options.batches_by_length else locator_of(self.opened)
        return Collator(policy, hooks.collate, hooks.split, _SEVERAL_CALLS if hooks.transform_batch else None, locate)

    @property
    def batcher_type(self) -> type[Batcher]:
        return SyncedBatcher if self.synced else PlannedBatcher

    @property
    def collates_in_workers(self) -> bool:
        """For batches that the ranks agree on. The others always are."""
        return bool(self.synced and self.options.collate_in_workers and self.options.num_workers)

    def _shrinking(self) -> Shrinking:
        """Each rank judges by its own share. Unshuffled, bad records may all be one rank's."""
        records, share = (self.unbroken or self).data.records or 0, self.options.max_bad_share
        own = records / self.world_size
        return Shrinking(
            self.hooks.split, share, own if self.options.shuffle else min(records, own * max(0.5 / (share or 1), 1))
        )

    def batcher(
        self, workers_for: Callable[[Sequence[int]], _W], find_group: Callable[[], RankGroup | None]
    ) -> tuple[Batcher, _W]:
        """`workers_for` takes the plan's ranks to read for. `find_group` may be a collective."""
        options, turns = self.options, Turns(self.rank, self.world_size, self.batch_ranks)
        check_columns(self.opened, self.hooks, options)
        if not self.synced:
            workers = workers_for(turns.mine)
            return PlannedBatcher(workers, turns, self._shrinking() if options.on_error == "shrink" else None), workers
        reads_as: dict[int, int | None]
        if group := find_group():
            reads_as = {rank: rank if rank < self.topology.world_size else None for rank in turns.mine}
        elif self.dispatches:
            raise OptionError('sharding="dispatch" needs the process group of its ranks, and there is none.')
        elif options.canonical_ranks:
            # A replay. This rank's batches depend on those of all others.
            reads_as = {rank: rank for rank in range(turns.ranks)}
        else:
            turns, reads_as = Turns(0, 1, 1), {0: self.rank}
        settings = SyncSettings(
            turns=turns,
            reads_as=reads_as,
            seed=self.seed,
            records=(records := (self.unbroken or self).data.records),
            is_rest=records != self.data.records,
            shuffle=options.shuffle,
            drop_last=options.drop_last,
            max_bad_share=options.max_bad_share,
            seeds_collate=self.hooks.collate is not None and options.worker_type != "thread",
        )
        workers = workers_for([rank for rank in reads_as.values() if rank is not None])
        return SyncedBatcher(workers, self.collator, settings, group or SingleRank()), workers
