"""Loaders that the user has made, where no Trainer has given them a rank or a seed."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from ..base.errors import DataError, OptionError
from ..ranks.agreement import Agreement, processes
from ..sources.glimpses import glimpses_of, what_differs
from ..spec.spec import Spec
from ..stream.loader import Loader
from ..stream.stream import BatchStream
from .faults.guard import Guard
from .internals import fetching, restoring
from .internals.wrappers import Method
from .resume.tracker import Tracker
from .resume.train_loader import TrainLoader
from .run import Run

# How many loaders this process has compared with the others', by (rank, world size).
_COMPARED: Counter[tuple[int, int]] = Counter()


class LoaderByHand(Loader):
    """If it is passed to a Trainer, one of the Trainer's own takes its place. Otherwise it checks its rank and seed."""

    def __init__(self, spec: Spec, epoch: int = 0, *, is_ranked: bool, may_have_all: bool = False) -> None:
        """`may_have_all` is for evaluation, which a program may well do on one rank."""
        super().__init__(spec, epoch)
        self._is_ranked, self._needs_rank = is_ranked, not (is_ranked or may_have_all)
        self._is_checked = self._has_a_place = False
        self._tracker: Tracker | None = None

    def __iter__(self) -> Iterator[Any]:
        if (trainer := fetching.trainer_that_sets_up()) and not self._has_a_place:
            guard = Guard.of(trainer)
            guard.wrappers.wrap(Method(trainer.strategy, "process_dataloader"), partial(self._give_way, trainer, guard))
            return iter(())
        if self._needs_rank and processes() > 1:
            raise OptionError(
                f"This loader has no rank, so each of the job's {processes()} processes would get every record. Pass "
                "rank= and world_size= to data.loader(...), or world_size=1 if you mean that. Or give a Trainer the "
                "DataModule itself, as in trainer.fit(model, datamodule=data)."
            )
        spec = self._spec_in_use()
        if not self._is_checked and spec.hooks.split == "train" and min(processes(), spec.world_size) > 1:
            if not spec.dispatches:
                self._agree_with_others(spec)
            self._is_checked = True
        return super().__iter__()

    def __len__(self) -> int:
        self._spec_in_use()
        return super().__len__()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._has_a_place = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tracker": None}

    def _spec_in_use(self) -> Spec:
        """Another loader of the same DataModule may have loaded a state whose holdouts have an earlier draw."""
        if (spec := self.stream.spec.with_draw_in_use()) is not self.stream.spec:
            self.close()
            self.stream = BatchStream(spec, self.stream.start.epoch, self.stream.target)
        return spec

    def _give_way(self, trainer: Trainer, guard: Guard, process: Callable[[Any], Any], loader: Any) -> Any:
        if loader is not self:
            return process(loader)
        if (side := self.stream.spec.side) is not None:
            for state in restoring.states_to_load(trainer):
                side.in_use.follow(state)
        spec = self._spec_in_use()
        if spec.fitting and getattr(trainer, "datamodule", None) is None:
            spec.fitting.join(trainer)
        if guard.run is None:
            guard.run, guard.owns_run = Run(trainer, spec.seed, guard.wrappers), True
        run = guard.run
        ranks = {} if self._is_ranked else {"rank": run.ranks.rank, "world_size": run.ranks.size}
        spec = spec.but(seed=run.ranks.of_first(spec.seed), **ranks)
        if ranks and not spec.dispatches:
            run.check_same_on_all({(str(spec.hooks.split), None): spec.opened})
        if trainer.training:
            # Beside another loader, the DataModule's must not hold the epoch to its own length.
            run.limit.give_back()
            if self._tracker is None or self._tracker.trainer is not trainer:
                self._tracker = Tracker(trainer)
            self._tracker.begin_late(guard, run.ranks, restoring.saved_state_of(trainer, self))
            ours: Loader = TrainLoader(self._tracker.carry_over(spec), self._tracker)
        else:
            ours = Loader(spec)
        # So that `batch_info` still works.
        self.stream = ours.stream
        return process(run.adopt(ours))

    def _agree_with_others(self, spec: Spec) -> None:
        """It is no collective, so that no rank hangs on one that makes no loader."""
        rank, world_size = spec.rank, spec.world_size
        ranks, number = Agreement(rank, world_size, f"{world_size} ranks by hand"), _COMPARED[rank, world_size]
        _COMPARED[rank, world_size] += 1
        if spec.options.seed is None and not self._has_a_place:
            spec = self.stream.spec = spec.but(seed=ranks.answer_of_rank_zero(f"seed {number}", spec.seed))
        mine = json.loads(json.dumps(spec.estimates))
        seed, estimates, glimpses = ranks.first_answer(number, [spec.seed, mine, seen := glimpses_of(spec.opened)])
        if fault := what_differs(glimpses, seen):
            raise DataError(f"Rank {rank} sees other train data than another rank: {fault}")
        if seed != spec.seed and spec.options.shuffle:
            raise OptionError(
                f"Rank {rank} shuffles with seed {spec.seed} and another rank with {seed}, so records would be lost "
                "and repeated. Give the DataModule the same seed= on every rank. Augmentations still differ by rank."
            )
        if estimates != mine:
            raise OptionError(
                f"Rank {rank} has other estimates of the data than another rank, so the hooks give other results for "
                "the same records. Have them draw only on the global generators of random, NumPy and torch."
            )
