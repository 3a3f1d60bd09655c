"""What a DataModule holds for the length of one `fit`, `validate`, `test` or `predict`."""

import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from lightning.pytorch import Trainer

from ..base.errors import DataError, OptionError, ShardsError, printable
from ..contract import Data, IndexedSource, PathSource, file_names_of
from ..finding import Listings, current_listings, listing_once
from ..plan import key_of
from ..ranks.group import RankGroup
from ..reading.hooks import Split
from ..sources.glimpses import glimpses_of, what_differs
from ..sources.holdout import Side
from ..spec.estimates import with_estimates
from ..spec.options import Options
from ..spec.planned.opening import Opened, open_data, open_on_rank_zero
from ..spec.spec import Spec
from ..storage.remote.urls import is_remote
from ..stream.link import Stepping
from ..stream.loader import BatchInfo, Loader
from ..stream.stream import BatchStream
from ..stream.target import CPU, Target
from .agreement import TrainerAgreement
from .hf_models import has_causal_model, try_models_in_first_step
from .internals.fetching import loaders_in_use
from .internals.loops import batches_begun
from .internals.methods import training_epoch
from .internals.quirks import accumulated_by_strategy, has_process_group, sees_batches_before_transfer
from .internals.wrappers import Wrappers

L = TypeVar("L", bound=Loader)


