"""All that is wrapped around a Trainer, from the moment that it takes a DataModule until it tears down."""

from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakSet

from lightning.pytorch import Trainer

from ...finding import Listings
from ...stream.loader import Loader
from ..exact.batches import BatchInHand
from ..exact.logs import ExactLogs
from ..internals import methods
from ..internals.device_loader import DeviceLoader
from ..internals.quirks import accumulated_by_strategy, overrides_strategy
from ..internals.spawned import handle_exceptions_in_rank
from ..internals.wrappers import Method, Wrappers
from ..resume.pace import Pace
from ..run import Run
from .failure import FailureHandler
from .signals import Signals
from .step import StepWatch


class Guard:
    """It relies on none of the DataModule's hooks, which a subclass may override, or fail in."""

    _OPEN: ClassVar[dict[int, "Guard"]] = {}

    @classmethod
    def of(cls, trainer: Trainer) -> "Guard":
        """The DataModule and the loaders that were made by hand share one."""
        return cls._OPEN.get(id(trainer)) or cls._OPEN.setdefault(id(trainer), cls(trainer))

    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Trainer | None = trainer
        """None once it is closed."""
        self.wrappers = wrappers = Wrappers()
        self.watch = StepWatch(trainer, wrappers)
        self.failures = FailureHandler(trainer, wrappers, self.watch)
        self._signals = Signals(trainer, wrappers, self.watch, self.failures)
        handle_exceptions_in_rank(trainer, wrappers)
        self.batch = BatchInHand(trainer, wrappers)
        self._logs = ExactLogs(trainer, wrappers, self.batch)
        self.pace: Pace | None = None
        """From when a training loader of ours is in use."""
        self.run: Run | None = None
        self.owns_run = False
        """True if no DataModule is there to end it."""
        self.listings = Listings()
        """What `prepare_data` has listed."""
        self._device_loaders: WeakSet[DeviceLoader] = WeakSet()
        wrappers.wrap(methods.teardown(trainer), self._teardown)
        if trainer.strategy.handles_gradient_accumulation:
            wrappers.wrap(methods.zero_grad_choice(trainer), self._choose_zero_grad)
        self._wraps_loaders = overrides_strategy(trainer, "process_dataloader")
        wrappers.wrap(Method(trainer.strategy, "process_dataloader"), self._process_loader)

    def take_listings(self) -> Listings:
        listings, self.listings = self.listings, Listings()
        return listings

    def halt_reading(self) -> None:
        for loader in self._device_loaders:
            loader.halt()

    def close(self) -> None:
        self._OPEN.pop(id(self.trainer), None)
        self.trainer = None
        self._logs.close()
        if self.run is not None and self.owns_run:
            self.run.close()
        self.wrappers.undo()
        self._signals.close()
        self.halt_reading()
        self.failures.close()

    def _teardown(self, teardown: Callable[[], None]) -> None:
        self.close()
        teardown()

    def _choose_zero_grad(self, choose: Callable[..., Any], *args: Any) -> Any:
        """Lightning counts from the start of the epoch, and would clear what DeepSpeed has yet to apply."""
        return None if self.trainer and accumulated_by_strategy(self.trainer) else choose(*args)

    def _process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        if not isinstance(loader, Loader) and self.run is not None and self.run.trainer.training:
            # Beside another loader, ours must not hold the epoch to its own length.
            self.run.limit.give_back()
        if not (self._wraps_loaders and isinstance(loader, Loader)):
            return process(loader)
        self._device_loaders.add(processed := DeviceLoader(loader, process))
        return processed
