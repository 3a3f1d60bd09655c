"""Gives a spec the estimates that a `Mix`'s weights and `steps_per_epoch="auto"` need."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DataError
from ..batching.buffer import items_in
from ..batching.policy import Policy
from ..plan import Group, Ints, Item, key_of, shuffled
from ..ranks.agreement import Agreement
from ..sources.mix import WEIGHTS_BY_FACT
from .sampling import DEFAULT_RECORDS, Measured, measure_parts
from .spec import Spec

_MOST_TRIED = 20_000
# So many kept records tell a part's kept share to about 3% of it.
_LEAST_KEPT = 1000
# By this factor, a part's share moves by 3 points at most.
_MOST_DRIFT = 1.12


def with_estimates(spec: Spec, ranks: Agreement | None = None) -> Spec:
    """Only what the spec lacks is estimated. The sample is fixed and seeded, so even lone processes get the same."""
    weighs, split, under = spec.data.weighs_tokens, spec.hooks.split, _what_decides_rows(spec)

    def agree(question: Any, estimate: Callable[[], Any]) -> Any:
        key = key_of(split, split.name, json.dumps([spec.data.fingerprint(), question]))
        task = "run a sample of the data through the hooks"
        return (ranks or Agreement()).settled(key, estimate, task, only_first_can=spec.dispatches)

    @cache
    def measured() -> dict[str | None, Measured]:
        sample_length = spec.measure.sample_length if weighs or spec.options.batches_by_length else None
        return measure_parts(spec, DEFAULT_RECORDS, sample_length, 'steps_per_epoch="auto"')

    if weighs and spec.estimates.lengths is None:
        spec = spec.with_estimates(lengths=agree(["lengths", under], lambda: _mean_lengths(spec, measured())))
    elif _weighs_what_is_kept(spec) and spec.estimates.lengths is None:
        spec = spec.with_estimates(lengths=agree(["kept", under], lambda: _kept_shares(spec)))
    if spec.estimates_steps and spec.estimates.rows_under != under:
        rows = agree(under, lambda: _some_rows(spec, measured()))
        spec = spec.with_estimates(rows=rows, rows_under=under)
    return spec


def with_saved_estimates(spec: Spec, saved: Mapping[str, Any]) -> Spec:
    """Those of a state of the same data. They hold though the hooks have changed since."""
    if spec.estimates_steps and saved.get("rows_under") == _what_decides_rows(spec):
        spec = spec.with_estimates(rows=saved["rows"], rows_under=saved["rows_under"])
    spec = weighing_as_saved(spec, saved)
    if saved.get("lengths") or not spec.estimates.lengths:
        return spec.with_estimates(lengths=saved.get("lengths"))
    # The state's run left no record out, so it weighed all parts alike.
    return spec.with_estimates(lengths=dict.fromkeys(spec.estimates.lengths, max(spec.estimates.lengths.values())))


def weighing_as_saved(spec: Spec, saved: Mapping[str, Any]) -> Spec:
    """A run keeps its meaning of the weights, also when its data changes."""
    if not saved.get("plain_weights"):
        return spec
    lengths = spec.estimates.lengths if WEIGHTS_BY_FACT in spec.fingerprint() else None
    return spec.with_estimates(plain_weights=True, lengths=lengths)


def stale_lengths(spec: Spec, saved: Mapping[str, Any]) -> str | None:
    """How the saved lengths would miss the weights, if the spec's own are much unlike them."""
    then, now = saved.get("lengths") or {}, spec.estimates.lengths or {}
    # Where no record is left out, each gives one sample.
    growth = {name: now.get(name, 1) / then.get(name, 1) for name in then or now}
    if not growth or max(growth.values()) <= _MOST_DRIFT * min(growth.values()):
        return None
    most, least = max(growth, key=growth.__getitem__), min(growth, key=growth.__getitem__)
    return (
        f"Beside {least!r}, the part {most!r} would give {growth[most] / growth[least]:.2f} times the "
        f"{'tokens' if spec.data.weighs_tokens else 'samples'} that its weight calls for"
    )


def has_other_length(spec: Spec, saved: Mapping[str, Any], part: str) -> bool:
    """Whether the part's records add much more or less to the batches than they did, on average."""
    then, now = (saved.get("lengths") or {}).get(part), (spec.estimates.lengths or {}).get(part)
    return bool(then and now and max(then / now, now / then) > _MOST_DRIFT)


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


def _weighs_what_is_kept(spec: Spec) -> bool:
    options = spec.options
    skips_some = options.batches_by_length and (options.on_error != "raise" or spec.collator.policy.too_long == "skip")
    leaves_out = spec.hooks.keep or options.on_error == "skip" or skips_some
    return bool(spec.data.weighs_records and leaves_out and not spec.estimates.plain_weights)


def _kept_shares(spec: Spec) -> dict[str | None, float]:
    """A part of which nothing is kept is read as its weight says, and the others keep their proportions."""
    # `transform` too may find a record bad.
    sample_length = None if spec.options.on_error == "raise" else lambda sample: 1
    if spec.collator.policy.too_long == "skip":
        sample_length = spec.measure.sample_length
    shares, measured = {}, measure_parts(spec, DEFAULT_RECORDS, sample_length, "Mix", _LEAST_KEPT)
    for name, part in measured.items():
        share = round(float(part.fitted(spec.collator.policy).shares.sum()), 9)
        if not share and part.sampled < part.records:
            raise DataError(
                f"Mix cannot weigh the part {name!r}: none of the {part.sampled:,} records in its sample reaches the "
                "batches. Give it a weight of 0, or write the records that are kept to files of their own."
            )
        shares[name] = share or 1.0
    return _alike_if_by_chance(shares, np.array([part.sampled for part in measured.values()]))


def _alike_if_by_chance(shares: dict[str | None, float], sampled: Ints) -> dict[str | None, float]:
    """A filter that treats all parts alike needs no correction, which would only add the sample's noise."""
    values = np.array(list(shares.values()))
    common = float(np.average(values, weights=sampled))
    is_by_chance = (np.abs(values - common) <= 3 * np.sqrt(abs(common * (1 - common)) / sampled)).all()
    return dict.fromkeys(shares, common) if is_by_chance and values.max() <= _MOST_DRIFT * values.min() else shares


def _mean_lengths(spec: Spec, measured: dict[str | None, Measured]) -> dict[str | None, float]:
    lengths = {name: part.fitted(spec.collator.policy).length_per_record for name, part in measured.items()}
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
