"""Says which reader is stuck, while the training thread is stuck with it."""

import logging
import threading
from collections.abc import Callable
from time import perf_counter

from ..stream.loader import Loader

_LOG = logging.getLogger("lightning_shards")


class Watchdog:
    def __init__(self, loaders: Callable[[], list[Loader]], patience: float) -> None:
        self._loaders, self._patience = loaders, patience
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="DataMonitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        told = None
        while not self._stopped.wait(min(self._patience / 4, 1)):
            for loader in self._loaders():
                since = loader.stream.stats.waiting_since
                if since is not None and since != told and perf_counter() - since > self._patience:
                    told = since
                    _LOG.warning(_describe(loader, perf_counter() - since))


def _describe(loader: Loader, seconds: float) -> str:
    worker, status, spec = loader.stream.stats.waiting_for, loader.stream.stats.status, loader.stream.spec
    cause = "It waits for the other ranks, or is in the collate hook"
    if worker is not None and status is not None:
        cause = f"Its reader {worker} is {status.read(worker) or 'starting'}"
    return f"Rank {spec.rank} has had no {spec.hooks.split} batch for {seconds:.0f} s. {cause}."
