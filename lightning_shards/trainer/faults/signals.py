"""Has all ranks act together, between two steps, on what reaches each at its own time: a signal, or a clock.

Lightning's handlers run wherever the signal finds each rank. Those for SIGTERM and for SLURM's requeue call a
collective there, which hangs unless every rank is at the same line.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from lightning.pytorch import Trainer

from ...stream.loader import Loader
from ..agreement import TrainerAgreement
from ..internals import fetching, loops, methods
from ..internals.quirks import has_process_group, lightning_module
from ..internals.wrappers import Wrappers
from .failure import FailureHandler
from .step import StepWatch

PATIENCE = 10.0
"""Seconds that Ctrl-C waits for a step to end, and SIGTERM for a validation."""
# SLURM signals every rank, and not all in the same step.
_SAME_REQUEUE_WITHIN = 30.0

_LOG = logging.getLogger("lightning_shards")


class Signals:
    def __init__(self, trainer: Trainer, wrappers: Wrappers, watch: StepWatch, failures: FailureHandler) -> None:
        self._trainer, self._wrappers, self._watch, self._pid = trainer, wrappers, watch, os.getpid()
        self._failures = failures
        self._several = self._validates_after_step = False
        self._terminated_at: float | None = None
        self._requeue: Callable[..., None] | None = None
        self._requeue_signal, self._requeued_at = 0, -_SAME_REQUEUE_WITHIN
        self._second_interrupt: threading.Timer | None = None
        wrappers.wrap(methods.signal_setup(trainer), self._register)

    def close(self) -> None:
        if self._second_interrupt is not None:
            self._second_interrupt.cancel()

    def _register(self, register: Callable[[], None]) -> None:
        trainer, wrap = self._trainer, self._wrappers.wrap
        self._ranks, self._several = TrainerAgreement(trainer), has_process_group(trainer)
        if trainer.world_size > 1 and not self._several:
            return register()  # XLA's ranks have no means to agree.
        wrap(methods.sigterm_handler(trainer), self._on_sigterm)
        if trainer.state.fn != "fit":
            for step in methods.steps_outside_fit(trainer):
                wrap(step, self._before_step_outside_fit)
            wrap(methods.all_loops(trainer), self._run_outside_fit)
            return register()
        if choice := methods.timed_validation_choice(trainer):
            wrap(choice, self._choose_validation)
        self._requeue = getattr(*methods.requeue_handler(trainer))
        wrap(methods.requeue_handler(trainer), self._on_requeue)
        wrap(methods.sigterm_broadcast(trainer), lambda broadcast: None)
        wrap(methods.training_step(trainer), self._before_step)
        wrap(methods.validation_step(trainer), self._before_validation_step)
        wrap(methods.all_loops(trainer), self._run)
        register()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and os.name == "posix" and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_interrupt)  # Lightning puts all handlers back at the end.

    def _on_sigterm(self, notify: Callable[..., None], signum: int, frame: Any) -> None:
        self._terminated_at = self._terminated_at or time.monotonic()
        if not self._several:
            notify(signum, frame)
        else:
            _LOG.warning("Rank %d got SIGTERM. All ranks stop after their step.", self._trainer.global_rank)

    def _on_requeue(self, requeue: Callable[..., None], signum: int, frame: Any) -> None:
        if time.monotonic() - self._requeued_at >= _SAME_REQUEUE_WITHIN:
            self._requeue_signal = int(signum)

    def _on_interrupt(self, signum: int, frame: Any) -> None:
        waits = self._several or self._watch.is_half_applied
        if self._second_interrupt is not None or os.getpid() != self._pid or not waits:
            raise KeyboardInterrupt
        self._second_interrupt = threading.Timer(PATIENCE, signal.pthread_kill, (threading.get_ident(), signum))
        self._second_interrupt.daemon = True
        self._second_interrupt.start()
        if self._trainer.is_global_zero:
            _LOG.warning("Stopping after this step. Press Ctrl-C again to stop at once.")

    def _before_step(self, step: Callable[..., None], *args: Any) -> None:
        is_time = loops.is_time_to_validate(self._trainer)
        self._validates_after_step = self._act(self._terminated_at is not None, is_time)
        step(*args)

    def _choose_validation(self, choose: Callable[..., bool], *args: Any) -> bool:
        is_time = self._validates_after_step if self._several else loops.is_time_to_validate(self._trainer)
        return loops.choose_validation(self._trainer, partial(choose, *args), is_time)

    def _before_validation_step(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Only with our loaders do all ranks come here equally often.
        if all(isinstance(loader, Loader) for loader in fetching.loaders_in_use(self._trainer)["val"]):
            self._act(self._terminated_at is not None and time.monotonic() - self._terminated_at > PATIENCE)
        step(*args, **kwargs)

    def _run(self, run: Callable[[], Any]) -> Any:
        try:
            result = run()
            if self._several:
                # For a signal in the last step. A job that has finished is not requeued.
                self._requeue_signal = 0
                self._act(self._terminated_at is not None)
        finally:
            self.close()
        if self._second_interrupt is not None:
            raise KeyboardInterrupt
        return result

    def _before_step_outside_fit(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._stop_if_terminated()
        step(*args, **kwargs)

    def _run_outside_fit(self, run: Callable[[], Any]) -> Any:
        try:
            result = run()
        except Exception:
            if self._failures.another_was_terminated:
                self._terminate()  # This rank was in a collective with that one.
            raise
        self._stop_if_terminated()
        return result

    def _stop_if_terminated(self) -> None:
        """With nothing to save, the ranks need not stop at one step. A collective would tie each to the slowest."""
        if self._terminated_at is not None or self._failures.another_was_terminated:
            self._terminate()

    def _act(self, terminates: bool, validates: bool = False) -> bool:
        """Returns whether any rank `validates`.

        With several ranks this is a collective. It takes the place of one that Lightning makes at each step.
        """
        wishes = [self._requeue_signal, int(terminates), int(self._second_interrupt is not None), int(validates)]
        requeue_signal, stops, interrupts, any_validates = self._ranks.highest(wishes)
        if requeue_signal and self._requeue is not None:
            self._requeue_signal, self._requeued_at = 0, time.monotonic()
            self._requeue(requeue_signal, None)
        if interrupts:
            raise KeyboardInterrupt
        if stops:
            self._terminate()
        return bool(any_validates)

    def _terminate(self) -> NoReturn:
        loops.set_received_sigterm(self._trainer)
        raise lightning_module(self._trainer, "utilities.exceptions").SIGTERMException
