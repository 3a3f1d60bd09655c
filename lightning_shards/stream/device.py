"""Takes batches to their device, in threads and ahead of the step. All use of CUDA's streams is here."""

import copy
import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ..base.torch_internals import sparse_parts
from ..batching.collate import UnfinishedBatch

# To copy less than this takes the training thread less time than to wake another thread.
_LEAST_BYTES_FOR_A_THREAD = 256 << 10
_TEXT_OR_NUMBER = (str, bytes, int, float)


class Mover:
    """Runs jobs in threads that each have a stream, and hands their results to the thread that asks for them.

    Whatever Python those threads run, the training thread waits for, so they run little.
    """

    def __init__(self, device: torch.device, threads: int, pins: bool) -> None:
        self.device, self._pins, self._is_cuda = device, pins, device.type == "cuda"
        self._own, self._callers = threading.local(), torch.cuda.current_stream(device) if self._is_cuda else None
        self._threads = ThreadPoolExecutor(threads, "lightning-shards-device", _prepare, (self._own, device))

    def start(self, value: Any, then: Callable[[Any], Any] | None = None) -> Callable[[], Any]:
        """Call the answer for the moved value, or for what `then` made of it. The caller's stream may use that."""
        # MPS, for one, cannot be used from two threads.
        if self.device.type not in ("cpu", "cuda") or (then is None and _is_small(value)):
            return partial(self._moved, value, then)
        return partial(_hand_over, self._threads.submit(self._run, value, then, torch.is_inference_mode_enabled()))

    def stop(self) -> None:
        self._threads.shutdown()

    def _run(self, value: Any, then: Callable[[Any], Any] | None, is_inference: bool) -> tuple[Any, Any, list[Any]]:
        # A hook may write to the tensors, which torch allows only in the mode that they were made in.
        with torch.inference_mode() if is_inference else nullcontext():
            value, made = self._moved(value, then), vars(self._own).pop("made")
        if not self._is_cuda:
            return value, None, []
        # The inputs of a hook stay too, since some may have been made on the caller's stream.
        return value, self._own.stream.record_event(), made if then is None else [made, *_tensors_in(value, set())]

    def _moved(self, value: Any, then: Callable[[Any], Any] | None) -> Any:
        made = self._own.made = list[Any]()

        def move(one: Any) -> Any:
            made.append(one := self._move(one))
            return one

        value = with_tensors(value, move)
        return value if then is None else then(value)

    def _move(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            may_pin = self._pins and value.is_cpu and value.layout is torch.strided and not value.is_nested
            # torch keeps pinned memory from being used again until its copy is done.
            return (value.pin_memory() if may_pin else value).to(self.device, non_blocking=self._is_cuda)
        if isinstance(value, UnfinishedBatch):
            return value.finished(self.device, self._move)
        if self._callers is None:
            return value.to(self.device)
        # Its tensors may be out of sight, so they are made on the stream that will use them.
        with torch.cuda.stream(self._callers):
            value = value.to(self.device)
        torch.cuda.current_stream(self.device).wait_stream(self._callers)
        return value


class IdleClock:
    """How much of the training thread's waiting a GPU has felt. It works on while that thread waits."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda, self._ended, self._seconds = device.type == "cuda", None, 0.0
        self._gaps: deque[tuple[Any, Any, float]] = deque()

    def step_ends(self) -> None:
        self._ended = self._mark()

    def step_begins(self, waited: float) -> None:
        if self._ended is None:
            self._seconds += waited
        else:
            self._gaps.append((self._ended, self._mark(), waited))
        while self._gaps and self._gaps[0][1].query():
            ended, began, waited = self._gaps.popleft()
            self._seconds += min(ended.elapsed_time(began) / 1000, waited)

    def take(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _mark(self) -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) if self._is_cuda else None


def _prepare(own: threading.local, device: torch.device) -> None:
    if device.type == "cuda":
        torch.set_num_threads(1)  # For this thread only.
        # A new thread's device would be the first one on every rank.
        torch.cuda.set_device(device)
        own.stream = torch.cuda.Stream(device)
        torch.cuda.set_stream(own.stream)


def _hand_over(future: Any) -> Any:
    value, event, used = future.result()
    if event is not None:
        stream = torch.cuda.current_stream(event.device)
        stream.wait_event(event)
        for tensor in used:
            for part in (
                _dense_parts(tensor) if isinstance(tensor, torch.Tensor) and tensor.device == event.device else ()
            ):
                # Otherwise a later batch would get its memory once Python lets go, while the step still reads it.
                part.record_stream(stream)
    return value


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same containers, with `change` applied to what Lightning would move: whatever has a method `to`."""
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    inner = partial(with_tensors, change=change)
    if isinstance(value, torch.Tensor | UnfinishedBatch) or callable(getattr(type(value), "to", None)):
        return change(value)
    if isinstance(value, list | tuple) and not _is_text(value):
        items = list(map(inner, value))
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({key: inner(item) for key, item in value.items()})
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        other = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(other, field.name, inner(getattr(value, field.name)))
        return other
    return value


def _is_small(value: Any) -> bool:
    return sum(tensor.numel() * tensor.itemsize for tensor in _tensors_in(value, set())) < _LEAST_BYTES_FOR_A_THREAD


def _is_text(values: Any) -> bool:
    """Or numbers. Such a list may be long."""
    return all(issubclass(kind, _TEXT_OR_NUMBER) for kind in set(map(type, values)))


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, (*_TEXT_OR_NUMBER, type, torch.nn.Module)):
        seen.add(id(value))
        if isinstance(value, list | tuple):
            inside = () if _is_text(value) else value
        else:
            inside = list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values())
        for item in inside:
            yield from _tensors_in(item, seen)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """`record_stream` takes only those."""
    if tensor.is_nested:
        return [tensor.values(), *(one for one in vars(tensor).values() if isinstance(one, torch.Tensor))]
    return [tensor] if tensor.layout is torch.strided else sparse_parts(tensor)
