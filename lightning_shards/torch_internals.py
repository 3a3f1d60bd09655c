"""Every private name of torch that this package uses. torch is imported on use, since sources work without it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any


def new_shared_storage(size: int) -> Any:
    import torch

    return torch.UntypedStorage._new_shared(size)


def pin_memory(value: Any) -> Any:
    """As `DataLoader` pins a batch."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(value)


def default_store() -> Any:
    """The key-value store of the default process group."""
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def stop_workers(loader: Any) -> None:
    """Ends a `DataLoader`'s persistent workers, even if a traceback still refers to its iterator."""
    running, loader._iterator = loader._iterator, None
    if running is not None:
        running._shutdown_workers()


def worker_pids(loader: Any) -> list[int]:
    return [process.pid for process in getattr(loader._iterator, "_workers", [])]


@contextmanager
def without_worker_info() -> Iterator[None]:
    """Has `get_worker_info()` give None."""
    worker: Any = sys.modules.get("torch.utils.data._utils.worker") or SimpleNamespace(_worker_info=None)
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info
