"""Where a loader's batches go, and what follows from that."""

import warnings
from typing import NamedTuple

import torch

from ..base.errors import OptionError
from ..contract import IndexedSource
from ..reading.images.gpu import why_no_decoder
from ..spec.spec import Spec

CPU = torch.device("cpu")


class Target(NamedTuple):
    device: torch.device = CPU
    """On which the loader gives its batches."""
    ends_on_cuda: bool = False
    """Also if something else takes them there."""

    @classmethod
    def on(cls, device: torch.device | str | None) -> "Target":
        device = torch.device(device or CPU)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return cls(CPU if device.type == "cpu" else device, device.type == "cuda")


def pins(spec: Spec, target: Target) -> bool:
    if spec.options.pin_memory is None:
        return target.ends_on_cuda
    if not (spec.options.pin_memory and torch.accelerator.is_available()):
        return False
    if getattr(torch.accelerator.current_accelerator(), "type", None) == "mps":
        warnings.warn("pin_memory=True has no effect on MPS, where torch cannot pin memory.", stacklevel=1)
        return False
    return True


def gpu_share(spec: Spec, target: Target) -> float | None:
    """Of the pictures, which the GPU decodes. None means as many as the workers cannot do."""
    options = spec.options
    if options.images is None or options.images.device == "cpu":
        return 0.0
    obstacle = _obstacle(spec, target)
    if options.images.device == "auto":
        # The GPU may find a picture broken when it is too late to leave it out.
        return 0.0 if obstacle or options.on_error != "raise" else None
    if obstacle:
        raise OptionError(f'Images(device="cuda") cannot be used: {obstacle}. Use device="auto".')
    return 1.0


def _obstacle(spec: Spec, target: Target) -> str | None:
    if target.device.type != "cuda":
        return f"the loader gives its batches on {target.device}"
    if spec.hooks.collate or spec.options.batching:
        return "`collate` and `batching` need the pixels on the CPU"
    if not isinstance(spec.opened, IndexedSource) or spec.dispatches:
        return f'with sharding="{spec.options.sharding}", a broken picture could not be named'
    return why_no_decoder()
