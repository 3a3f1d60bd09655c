"""Keeps what callbacks do after an exception from hanging the job, or from writing a checkpoint that is wrong.

Lightning's checkpoints end in a barrier. After an exception on one rank, the others are in another collective.
"""

import logging
import sys
import traceback
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer

from ...base.torch_internals import collectives_begun
from ..internals import loops, methods
from ..internals.quirks import has_process_group, saves_in_parts
from ..internals.wrappers import Method, Wrappers
from .failure_notices import FailureNotices
from .step import StepWatch

HALF_APPLIED = "the optimizer was stopped in the middle of an update, so only some of the weights have that batch"

_LONGEST_ERROR = 2000
_LOG = logging.getLogger("lightning_shards")


class FailureHandler:
    def __init__(self, trainer: Trainer, wrappers: Wrappers, watch: StepWatch) -> None:
        self._trainer, self._wrappers, self._watch = trainer, wrappers, watch
        self._notices: FailureNotices | None = None
        self._error: BaseException | None = None
        self._has_begun = False
        strategy = trainer.strategy
        wrappers.wrap(Method(strategy, "setup_environment"), self._connect)
        wrappers.wrap(methods.all_loops(trainer), self._run)
        wrappers.wrap(Method(trainer, "save_checkpoint"), self._save_checkpoint)
        wrappers.wrap(Method(strategy, "save_checkpoint"), self._write_checkpoint)
        wrappers.wrap(Method(strategy, "barrier"), self._barrier)
        for name in "broadcast", "reduce_boolean_decision":
            wrappers.wrap(Method(strategy, name), self._collective)

    def notice(self, error: BaseException) -> None:
        """Tells the other ranks. Only the first call counts."""
        if self._error is not None:
            return
        self._error = error
        if self._notices is not None:
            text = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR]
            first = self._notices.post(text.encode(errors="replace").decode())
            if isinstance(error, Exception) and first:
                error.add_note(first)
            elif isinstance(error, Exception):
                # The launcher may kill this process before Python gets to print it.
                _LOG.error("Rank %d has failed: %s", self._trainer.global_rank, text)

    @property
    def another_was_terminated(self) -> bool:
        """Whether SIGTERM has stopped a rank. The news takes up to a second, unless this rank has failed."""
        return self._notices is not None and (self._notices.outcome or "").endswith(".SIGTERMException")

    def close(self) -> None:
        notices, self._notices, self._error = self._notices, None, None
        if notices is not None:
            notices.close()

    def _connect(self, set_up: Callable[[], None]) -> None:
        set_up()
        if has_process_group(self._trainer):
            self._notices = FailureNotices(self._trainer.strategy.broadcast(uuid.uuid4().hex))

    def _run(self, run: Callable[[], Any]) -> Any:
        self._has_begun = True
        try:
            return run()
        except BaseException as error:
            self.notice(error)
            # Left on, these would point `last.ckpt` at a file that is never written.
            savers = [c for c in self._trainer.checkpoint_callbacks if getattr(c, "save_on_exception", False)]
            if savers and not self._may_save():
                for saver in savers:
                    self._wrappers.set(saver, "save_on_exception", False)
            raise

    def _has_failed(self) -> bool:
        if self._trainer.interrupted and (error := sys.exception()):
            self.notice(error)
        return self._error is not None

    @cached_property
    def _is_alone(self) -> bool:
        """Whether a collective would find no partner. It waits a little for the other ranks."""
        if self._notices is None or self._error is None:
            return False
        lines = [line for _, line in traceback.walk_tb(self._error.__traceback__)]
        # The outer frames depend on when this is asked.
        place = type(self._error).__name__, lines[-3:], loops.counts(self._trainer), self._watch.is_half_applied
        # One line may stand for many collectives, as a backward pass does for those of each layer.
        begun = {f"group {name}": str(count) for name, count in collectives_begun().items()}
        return not self._notices.all_failed_at({"place": repr(place), **begun})

    def _may_save(self) -> bool:
        if self._watch.is_half_applied:
            reason = HALF_APPLIED
        elif self._trainer.ckpt_path and not self._has_begun:
            reason = "the one that the run starts from was not yet fully loaded"
        elif saves_in_parts(self._trainer) and self._is_alone:
            reason = "each rank holds a part of it, and the ranks have not all stopped at the same place"
        else:
            return True
        _LOG.warning("No checkpoint is saved for this exception: %s. Resume from the last one.", reason)
        return False

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._has_failed() or self._may_save():
            save(*args, **kwargs)

    def _write_checkpoint(self, write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._notices is None or not self._has_failed():
            return write(*args, **kwargs)
        self._notices.set_status("writing")
        try:
            write(*args, **kwargs)
        finally:
            self._notices.set_status("failed")

    def _barrier(self, barrier: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._notices is None or not (self._has_failed() and self._is_alone):
            barrier(*args, **kwargs)
        else:
            self._notices.wait_for_rank_zero()

    def _collective(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A rank that is alone keeps its own value."""
        if self._has_failed() and self._is_alone:
            return args[0] if args else kwargs.get("obj", kwargs.get("decision"))
        return collective(*args, **kwargs)
