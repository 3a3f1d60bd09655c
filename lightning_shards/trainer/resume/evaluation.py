"""Refuses to score a checkpoint on records that it was trained on, or with labels that mean other classes."""

from collections.abc import Mapping
from typing import Any

from ...base.errors import ResumeError
from ...contract import IndexedSource, Subset
from ...sources.arrivals import find_arrivals
from ...sources.forms import as_saved
from ...spec.history import SOLE_PART, History, known_facts, parts_of
from ...spec.spec import Spec

_IF_MEANT = "If you mean it, pass restore_position=False."


def check_evaluation(state: Mapping[str, Any], spec: Spec) -> None:
    if "data" not in state:
        return
    split = spec.hooks.split
    trained, now = _classes_in(state["data"]), _classes_in(spec.opened.fingerprint())
    if trained and now - trained and split != "predict":
        had, has = (min(classes).partition(",")[0] for classes in (trained, now - trained))
        raise ResumeError(
            f"The {split} data's {has} classes are not the {had} that the checkpoint was trained on, so a label may "
            f"mean another class. Pass train= too, or give Files the training data's classes=. {_IF_MEANT}"
        )
    if spec.side is not None and isinstance(spec.opened, IndexedSource):
        try:
            training = spec.side.trained_on(state).open(spec.options.cache_path)
            _check_was_held_out(state, spec.opened, as_saved(training, known_facts(state), may_have_grown=True))
        except ResumeError as error:
            raise ResumeError(
                f"The {split} records of {spec.opened.label} are not known to have been held out when the checkpoint "
                f"was trained, so the scores may be too good. Use the files, and the val and test, of that run, "
                f"with its fold if it had one. {_IF_MEANT}"
            ) from error


def _check_was_held_out(state: Mapping[str, Any], scored: IndexedSource, training: IndexedSource) -> None:
    """New files and new parts are safe."""
    arrivals = (History.load(state["history"]) if "history" in state else History.first(state)).arrivals
    parts, scored_parts = parts_of(training), parts_of(scored)
    if (SOLE_PART in arrivals) != (SOLE_PART in parts):
        raise ResumeError("The data was a Mix in only one of the two runs.")
    for name in parts.keys() & arrivals.keys() & scored_parts.keys():
        trained, held = parts[name], scored_parts[name]
        assert isinstance(trained, Subset) and isinstance(held, Subset)
        find_arrivals(arrivals[name], trained)
        if not all(map(trained.listed.has, held.listed.pieces())):
            raise ResumeError(f"The holdouts were {state.get('holdouts')}.")


def _classes_in(fingerprint: Mapping[str, Any]) -> set[str]:
    """Each is a count and a hash. A part's facts start with its name."""
    return {value for fact, value in fingerprint.items() if fact.rpartition(" ")[2] == "classes"}
