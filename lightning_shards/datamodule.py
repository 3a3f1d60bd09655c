"""The DataModule: options, hooks and wiring."""

from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningDataModule

from . import splits
from .batching import packing, token_budget  # noqa: F401 - LightningCLI lists only the subclasses that are imported
from .batching.policy import Batching
from .default_hooks import DefaultHooks
from .finding.listings import listing_once
from .formats.files.source import Files
from .loading.doubts import warn_on_rank_zero
from .loading.hooks import Hooks, Split
from .loading.loader import Loader
from .loading.options import Options, default_seed
from .loading.planned.opening import prepare
from .loading.spec import Spec
from .loading.standalone import UnrankedLoader
from .loading.state import FORMAT_KEY
from .sources.contract.files import FileSource
from .sources.detect import Data
from .sources.holdout import Side
from .splits import EvaluationSets, ManySets, OneSet
from .trainer.guard import Guard
from .trainer.hyperparameters import SafeHyperparameters, store_safely
from .trainer.inspection import Inspection
from .trainer.loops import is_reloading
from .trainer.quirks import CallsOnSet, ChecksTheImport, Hideable, check_same_package, has_validation_step, package_of
from .trainer.run import Run
from .trainer.tracker import Tracker
from .trainer.train_loader import TrainLoader


class ShardedDataModule(DefaultHooks, Inspection, SafeHyperparameters, LightningDataModule):
    r"""Streams files into any number of ranks and workers: each record once, equal steps, exact resume.

    To turn records into batches, subclass it and override any of `keep`, `transform_batch`, `transform`,
    `sample_length` and `collate`. If you override one of Lightning's hooks, such as `setup`, call `super()` in it. Give
    the Trainer the DataModule itself: a loader that you take from it beforehand does not know its rank.

    Args:
        train: The training data: a path, glob, folder or URL, a list of those, or a source such as `Csv(...)`. For a
            plain path, the file extension decides the format.
        val: The validation data, given like `train`. A number such as 0.1, or a `Holdout`, takes that share out of
            `train`. A dict of named sets gives one loader for each.
        test: The test data, given like `val`.
        predict: The data for prediction, given like `train`, or as a dict of named sets.
        splits_from: A folder whose files or subfolders are named for their splits, such as train.csv and test.csv. It
            supplies whichever of `train`, `val` and `test` you leave as None.
        batch_size: The records in a batch, on each rank. The last two batches of a pass may be smaller.
        eval_batch_size: The batch size for `val`, `test` and `predict`. None means `batch_size`.
        num_workers: The workers of each rank. Changing it changes the order of a shuffled epoch.
        worker_type: "process" or "thread". Threads suit hooks that release the GIL, and need no shared memory. In
            threads, random augmentations are reproducible only if they use `split.rng`.
        pin_memory: Whether to put batches in pinned memory, as `DataLoader` does.
        prefetch_factor: How many batches each worker prepares ahead. None means 2. Cheap batches are sent in groups of
            up to 32, and a group counts as one.
        persistent_workers: Whether workers stay alive between epochs. If so, worker processes do not see later changes
            to this object.
        multiprocessing_context: How worker processes start: "fork", "spawn" or "forkserver", as in `DataLoader`.
        shuffle: Whether to shuffle the training data, anew for each pass. The other splits are never shuffled.
        seed: The seed for the shuffle and for random draws in hooks. None means rank 0's `seed_everything` seed, or 0
            if there is none. On a resume, None means the checkpoint's seed.
        shuffle_buffer: How many bytes of undecoded records are shuffled together, such as "64MB". Each worker holds a
            buffer of its own.
        drop_last: Whether to leave out the training records that do not fill a last batch on every rank.
        sharding: How the data is divided among ranks and workers. "blocks" gives each its own parts of the files.
            "stride" gives each every n-th batch of one common order. "files" gives each whole files, which starts
            sooner but has no length and no record ids. With "dispatch", rank 0 reads and sends out the batches. "auto"
            chooses "blocks" or "stride" to suit the data, and `plan` says which.
        steps_per_epoch: Makes a training epoch this many steps. The next epoch continues where the last one stopped.
            "auto" estimates the steps in one pass, which gives the loader a length with `keep` or `batching`.
        batching: A `TokenBudget` or a `Packing`, to form batches by sample length, or a dict of those by split. Loaders
            then have no length.
        collate_in_workers: With `keep`, `batching` or on_error="skip", `collate` runs in the training process. True
            moves it to the workers, which helps if it is slow.
        on_error: What to do with a record that cannot be decoded, or for which a hook raises `BadRecord`. "raise" stops
            the run. "skip" leaves it out and keeps batches full, so loaders have no length. "shrink" makes its batch
            one record shorter, and keeps the length. Both warn of what they leave out.
        max_bad_share: With "skip" or "shrink", the run still stops if more than this share of the records is bad, and
            more than 10 of them.
        canonical_ranks: Gives training the batches of a job with this many ranks, whatever the real world size, which
            must divide it. For the same optimizer steps, set `accumulate_grad_batches` to the quotient.
        on_change: What to do if the training data has changed. "raise" refuses to resume. "continue" lets a resume or a
            reload go on with new files, or with other weights or parts in a `Mix`, but not with an edited file.
        restore_position: False ignores a checkpoint's position in the data and starts the pass again, so records that
            were already trained on come again.
        cache_dir: The folder for cached indexes. None means the user's cache folder. Nothing goes beside the data.

    Example:
        >>> _ = Path("train.jsonl").write_text("".join(f'{{"x": {x}}}\n' for x in range(5)))
        >>> class Doubled(ShardedDataModule):
        ...     def transform(self, record, split):
        ...         return 2 * record["x"]
        >>> data = Doubled("train.jsonl", batch_size=3, shuffle=False)  # for trainer.fit(model, data)
        >>> list(data.loader("train"))
        [tensor([0, 2, 4]), tensor([6, 8])]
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
        elif run is not None and FORMAT_KEY in state_dict:
            run.compare_with_training(state_dict, self.__options("val").cache_path)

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

    def _shards_spec(self, split: str, name: str | None, rank: int = 0, world_size: int = 1) -> Spec:
        return self.__spec(Split(split, name), splits.set_named(self, split, name), None, rank, world_size)

    def _shards_training_data(self) -> Data | None:
        return splits.training_data(self)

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
