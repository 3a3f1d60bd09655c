"""Ends a rank of `ddp_spawn`, `ddp_fork` or `ddp_notebook` as any other rank ends.

Lightning handles their exceptions only in the parent, which has nothing to save. And if the ranks exit with code 0 and
no result, as on SIGTERM, the parent waits for that result for ever.
"""

import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from .loops import is_spawned
from .quirks import lightning_module
from .wrappers import Method, Wrappers


def handle_exceptions_in_rank(trainer: Trainer, wrappers: Wrappers) -> None:
    if is_spawned(trainer):
        wrappers.wrap(_whole_run(trainer), partial(_run, trainer))


def _run(trainer: Trainer, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return run(*args, **kwargs)
    except BaseException as error:
        if is_interrupt := isinstance(error, KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        _end_after(trainer, error)
        if not (is_interrupt or (isinstance(error, SystemExit) and not error.code)):
            raise
        setattr(*_result_for_parent(trainer), partial(_RaisedInParent, type(error)))
        return None


def _whole_run(trainer: Trainer) -> Method:
    """From setting up the strategy to the `teardown` hooks."""
    return Method(trainer, "_run")


def _result_for_parent(trainer: Trainer) -> Method:
    return Method(trainer.strategy.launcher, "_collect_rank_zero_results")


def _end_after(trainer: Trainer, error: BaseException) -> None:
    """Calls the `on_exception` hooks, and tears down."""
    lightning_module(trainer, "trainer.call")._interrupt(trainer, error)
    trainer._teardown()


class _RaisedInParent:
    """A result that raises when it is unpickled, which the parent does once all ranks have ended."""

    def __init__(self, kind: type[BaseException], *_: Any) -> None:
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, (self._kind,)


def _raise(kind: type[BaseException]) -> None:
    raise kind
