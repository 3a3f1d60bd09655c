"""A position in the data as plain values, for checkpoints. docs/internals/stored-formats.md has the format."""

import copy
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, NamedTuple

from ..base.errors import START_AFRESH, ResumeError
from ..plan import PassPosition, Topology
from ..sources.glimpses import glimpses_of
from ..spec.position_values import dump_buffer, dump_phase, load_buffer, load_phase
from ..spec.spec import Spec

FORMAT_KEY = "lightning_shards_format"
FORMAT_VERSION = 3
FITTED_KEY = "fitted"


class EpochPosition(NamedTuple):
    epoch: int
    done: int
    """Steps taken in this epoch."""
    position: PassPosition


def dump_state(spec: Spec, at: EpochPosition) -> dict[str, Any]:
    position = at.position
    state = {
        FORMAT_KEY: FORMAT_VERSION,
        "seed": spec.seed,
        "options": order_options(spec),
        "data": spec.data.fingerprint(),
        "epoch": at.epoch,
        "done": at.done,
        "pass": position.pass_number,
        "past": list(map(dump_phase, position.past)),
        "topology": list(astuple(position.topology)),
        "step": position.step,
        **spec.data.position_details(position),
    }
    if spec.side is not None:
        state["holdouts"] = spec.side.dump()
    if spec.fitting:
        state[FITTED_KEY] = spec.fitting.text()
    if glimpses := glimpses_of(spec.opened):
        state["glimpses"] = glimpses
    if estimates := {name: value for name, value in spec.estimates._asdict().items() if value is not None}:
        state["estimates"] = copy.deepcopy(estimates)
    if spec.history and spec.history.holds_in(position.pass_number):
        state["history"] = spec.history.dump()
    elif spec.options.continues:
        state["files"] = dict(spec.file_keys)
    if spec.options.canonical_ranks:
        state["canonical"] = {"world_size": spec.world_size, "played": position.played, "turn": position.turn}
    if position.buffers:
        state["batching"] = batching_of(spec)
        state["holdings"] = [dump_buffer(held, whole_packs=position.played > 0) for held in position.buffers]
        if len(position.buffers) < spec.batch_ranks:
            state["only_rank"] = spec.rank
    return state


def order_options(spec: Spec) -> dict[str, Any]:
    return {**spec.data.order_options(), "drop_last": bool(spec.options.drop_last), "sharding": spec.data.sharding}


def check_format(state: Mapping[str, Any]) -> None:
    if FORMAT_KEY not in state:
        raise ResumeError("This state was not made by lightning_shards. Pass what its state_dict() returned.")
    if state[FORMAT_KEY] > FORMAT_VERSION:
        raise ResumeError(
            f"The data position has format {state[FORMAT_KEY]}, and this lightning_shards reads up to "
            f"{FORMAT_VERSION}. Upgrade it. {START_AFRESH}"
        )


def saved_position(state: Mapping[str, Any]) -> EpochPosition:
    check_format(state)
    past = tuple(map(load_phase, state["past"]))
    buffers = tuple(load_buffer(held, state["batching"][0]) for held in state.get("holdings", ()))
    position = PassPosition(state["pass"], Topology(*state["topology"]), state["step"], past, buffers)
    if within := state.get("canonical"):
        position = position.within(within["played"], buffers, within["turn"])
    return EpochPosition(state["epoch"], state["done"], position)


def saved_estimates(state: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Estimates` that it has."""
    return {**state.get("estimates", {}), **({"plain_weights": True} if state[FORMAT_KEY] < 3 else {})}


def batching_of(spec: Spec) -> list[Any]:
    batching, policy = spec.options.batching, spec.collator.policy
    return [
        policy.batch_size,
        *([type(batching).__name__, policy.longest or 0, policy.too_long] if spec.options.batches_by_length else []),
        *([] if policy.separator is None else [policy.separator]),
    ]
