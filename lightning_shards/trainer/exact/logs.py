"""Makes what a step gives `self.log` exact over all ranks, with or without `sync_dist`.

Lightning averages the ranks' counts and rounds down, or else reports one rank's share. So each rank only sums its own
values here, and the ranks exchange their sums once, after the last batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..agreement import TrainerAgreement
from ..internals import methods, results
from ..internals.wrappers import Method, Wrappers
from .batches import BatchInHand

# By reduction: the value that changes nothing, and how the ranks' totals combine.
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
_COMBINE: dict[str, Callable[..., float]] = {"mean": sum, "sum": sum, "max": max, "min": min}


class ExactLogs:
    def __init__(self, trainer: Trainer, wrappers: Wrappers, batch: BatchInHand) -> None:
        self._trainer, self._batch = trainer, batch
        self._logged: dict[int, dict[tuple[str, str], dict[str, Any]]] = defaultdict(dict)
        """By collection, and by hook and name: the arguments of what has been logged for this epoch."""
        results.forget_numbers(trainer)
        for collection in results.collections_of(trainer):
            wrappers.wrap(Method(collection, "log"), partial(self._log, collection))
        wrappers.wrap(methods.end_of_batches(trainer), self._combine)

    def close(self) -> None:
        results.forget_numbers(self._trainer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(self, collection: Any, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        reduction = _name_of(options["reduce_fx"])
        if not (self._batch.is_in_step and isinstance(value, torch.Tensor) and reduction in _NEUTRAL):
            return log(hook, name, value, **options)
        shown, weight = value, options.pop("batch_size")
        if self._batch.is_void(value) or (reduction == "mean" and weight is not None and weight == 0):
            value, weight = torch.full_like(value, _NEUTRAL[reduction], dtype=_float_type(value)), 0
        if options["rank_zero_only"] or options["sync_dist_group"] is not None:
            return log(hook, name, value, batch_size=weight, **options)
        syncs, sync = options.pop("sync_dist"), options.pop("sync_dist_fn")
        log(hook, name, value, batch_size=weight, **options)
        if options["on_epoch"]:
            self._logged[id(collection)][hook, name] = options
        if options["on_step"] and (syncs or shown is not value):
            weight = self._batch.records if weight is None else weight
            shown = _over_ranks(value.detach(), weight, reduction, sync) if syncs else shown.detach().nan_to_num()
            results.set_step_value(results.entry_of(collection, hook, name, options["add_dataloader_idx"]), shown)

    def _combine(self, end: Callable[[], None]) -> None:
        """A collective, in which a rank takes part whatever it has logged."""
        end()
        collection, ranks = results.current_collection(self._trainer), TrainerAgreement(self._trainer)
        logged = self._logged.pop(id(collection), {})
        if self._trainer.world_size == 1:
            return

        def entry_of(key: tuple[str, str], options: dict[str, Any]) -> Any:
            return results.entry_of(collection, *key, options["add_dataloader_idx"])

        told = ranks.of_each({key: (its, *results.totals_of(entry_of(key, its))) for key, its in logged.items()})
        for key in dict.fromkeys(key for some in told for key in some):
            arguments, totals, weights = zip(*(some[key] for some in told if key in some), strict=True)
            options, reduction = arguments[0], _name_of(arguments[0]["reduce_fx"])
            if key not in logged:
                neutral = torch.tensor(_NEUTRAL[reduction], device=self._trainer.strategy.root_device)
                collection.log(*key, neutral, batch_size=0, **options)
            weight = sum(weights) if reduction == "mean" else 1
            results.set_epoch_value(entry_of(key, options), _COMBINE[reduction](totals) / (weight or math.nan))


def _over_ranks(value: torch.Tensor, weight: float, reduction: str, sync: Callable[..., torch.Tensor]) -> torch.Tensor:
    """Of one step. It stays on the device."""
    value = value.to(_float_type(value), copy=True)
    if reduction != "mean":
        return sync(value, reduce_op=reduction)
    total, weights = sync(torch.stack([value * weight, torch.ones_like(value) * weight]), reduce_op="sum")
    return (total / weights).where(weights > 0, 0)


def _float_type(value: torch.Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)


def _name_of(reduce_fx: Any) -> str:
    name = (reduce_fx if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")).lower()
    return "mean" if name == "avg" else name
