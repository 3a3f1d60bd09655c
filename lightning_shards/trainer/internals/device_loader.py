"""A loader under a strategy that wraps it, as XLA's does to move batches to the device in a thread.

That thread starts at `iter()`, before Lightning has announced the epoch. It reads on after Lightning has stopped,
and an error in it only ends the epoch. So each iteration gets a wrapper of its own, which can be cut off.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from ...stream.loader import Loader


class DeviceLoader:
    def __init__(self, loader: Loader, wrap: Callable[[Any], Iterable[Any]]) -> None:
        self.loader, self._wrap = loader, wrap
        self._iteration: _Iteration | None = None

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    @property
    def batch_sampler(self) -> Any:
        return SimpleNamespace(sampler=self, batch_size=self.loader.batch_sampler.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self.halt()
        self.loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.halt()
        iteration = self._iteration = _Iteration(self.loader)
        yield from self._wrap(iteration)
        if iteration.error is not None:
            raise iteration.error

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def halt(self) -> None:
        """Once this returns, no thread uses the loader."""
        if self._iteration is not None:
            self._iteration.halt()


class _Iteration:
    def __init__(self, loader: Loader) -> None:
        self.dataset, self.batch_sampler = loader.dataset, loader.batch_sampler
        self.error: BaseException | None = None
        self._loader, self._batches, self._turn = loader, iter(loader), threading.Lock()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with self._turn:
            try:
                return next(self._batches)
            except StopIteration:
                raise
            except BaseException as error:
                self.error = error
                raise StopIteration from None

    def halt(self) -> None:
        with self._turn:
            self._batches = iter(())