class Run:
    def __init__(self, trainer: Trainer, seed: int, wrappers: Wrappers) -> None:
        """Every rank must build this at the same point, since it takes rank 0's seed."""
        self.trainer = trainer
        self.ranks = ranks = TrainerAgreement(trainer)
        self.seed, name = ranks.of_first((seed, uuid.uuid4().hex))
        ranks.name = name if has_process_group(trainer) else None
        self.limit = StepLimit(trainer)
        self.found_splits: dict[Any, dict[str, Data]] = {}
        """By `splits_from`."""
        self._opened: dict[tuple[str, str | None], tuple[Any, Opened]] = {}
        self._loaders: WeakSet[Loader] = WeakSet()
        self._dispatches = self._has_told_of_files = False
        self._wrappers, self._tried_for, self._is_in_epoch = wrappers, set[str](), False
        wrappers.wrap(training_epoch(trainer), self._in_epoch)

    def opened(self, split: Split, data: Data | Side, options: Options) -> Opened:
        """Indexed once in a run, unless the split is given other data."""
        key, given = (str(split), split.name), list(data) if isinstance(data, list) else data
        if key not in self._opened or self._opened[key][0] != given:
            self._dispatches = options.sharding == "dispatch"
            opened = (
                open_on_rank_zero(data, options, split, self.ranks) if self._dispatches else open_data(data, options)
            )
            self._opened[key] = given, opened
        return self._opened[key][1]

    def open_together(self, sets: Iterable[tuple[Split, Data | Side, Options]]) -> None:
        """A collective. It lists the data anew, and opens it with the files that all ranks see."""
        sets = list(sets)
        with listing_once():
            self._opened.clear()
            opened = [one for its in sets if isinstance(one := self.opened(*its), IndexedSource)]
            listings = current_listings()
            if listings and self.trainer.world_size > 1 and (lacking := files_that_a_rank_lacks(self.ranks, opened)):
                listings.left_out |= lacking
                self._opened.clear()
                for its in sets:
                    self.opened(*its)

    def look_for_new_files(self, spec: Spec) -> None:
        if self.trainer.is_global_zero and not self._has_told_of_files and isinstance(spec.opened, IndexedSource):
            self._has_told_of_files = warn_of_new_files(spec.opened, spec.options.cache_path)

    def open_already(self, spec: Spec) -> Opened | None:
        """The run's own form of a spec's data. Unlike `opened`, it never waits for another rank."""
        given, opened = self._opened.get((str(spec.hooks.split), spec.hooks.split.name), (None, None))
        return opened if given == spec.given else None

    def with_estimates(self, spec: Spec) -> Spec:
        """Not for `setup`, after which a subclass may yet load what its hooks need."""
        spec.fit_first()
        # The Tuner may try a batch size that leaves no step, which the loader deals with.
        return spec if spec.drops_everything else with_estimates(spec, self.ranks)

    def sharing(self, listings: Listings) -> AbstractContextManager[None]:
        """A collective. Within the block, the URLs that rank 0 has listed are not listed again on any rank."""
        if has_process_group(self.trainer):
            first = self.ranks.of_first(mine := listings.to_share())
            # Each node may have a server of its own at one address, with other ETags.
            if first and self.ranks.on_all([mine in ({}, first)])[0]:
                listings.adopt(first)
        return listings.in_use()

    def check_ranks_agree(self) -> None:
        if not self._dispatches:
            self.check_same_on_all({key: opened for key, (_, opened) in self._opened.items()})

    def check_same_on_all(self, sets: Mapping[tuple[str, str | None], Opened]) -> None:
        """A collective. Ranks with different data would lose records silently, or hang."""
        if self.trainer.world_size == 1:
            return
        mine = {key: opened.fingerprint() for key, opened in sets.items()}
        seen = {key: glimpses_of(opened) for key, opened in sets.items()}
        first, first_seen = self.ranks.of_first((mine, seen))
        for key in {**first, **mine}:
            if mine.get(key) != first.get(key):
                raise DataError(
                    f"Rank {self.trainer.global_rank} sees other {key[0]} data than rank 0: {mine.get(key)} against "
                    f"{first.get(key)}. Give all ranks the same files, in the same order; the sharding is done here."
                )
            if fault := what_differs(first_seen[key], seen[key]):
                raise DataError(f"Rank {self.trainer.global_rank} sees other {key[0]} data than rank 0: {fault}")

    def adopt(self, loader: L) -> L:
        """Takes charge of stopping a loader's workers, if it is still around at the end."""
        self._loaders.add(loader)
        loader.stream.find_group, loader.stream.find_target = self._group_of, self._target_of
        loader.stream.find_stepping = self._stepping
        if (spec := loader.stream.spec).options.batching and spec.hooks.split not in self._tried_for:
            self._tried_for.add(spec.hooks.split)
            try_models_in_first_step(spec, self.trainer, self._wrappers)
        return loader

    def batch_info(self, batch_idx: int, dataloader_idx: int | None) -> BatchInfo:
        trainer = self.trainer
        stage = (
            "train" if trainer.training else "test" if trainer.testing else "predict" if trainer.predicting else "val"
        )
        loaders = loaders_in_use(trainer)[stage]
        if dataloader_idx is None and len(loaders) > 1:
            raise OptionError(
                f"There are {len(loaders)} {stage} loaders, so say which: batch_info(batch_idx, dataloader_idx)."
            )
        dataloader_idx = dataloader_idx or 0
        if not 0 <= dataloader_idx < len(loaders) or not isinstance(loaders[dataloader_idx], Loader):
            raise OptionError(f"batch_info: {stage} loader {dataloader_idx} is not one of this DataModule's.")
        info: BatchInfo = loaders[dataloader_idx].batch_info(batch_idx)
        return info

    def close(self) -> None:
        self.limit.give_back()
        for loader in self._loaders:
            loader.close()
        self.ranks.close()

    def _group_of(self, stream: BatchStream) -> RankGroup | None:
        """A loader that the user peeks into, perhaps on one rank only, must not wait for the others."""
        in_use = loaders_in_use(self.trainer)[stream.spec.hooks.split]
        may_be_in_use = any(not isinstance(loader, Loader) or loader.stream is stream for loader in in_use)
        return self.ranks.group() if may_be_in_use or self._dispatches else None

    @cached_property
    def _of_model_and_strategy(self) -> tuple[bool, bool]:
        return has_causal_model(self.trainer), has_process_group(self.trainer)

    def _stepping(self) -> Stepping:
        trainer, accumulate = self.trainer, self.trainer.accumulate_grad_batches
        carried = accumulated_by_strategy(trainer) if accumulate > 1 else None
        carried = None if carried is None else (carried - batches_begun(trainer)) % accumulate
        if carried is None and len(loaders_in_use(trainer)["train"]) > 1:
            carried = 0
        is_causal, has_group = self._of_model_and_strategy
        return Stepping(accumulate, trainer.num_training_batches, carried, is_causal, has_group and self._is_in_epoch)

    def _in_epoch(self, train: Callable[[], None]) -> None:
        """Outside of this, it is the user who takes batches, perhaps on one rank."""
        self._is_in_epoch = True
        try:
            train()
        finally:
            self._is_in_epoch = False

    def _target_of(self, stream: BatchStream) -> Target:
        """Code of the user's that gets a batch before Lightning moves it still gets it on the CPU."""
        trainer, hooks = self.trainer, stream.spec.hooks
        target = Target.on(trainer.strategy.root_device)
        is_direct = any(getattr(loader, "stream", None) is stream for loader in loaders_in_use(trainer)[hooks.split])
        if hooks.transform_on_device is None and not (target.ends_on_cuda and is_direct):
            return target._replace(device=CPU)
        return target._replace(device=CPU) if sees_batches_before_transfer(trainer, hooks.split) else target


