"""The data and the weights that a run has had, one version after another. A part's place follows from these."""

import ast
import copy
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..base.errors import START_AFRESH, ResumeError
from ..contract import IndexedSource
from ..plan import Course, Cycles, MixPlan, OnePartPattern, PassPosition, PastPhase, Pattern
from ..sources.arrivals import Arrival
from ..sources.mix import BATCHES_FACT, COUNTS_FACT, OWN_FACTS, mixture_of
from .position_values import dump_phase, load_phase

# Data that is no `Mix` counts as one part of this name.
SOLE_PART = ""


class Share(NamedTuple):
    """Of one part in one version."""

    per_pass: int
    """Its records in a whole pass."""
    at_first: int
    """Those in what is left of the pass in which the version starts."""
    arrivals: int
    """How many of the part's it has."""


class Version(NamedTuple):
    start: tuple[int, int]
    """The pass, and the number of the phase in it."""
    before: tuple[PastPhase, ...]
    """The phases of that pass that ran on the version before."""
    shares: dict[str, Share]
    is_mix: bool
    once_each: bool
    """True if it has no weights, so that a pass has each record once."""
    stride: bool
    one_part: bool = False
    course: Course | None = None
    """If weights go by step. Of the `shares`, only the sums then say what is drawn."""

    def plan(self, pass_number: int, cycles: Mapping[str, Cycles], drop_last: bool) -> MixPlan:
        """The cycles are those at its start. Without any, the plan only counts."""
        later, parts = pass_number - self.start[0], tuple(map(cycles.get, self.shares))
        counts = [share.per_pass if later else share.at_first for share in self.shares.values()]
        drawn, pattern = self._drawn_before(pass_number), OnePartPattern(counts) if self.one_part else Pattern([counts])
        if self.course:
            drawn, pattern = self.course.between(sum(drawn), sum(drawn) + sum(counts))
        first_draws = tuple((part.first_draw if part else 0) + its for part, its in zip(parts, drawn, strict=True))
        return MixPlan(pass_number, parts, pattern, first_draws, drop_last, 0 if later else self.start[1])

    def records_until(self, position: PassPosition, drop_last: bool) -> int:
        """Those that are trained on or passed over, from its start."""
        return sum(self.plan(position.pass_number, {}, drop_last).drawn(position))

    def _drawn_before(self, pass_number: int) -> list[int]:
        later = pass_number - self.start[0]
        return [share.at_first + (later - 1) * share.per_pass if later else 0 for share in self.shares.values()]


class History(NamedTuple):
    versions: tuple[Version, ...]
    arrivals: dict[str, tuple[Arrival, ...]]
    """Of every part that the run has had."""

    def holds_in(self, pass_number: int) -> bool:
        """Data that is no `Mix` starts afresh with each pass."""
        return self.versions[-1].is_mix or pass_number <= self.versions[-1].start[0]

    def number_at(self, position: PassPosition) -> int:
        here = position.pass_number, len(position.past)
        return sum(version.start <= here for version in self.versions) - 1

    def dump(self) -> dict[str, Any]:
        versions = [
            {
                **version._asdict(),
                "start": list(version.start),
                "before": list(map(dump_phase, version.before)),
                "shares": [[name, *share] for name, share in version.shares.items()],
                "course": version.course and version.course.dump(),
            }
            for version in self.versions
        ]
        parts = {name: [[dict(facts), keys] for facts, keys in some] for name, some in self.arrivals.items()}
        return {"versions": versions, "parts": parts}

    @classmethod
    def load(cls, values: Mapping[str, Any]) -> "History":
        versions = (
            Version(**version)._replace(
                start=tuple(version["start"]),
                before=tuple(map(load_phase, version["before"])),
                shares={name: Share(*share) for name, *share in version["shares"]},
                course=Course.load(version.get("course")),
            )
            for version in values["versions"]
        )
        parts = copy.deepcopy(values["parts"])
        return cls(tuple(versions), {name: tuple(Arrival(*one) for one in some) for name, some in parts.items()})

    @classmethod
    def first(cls, state: Mapping[str, Any]) -> "History":
        """Of a state whose data has never changed."""
        facts, keys = state["data"], state.get("files", {})
        if is_mix := COUNTS_FACT in facts:
            counts = _counts_in(state)
            parts = _facts_by_part(facts, list(counts))
        else:
            counts, parts = {SOLE_PART: records_in(facts)}, {SOLE_PART: dict(facts)}
        once_each = all(count == records_in(parts[name]) for name, count in counts.items())
        shares = {name: Share(count, count, 1) for name, count in counts.items()}
        version = Version((0, 0), (), shares, is_mix, once_each, state["options"]["sharding"] == "stride")
        course = Course.load(state.get("estimates", {}).get("course"))
        version = version._replace(one_part=is_mix and BATCHES_FACT in facts, course=course)
        return cls((version,), {name: (Arrival(parts[name], keys.get(name)),) for name in counts})


def parts_of(data: IndexedSource) -> dict[str, IndexedSource]:
    mix = mixture_of(data)
    return {str(name): part for name, part in mix.named.items()} if mix else {SOLE_PART: data}


def known_facts(state: Mapping[str, Any]) -> dict[str, Any]:
    """Its data's fingerprint, with the facts of the parts that have left its `Mix` and may come back."""
    parts = state.get("history", {}).get("parts", {})
    earlier = {f"{name} {fact}": value for name, some in parts.items() for fact, value in some[0][0].items()}
    return earlier | dict(state["data"])


def records_in(facts: Mapping[str, Any]) -> int:
    """Those that are trained on, by a source's fingerprint."""
    return int(facts["holdout"].partition(" ")[0] if "holdout" in facts else facts["records"])


def _counts_in(state: Mapping[str, Any]) -> dict[str, int]:
    try:
        counts = ast.literal_eval(re.sub(r"np\.\w+\((.*?)\): ", r"\1: ", state["data"][COUNTS_FACT]))
    except (ValueError, SyntaxError):
        raise ResumeError(
            f"The checkpoint's Mix has parts whose names are not text, so they cannot be found again. {START_AFRESH}"
        ) from None
    return dict(zip(map(str, counts), state.get("counts", counts.values()), strict=True))


def _facts_by_part(facts: Mapping[str, Any], names: list[str]) -> dict[str, dict[str, Any]]:
    """A part's facts start with its name. One name may start with another."""
    parts: dict[str, dict[str, Any]] = {name: {} for name in names}
    for key, value in facts.items():
        name = key
        while " " in name and key not in OWN_FACTS:
            if (name := name.rpartition(" ")[0]) in parts:
                parts[name][key[len(name) + 1 :]] = value
                break
    return parts
