"""What a prediction that resumes must have in common with the earlier runs, and the records that are left for it."""

import hashlib
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from numpy.typing import NDArray

from ..base.errors import OptionError
from ..base.portable import from_text
from ..base.torch_internals import plain_tensors
from ..batching.messages import digest_of
from ..contract import IndexedSource, Subset
from ..plan import IdSet, Ranges
from ..sources.from_dataset import FromDataset, dataset_of
from ..sources.glimpses import glimpses_of
from ..sources.mix import Mix, index_of_mix, mixture_of
from ..spec.spec import Spec

Flags = NDArray[np.bool_]
"""One for each id of a set."""
_ITEMS_AT_ONCE = 256


def check_can_resume(trainer: Trainer, sharding: str) -> None:
    strategy, limit = trainer.strategy, trainer.limit_predict_batches
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    writers = [one for one in callbacks if hasattr(one, "restores_input_order") or hasattr(one, "write_on_batch_end")]
    shards_weights = getattr(strategy, "strategy_name", "") == "fsdp" or getattr(strategy, "zero_stage_3", False)
    for is_refused, cause in (
        (sharding == "dispatch", 'does not work with sharding="dispatch". Use sharding="auto"'),
        (limit != 1 or type(limit) is int, "needs all records, so take limit_predict_batches and fast_dev_run out"),
        (len(writers) > 1, "would leave the other prediction writers with some of the records. Use one writer"),
        (shards_weights, 'cannot compare weights that FSDPStrategy or ZeRO stage 3 has sharded. Use strategy="ddp"'),
    ):
        if is_refused:
            raise OptionError(f"PredictionWriter(resume=True) {cause}, or pass resume=False.")


def header_of(specs: list[Spec], module: LightningModule, has_ids: bool) -> dict[str, Any]:
    """A collective if the weights are sharded. Each fact is named as an error tells of a change in it."""
    first = specs[0]
    facts = {
        "other data": [(spec.hooks.split.name, spec.fingerprint(), *_in_memory(spec.opened)) for spec in specs],
        "other weights": module.state_dict(),
        "another result of fit_data": first.fitting and from_text(first.fitting.text()),
        "another seed": first.options.seed,
        "another record_id": has_ids,
    }
    glimpses = [glimpses_of(spec.opened) for spec in specs]
    return {"facts": {name: _digest(fact) for name, fact in facts.items()}, "glimpses": glimpses, "seed": first.seed}


def no_flags(spec: Spec) -> Flags:
    """With none set."""
    data, mix = spec.opened, mixture_of(spec.opened)
    if not isinstance(data, IndexedSource) or data.index.open_ended:
        raise OptionError(
            "PredictionWriter(resume=True) needs the length of the predict data. Give its source length=."
        )
    if mix and (spec.data.records or 0) < mix.records_with_weight:
        raise OptionError(
            f"PredictionWriter(resume=True) cannot resume a sample of {data.label}. Leave its length out."
        )
    return np.zeros(max(part.first_id + part.whole.records for part in (mix.named.values() if mix else [data])), bool)


def rest_of(data: IndexedSource, done: Flags) -> IndexedSource | None:
    """The records that are not done, with the ids that they had. None if there are none."""
    if (mix := mixture_of(data)) and isinstance(data.source, Mix):
        parts = zip(mix.named.items(), mix.shares, strict=True)
        left = {name: rest for (name, part), share in parts if share and (rest := rest_of(part, done))}
        return IndexedSource(data.source, data.cache_dir, index_of_mix(data.source, left, None, None)) if left else None
    wanted = ~done[data.first_id :][: data.whole.records]
    if isinstance(data, Subset):
        held = np.zeros_like(wanted)
        for ids in data.listed.pieces():
            held[ids] = True
        wanted &= held
    starts, stops = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2).T
    listed = IdSet([Ranges(starts, stops - starts)], len(wanted))
    # Only training asks for a subset of other data.
    return Subset(data.whole, listed, leaves_out=False, alike=NotImplemented) if len(listed) else None


def _in_memory(data: Any) -> list[str]:
    """A digest of all items of each list, tuple and array. A subclass may load or augment them, so it has none."""
    if not isinstance(data, IndexedSource):
        return []
    items = dataset_of(source) if isinstance(source := data.core.source, FromDataset) else None
    if items is None or type(items) not in (list, tuple, np.ndarray, torch.Tensor):
        return [digest for part in data.layout.parts().values() for digest in _in_memory(part)]
    whole = hashlib.blake2b(digest_size=16)
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        piece = items[start : start + _ITEMS_AT_ONCE]
        try:
            # Unlike a pickle, this has a set in the same order in every process.
            whole.update(msgspec.msgpack.encode(piece, enc_hook=_by_value, order="deterministic"))
        except (TypeError, ValueError, OverflowError, RecursionError):
            whole.update(_by_value(piece))
    return [whole.hexdigest()]


def _by_value(value: Any) -> bytes:
    with suppress(Exception):
        return digest_of(value)
    return _digest(value).encode()


def _digest(value: Any) -> str:
    """An object of an unknown kind adds nothing, since its text may hold an address in memory."""
    if isinstance(value, torch.Tensor):
        if value.is_meta or torch.nn.parameter.is_lazy(value):
            raise OptionError("PredictionWriter(resume=True) compares the weights, and some are not loaded. Load them.")
        flat = (part.cpu().contiguous().reshape(-1).view(torch.uint8).numpy() for part in plain_tensors(value))
        value = [str(value.dtype), *value.shape, *map(zlib.crc32, flat)]
    elif isinstance(value, np.ndarray | np.generic):
        value = [value.dtype.str, *value.shape, zlib.crc32(value.tobytes())]
    if isinstance(value, Mapping | set | frozenset):
        value = " ".join(sorted(map(_digest, value.items() if isinstance(value, Mapping) else value)))
    elif isinstance(value, list | tuple):
        value = " ".join(map(_digest, value))
    return hashlib.blake2b(
        ascii(value).encode() * isinstance(value, str | bytes | int | float), digest_size=8
    ).hexdigest()
