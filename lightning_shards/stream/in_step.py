"""Keeps a `Mix`'s schedule at the optimizer's step.

The plan knows records, not steps, so a `Course` lays the schedule out at some pace. Where that no longer holds, a new
version of the data starts a course from the true step: on another global batch, after an epoch that was cut short, or
where the pace was an estimate.
"""

from ..contract import IndexedSource
from ..sources.arrivals import find_arrivals
from ..spec.estimates import course_of
from ..spec.history import History, parts_of
from ..spec.spec import Spec
from .changes import next_version
from .state import EpochPosition, dump_state

# In optimizer steps. Each new version makes the state longer.
_MOST_DRIFT = 4


def in_step(spec: Spec, at: EpochPosition, accumulate: int, step: int | None = None) -> tuple[Spec, EpochPosition]:
    """Drift is mended only at an epoch's start, so that a resume does what the unbroken run did."""
    position = at.position
    history = spec.history or History.first(dump_state(spec, at._replace(position=position.next_pass())))
    last, course = history.versions[-1], course_of(spec, accumulate)
    assert last.course is not None and isinstance(spec.opened, IndexedSource)
    reached = last.course.step_at(last.records_until(position, spec.data.plan.drop_last))
    course = course._replace(first_step=reached if step is None else step)
    is_unused = last.start == (position.pass_number, len(position.past)) and not (position.step or position.played)
    allowed = 0 if is_unused else _MOST_DRIFT if not at.done else float("inf")
    is_near = abs(course.first_step - reached) <= allowed and last.course.has_pace_of(course)
    if is_near or min(reached, course.first_step) >= course.steps[-1]:
        return spec, at
    if is_unused and not spec.history:
        return spec.with_estimates(course=course.dump()), at
    if not is_unused:
        position = position.new_phase(spec.topology)
        arrived = {name: find_arrivals(history.arrivals[name], part) for name, part in parts_of(spec.opened).items()}
        last = next_version(spec, history, position, arrived)
    versions = *history.versions[: -1 if is_unused else None], last._replace(course=course)
    return spec.but(history=history._replace(versions=versions)), at._replace(position=position)
