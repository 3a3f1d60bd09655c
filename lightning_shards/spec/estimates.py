"""Gives a spec the estimates that a `Mix`'s weights, its schedule and `steps_per_epoch="auto"` need."""

import json
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cache
from operator import truediv
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DataError
from ..batching.buffer import items_in
from ..batching.policy import Policy
from ..plan import Course, Group, Ints, Item, key_of, shuffled
from ..ranks.agreement import Agreement
from ..sources.mix import WEIGHTS_BY_FACT
from .sampling import DEFAULT_RECORDS, Measured, measure_parts
from .spec import Spec

_MOST_TRIED, _TRIED_OF_A_MIXTURE = 20_000, 10_000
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
    if spec.data.weights_by_step:
        if not spec.has_length and spec.estimates.part_rows is None:
            spec = spec.with_estimates(part_rows=agree(["part rows", under], lambda: _part_rows(spec, measured())))
        if spec.estimates.course is None:
            spec = spec.with_estimates(course=course_of(spec, spec.options.accumulate or 1).dump())
    return spec


def course_of(spec: Spec, accumulate: int) -> Course:
    """That of a `Mix`'s schedule from step 0, with these ranks and batches."""
    weights = _weights_in_records(spec)
    rows = spec.estimates.part_rows or [[1.0] * len(its) for its in weights]
    # The last batches of a pass may be short, and so may an epoch's last accumulation.
    in_turn = Fraction(spec.data.plan.records, spec.steps) if spec.steps else spec.world_size * spec.options.batch_size
    epoch = spec.steps if spec.options.steps_per_epoch in (None, "auto") else spec.steps_per_epoch
    in_step = float(in_turn * (Fraction(epoch, -(-epoch // accumulate)) if epoch else accumulate))
    costs = tuple(tuple(one / in_step for one in its) for its in rows)
    return Course(tuple(spec.data.weights_by_step), weights, costs)


def _weights_in_records(spec: Spec) -> tuple[tuple[float, ...], ...]:
    lengths: Mapping[Any, float] = spec.estimates.lengths or {}
    sizes = [lengths.get(name, 1) for name in spec.data.drawn_per_pass()]
    return tuple(tuple(map(truediv, its, sizes)) for its in spec.data.weights_by_step.values())


def with_saved_estimates(spec: Spec, saved: Mapping[str, Any]) -> Spec:
    """Those of a state of the same data. They hold though the hooks have changed since."""
    if spec.estimates_steps and saved.get("rows_under") == _what_decides_rows(spec):
        spec = spec.with_estimates(rows=saved["rows"], rows_under=saved["rows_under"])
    spec = weighing_as_saved(spec, saved).with_estimates(course=saved.get("course") or spec.estimates.course)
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


def rows_of(spec: Spec, measured: dict[str | None, Measured], drawn: Mapping[str | None, float] | None = None) -> int:
    """That so many records of each part make, or else those of a pass."""
    policy, drawn = spec.collator.policy, drawn or spec.data.drawn_per_pass()
    parts = {name: part.fitted(policy) for name, part in measured.items()}
    lengths = np.concatenate([part.lengths for part in parts.values()])
    weights = np.concatenate([part.shares * drawn[name] for name, part in parts.items()])
    return rows_in_pass(policy, lengths, weights, spec.topology.batch_size)


def _part_rows(spec: Spec, measured: dict[str | None, Measured]) -> list[list[float]]:
    """How well samples fill a batch depends on those of the other parts, so the rows are tried for each mixture."""
    policy, names, rows = spec.collator.policy, list(spec.data.drawn_per_pass()), []
    sizes = np.ones(len(names))
    for name, whole in measured.items():
        part = whole.fitted(policy)
        sizes[names.index(name)] = (part.length_per_record if policy.longest else part.shares.sum()) or 1 / part.sampled
    for weights in _weights_in_records(spec):
        drawn = np.array(weights) * (_TRIED_OF_A_MIXTURE / sum(weights))
        scale = max(rows_of(spec, measured, dict(zip(names, drawn, strict=True))), 1) / (sizes @ drawn)
        rows.append([float(f"{size * scale:.9g}") for size in sizes])
    return rows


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
        if policy.has_pool(len(pool), sum(map(lengths.__getitem__, pool))):
            full, rest = policy.group(pool, lengths, 0)
            batches, pool = batches + full, items_in(rest)
    return [*batches, *(batch for some in policy.group(pool, lengths, 0) for batch in some)]
