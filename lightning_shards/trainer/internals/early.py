"""What a run has no hook for: its checkpoint before Lightning loads it, and the way back to `ddp_spawn`'s parent."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from lightning.pytorch import Trainer

from . import loops


def states_in_checkpoint(trainer: Trainer) -> list[dict[str, Any]]:
    """Of the run's `ckpt_path`: those of a DataModule of any name, and of the training loaders, among other dicts."""
    run = _locals_of("_run", "ckpt_path")
    if run.get("self") is not trainer or not (path := run["ckpt_path"]):
        return []
    checkpoint: dict[str, Any] = {}
    # FSDP and DeepSpeed save folders.
    files = [*Path(path).glob("meta.pt"), *Path(path).glob("*/*model_states.pt")] if Path(path).is_dir() else [path]
    for file in files[:1]:
        with suppress(UnpicklingError):  # Lightning says why, or its strategy has another way to read it.
            checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(
                file, map_location="meta", weights_only=run.get("weights_only")
            )
    loaders = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", ())
    return [state for state in (*checkpoint.values(), *loaders) if isinstance(state, dict)]


def tell_parent(trainer: Trainer, at_the_end: Callable[[], Any], take: Callable[[Any, Any], None]) -> None:
    """In a spawned rank. The parent calls `take` with its own DataModule, and what rank 0's `at_the_end` gave."""
    if loops.is_spawned(trainer):
        launcher: Any = trainer.strategy.launcher
        usual = launcher.get_extra_results
        launcher.get_extra_results = lambda its: {**usual(its), __name__: _Parcel(take, at_the_end())}


class _Parcel:
    """It is delivered when it is unpickled, since no code of ours runs in the parent otherwise."""

    def __init__(self, *content: Any) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._content


def _deliver(take: Callable[[Any, Any], None], value: Any) -> None:
    for argument in _locals_of("launch", "return_queue")["args"]:
        if hasattr(type(argument), "fit_data") and hasattr(argument, "_shards_ties"):
            take(argument, value)


def _locals_of(function: str, variable: str) -> dict[str, Any]:
    """Of the innermost call of a function with this name and such a variable."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function)
    return next((frame.f_locals for frame in frames if variable in frame.f_locals), {})
