"""Knows the batch in hand, and keeps one that must not count out of gradients, torchmetrics and predictions.

The step still runs on such a batch, since the other ranks wait for it in collectives.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from ...batching.fields import has_no_label
from ...stream.loader import Loader
from ..internals import fetching, loops, methods
from ..internals.quirks import lightning_module
from ..internals.wrappers import Method, Wrappers


class BatchInHand:
    def __init__(self, trainer: Trainer, wrappers: Wrappers) -> None:
        self._trainer = trainer
        self.training_loader: Loader | None = None
        self.is_in_step = self.is_padding = self._has_no_label = False
        self.records = 1
        self._until_step_ends: ExitStack | None = None
        wrappers.wrap(methods.training_step(trainer), self._train)
        wrappers.wrap(Method(trainer.strategy, "batch_to_device"), self._to_device)
        wrappers.wrap(Method(trainer.strategy, "training_step"), self._loss)
        wrappers.wrap(Method(trainer.strategy, "backward"), self._backward)
        for step in methods.evaluation_steps(trainer):
            wrappers.wrap(step, self._evaluate)

    def is_void(self, value: torch.Tensor) -> bool:
        """Whether a loss or a logged value is to add nothing. A mean over no labels is NaN."""
        return self.is_padding or (self._has_no_label and bool(value.isnan().all()))

    def _train(self, advance: Callable[..., None], *args: Any) -> None:
        with ExitStack() as stack:
            stack.callback(self._let_go)
            self._until_step_ends = stack
            advance(*args)

    def _to_device(self, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """The first that a training step does with its batch."""
        if self._until_step_ends is not None and not self.is_in_step:
            is_alone = len(fetching.loaders_in_use(self._trainer)["train"]) == 1
            self._take(batch, self.training_loader if is_alone else None, loops.batches_begun(self._trainer))
            if self.is_padding:
                self._until_step_ends.enter_context(_metrics_put_back(self._trainer))
        return move(batch, *args, **kwargs)

    def _evaluate(self, step: Callable[..., None], batch: Any, batch_idx: int, dataloader_idx: int, *more: Any) -> None:
        trainer = self._trainer
        with ExitStack() as until_step_ends:
            until_step_ends.callback(self._let_go)
            self._take(batch, None if batch is None else fetching.evaluated_loader(trainer, dataloader_idx), batch_idx)
            if self.is_padding:
                until_step_ends.enter_context(_metrics_put_back(trainer))
            if self.is_padding and trainer.predicting:
                until_step_ends.enter_context(_prediction_dropped(trainer, dataloader_idx))
            step(batch, batch_idx, dataloader_idx, *more)

    def _take(self, batch: Any, loader: Any, batch_idx: int) -> None:
        self.is_in_step, self._has_no_label = True, has_no_label(batch)
        if isinstance(loader, Loader) and batch_idx in loader.stream.recent:
            known = loader.stream.recent[batch_idx]
            self.is_padding, self.records = known.is_padding, len(known.ids)
            self._has_no_label |= known.has_no_label

    def _let_go(self) -> None:
        self.is_in_step = self.is_padding = self._has_no_label = False
        self.records, self._until_step_ends = 1, None

    def _loss(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """So that callbacks see no NaN either."""
        output = step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if self.is_padding or not (isinstance(loss, torch.Tensor) and self.is_void(loss)):
            return output
        # From here on, it is a batch like padding.
        self.is_padding, loss = True, loss.nan_to_num()
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _backward(self, backward: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_void(loss):
            return backward(loss, *args, **kwargs)
        # The factor works under any strategy. The hooks also stop a NaN, which it would let through.
        with ExitStack() as hooks:
            for weight in self._trainer.lightning_module.parameters():
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(torch.zeros_like))
            return backward(loss * 0, *args, **kwargs)


@contextmanager
def _metrics_put_back(trainer: Any) -> Iterator[None]:
    """In place, since the metrics of a collection may share their state."""
    held = (value for callback in trainer.callbacks for value in vars(callback).values())
    holders = [trainer.lightning_module, *(value for value in held if isinstance(value, torch.nn.Module))]
    saved = [
        (metric, name, state, state.clone() if isinstance(state, torch.Tensor) else list(state))
        for holder in holders
        for metric in holder.modules()
        if isinstance(metric, Metric)
        for name, state in metric.metric_state.items()
    ]
    try:
        yield
    finally:
        for metric, name, state, before in saved:
            with torch.inference_mode(isinstance(state, torch.Tensor) and state.is_inference()), torch.no_grad():
                state[... if isinstance(state, torch.Tensor) else slice(None)] = before
            setattr(metric, name, state)


@contextmanager
def _prediction_dropped(trainer: Any, dataloader_idx: int) -> Iterator[None]:
    kept, muted = loops.kept_predictions(trainer, dataloader_idx), Wrappers()
    count = len(kept)
    for callback in trainer.callbacks:
        if isinstance(callback, lightning_module(trainer, "callbacks").BasePredictionWriter):
            muted.set(callback, "write_on_batch_end", lambda *args, **kwargs: None)
    try:
        yield
    finally:
        muted.undo()
        del kept[count:]
