"""Gives a spec the estimates that `Mix(by="tokens")` and `steps_per_epoch="auto"` need."""

import json
import math
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DataError, printable
from ..batching.buffer import items_in
from ..batching.policy import Policy
from ..plan import Group, Ints, Item, key_of, shuffled
from ..ranks.agreement import Agreement
from ..sources.mix import mixture_of
from .sampling import DEFAULT_RECORDS, Measured, measure_parts
from .spec import Spec

_MOST_TRIED = 20_000
_MOST_DRIFT = 0.03


def with_estimates(spec: Spec, ranks: Agreement | None = None) -> Spec:
    """Only what the spec lacks is estimated. The sample is fixed and seeded, so even lone processes get the same."""
    weighs, split = spec.data.weighs_tokens, spec.hooks.split

    def agree(question: Any, estimate: Callable[[], Any]) -> Any:
        key = key_of(split, split.name, json.dumps([spec.data.fingerprint(), question]))
        task = "run a sample of the data through the hooks"
        return (ranks or Agreement()).settled(key, estimate, task, only_first_can=spec.dispatches)

    @cache
    def measured() -> dict[str | None, Measured]:
        sample_length = spec.measure.sample_length if weighs or spec.options.batching else None
        return measure_parts(spec, DEFAULT_RECORDS, sample_length, 'steps_per_epoch="auto"')

    if weighs and spec.estimates.lengths is None:
        spec = spec.with_estimates(lengths=agree("lengths", lambda: _mean_lengths(spec, measured())))
    if spec.estimates_steps and spec.estimates.rows_under != (under := _what_decides_rows(spec)):
        rows = agree(under, lambda: _some_rows(spec, measured()))
        spec = spec.with_estimates(rows=rows, rows_under=under)
    return spec


def with_saved_estimates(spec: Spec, saved: Mapping[str, Any]) -> Spec:
    """Those of a state of the same data. They hold though the hooks have changed since."""
    if spec.estimates_steps and saved.get("rows_under") == _what_decides_rows(spec):
        spec = spec.with_estimates(rows=saved["rows"], rows_under=saved["rows_under"])
    return spec.with_estimates(lengths=saved["lengths"]) if saved.get("lengths") else spec


def warn_of_stale_lengths(spec: Spec, saved: Mapping[str, Any]) -> None:
    """The saved lengths define the order, so they stay. With other hooks or batching, they give other shares."""
    if spec.rank or not spec.data.weighs_tokens or not (then := saved.get("lengths")):
        return
    now: Mapping[Any, float] = spec.estimates.lengths or _lengths_per_record(
        spec, measure_parts(spec, DEFAULT_RECORDS, spec.measure.sample_length, "")
    )
    layout = mixture_of(spec.opened)
    assert layout is not None
    weights = {name: share for name, share in zip(layout.named, layout.shares, strict=True) if share}
    tokens = {name: weight * now[name] / then[name] for name, weight in weights.items()}
    meant, real = sum(weights.values()), sum(tokens.values()) or 1
    name = max(weights, key=lambda name: tokens[name] / real - weights[name] / meant)
    if tokens[name] / real - weights[name] / meant > _MOST_DRIFT:
        text = (
            f"The samples have other lengths than when the checkpoint's run began, so {name!r} now gives "
            f"{tokens[name] / real:.0%} of the tokens, and not {weights[name] / meant:.0%}. To have them measured "
            'anew, change a weight a little, and pass on_change="continue".'
        )
        warnings.warn(printable(text), stacklevel=1)


def rows_of(spec: Spec, measured: dict[str | None, Measured]) -> int:
    policy, drawn = spec.collator.policy, spec.data.drawn_per_pass()
    parts = {name: part.fitted(policy) for name, part in measured.items()}
    lengths = np.concatenate([part.lengths for part in parts.values()])
    weights = np.concatenate([part.shares * drawn[name] for name, part in parts.items()])
    return rows_in_pass(policy, lengths, weights, spec.topology.batch_size)


def _some_rows(spec: Spec, measured: dict[str | None, Measured]) -> int:
    if rows := rows_of(spec, measured):
        return rows
    raise DataError(
        f'steps_per_epoch="auto" has nothing to go by: all {sum(part.sampled for part in measured.values()):,} records '
        'of its sample are left out. If others are kept, give a number. data.stats("train", records=None) counts them.'
    )


def _lengths_per_record(spec: Spec, measured: dict[str | None, Measured]) -> dict[str | None, float]:
    return {name: part.fitted(spec.collator.policy).length_per_record for name, part in measured.items()}


def _mean_lengths(spec: Spec, measured: dict[str | None, Measured]) -> dict[str | None, float]:
    lengths = _lengths_per_record(spec, measured)
    for name, length in lengths.items():
        if not length:
            raise DataError(
                f'Mix(by="tokens") cannot weigh the part {name!r}: the hooks leave no token of the '
                f"{measured[name].sampled:,} records in its sample. Give it a weight of 0, or go by records."
            )
    return lengths


def _what_decides_rows(spec: Spec) -> list[Any]:
    """Packs and single records are as many in batches of any size."""
    policy = spec.collator.policy
    return [policy.longest, policy.too_long, policy.separator, policy.batch_size if policy.by_cost else None]


def rows_in_pass(policy: Policy, lengths: Ints, weights: NDArray[Any], per_step: int) -> int:
    """Each length stands for so many samples. A batch that is full by cost counts as `batch_size` rows."""
    samples = round(float(weights.sum()))
    if policy.longest is None or not samples:
        return samples
    if policy.splits:
        return math.ceil(round(float(lengths @ weights)) / policy.longest)
    lengths, count = np.minimum(np.where(lengths > 0, lengths, 1), policy.longest), min(samples, _MOST_TRIED)
    order = lengths.argsort(kind="stable")
    places = np.cumsum(weights[order]).searchsorted((np.arange(count) + 0.5) * (weights.sum() / count))
    tried = lengths[order][np.minimum(places, len(order) - 1)][shuffled(count, 0)]
    batches = _batches_of(policy, tried, per_step)
    rows = len(batches) * policy.batch_size if policy.by_cost else sum(map(len, batches))
    return round(rows * samples / count)


def _batches_of(policy: Policy, tried: Ints, per_step: int) -> list[Group]:
    """As one rank would form them, pool by pool."""
    lengths: dict[Item, int] = dict(enumerate(tried.tolist()))
    batches: list[Group] = []
    pool: list[Item] = []
    for start in range(0, len(tried), per_step):
        pool += range(start, min(start + per_step, len(tried)))
        if policy.is_pool(len(pool), sum(map(lengths.__getitem__, pool))):
            full, rest = policy.group(pool, lengths, 0)
            batches, pool = batches + full, items_in(rest)
    return [*batches, *(batch for some in policy.group(pool, lengths, 0) for batch in some)]
