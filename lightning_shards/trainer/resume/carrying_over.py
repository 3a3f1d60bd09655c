"""What a new training loader takes over from the last one, or from a checkpoint: the place, and the length of an epoch.

`steps_per_epoch` counts batches. A resume with another accumulation has to keep the optimizer's steps instead.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from ...spec.estimates import with_saved_estimates
from ...spec.spec import Spec
from ...stream.loader import Loader
from ...stream.state import EpochPosition, dump_state, order_options
from ..agreement import TrainerAgreement
from ..internals import fetching
from ..internals.quirks import accumulation_schedulers


class EpochLength(NamedTuple):
    given: int | str | None
    """The option."""
    steps: int
    """The batches on each rank that it stands for."""
    accumulate: int
    global_batch: int
    """The records or tokens in one step of the optimizer."""

    @classmethod
    def of(cls, trainer: Trainer, spec: Spec) -> "EpochLength":
        accumulate = int(trainer.accumulate_grad_batches)
        global_batch = int(spec.world_size * spec.collator.policy.capacity * accumulate)
        return cls(spec.options.steps_per_epoch, spec.steps_per_epoch or 0, accumulate, global_batch)

    def steps_on(self, now: "EpochLength") -> int | None:
        """How long an epoch is after a resume. None means as the option says."""
        if now.given != self.given:
            return None
        if now.global_batch == self.global_batch:
            return -(-self.steps * now.accumulate // self.accumulate)
        return None if now.given == "auto" else self.steps

    def done_on(self, now: "EpochLength", done: int) -> int:
        """So many of this epoch's batches, as batches of the resumed run."""
        if now.global_batch == self.global_batch:
            return -(-done * now.accumulate // self.accumulate)
        if now.given == "auto":
            return done * now.steps // self.steps // now.accumulate * now.accumulate
        return done


def length_to_keep(trainer: Trainer, state: Mapping[str, Any], spec: Spec) -> EpochLength | None:
    """None also where the unbroken run, too, would have estimated anew: at a reload of other data."""
    if "epoch_length" not in state or not (spec.steps_per_epoch or spec.estimates_steps):
        return None
    is_reload = state["trainer"]["closed"] and fetching.reloads(trainer) and state["data"] != spec.fingerprint()
    return None if is_reload and spec.estimates_steps else EpochLength(**state["epoch_length"])


def steps_after_resume(trainer: Trainer, state: Mapping[str, Any], spec: Spec) -> int | None:
    """In an epoch. None means as the option says."""
    saved = length_to_keep(trainer, state, spec)
    if saved is None or not (ranks := spec.options.canonical_ranks):
        return saved and saved.steps_on(EpochLength.of(trainer, spec))
    had: int = state.get("canonical", {}).get("world_size", 0)
    is_alike = (
        state["topology"][0] == ranks and saved.global_batch == had * spec.collator.policy.capacity * saved.accumulate
    )
    return saved.steps * had // spec.world_size if is_alike and saved.given == "auto" and spec.estimates_steps else None


def like_the_last(spec: Spec, last: Spec) -> Spec:
    """With its estimates and its length of an epoch, where those still hold."""
    spec = spec.in_form_of(last.fingerprint())
    same_data = last.fingerprint() == spec.fingerprint()
    if same_data:
        lengths = last.estimates.lengths if last.options.batching == spec.options.batching else None
        spec = with_saved_estimates(spec, last.estimates._replace(lengths=lengths)._asdict())
    if spec.options.steps_per_epoch == "auto" and not (same_data and last.options == spec.options):
        return spec
    is_alike = (last.options.steps_per_epoch, last.turns) == (spec.options.steps_per_epoch, spec.turns)
    return spec.but(epoch_steps=last.epoch_steps) if is_alike else spec


def carried_over(ranks: TrainerAgreement, last: Loader, loader: Loader, at: EpochPosition) -> EpochPosition:
    """Where the new loader starts, given where the last one would have."""
    old, new, position = last.stream.spec, loader.stream.spec, at.position
    if not new.options.continues and _order_of(old) != _order_of(new):
        fresh = position.next_pass() if position.is_begun else position
        return at._replace(position=fresh.new_phase(new.topology))
    loads = new.options.continues or old.history or old.estimates.lengths != new.estimates.lengths
    moved = old.topology != new.topology or old.options != new.options
    at = with_all_buffers(ranks, at) if loads or moved else at
    if loads:
        at = loader.stream.load(dump_state(old, at))
    return at._replace(position=at.position.new_phase(new.topology)) if moved else at


def with_all_buffers(ranks: TrainerAgreement, at: EpochPosition) -> EpochPosition:
    """A collective. In a large job, only rank 0 knows what each rank holds."""
    if not (at.position.buffers and ranks.only_first_saves):
        return at
    return at._replace(position=at.position._replace(buffers=ranks.of_first(at.position.buffers)))


def _order_of(spec: Spec) -> object:
    return spec.seed, order_options(spec), spec.fingerprint()


def warn_of_another_global_batch(trainer: Trainer, state: Mapping[str, Any], world_size: int) -> None:
    """With `canonical_ranks`. On the same ranks, another accumulation is taken to be meant."""
    saved = state.get("canonical", {})
    if (
        "accumulate" not in saved
        or saved["world_size"] == world_size
        or not trainer.lightning_module.automatic_optimization
        or accumulation_schedulers(trainer)
    ):
        return
    had, has = saved["world_size"] * saved["accumulate"], world_size * trainer.accumulate_grad_batches
    if had != has:
        cure = f"accumulate_grad_batches={had // world_size}" if had % world_size == 0 else "fewer ranks"
        warnings.warn(
            f"An optimizer step had {had} batches before the checkpoint, and has {has} now, so this is not the same "
            f"run despite canonical_ranks. To keep it, resume with {cure}.",
            stacklevel=1,
        )