class StepLimit:
    """Borrows the Trainer's limit for one run, if the user has left it alone."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # More than one, because the Tuner saves our value, has us set others, and puts the first one back.
        self._ours: set[int] = set()

    def set(self, steps: int | None) -> None:
        """None means unknown: a guess that is too high would make Lightning skip validation."""
        limit = self._trainer.limit_train_batches
        if steps is None:
            self.give_back()
        elif self._is_ours() or (isinstance(limit, float) and limit == 1.0):
            self._ours.add(steps)
            self._trainer.limit_train_batches = steps

    def give_back(self) -> None:
        if self._is_ours():
            self._trainer.limit_train_batches = 1.0
        self._ours.clear()

    def _is_ours(self) -> bool:
        limit = self._trainer.limit_train_batches
        return isinstance(limit, int) and limit in self._ours


def files_that_a_rank_lacks(ranks: TrainerAgreement, sets: Sequence[IndexedSource]) -> set[str]:
    """A collective. The names of this rank's files that another has not seen, or has seen with another size."""
    leaves = [leaf for data in sets for leaf in data.leaves()]
    names: dict[tuple[int, int], str] = {}
    for number, leaf in enumerate(leaves):
        alike = Counter[int]()
        for name, facts in leaf.layout.as_ranks_see_files():
            alike[key := key_of(number, ascii(facts))] += 1
            names[key, alike[key]] = name
    firsts = ranks.of_first(list(names))
    everywhere = set(compress(firsts, ranks.on_all([key in names for key in firsts])))
    lacking = {name for key, name in names.items() if key not in everywhere}
    if lacking:
        warnings.warn(
            f"Not all ranks see {printable(min(lacking))}{f' and {len(lacking) - 1:,} more' * (len(lacking) > 1)} yet. "
            "Such files are left out until a reload or a resume finds them on all ranks.",
            stacklevel=1,
        )
    return lacking


def warn_of_new_files(data: IndexedSource, cache_dir: Path) -> bool:
    """True if it did. Only disks are listed for this, since that costs no requests."""
    for leaf in data.leaves():
        if isinstance(source := leaf.core.source, PathSource) and not any(map(is_remote, source.paths)):
            with suppress(ShardsError):
                if new := sorted(set(file_names_of(source, cache_dir)).difference(leaf.layout.file_names())):
                    warnings.warn(
                        f"{printable(new[0])} has appeared since this run listed its files, and is not trained on. To "
                        'take in new files at each reload, pass on_change="continue".',
                        stacklevel=1,
                    )
                    return True
    return False
