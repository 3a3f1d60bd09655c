"""The DataModule: options, hooks and wiring."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningDataModule

from . import splits
from .batching import packing, token_budget  # noqa: F401 - LightningCLI lists only the subclasses that are imported
from .batching.policy import Batching
from .batching.rank_group import default_group
from .default_hooks import DefaultHooks
from .errors import OptionError
from .formats.files.source import Files
from .loading.data_stats import DataStats, stats_of
from .loading.doubts import warn_on_rank_zero
from .loading.estimates import from_rank_zero, with_estimates
from .loading.hooks import Hooks, Split
from .loading.loader import BatchInfo, Loader
from .loading.options import Options, default_seed
from .loading.planned.opening import open_on_rank_zero, prepare
from .loading.spec import Spec
from .loading.standalone import HandRankedLoader, UnrankedLoader
from .loading.summary import Summary, summarize
from .sources.contract.files import FileSource
from .sources.detect import Data
from .sources.holdout import Side
from .sources.indexed import IndexedSource
from .sources.locations import Location, locations_in
from .splits import EvaluationSets, ManySets, OneSet
from .storage.listings import listing_once
from .trainer.guard import Guard
from .trainer.hyperparameters import SafeHyperparameters, store_safely
from .trainer.loops import is_reloading
from .trainer.quirks import CallsOnSet, ChecksTheImport, Hideable, check_same_package, has_validation_step, package_of
from .trainer.run import Run
from .trainer.tracker import Tracker
from .trainer.train_loader import TrainLoader


class ShardedDataModule(DefaultHooks, SafeHyperparameters, LightningDataModule):
    """Streams files into any number of ranks and workers: each record once, equal steps, exact resume.

    Args:
        train: A path, glob, folder or URL, a list of those, or a Source.
        val: Like train; or a share of train to hold out, as 0.1 or a Holdout; or a dict of those for one loader each.
        test: Like val.
        predict: Like train, or a dict of those.
        splits_from: A folder whose files or subfolders are named for their splits. It gives those not given here.
        batch_size: Records per batch on each rank.
        eval_batch_size: The same for val, test and predict. None means batch_size.
        num_workers: Workers per rank. The order of a shuffled epoch depends on it.
        worker_type: Threads need no shared memory, but their augmentations repeat only with `split.rng`.
        pin_memory: As on DataLoader.
        prefetch_factor: As on DataLoader, where None means 2. Small batches travel several to a message.
        persistent_workers: Keep workers between epochs. They do not see later changes to this object.
        multiprocessing_context: As on DataLoader: "fork", "spawn" or "forkserver".
        shuffle: Training only.
        seed: None means rank 0's seed_everything seed, else 0; on resume, the checkpoint's.
        shuffle_buffer: Bytes of raw records that one reader mixes at a time, such as "64MB".
        drop_last: Training only: full batches only.
        sharding: What is dealt to readers. "auto" is "blocks" for files, and "stride" for the rest.
        steps_per_epoch: An epoch is this many steps, and the stream carries on across epochs. "auto" estimates
            the steps in a pass, which gives filters and `batching` a length.
        batching: TokenBudget(...) or Packing(...), to batch by length; or a dict with one for each split.
        collate_in_workers: With `keep`, `batching` or "skip", workers collate too, beside the training step.
        on_error: "skip" leaves bad records out and reports them. "shrink" does so within each batch, and keeps `len`.
        max_bad_share: With those, a larger share of bad records than this is an error after all.
        canonical_ranks: Train on the batches of a job with this many ranks, on any number of ranks that divides it.
        on_change: "continue" lets a resume or reload go on with other `Mix` weights or parts, and with new files.
        restore_position: False ignores a checkpoint's place in the data, and starts a fresh pass.
        cache_dir: Where indexes go. None means the user's cache folder.
    """

    splits_from: FileSource | Files | str | Path | None = None
    canonical_ranks: int | None = None
    on_change: Literal["raise", "continue"] = "raise"
    collate_in_workers: bool = False
    _shards_guard: Guard | None = None
    _shards_run: Run | None = None
    if not TYPE_CHECKING:
        __class__ = ChecksTheImport()
        trainer = CallsOnSet(lambda self: self.trainer is not None and self.__is_running() and self.__guard())

    def __init__(
        self,
        train: OneSet | None = None,
        val: EvaluationSets | None = None,
        test: EvaluationSets | None = None,
        predict: ManySets | None = None,
        *,
        splits_from: FileSource | Files | str | Path | None = None,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        num_workers: int = 0,
        worker_type: Literal["process", "thread"] = "process",
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: str | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        shuffle_buffer: int | str = "64MB",
        drop_last: bool = False,
        sharding: Literal["auto", "blocks", "stride", "files", "dispatch"] = "auto",
        steps_per_epoch: int | Literal["auto"] | None = None,
        batching: Batching | dict[str, Batching | None] | None = None,
        collate_in_workers: bool = False,
        on_error: Literal["raise", "skip", "shrink"] = "raise",
        max_bad_share: float = 0.1,
        canonical_ranks: int | None = None,
        on_change: Literal["raise", "continue"] = "raise",
        restore_position: bool = True,
        cache_dir: str | Path | None = None,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self.batch_size, self.eval_batch_size = batch_size, eval_batch_size
        self.num_workers, self.worker_type = num_workers, worker_type
        self.pin_memory, self.prefetch_factor = pin_memory, prefetch_factor
        self.persistent_workers, self.multiprocessing_context = persistent_workers, multiprocessing_context
        self.shuffle, self.seed, self.shuffle_buffer, self.drop_last = shuffle, seed, shuffle_buffer, drop_last
        self.sharding, self.steps_per_epoch = sharding, steps_per_epoch
        self.batching, self.on_error, self.max_bad_share = batching, on_error, max_bad_share
        self.splits_from, self.restore_position, self.cache_dir = splits_from, restore_position, cache_dir
        splits.set_newer_options(self, canonical_ranks, on_change, collate_in_workers)
        self._shards_tracker: Tracker | None = None
        splits.check_splits(self)

    # Methods to call.

    def loader(
        self, split: str, *, name: str | None = None, rank: int = 0, world_size: int = 1, epoch: int = 0
    ) -> Loader:
        """The batches that a rank would get, with no Trainer. `name` chooses from a dict of sets."""
        data = splits.set_named(self, split, name)
        spec = self.__spec(Split(split, name), data, None, rank, world_size)
        if spec.dispatches and (group := default_group(rank, world_size)):
            spec = replace(spec, given=open_on_rank_zero(data, spec.options, spec.hooks.split, group))
            spec = with_estimates(spec, from_rank_zero(group))
        warn_on_rank_zero([spec], partial(splits.training_data, self))
        return HandRankedLoader(spec, epoch)

    def plan(self, split: str = "train", *, name: str | None = None, world_size: int = 1) -> Summary:
        """What a run would do with this split. Print it."""
        spec = self.__spec(Split(split, name), splits.set_named(self, split, name), None, 0, world_size)
        return summarize(spec, partial(splits.training_data, self))

    def stats(
        self, split: str = "train", *, records: int | None = 10_000, name: str | None = None, world_size: int = 1
    ) -> DataStats:
        """The share that is kept, lengths, what `too_long` cuts, and the steps in a pass. Print it.

        It runs a fixed sample of so many `records` through the hooks, in this process. None means all.
        """
        return stats_of(
            self.__spec(Split(split, name), splits.set_named(self, split, name), None, 0, world_size), records
        )

    def locate(self, split: str, ids: Iterable[Any], *, name: str | None = None) -> list[Location]:
        """Where each record is stored, as text such as "a.jsonl, line 7" that also has `file`, `line` and `row`.

        Example:
            print(data.locate("train", data.batch_info(batch_idx).ids))
        """
        spec = self.__spec(Split(split, name), splits.set_named(self, split, name), None)
        opened = (self._shards_run and self._shards_run.open_already(spec)) or spec.opened
        if not isinstance(opened, IndexedSource):
            raise OptionError('locate needs ids, which sharding="files" lacks. With "dispatch", call it on rank 0.')
        return locations_in(opened, ids)

    def batch_info(self, batch_idx: int, dataloader_idx: int | None = None) -> BatchInfo:
        """Inside a `*_step`: the batch's `ids`, `is_padding` and `weight`. With several loaders, say which."""
        if self._shards_run is None:
            raise OptionError("batch_info works while a Trainer runs. Without one, use loader(...).batch_info.")
        return self._shards_run.batch_info(batch_idx, dataloader_idx)

    # Lightning's hooks. An override must call super().

    def prepare_data(self) -> None:
        """Builds the indexes. Here, the other ranks wait for as long as it takes."""
        trainer = self.trainer if self.__is_running() else None
        if self.sharding == "files" or (self.sharding == "dispatch" and trainer and not trainer.is_global_zero):
            return
        with self.__guard().listings.in_use() if trainer else listing_once():
            for split, data in splits.sets_of_stage(self, trainer.state.fn if trainer else None):
                prepare(data, self.__options(split))

    def setup(self, stage: str | None = None) -> None:
        """Takes rank and world size from the Trainer, and sets its step limit. Without one, it only checks."""
        if isinstance(stage, Enum):  # Lightning's own call. Users pass a str.
            ShardedDataModule.teardown(self)
        run = self.__current_run()
        if run is None and self.sharding == "dispatch":
            return  # The rank is not known yet, and only rank 0 may touch the data.
        with self.__guard().prepared_listings() if run else listing_once():
            if run is not None and run.trainer.state.fn == "fit" and splits.continues(self):
                run.open_together(self.__sets_of_fit())
            specs = [self.__spec(split, data, run) for split, data in splits.sets_of_stage(self, stage)]
            for spec in specs:
                steps = spec.steps
                if run is not None and spec.hooks.split == "train" and run.trainer.state.fn == "fit":
                    run.limit.set(spec.steps_per_epoch or steps)
            if run is None or run.trainer.is_global_zero:
                warn_on_rank_zero(specs, partial(splits.training_data, self))
        if run is not None:
            run.check_ranks_agree()

    # DeepSpeed asks for this loader in every stage, to learn the batch size.
    @partial(Hideable, is_hidden=lambda self, trainer: trainer.state.fn != "fit" and self.__lacks("train"))
    def train_dataloader(self) -> Any:
        run = self.__current_run()
        reloads = run is not None and is_reloading(run.trainer)
        if run is not None and reloads and splits.continues(self):
            run.found_splits.clear()
            run.open_together(self.__sets_of_fit())
            run.check_ranks_agree()
        spec = self.__spec(Split("train"), splits.required_sets(self, "train")[None], run)
        if run is None:
            return UnrankedLoader(spec)
        if reloads and not spec.options.continues:
            run.look_for_new_files(spec)
        if self._shards_tracker is None or run.trainer.state.fn != "fit":
            return run.adopt(Loader(run.with_estimates(spec)))
        loader = run.adopt(TrainLoader(run.with_estimates(self._shards_tracker.carry_over(spec)), self._shards_tracker))
        run.limit.set(loader.stream.epoch_steps)
        return loader

    @partial(Hideable, is_hidden=lambda self, trainer: self.__skips_validation(trainer))
    def val_dataloader(self) -> Any:
        return self.__evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        return self.__evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return self.__evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        return self._shards_tracker.state_dict() if self._shards_tracker else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        run = self.__current_run()
        if run is not None and self._shards_tracker is not None and run.trainer.state.fn == "fit":
            self._shards_tracker.load_state_dict(state_dict)
            if self.seed is None:
                run.seed = self._shards_tracker.seed_or(run.seed)

    def teardown(self, stage: str | None = None) -> None:
        if self._shards_run is not None:
            self._shards_run.close()
            self._shards_run = None

    def on_exception(self, exception: BaseException) -> None:
        if self._shards_guard is not None:
            # First, since the other ranks fail as soon as this one closes its connections.
            self._shards_guard.failures.notice(exception)
            self._shards_guard.halt_reading()
        ShardedDataModule.teardown(self)

    def __str__(self) -> str:
        """Lightning's own would build the loaders, and read from them."""
        return f"{type(self).__name__}({splits.describe_splits(self)})"

    def __getstate__(self) -> dict[str, Any]:
        """The hooks carry this object into spawned workers. Without this, the Trainer and the model go too."""
        return {**vars(self), "trainer": None, "_shards_run": None, "_shards_tracker": None, "_shards_guard": None}

    # The names below are mangled, so that they cannot clash with a subclass's.

    def __is_running(self) -> bool:
        splits.check_initialized(self)
        trainer = self.trainer
        return trainer is not None and trainer.state.status == "running" and trainer.datamodule is self  # type: ignore[attr-defined]

    def __skips_validation(self, trainer: Any) -> bool:
        """Before `setup`, Lightning warns unless `val_dataloader` and `validation_step` are both there or missing."""
        is_fit = trainer.state.fn == "fit" and self.val is None
        return is_fit and (not has_validation_step(trainer) or (self._shards_run is not None and self.__lacks("val")))

    def __lacks(self, split: str) -> bool:
        """Before `setup`, `splits_from` may not have been downloaded yet."""
        looks = self.splits_from is not None and self._shards_run is not None
        return getattr(self, split) is None and not (looks and splits.sets_of(self, split))

    def __guard(self) -> Guard:
        trainer: Any = self.trainer
        if self._shards_guard is None or self._shards_guard.trainer is not trainer:
            check_same_package(self, package_of(trainer))
            store_safely(trainer, ShardedDataModule)
            self._shards_guard = Guard(trainer)
        return self._shards_guard

    def __current_run(self) -> Run | None:
        trainer = self.trainer
        if trainer is None or not self.__is_running():
            return None
        if self._shards_run is None or self._shards_run.trainer is not trainer:
            ShardedDataModule.teardown(self)
            tracker, seed = self._shards_tracker, self.__seed()
            # An evaluation on another Trainer must leave the first one's place in the data alone.
            if trainer.state.fn == "fit":
                tracker = self._shards_tracker = tracker if tracker and tracker.trainer is trainer else Tracker(trainer)
                tracker.begin_fit(self.__guard(), self.restore_position)
            inherits = self.seed is None and tracker is not None and tracker.trainer is trainer
            self._shards_run = Run(trainer, tracker.seed_or(seed) if tracker and inherits else seed)
        return self._shards_run

    def __seed(self) -> int:
        return default_seed() if self.seed is None else int(self.seed)

    def __options(self, split: str) -> Options:
        overfits = self.__is_running() and getattr(self.trainer, "overfit_batches", 0) > 0
        return splits.options_for(self, split, overfits)

    def __sets_of_fit(self) -> list[tuple[Split, Data | Side, Options]]:
        return [(split, data, self.__options(split)) for split, data in splits.sets_of_stage(self, "fit")]

    def __spec(self, split: Split, data: Data | Side, run: Run | None, rank: int = 0, world_size: int = 1) -> Spec:
        options, hooks = self.__options(split), Hooks.of(self, ShardedDataModule, split)
        if run is None:
            return Spec(data, options, hooks, rank, world_size, self.__seed())
        return Spec(run.opened(split, data, options), options, hooks, run.rank, run.world_size, run.seed)

    def __evaluation_loaders(self, split: str) -> Any:
        run = self.__current_run()
        specs = {
            key: self.__spec(Split(split, key), data, run) for key, data in splits.required_sets(self, split).items()
        }
        loaders = {
            key: run.adopt(Loader(run.with_estimates(spec))) if run else UnrankedLoader(spec)
            for key, spec in specs.items()
        }
        return loaders.get(None, loaders)


def run_of(data: ShardedDataModule) -> Run | None:
    """For the callbacks: the `fit`, `validate`, `test` or `predict` that is using this DataModule."""
    return data._shards_run  # noqa: SLF001 - this module's own
