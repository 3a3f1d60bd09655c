"""The DataModule: its options, and Lightning's hooks."""

from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningDataModule

from ..base.errors import OptionError
from ..batching import packing, pad, token_budget  # noqa: F401 - LightningCLI and checkpoints know only these
from ..batching.policy import Batching
from ..contract import PathSource
from ..reading.images.options import Images
from ..sources import aligned, weighted  # noqa: F401
from ..sources.cached.source import Cached  # noqa: F401
from ..sources.holdout import DrawInUse
from ..sources.windows import source  # noqa: F401
from ..stream.state import FITTED_KEY
from ..trainer.internals.quirks import CallsOnSet, Hideable
from . import splits
from .fitting import Fitted
from .habits import explaining_arguments
from .hooks import DefaultHooks
from .hyperparameters import SafeHyperparameters
from .inspection import Inspection
from .splits import EvaluationSets, OneSet
from .wiring import Ties, Wiring


class ShardedDataModule(DefaultHooks, Inspection, SafeHyperparameters, LightningDataModule):
    r"""Streams files into any number of ranks and workers: each record once, equal steps, exact resume.

    To turn records into batches, subclass it and override any of `keep`, `fit_data`, `transform_batch`,
    `transform`, `sample_length`, `collate`, `count_targets` and `transform_on_device`. If you override one of
    Lightning's hooks, such as `setup`, call `super()` in it. If you wrap the training loader, pass on its
    `batch_sampler`, which announces the epoch.

    The constructor touches no file, so a subclass may download its data in `prepare_data`, or assign `self.train` and
    the rest, before it calls the base method. `fit` passes over a split that was not given.

    Args:
        train: The training data: a path, glob, folder or URL, a list of those, a source such as `Csv(...)`, or a
            map-style `Dataset` of torch or Hugging Face. For a plain path, the file extension decides the format.
        val: The validation data, given like `train`. A number such as 0.1, or a `Holdout`, takes that share out of
            `train`. A dict of named sets gives one loader for each.
        test: The test data, given like `val`.
        predict: The data for prediction, given like `val`. A `Holdout` here takes nothing out of `train`.
        splits_from: A folder whose files or subfolders are named for their splits, such as train.csv and test.csv. It
            supplies whichever of `train`, `val` and `test` you leave as None.
        batch_size: The records in a batch, on each rank. The last two batches of a pass may be smaller.
        eval_batch_size: The batch size for `val`, `test` and `predict`. None means `batch_size`.
        images: An `Images`, to decode, crop and resize each sample's picture.
        num_workers: "auto" starts as many workers as keep training from waiting, and gives the same batches as 0. A
            number is the workers of each rank, and changing it changes the order of a shuffled epoch.
        worker_type: With a number of workers: "process" or "thread". Threads suit only hooks that make long native
            calls. In threads, random augmentations are reproducible only if they use `split.rng`.
        pin_memory: Whether batches pass through pinned memory. None means that they do on their way to CUDA.
        prefetch_factor: With a number of workers: how many batches each prepares ahead. None means 2. Cheap batches
            are sent in groups, and a group counts as one.
        persistent_workers: Whether workers stay alive, and read ahead into the next epoch.
        multiprocessing_context: How worker processes start: "fork", "spawn" or "forkserver", as in `DataLoader`.
        shuffle: Whether to shuffle the training data, anew for each pass. The other splits are never shuffled, and
            `overfit_batches` turns it off.
        seed: The seed for the shuffle and for random draws in hooks. None follows `seed_everything` or
            `torch.manual_seed`, and is 0 without those. On a resume, None means the checkpoint's seed. Under a Trainer,
            rank 0's seed holds for all.
        shuffle_buffer: How many bytes of undecoded records each reader shuffles together. A record counts 64 extra.
        drop_last: Whether to leave out the training records that do not fill a last batch on every rank.
        sharding: How the data is divided among readers. "blocks" gives each its own parts of the files, and "stride"
            every n-th batch of one common order. "auto" chooses one of those to suit the data. "files" gives each whole
            files, which starts sooner but has no length and no ids. With "dispatch", rank 0 reads for all.
        steps_per_epoch: Makes a training epoch this many steps. The next epoch continues where the last one stopped.
            "auto" estimates the steps in one pass, which gives a length to a loader that has none.
        batching: `Pad` to pad the batches, `TokenBudget` or `Packing` to form them by sample length, or a dict of those
            by split. With the last two, loaders have no length.
        collate_in_workers: Where batches depend on the data, `collate` runs in the training process. True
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
        restore_position: False ignores a checkpoint's position in the data and starts the pass again, so records come
            again. In `validate` and `test`, it skips the checks against the checkpoint.
        cache_dir: The folder for what is cached. None means the user's cache folder. Nothing goes beside the data.

    Example:
        >>> _ = Path("train.jsonl").write_text("".join(f'{{"x": {x}}}\n' for x in range(5)))
        >>> class Doubled(ShardedDataModule):
        ...     def transform(self, record, split):
        ...         return 2 * record["x"]
        >>> data = Doubled("train.jsonl", batch_size=3, shuffle=False)  # for trainer.fit(model, data)
        >>> list(data.loader("train"))
        [tensor([0, 2, 4]), tensor([6, 8])]
    """

    fitted: Any = Fitted(Wiring)
    """What `fit_data` has returned. Asking for it runs that hook, unless it has run or a checkpoint has its result."""

    if not TYPE_CHECKING:
        trainer = CallsOnSet(lambda self: self.trainer is not None and Wiring(self).trainer and Wiring(self).guard())

    @explaining_arguments
    def __init__(
        self,
        train: OneSet | None = None,
        val: EvaluationSets | None = None,
        test: EvaluationSets | None = None,
        predict: EvaluationSets | None = None,
        *,
        splits_from: PathSource | str | Path | None = None,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        images: Images | None = None,
        num_workers: int | Literal["auto"] = "auto",
        worker_type: Literal["process", "thread"] = "process",
        pin_memory: bool | None = None,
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
        self.canonical_ranks, self.on_change, self.collate_in_workers = canonical_ranks, on_change, collate_in_workers
        if images is not None:
            if not isinstance(images, Images):
                raise OptionError(f"images takes an Images, such as Images(224), not {images!r:.100}.")
            # Otherwise the name is left alone, since many subclasses have an `images` of their own.
            self.images = images
        self._shards_ties, self._shards_draw = Ties(), DrawInUse()
        splits.check_splits(self)

    # Lightning's hooks. An override must call super().

    def prepare_data(self) -> None:
        """Builds the indexes. Here, the other ranks wait for as long as it takes."""
        Wiring(self).prepare_data()

    def setup(self, stage: str | None = None) -> None:
        """Takes rank and world size from the Trainer. Without one, it only checks.

        Where the number of steps is known, it is put in `trainer.limit_train_batches` until the run ends. A limit of
        your own wins. Without `steps_per_epoch`, each epoch that it cuts short is the start of a new pass.
        """
        if isinstance(stage, Enum):  # Lightning's own call. Users pass a str.
            Wiring(self).end_run()
        Wiring(self).setup(stage)

    @partial(Hideable, is_hidden=lambda self, trainer: Wiring(self).hides_training(trainer))
    def train_dataloader(self) -> Any:
        return Wiring(self).train_loader()

    @partial(Hideable, is_hidden=lambda self, trainer: Wiring(self).hides_validation(trainer))
    def val_dataloader(self) -> Any:
        return Wiring(self).evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        return Wiring(self).evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return Wiring(self).evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        tracker, fitting = self._shards_ties.tracker, Wiring(self).fitting
        return {**(tracker.state_dict() if tracker else {}), **(fitting.state() if fitting else {})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        Wiring(self).load_state({key: value for key, value in state_dict.items() if key != FITTED_KEY})
        if fitting := Wiring(self).fitting:
            fitting.load(state_dict)

    def teardown(self, stage: str | None = None) -> None:
        Wiring(self).end_run()

    def on_exception(self, exception: BaseException) -> None:
        Wiring(self).fail(exception)

    def __str__(self) -> str:
        """Lightning's own would build the loaders, and read from them."""
        return f"{type(self).__name__}({splits.describe_splits(self)})"

    def __getstate__(self) -> dict[str, Any]:
        """The hooks carry this object into spawned workers. Without this, the Trainer and the model go too."""
        return {**vars(self), "trainer": Wiring(self).trainer_for_worker(), "_shards_ties": Ties()}
