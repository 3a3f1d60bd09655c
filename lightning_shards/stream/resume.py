"""From a saved state to a position in this run's data and on its topology, or to the reason why there is none."""

import warnings
from collections.abc import Mapping
from typing import Any

from ..base.errors import START_AFRESH, ResumeError
from ..contract import why_fewer_files
from ..plan import PassPosition
from ..sources.arrivals import differences
from ..sources.glimpses import glimpses_of, what_differs
from ..sources.mix import mixture_of
from ..spec.estimates import stale_lengths, weighing_as_saved, with_saved_estimates
from ..spec.history import History, known_facts
from ..spec.spec import Spec
from .changes import continued
from .state import EpochPosition, batching_of, order_options, saved_estimates


def resumed(spec: Spec, state: Mapping[str, Any], at: EpochPosition) -> tuple[Spec, EpochPosition]:
    """`at` is the state's position, or one that follows from it."""
    position = at.position
    ranks = state.get("canonical", {}).get("world_size", position.topology.world_size)
    same = position.topology == spec.topology and state.get("batching") == (batching_of(spec) if spec.synced else None)
    same &= bool(spec.options.canonical_ranks) or not position.played
    if "only_rank" not in state or not position.buffers:
        # Under dispatch the readers stay the same, but the last batches were cut for the old number of ranks.
        same &= len(position.buffers) in (0, spec.batch_ranks)
    elif not same or (state["only_rank"], ranks) != (spec.rank, spec.topology.world_size // spec.turns):
        raise _knows_one_rank(state)
    spec, position = in_this_data(spec, state, position)
    at = at._replace(position=position if same else position.new_phase(spec.topology))
    return spec, _on_canonical_ranks(spec, at, ranks) if spec.options.canonical_ranks else at


def in_this_data(spec: Spec, state: Mapping[str, Any], position: PassPosition) -> tuple[Spec, PassPosition]:
    """The spec with the saved seed, estimates and history. The position keeps its topology if the data is the same."""
    if spec.side is not None:
        spec.side.in_use.follow(state)
    spec = spec.with_draw_in_use()
    # Between two passes of plain data, no place is at stake. Otherwise data that has grown keeps its form.
    is_at_stake = position.is_begun or "holdout" in state["data"] or mixture_of(spec.opened) is not None
    spec = spec.in_form_of(known_facts(state), spec.options.continues and is_at_stake)
    spec = weighing_as_saved(spec, estimates := saved_estimates(state))
    has_changed = state["data"] != spec.data.fingerprint()
    if not has_changed and (missed := stale_lengths(spec, estimates)):
        if not spec.options.continues:
            raise _other_lengths(missed)
        has_changed = True
    spec = spec if has_changed else with_saved_estimates(spec, estimates)
    saved, now = dict(state["options"]), order_options(spec)
    if has_changed and not (spec.options.continues and spec.data.records and state["data"].get("records") != "unknown"):
        raise _other_data(state["data"], spec)
    must_be_alike = is_at_stake or not spec.options.continues
    if must_be_alike and (fault := what_differs(state.get("glimpses", {}), glimpses_of(spec.opened))):
        raise ResumeError(f"The data has changed since the checkpoint: {fault} {START_AFRESH}")
    if has_changed and saved["sharding"] != "files":
        # What is dealt follows from the parts' sizes and weights, and data with random access has no buffer.
        saved["sharding"] = now["sharding"]
        saved["shuffle_buffer"] = now["shuffle_buffer"] and (saved["shuffle_buffer"] or now["shuffle_buffer"])
    _compare("An option that defines the order", saved, now)
    if spec.options.seed is not None:
        _compare("The seed", {"seed": state["seed"]}, {"seed": spec.options.seed})
    spec = spec.but(seed=state["seed"])
    if has_changed:
        if "only_rank" in state and position.buffers:
            raise _knows_one_rank(state)
        return continued(spec, state, position)
    history = History.load(state["history"]) if "history" in state else None
    if history and spec.options.sharding == "dispatch":
        raise ResumeError(
            'The data has changed in this run, and then every rank needs its index. Use sharding="auto" in place of '
            f'"dispatch". {START_AFRESH}'
        )
    return spec.but(history=history), position


def _on_canonical_ranks(spec: Spec, at: EpochPosition, saved_ranks: int) -> EpochPosition:
    """Counts the steps that are done as this number of ranks would have."""
    played, ranks = at.position.played, spec.world_size
    if played % ranks and spec.rank == 0:
        warnings.warn(
            f"The state is from within a step, which {played} of the {spec.batch_ranks} canonical ranks have had. On "
            f"{ranks} ranks, {played % ranks} of their batches come again, marked as padding. With "
            "accumulate_grad_batches = canonical_ranks // ranks, checkpoints fall between steps.",
            stacklevel=1,
        )
    steps = max(-(-(at.done * saved_ranks - played) // spec.batch_ranks), 0)
    return at._replace(done=steps * spec.turns + played // ranks)


def _knows_one_rank(state: Mapping[str, Any]) -> ResumeError:
    return ResumeError(
        f"This state knows how far rank {state['only_rank']} got and nothing of the others: it was taken without a "
        "process group, or in a large job on another rank than 0. It resumes only that rank, on the same topology and "
        "with the same data and batching."
    )


def _other_lengths(missed: str) -> ResumeError:
    return ResumeError(
        f"The hooks or the batching make other samples of the Mix's records than before. {missed}. Undo the "
        f'change, or pass on_change="continue" to go on with the parts weighed anew. {START_AFRESH}'
    )


def _other_data(saved: Mapping[str, Any], spec: Spec) -> ResumeError:
    now = spec.data.fingerprint()
    cure = "" if spec.options.continues else ' on_change="continue" takes other Mix weights or parts, and new files.'
    reason = why_fewer_files(spec.opened.stored_files(), saved, now)
    return ResumeError(_changed("The data", saved, now) + cure + (f" {reason}" if reason else ""))


def _compare(what: str, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if differences(saved, now):
        raise ResumeError(_changed(what, saved, now))


def _changed(what: str, saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return (
        f"{what} has changed since the checkpoint ({differences(saved, now)}), so its place in the data no longer "
        f"holds. Undo the change to resume exactly. {START_AFRESH}"
    )
