"""Which loaders Lightning holds, and how it takes batches from them."""

import math
import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from .device_loader import DeviceLoader
from .wrappers import Method, Wrappers


def reloads(trainer: Trainer) -> bool:
    """Whether Lightning asks for new loaders between epochs."""
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]


def is_reloading(trainer: Trainer) -> bool:
    """Whether Lightning is about to replace the training loader, as it does on all ranks together."""
    return trainer.fit_loop._combined_loader is not None and bool(trainer.fit_loop._should_reload_train_dl)


def loaders_in_use(trainer: Trainer) -> dict[str, list[Any]]:
    """The loaders that this run iterates, by stage."""
    validation = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    stages: dict[str, Any] = {
        "train": trainer.fit_loop,
        "val": validation,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    return {
        stage: [
            loader.loader if isinstance(loader, DeviceLoader) else loader
            for loader in getattr(loop._combined_loader, "flattened", [])
        ]
        for stage, loop in stages.items()
    }


def fetch_anew(trainer: Trainer) -> None:
    """Has Lightning iterate the training loader again, unless it is about to.

    It reads a loader without a length one batch ahead, and in the first epoch does so before it says which epoch.
    """
    fit_loop = trainer.fit_loop
    about_to = trainer.current_epoch > 0 and not fit_loop.is_resuming and not fit_loop.epoch_loop.restarting
    if fit_loop._data_fetcher is not None and not about_to:
        iter(fit_loop._data_fetcher)


def is_fetching(trainer: Trainer) -> bool:
    """Whether training has begun to take batches."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and fetcher._start_profiler == trainer.fit_loop.epoch_loop._on_before_fetch


def step_takes_iterator(trainer: Trainer) -> bool:
    """Then a step may take several batches, and Lightning's counters count steps."""
    return is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True)


def counts_on_a_length(trainer: Trainer) -> bool:
    """If not, Lightning reads a batch ahead to learn which is the last."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and fetcher.length is not None


def announce_last_batch(trainer: Trainer) -> None:
    """Of the one that is being fetched, where that comes before the length that Lightning counts on."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.length = fetcher.fetched + 1


def drop_length(trainer: Trainer, wrappers: Wrappers) -> None:
    """Has this epoch go on until the loader ends."""
    fit_loop: Any = trainer.fit_loop
    wrappers.set(fit_loop, "max_batches", math.inf)
    fit_loop._combined_loader.limits = [math.inf]
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1:
        trainer.val_check_batch = math.inf


def evaluated_loader(trainer: Trainer, dataloader_idx: int) -> Any:
    """None if a batch comes from several."""
    loop: Any = trainer._active_loop
    loaders = loop._combined_loader.flattened
    loader = loaders[dataloader_idx] if len(loaders) == 1 or loop._combined_loader._mode == "sequential" else None
    return loader.loader if isinstance(loader, DeviceLoader) else loader


def trainer_that_sets_up() -> Trainer | None:
    """A loader that was passed to a Trainer gets no other sign of it than this call of `iter`, on the stack."""
    frame = sys._getframe(2)
    if frame.f_code.co_name != "_check_dataloader_iterable" or frame.f_back is None:
        return None
    trainer: Trainer = frame.f_back.f_locals.get("trainer") or frame.f_back.f_locals["self"].trainer
    return trainer


def narrow_predictions(trainer: Trainer, wrappers: Wrappers, narrow: Callable[[], list[float]]) -> None:
    """`narrow` may change the loaders, and gives their new numbers of batches. The other hooks run even with none.

    It comes after the hooks at the start, which may yet load weights. Lightning would read a batch before those.
    """
    loop = trainer.predict_loop
    reset = loop.reset

    def reset_unread() -> None:
        limits, loop.max_batches = loop.max_batches, [0] * len(loop.max_batches)
        reset()
        loop.max_batches = limits

    def start(on_run_start: Callable[[], None]) -> None:
        on_run_start()
        loop.max_batches = narrow()
        reset()

    wrappers.set(loop, "reset", reset_unread)
    wrappers.wrap(Method(loop, "on_run_start"), start)
