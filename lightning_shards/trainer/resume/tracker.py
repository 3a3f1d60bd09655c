"""Follows which batches a Trainer has trained on, and takes it back there on a resume."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from ...base.errors import START_AFRESH, ResumeError
from ...plan import PassPosition
from ...spec.estimates import with_saved_estimates
from ...spec.spec import Spec
from ...stream.loader import Loader
from ...stream.state import FORMAT_KEY, FORMAT_VERSION, EpochPosition, check_format, dump_state, saved_estimates
from ..agreement import TrainerAgreement
from ..faults.failure import HALF_APPLIED
from ..faults.guard import Guard
from ..internals import fetching, loops, methods, restoring
from ..internals.loops import Progress
from ..internals.quirks import accumulated_by_strategy, accumulation_schedulers, is_scaling_batch_size, is_tuning
from .attributes import Attributes
from .carrying_over import (
    EpochLength,
    carried_over,
    length_to_keep,
    like_the_last,
    steps_after_resume,
    warn_of_another_global_batch,
    with_all_buffers,
)
from .epoch import Epoch
from .pace import Pace
from .train_loader import TrainLoader

_NOT_STARTED = {FORMAT_KEY: FORMAT_VERSION}


class Tracker:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._loaded: dict[str, Any] | None = None
        self._epoch: Epoch | None = None
        self._scheduled_epoch: int | None = None
        """An epoch whose last batches come again, and whose schedulers have had their step."""
        self._wrapped: Guard | None = None
        self._attributes: Attributes | None = None
        self._saved_pace: dict[str, Any] | None = None
        """From a resume until its first batch."""
        self._is_training = self._was_tuned = self._was_offered_a_place = False

    @property
    def loader(self) -> Loader | None:
        return self._epoch.loader if self._epoch else None

    def begin_fit(self, guard: Guard, ranks: TrainerAgreement, restores: bool) -> None:
        self.restores, self._guard, self._ranks, self._is_training = restores, guard, ranks, False
        if guard is self._wrapped:
            return
        trainer, wrap, self._wrapped = self.trainer, guard.wrappers.wrap, guard
        wrap(methods.datamodule_restore(trainer), self._restore)
        wrap(methods.training_epoch(trainer), self._before_batches)
        wrap(
            methods.validation_choice(trainer),
            lambda is_due, *args: is_due(*args) or loops.ends_before_validation(trainer),
        )
        guard.pace = guard.pace or Pace(trainer, guard.wrappers, ranks, self._spec_in_use)

    def begin_late(self, guard: Guard, ranks: TrainerAgreement, state: Mapping[str, Any] | None) -> None:
        """For a loader that was made by hand. Lightning has loaded the checkpoint, which has this state for it."""
        self.begin_fit(guard, ranks, restores=True)
        if state is not None and FORMAT_KEY in state:
            self.forget()
            check_format(state)
            _check_is_whole(state)
            self._loaded = dict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.forget()
        # The Tuner, run from an epoch's start, puts its checkpoint back after the epoch was announced.
        self._was_tuned = self._is_training and "trainer" in state and not state["done"]
        if self.restores or self._was_tuned:
            check_format(state)
            _check_is_whole(state)
            self._loaded = dict(state)
            if "trainer" in state and not self._was_tuned:
                closed = state["trainer"]["closed"]
                restoring.rewrite_checkpoint(self.trainer, state["epoch"] + closed, not closed and state["done"] > 0)

    def state_dict(self) -> dict[str, Any]:
        """Needs no other rank, since an exception may have hit this one only."""
        epoch = self._epoch
        if epoch is None:
            return dict(self._loaded or _NOT_STARTED)
        at, progress, has_ended = epoch.checkpoint()
        state = {**dump_state(spec := epoch.loader.stream.spec, at), "trainer": asdict(progress)}
        if spec.steps_per_epoch:
            state["epoch_length"] = EpochLength.of(self.trainer, spec)._asdict()
        if "canonical" in state:
            state["canonical"]["accumulate"] = int(self.trainer.accumulate_grad_batches)
        if self._attributes and (changes := self._attributes.changes()):
            state["attributes"] = changes
        if self._saved_pace or self._guard.pace:
            state["pace"] = dict(self._saved_pace or self._guard.pace.state(spec, at.done))  # type: ignore[union-attr]
        unfinished = epoch.watch.unfinished()
        if epoch.watch.is_half_applied:
            unfinished = {"half_applied": True}
        elif has_ended or at.epoch == self._scheduled_epoch:
            unfinished["epoch_is_scheduled"] = True
        return {**state, "unfinished": unfinished} if unfinished else state

    def carry_over(self, spec: Spec) -> Spec:
        """With the estimates and the length of an epoch that the checkpoint, or else the last loader, went by."""
        if self._loaded is None:
            return spec if self.loader is None else like_the_last(spec, self.loader.stream.spec)
        spec = spec.in_form_of(self._loaded.get("data", {}))
        if self._loaded.get("data") == spec.fingerprint():
            # A Mix's lengths are measured anew, so that the load can tell whether the saved ones still hold.
            spec = with_saved_estimates(spec, {**saved_estimates(self._loaded), "lengths": None})
        return spec.but(epoch_steps=steps_after_resume(self.trainer, self._loaded, spec))

    def begin_epoch(self, loader: TrainLoader, epoch: int) -> None:
        trainer = self.trainer
        if self._attributes is None or not self._is_training:
            self._attributes = Attributes(loader.stream.spec)
        resumes = restoring.was_restored(trainer) and (
            (self._loaded or {}).keys() != _NOT_STARTED.keys() or loops.batches_processed(trainer)
        )
        if not resumes:
            self._end_with_pass_if_last(loader, epoch)
        start, resumed = self._resume(loader, epoch) if resumes else (self._follow(loader, epoch), None)
        self._attach(loader, start, resumed)

    def rejoin(self, loader: TrainLoader) -> bool:
        """Takes up the epoch that the Tuner interrupted, if it did."""
        if not self._was_tuned or self._loaded is None:
            return False
        self._attach(loader, loader.stream.load(self._loaded))
        return True

    def seed_or(self, default: int) -> int:
        """The seed that this Trainer's training has, or is about to resume with."""
        seed: int = self.loader.stream.spec.seed if self.loader else (self._loaded or {}).get("seed", default)
        return seed

    def forget(self) -> None:
        if self.loader is not None:
            self.loader.close()
        self._epoch = self._loaded = self._scheduled_epoch = None

    def _restore(self, restore: Callable[[], None]) -> None:
        """Lightning gives a renamed class no state, and may end the run before the loader gets its copy."""
        restore()
        state = next(filter(_has_a_place, restoring.loader_states_in_checkpoint(self.trainer)), None)
        self._was_offered_a_place = state is not None
        if state and self.restores and self._loaded is None:
            self.load_state_dict(state)

    def _before_batches(self, train: Callable[[], None]) -> None:
        """The hooks at the epoch's start have run, and may have changed the DataModule or the accumulation."""
        if (epoch := self._epoch) is not None and self._is_training:
            stream, saved, self._saved_pace = epoch.loader.stream, self._saved_pace, None
            if (spec := stream.spec).data.weights_by_step:
                steps = self.trainer.accumulate_grad_batches, loops.logged_step(self.trainer)
                start = stream.keep_in_step(with_all_buffers(self._ranks, epoch.start), *steps)
                if stream.spec is not spec:
                    assert isinstance(epoch.loader, TrainLoader)
                    self._attach(epoch.loader, start, epoch.resumed)
            assert self._guard.pace is not None
            self._guard.pace.begin_epoch(stream.spec, epoch.start.done, saved, stream.ends_with_pass)
            if stream.epoch_steps is None:
                fetching.fetch_anew(self.trainer)
        train()

    def _spec_in_use(self) -> Spec | None:
        """None if the loader is wrapped, or is not ours."""
        ours = (loader for loader in fetching.loaders_in_use(self.trainer)["train"] if isinstance(loader, TrainLoader))
        return next((loader.stream.spec for loader in ours), None)

    def _end_with_pass_if_last(self, loader: TrainLoader, epoch: int) -> None:
        """An estimate of the steps in a pass is a little off, so the run would leave some records out."""
        trainer, stream = self.trainer, loader.stream
        is_whole = trainer.num_training_batches in (stream.spec.steps_per_epoch, math.inf) and not is_tuning()
        is_alone = fetching.loaders_in_use(trainer)["train"] == [loader]
        stream.ends_with_pass = (
            stream.spec.estimates_steps and epoch + 1 == trainer.max_epochs and is_whole and is_alone
        )
        if stream.ends_with_pass:
            fetching.drop_length(trainer, self._guard.wrappers)
            if self._guard.run is not None:
                self._guard.run.limit.give_back()

    def _attach(self, loader: TrainLoader, start: EpochPosition, resumed: Progress | None = None) -> None:
        trainer, watch, last = self.trainer, self._guard.watch, self._epoch
        if last is not None and last.loader is not loader:
            last.loader.close()
        carries_on = last and last.loader is loader and accumulated_by_strategy(trainer)
        before = loops.batches_processed(trainer), watch.steps_finished
        # One assignment, since a signal handler may ask for the state at any line.
        self._epoch = epoch = Epoch(trainer, watch, loader, start, *before, resumed, last if carries_on else None)
        self._loaded, self._is_training, self._was_tuned, watch.yielded = None, True, False, epoch.yielded
        count = 0 if resumed and resumed.ended else loader.stream.steps_left(start)
        allowed = trainer.num_training_batches - start.done
        loader.begin(start, int(allowed) if count is not None and 0 <= allowed < count else count, epoch.trail)
        loader.stream.expects_more = not self._is_last_epoch(start)
        self._guard.batch.training_loader = loader

    def _follow(self, loader: TrainLoader, epoch: int) -> EpochPosition:
        before = self._epoch
        if before is not None and (before.start.epoch, before.start.done) == (epoch, 0):
            at = before.start
        elif before is not None and epoch == before.start.epoch + 1 and before.steps() >= 0:
            at = before.loader.stream.next_epoch(before.position_after(before.steps()))
        else:
            continues = self.restores and loader.stream.spec.options.continues
            if before is None and continues and loops.batches_processed(self.trainer):
                raise ResumeError(
                    'on_change="continue" has no place to go on from: this Trainer has trained with another '
                    "DataModule, which holds it. Assign the new data to that one's `train`, or resume from a "
                    f"checkpoint. {START_AFRESH}"
                )
            return loader.first_position(epoch)
        return at if before.loader is loader else carried_over(self._ranks, before.loader, loader, at)

    def _resume(self, loader: TrainLoader, epoch: int) -> tuple[EpochPosition, Progress | None]:
        trainer, state = self.trainer, self._loaded or {}
        if "epoch" in state and "trainer" not in state:
            # Of a loader that no Trainer had charge of.
            ended = state["epoch"] < loops.epochs_ended(trainer)
            state = {**state, "trainer": asdict(replace(loops.current_progress(trainer), ended=ended, closed=ended))}
        if not (self.restores and _has_a_place(state)):
            if self.restores and not is_scaling_batch_size():
                warnings.warn(
                    "The checkpoint holds no place in the data, so this epoch starts a fresh pass, and may repeat "
                    "records. It was saved without a ShardedDataModule, or by one whose state_dict() leaves out "
                    "super()'s. Pass restore_position=False if that is intended.",
                    stacklevel=1,
                )
            elif self._was_offered_a_place and not is_scaling_batch_size():
                warnings.warn(
                    "restore_position=False goes back to the start of a pass, in the order that it had before, so "
                    "records that were trained on may come again. To go on with other data or weights, pass "
                    'on_change="continue" in its place.',
                    stacklevel=1,
                )
            restoring.rewrite_loops(trainer, epoch, 0, loops.current_progress(trainer))
            return loader.stream.fresh_pass(epoch), None
        progress = Progress(**state["trainer"])
        if self._attributes is not None:
            self._attributes.restore(state.get("attributes", {}))
        try:
            at = loader.stream.load(state, next_epoch=progress.closed)
        except ResumeError:
            if loader.stream.spec.options.continues or not (progress.closed and fetching.reloads(trainer)):
                raise
            # The unbroken run, too, would have started afresh on the data that it reloaded for this epoch.
            at = EpochPosition(state["epoch"] + 1, 0, PassPosition(state["pass"] + 1, loader.stream.spec.topology))
        spec = loader.stream.spec
        self._end_with_pass_if_last(loader, at.epoch)
        for callback in accumulation_schedulers(trainer) if at.done else ():
            # Lightning leaves that hook out in a resumed epoch.
            trainer.accumulate_grad_batches = callback.get_accumulate_grad_batches(at.epoch)
        if (saved := length_to_keep(trainer, state, spec)) and not spec.options.canonical_ranks:
            now = EpochLength.of(trainer, spec)
            at = at._replace(done=saved.done_on(now, at.done))
            _tell_of_epoch_length(saved, now)
        if progress.closed:
            progress = Progress(progress.batches, progress.logged_steps)
        left = 0 if progress.ended else loader.stream.steps_left(at)
        whole, total = loader.stream.epoch_steps, trainer.num_training_batches
        if whole is not None and left is not None and total <= whole:
            if total < whole:
                # A share of the epoch is a share of the records, whereas a number of steps stays one.
                done = whole - left if isinstance(trainer.limit_train_batches, float) else at.done
                left = min(left, max(int(total) - done, 0))
            at = at._replace(done=int(total) - left)
        if not progress.ended and at.done >= total:
            progress = replace(progress, ended=True, owes_validation=True)
        restoring.rewrite_loops(trainer, at.epoch, at.done, progress)
        self._make_up_for(state.get("unfinished", {}), state["epoch"])
        self._saved_pace = pace = dict(state.get("pace", {}))
        if pace:
            owed = (
                trainer.lr_scheduler_configs[number] for number in state.get("unfinished", {}).get("schedulers", ())
            )
            has_ticked = pace["is_on"] and any(config.interval == "step" for config in owed)
            pace["ticks"] = pace["ticks"] + has_ticked if at.epoch == state["epoch"] else 0
        if spec.options.canonical_ranks and trainer.is_global_zero:
            warn_of_another_global_batch(trainer, state, spec.world_size)
        return at, progress

    def _make_up_for(self, unfinished: Mapping[str, Any], epoch: int) -> None:
        """Does what Lightning had yet to do for a batch that was in the weights."""
        trainer = self.trainer
        if "global_step" in unfinished:
            loops.set_global_step(trainer, unfinished["global_step"])
        for number, config in enumerate(trainer.lr_scheduler_configs):
            if number in unfinished.get("schedulers", ()):
                trainer.lightning_module.lr_scheduler_step(config.scheduler, None)

        def step_schedulers(step: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
            if interval != "epoch" or update_plateau_schedulers or trainer.current_epoch != epoch:
                step(interval, update_plateau_schedulers)

        if unfinished.get("epoch_is_scheduled"):
            self._scheduled_epoch = epoch
            self._guard.wrappers.wrap(methods.scheduler_steps(trainer), step_schedulers)

    def _is_last_epoch(self, start: EpochPosition) -> bool:
        trainer = self.trainer
        updates = (trainer.num_training_batches - start.done) / trainer.accumulate_grad_batches
        out_of_steps = updates < math.inf and 0 <= trainer.max_steps <= trainer.global_step + updates
        return start.epoch + 1 == trainer.max_epochs or out_of_steps


def _has_a_place(state: Mapping[str, Any]) -> bool:
    return FORMAT_KEY in state and "trainer" in state


def _tell_of_epoch_length(saved: EpochLength, now: EpochLength) -> None:
    steps = saved.steps_on(now) or now.steps
    if steps != now.steps:
        # FSDP and DeepSpeed load a checkpoint only after `configure_optimizers`, which may ask for the length.
        warnings.warn(
            f"An epoch has {now.steps:,} batches, and would need {steps:,} for as many optimizer steps as before the "
            f"checkpoint. The Trainer took the length before it loaded that. Pass steps_per_epoch={steps}.",
            stacklevel=1,
        )
    elif now.given not in ("auto", steps):
        rank_zero_info(
            f"steps_per_epoch={now.given} was set for another accumulate_grad_batches. An epoch now has {steps:,} "
            "batches, so that it keeps its optimizer steps."
        )


def _check_is_whole(state: Mapping[str, Any]) -> None:
    if state.get("unfinished", {}).get("half_applied"):
        raise ResumeError(
            f"This checkpoint cannot resume exactly: {HALF_APPLIED}. Resume from an earlier one. {START_AFRESH}"
        )
