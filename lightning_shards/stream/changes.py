"""`on_change="continue"`: starts a new version of the data at a position, and says what has changed."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from ..base.errors import START_AFRESH, ResumeError, printable
from ..contract import IndexedSource
from ..plan import MixPhase, PassPosition, apportion
from ..sources.arrivals import Arrived, arrival_of, change_between_passes, find_arrivals, what_is_new
from ..sources.mix import Mix
from ..spec.estimates import course_of, has_other_length
from ..spec.history import SOLE_PART, History, Share, Version, parts_of
from ..spec.spec import Spec

_MOST_TOLD = 12


def continued(spec: Spec, state: Mapping[str, Any], position: PassPosition) -> tuple[Spec, PassPosition]:
    """`position` is in the state's data, which is not the spec's."""
    data = spec.opened
    assert isinstance(data, IndexedSource)
    history = History.load(state["history"]) if "history" in state else History.first(state)
    if not history.holds_in(position.pass_number):
        # The pass of the last change has just ended.
        last = history.versions[-1]
        shares = {name: share._replace(at_first=share.per_pass) for name, share in last.shares.items()}
        history = history._replace(versions=(last._replace(start=(0, 0), before=(), shares=shares),))
    position, parts, is_mix = position.new_phase(spec.topology), parts_of(data), isinstance(data.source, Mix)
    if history.versions[-1].is_mix and not is_mix:
        raise ResumeError(
            f"The checkpoint is of a Mix, and {data.label} is none. To go on with one part, keep it in a Mix under its "
            f"name. {START_AFRESH}"
        )
    if not is_mix and not position.is_begun:
        change = change_between_passes(history.arrivals[SOLE_PART], data)
        _tell(spec, [change], "This pass starts on the data as it is now." + _of_length(spec, history))
        return spec.but(history=None), position
    if is_mix and not history.versions[-1].is_mix:
        is_at_stake = position.is_begun or "holdout" in state["data"]
        history = _with_sole_part_named(history, parts)
        if is_at_stake and history.arrivals.keys().isdisjoint(parts):
            raise ResumeError(
                f"The checkpoint's data was no Mix, and none of the parts ({', '.join(parts)}) has all its files, "
                f"unchanged. Keep it as a part, if need be with a weight of 0. {START_AFRESH}"
            )
    arrived = {name: find_arrivals(history.arrivals.get(name, ()), part) for name, part in parts.items()}
    version = next_version(spec, history, position, arrived)
    arrivals = {name: tuple(arrival_of(one.source) for one in some) for name, some in arrived.items()}
    position, lost = _without_pieces_of_others(position, history, version, spec.options.drop_last)
    for name in parts:
        if _has_grown(name, history, version) and has_other_length(spec, state.get("estimates", {}), name):
            raise ResumeError(
                f"With its new files, a record of the part {name!r} gives much more or less to the batches, so the "
                "part would miss its weight until it starts again. Give the new files as a part of their own. If the "
                f"hooks or the batching have changed too, resume with only that change first, and save. {START_AFRESH}"
            )
    unit = ""
    if spec.estimates.lengths:
        counted = "tokens" if spec.data.weighs_tokens else "what is kept"
        unit = f"The weights are shares of {counted}, and a part's share of records need not follow its weight. "
    _tell(
        spec,
        list(_changes(history, version, arrived)),
        unit + "Each part goes on from its place." + _of_length(spec, history) + lost,
    )
    return spec.but(history=History((*history.versions, version), history.arrivals | arrivals)), position


def _with_sole_part_named(history: History, parts: Mapping[str, IndexedSource]) -> History:
    """Data that was no `Mix` goes on as the part that has its files."""
    for name, part in parts.items():
        with suppress(ResumeError):
            find_arrivals(history.arrivals[SOLE_PART], part)
            versions = (version._replace(shares={name: version.shares[SOLE_PART]}) for version in history.versions)
            return History(tuple(versions), {name: history.arrivals[SOLE_PART]})
    return history


def next_version(spec: Spec, history: History, position: PassPosition, arrived: Mapping[str, list[Arrived]]) -> Version:
    """The rest of the pass has the share of a pass that was left. Without weights, it has what was left and is new."""
    last, mix = history.versions[-1], spec.opened.source if isinstance(spec.opened, IndexedSource) else None
    plan = last.plan(position.pass_number, {}, spec.options.drop_last)
    waiting = dict(zip(last.shares, (some.total for some in plan.slots(position).waiting()), strict=True))
    counts = list(spec.data.drawn_per_pass().values())
    once_each = not isinstance(mix, Mix) or (mix.weights is None and mix.length is None)
    if once_each and last.once_each:
        had = {name: share.per_pass - waiting[name] for name, share in last.shares.items()}
        at_first = [count - had.get(name, 0) for name, count in zip(arrived, counts, strict=True)]
    else:
        left = sum(counts) * sum(waiting.values()) // sum(share.per_pass for share in last.shares.values())
        at_first = counts if left == sum(counts) else apportion(counts, left)
    shares = {
        name: Share(count, first, len(some))
        for (name, some), count, first in zip(arrived.items(), counts, at_first, strict=True)
    }
    before = tuple(replace(phase, begun=()) for phase in position.past[plan.first_phase :])
    start = position.pass_number, len(position.past)
    version = Version(start, before, shares, isinstance(mix, Mix), once_each, spec.options.sharding == "stride")
    if spec.data.weights_by_step:
        course = course_of(spec, spec.options.accumulate or 1)
        step = (last.course or course).step_at(last.records_until(position, plan.drop_last))
        return version._replace(course=course._replace(first_step=step))
    return version._replace(one_part=isinstance(mix, Mix) and mix.batches == "one_part")


def _without_pieces_of_others(
    position: PassPosition, history: History, version: Version, drop_last: bool
) -> tuple[PassPosition, str]:
    """The rest of a document cannot be read once its part is gone."""

    @cache
    def phase_of(number: int) -> tuple[list[str], MixPhase]:
        start = position.phase_start(number)
        its = history.versions[history.number_at(start)]
        return list(its.shares), its.plan(start.pass_number, {}, drop_last).phase(start)

    def stays(index: int) -> bool:
        number, plan_index = position.origin_of(index)
        names, phase = phase_of(number)
        rows = next(phase.slots.rows([plan_index]))
        return names[rows.parts[rows.asked_for[0]]] in version.shares

    if history.arrivals.keys() <= version.shares.keys() or not position.carried():
        return position, ""
    begun = position.past[-1].begun
    kept = tuple(piece for piece, carried in zip(begun, position.carried(), strict=True) if stays(carried[0]))
    tokens = sum(stop - start for _, start, stop, _ in set(begun).difference(kept))
    told = f" {tokens:,} tokens of begun documents are left out with their part. A weight of 0 would keep them."
    return position._replace(past=(*position.past[:-1], replace(position.past[-1], begun=kept))), told * bool(tokens)


def _changes(history: History, version: Version, arrived: Mapping[str, list[Arrived]]) -> Iterator[str]:
    last = history.versions[-1].shares
    is_scheduled = version.course or history.versions[-1].course
    if is_scheduled:
        yield "the weights follow the schedule that is given now" if version.course else "the weights are constant now"
    old_total, total = (sum(share.per_pass for share in shares.values()) for shares in (last, version.shares))
    yield from (f"{repr(name) if name else 'what it was'} is gone" for name in last if name not in version.shares)
    for name, share in version.shares.items():
        subject, now = repr(name) if version.is_mix else "it", f"{share.per_pass / total:.1%}"
        if name not in last:
            how_much = "" if version.course else f", with {now} of the records"
            yield f"{subject} is {'back' if name in history.arrivals else 'new'}{how_much}"
        elif not is_scheduled and (was := f"{last[name].per_pass / old_total:.1%}") != now:
            yield f"{subject} goes from {was} to {now} of the records"
        if _has_grown(name, history, version):
            yield f"{subject} has {what_is_new(arrived[name][-1])}"


def _has_grown(part: str, history: History, version: Version) -> bool:
    return 0 < len(history.arrivals.get(part, ())) < version.shares[part].arrivals


def _of_length(spec: Spec, history: History) -> str:
    had, has = sum(share.per_pass for share in history.versions[-1].shares.values()), spec.data.records
    if spec.steps_per_epoch or had == has:
        return ""
    return f" An epoch had {had:,} records and has {has:,}."


def _tell(spec: Spec, changes: list[str], outcome: str) -> None:
    if spec.rank == 0:
        more = [f"and {len(changes) - _MOST_TOLD:,} more changes"] * (len(changes) > _MOST_TOLD)
        told = "; ".join(changes[:_MOST_TOLD] + more) or "its order, or the length of a pass"
        warnings.warn(printable(f"The training data has changed: {told}. {outcome}"), stacklevel=1)
