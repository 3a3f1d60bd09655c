"""A position in the data as plain values, for checkpoints. docs/resume.md describes the format."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any, NamedTuple

from ..errors import START_AFRESH, ResumeError
from ..plan.pieces import Item
from ..plan.position import BufferState, PassPosition, PastPhase
from ..plan.schedule import Topology
from ..sources.doubts import files_of
from ..sources.listing_doubts import why_fewer_files
from .estimates import with_saved_estimates
from .planned.opening import OnRankZero
from .spec import Spec

FORMAT_KEY = "lightning_shards_format"
FORMAT_VERSION = 2


class EpochPosition(NamedTuple):
    epoch: int
    done: int
    """Steps taken in this epoch."""
    position: PassPosition


def dump_state(spec: Spec, at: EpochPosition) -> dict[str, Any]:
    position = at.position
    estimates = {name: value for name, value in spec.estimates._asdict().items() if value is not None}
    state = {
        # The lowest that will do, so that an earlier release can resume what it could have run.
        FORMAT_KEY: 2 if spec.collator.policy.splits or estimates else 1,
        "seed": spec.seed,
        "options": order_options(spec),
        "data": spec.data.fingerprint(),
        "epoch": at.epoch,
        "done": at.done,
        "pass": position.pass_number,
        "past": list(map(_dump_phase, position.past)),
        "topology": list(astuple(position.topology)),
        "step": position.step,
        **spec.data.position_details(position),
    }
    if estimates:
        state["estimates"] = copy.deepcopy(estimates)
    if position.buffers:
        state["batching"] = _batching(spec)
        state["holdings"] = [
            [
                held.steps_read,
                [list(map(_lists, group)) for group in held.queue],
                _lists(held.unbatched),
                held.exhausted,
            ]
            for held in position.buffers
        ]
    return state


def _dump_phase(phase: PastPhase) -> list[Any]:
    begun = [_lists(phase.begun)] if phase.begun else []
    return [list(astuple(phase.topology)), list(phase.steps), list(phase.unused), *begun]


def _lists(items: Iterable[Item]) -> list[Any]:
    return [list(item) if isinstance(item, tuple) else item for item in items]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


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


def load_state(spec: Spec, state: Mapping[str, Any]) -> tuple[Spec, EpochPosition]:
    """The spec with the saved seed and estimates, and the saved position on the saved topology."""
    check_format(state)
    _compare_data(state["data"], spec)
    _compare("An option that defines the order", state["options"], order_options(spec))
    if spec.options.seed is not None:
        _compare("The seed", {"seed": state["seed"]}, {"seed": spec.options.seed})
    past = tuple(PastPhase(Topology(*topology), *rest) for topology, *rest in _tuples(state["past"]))
    buffers = tuple(BufferState(*held) for held in _tuples(state.get("holdings", ())))
    position = PassPosition(state["pass"], Topology(*state["topology"]), state["step"], past, buffers)
    spec = with_saved_estimates(spec.with_seed(state["seed"]), state.get("estimates", {}))
    return spec, EpochPosition(state["epoch"], state["done"], position)


def forms_batches_alike(state: Mapping[str, Any], spec: Spec) -> bool:
    """Whether the batches that a state's ranks had formed are still good."""
    return state.get("batching") == (_batching(spec) if spec.synced else None)


def _batching(spec: Spec) -> list[Any]:
    batching, policy = spec.options.batching, spec.collator.policy
    return [
        policy.batch_size,
        *([type(batching).__name__, int(policy.longest or 0), batching.too_long] if batching else []),
        *([] if policy.separator is None else [policy.separator]),
    ]


def _compare_data(saved: Any, spec: Spec) -> None:
    now = spec.data.fingerprint()
    try:
        _compare("The data", saved, now)
    except ResumeError as error:
        files = [] if isinstance(spec.opened, OnRankZero) else files_of(spec.opened)
        if reason := why_fewer_files(files, saved, now):
            raise ResumeError(f"{error} {reason}") from None
        raise


def _compare(what: str, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} was {saved.get(name)!r} and is {now.get(name)!r}"
        for name in {**saved, **now}
        if saved.get(name) != now.get(name)
    ]
    if changes:
        raise ResumeError(
            f"{what} has changed since the checkpoint ({'; '.join(changes)}), so its place in the data no longer "
            f"holds. Undo the change to resume exactly. {START_AFRESH}"
        )
