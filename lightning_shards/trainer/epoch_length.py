"""`steps_per_epoch` counts batches. A resume with another accumulation has to keep the optimizer's steps instead."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from ..loading.spec import Spec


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

    @classmethod
    def saved_in(cls, state: Mapping[str, Any]) -> "EpochLength | None":
        return cls(**state["epoch_length"]) if "epoch_length" in state else None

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
