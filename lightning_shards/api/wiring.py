"""What a DataModule does when Lightning calls it. It is kept apart, so that no name clashes with a subclass's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing.context import get_spawning_popen
from types import SimpleNamespace
from typing import Any

from ..contract import Data
from ..finding import listing_once
from ..ranks.agreement import processes
from ..reading.hooks import Hooks, Split
from ..reports.divided import refuse_undivided
from ..reports.doubts import warn_on_rank_zero
from ..sources.from_dataset import FromDataset
from ..sources.holdout import Side
from ..spec.options import Options, default_seed
from ..spec.planned.opening import prepare
from ..spec.spec import Spec
from ..stream.loader import Loader
from ..stream.state import FORMAT_KEY
from ..trainer.by_hand import LoaderByHand
from ..trainer.faults.guard import Guard
from ..trainer.hf_models import fitted_to_use
from ..trainer.internals.fetching import is_reloading
from ..trainer.internals.methods import datamodule_restore
from ..trainer.internals.quirks import check_same_package, has_validation_step, package_of
from ..trainer.internals.restoring import has_state_for, loader_states_in_checkpoint
from ..trainer.resume.evaluation import check_evaluation
from ..trainer.resume.tracker import Tracker
from ..trainer.resume.train_loader import TrainLoader
from ..trainer.run import Run
from . import splits
from .fitting import Fitting
from .hooks import DefaultHooks
from .hyperparameters import store_safely


@dataclass
class Ties:
    """What joins a DataModule to a Trainer. A copy of the DataModule has none of it."""

    guard: Guard | None = None
    run: Run | None = None
    tracker: Tracker | None = None
    datasets: dict[Any, FromDataset] = field(default_factory=dict)
    """The sources of the sets that were given as bare datasets."""


class Wiring:
    """A view of a DataModule, made for one call. The DataModule holds none, and so is in no cycle."""

    def __init__(self, module: Any) -> None:
        splits.check_initialized(module)
        self.module = module
        self.ties: Ties = module._shards_ties  # noqa: SLF001 - kept there for this class
        trainer = module.trainer
        is_running = trainer is not None and trainer.state.status == "running" and trainer.datamodule is module
        self.trainer: Any = trainer if is_running else None
        """None unless it is running with this DataModule."""

    @property
    def fitting(self) -> Fitting | None:
        return Fitting.of(self.module, Wiring)

    def prepare_data(self) -> None:
        module, trainer = self.module, self.trainer
        if module.sharding == "files" or (module.sharding == "dispatch" and trainer and not trainer.is_global_zero):
            return
        with self.guard().listings.in_use() if trainer else listing_once():
            for split, data in splits.sets_of_stage(module, trainer.state.fn if trainer else None):
                prepare(data, self._options(split))

    def setup(self, stage: str | None) -> None:
        module, run = self.module, self._run()
        if run is None and module.sharding == "dispatch":
            return  # The rank is not known yet, and only rank 0 may touch the data.
        with run.sharing(self.guard().take_listings()) if run else listing_once():
            if run is not None and self._fits and splits.continues(module):
                self._open_together(run)
            specs = [self._spec(split, data, run) for split, data in splits.sets_of_stage(module, stage)]
            for spec in specs:
                steps = spec.steps
                if run is not None and self._fits and spec.hooks.split == "train":
                    run.limit.set(spec.steps_per_epoch or steps)
            if run is None or run.trainer.is_global_zero:
                warn_on_rank_zero(specs)
        if run is not None:
            run.check_ranks_agree()

    def train_loader(self) -> Loader:
        module, run = self.module, self._run()
        reloads = run is not None and is_reloading(run.trainer)
        if run is not None and reloads and splits.continues(module):
            run.found_splits.clear()
            self._open_together(run)
            run.check_ranks_agree()
        spec = self._spec(Split("train"), splits.required_sets(module, "train")[None], run)
        if not reloads:
            self.check_keep_divides(spec)
        if run is None:
            return LoaderByHand(spec, is_ranked=False)
        if reloads and not spec.options.continues:
            run.look_for_new_files(spec)
        if (tracker := self.ties.tracker) is None or not self._fits:
            return run.adopt(Loader(run.with_estimates(spec)))
        loader = run.adopt(TrainLoader(run.with_estimates(tracker.carry_over(spec)), tracker))
        run.limit.set(loader.stream.epoch_steps)
        return loader

    def evaluation_loaders(self, split: str) -> Any:
        run, sets = self._run(), splits.required_sets(self.module, split)
        specs = {key: self._spec(Split(split, key), data, run) for key, data in sets.items()}
        for spec in specs.values():
            self.check_keep_divides(spec)
        loaders = {
            key: run.adopt(Loader(run.with_estimates(spec))) if run else LoaderByHand(spec, is_ranked=False)
            for key, spec in specs.items()
        }
        return loaders.get(None, loaders)

    def load_state(self, state: dict[str, Any]) -> None:
        run, tracker = self._run(), self.ties.tracker
        self.module._shards_draw.follow(state)  # noqa: SLF001 - kept there for this class
        if run is not None and tracker is not None and self._fits:
            tracker.load_state_dict(state)
            if self.module.seed is None:
                run.seed = tracker.seed_or(run.seed)
        elif run is not None and FORMAT_KEY in state and self.module.restore_position:
            for split, data in splits.sets_of_stage(self.module, run.trainer.state.fn):
                check_evaluation(state, self._spec(split, data, run))

    def end_run(self) -> None:
        if self.ties.run is not None:
            self.ties.run.close()
            self.ties.run = None

    def fail(self, exception: BaseException) -> None:
        if (guard := self.ties.guard) is not None:
            # First, since the other ranks fail as soon as this one closes its connections.
            guard.failures.notice(exception)
            guard.halt_reading()
        self.end_run()

    def guard(self) -> Guard:
        if self.ties.guard is None or self.ties.guard.trainer is not self.trainer:
            check_same_package(self.module, package_of(self.trainer))
            store_safely(self.trainer, DefaultHooks)
            self.ties.guard = Guard.of(self.trainer)
        return self.ties.guard

    def spec_by_hand(self, split: str, name: str | None, rank: int = 0, world_size: int = 1) -> Spec:
        """One set's data, options and hooks, with a rank that no Trainer has given."""
        return self._spec(Split(split, name), splits.set_named(self.module, split, name), None, rank, world_size)

    def check_keep_divides(self, spec: Spec) -> None:
        """Not for `setup`, after which a subclass may yet load what `keep` needs."""
        split = spec.hooks.split
        if not spec.hooks.keep or (spec.dispatches and spec.rank):
            return
        for its, data in splits.evaluation_files(self.module):
            is_concerned = split == "train" or (split == its and split.name == its.name and not self._fits)
            if is_concerned and (training := splits.training_data(self.module)) is not None:
                refuse_undivided(self._spec(its, data, None), data, training)

    def trainer_for_worker(self) -> Any:
        """Hooks in a spawned worker get a few of the Trainer's numbers in its place. Other copies get None."""
        if self.trainer is None or get_spawning_popen() is None:
            return None
        names = "current_epoch", "global_step", "max_epochs", "max_steps", "global_rank", "local_rank", "world_size"
        return SimpleNamespace(
            state=SimpleNamespace(status=None), **{name: getattr(self.trainer, name) for name in names}
        )

    def hides_training(self, trainer: Any) -> bool:
        """DeepSpeed asks for that loader in every stage, to learn the batch size."""
        return trainer.state.fn != "fit" and self._lacks("train")

    def hides_validation(self, trainer: Any) -> bool:
        """Before `setup`, Lightning warns unless `val_dataloader` and `validation_step` are both there or missing."""
        is_fit = trainer.state.fn == "fit" and self.module.val is None
        return is_fit and ((self.ties.run is not None and self._lacks("val")) or not has_validation_step(trainer))

    @property
    def _fits(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def _lacks(self, split: str) -> bool:
        """Before `setup`, `splits_from` may not have been downloaded yet."""
        looks = self.module.splits_from is not None and self.ties.run is not None
        return getattr(self.module, split) is None and not (looks and splits.sets_of(self.module, split))

    def _run(self) -> Run | None:
        ties, trainer = self.ties, self.trainer
        if trainer is None:
            return None
        if ties.run is None or ties.run.trainer is not trainer:
            self.end_run()
            tracker = ties.tracker if ties.tracker and ties.tracker.trainer is trainer else None
            inherits = tracker is not None and self.module.seed is None
            seed = tracker.seed_or(self._seed()) if tracker and inherits else self._seed()
            ties.run = self.guard().run = Run(trainer, seed, self.guard().wrappers)
            self.guard().wrappers.wrap(datamodule_restore(trainer), self._restore)
            if fitting := self.fitting:
                fitting.begin_run(trainer)
            # An evaluation on another Trainer must leave the first one's place in the data alone.
            if self._fits:
                ties.tracker = tracker or Tracker(trainer)
                ties.tracker.begin_fit(self.guard(), ties.run.ranks, self.module.restore_position)
        return ties.run

    def _restore(self, restore: Callable[[], None]) -> None:
        """Lightning gives a class of another name no state, but the training loader's copy is there."""
        restore()
        state = next((state for state in loader_states_in_checkpoint(self.trainer) if FORMAT_KEY in state), None)
        if state and not has_state_for(self.trainer, self.module):
            self.module._shards_draw.follow(state)  # noqa: SLF001
            if not self._fits:
                self.load_state(state)

    def _seed(self, can_agree: bool = True) -> int:
        return default_seed(can_agree) if self.module.seed is None else int(self.module.seed)

    def _options(self, split: str) -> Options:
        return splits.options_for(self.module, split, overfits=getattr(self.trainer, "overfit_batches", 0) > 0)

    def _open_together(self, run: Run) -> None:
        run.open_together(
            [(split, data, self._options(split)) for split, data in splits.sets_of_stage(self.module, "fit")]
        )

    def _spec(self, split: Split, data: Data | Side, run: Run | None, rank: int = 0, world_size: int = 1) -> Spec:
        options, hooks = self._options(split), Hooks.of(self.module, DefaultHooks, split)
        batching, ranks = (
            fitted_to_use(options.batching, split, self.trainer),
            getattr(self.trainer, "num_devices", None),
        )
        options = replace(options, batching=batching, ranks_on_node=ranks)
        if split != "train" and not isinstance(data, Side):
            options = replace(options, columns_from=splits.training_files(self.module))
        side = data if isinstance(data, Side) else None
        if fitting := self.fitting:
            fitting.check_was_held_out(side)
        if run is None:
            seed = self._seed(world_size == 1 or processes() > 1)
            return Spec(data, options, hooks, rank, world_size, seed, side=side, fitting=fitting)
        opened = run.opened(split, data, options)
        return Spec(opened, options, hooks, run.ranks.rank, run.ranks.size, run.seed, side=side, fitting=fitting)
