"""Every private name of torch that this package uses. torch is imported on use, since sources work without it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

OWN_GROUP = "lightning_shards"


def pin_memory(value: Any) -> Any:
    """As `DataLoader` pins a batch."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(value)


def plain_tensors(tensor: Any) -> list[Any]:
    """Those that hold the values of a tensor of any kind. For a sharded one this is a collective."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in plain_tensors(getattr(tensor, name))]
    return [tensor.dequantize() if tensor.is_quantized else tensor.to_dense()]


def default_store() -> Any:
    """The key-value store of the default process group."""
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def set_worker_info(**info: Any) -> None:
    """Has `get_worker_info()` give these, as in a `DataLoader`'s worker."""
    from torch.utils.data._utils import worker

    worker._worker_info = worker.WorkerInfo(**info)


@contextmanager
def without_worker_info() -> Iterator[None]:
    """Has `get_worker_info()` give None."""
    worker: Any = sys.modules.get("torch.utils.data._utils.worker") or SimpleNamespace(_worker_info=None)
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


def collectives_begun() -> dict[str, int]:
    """How many this process has begun in each of its process groups, by name. Only gloo, NCCL and UCC count them.

    Our own groups are left out. Their counts include messages, of which a rank may await one more than another.
    """
    counts = {}
    for group, name in list(sys.modules["torch.distributed"].distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):
            if group.group_desc != OWN_GROUP:
                counts[name] = group._get_sequence_number_for_group()
    return counts


def is_compiled(module: Any, method: str) -> bool:
    """Whether `torch.compile` was applied to the module, to its `forward` or to that method."""
    methods = (getattr(module, name, None) for name in ("forward", method))
    return module._compiled_call_impl is not None or any(hasattr(one, "_torchdynamo_orig_callable") for one in methods)


def end_to_end(tensors: list[Any]) -> Any:
    """One flat tensor of them all, made in one call."""
    import torch

    return torch._utils._flatten_dense_tensors(tensors)


def sparse_parts(tensor: Any) -> list[Any]:
    """The dense tensors that hold a sparse one."""
    layout = str(tensor.layout)
    if layout.endswith("coo"):
        return [tensor._indices(), tensor._values()]
    if layout.endswith("r"):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
