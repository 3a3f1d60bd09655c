"""Gives data, and each source in it, the form that a shuffle needs or the one that a checkpoint had."""

from collections.abc import Mapping
from typing import Any

from ..contract import FACTS_OF_FORM, IndexedSource


def for_shuffle(data: IndexedSource, buffer: int) -> IndexedSource:
    core = data.layout.with_parts(data.core, lambda _, part: for_shuffle(part, buffer))
    core = core.layout.for_shuffle(core, buffer)
    return data if core is data.core else data.with_core(core)


def as_saved(data: IndexedSource, facts: Mapping[str, Any], may_have_grown: bool) -> IndexedSource:
    """`facts` is the checkpoint's fingerprint. A source that is plainly not the one in there keeps its form."""
    core = data.layout.with_parts(data.core, lambda name, part: as_saved(part, _of_part(facts, name), may_have_grown))
    had, has = facts.get("files", 0), core.index.fingerprint.get("files", 0)
    has_grown = may_have_grown and isinstance(has, int) and isinstance(had, int) and 0 < had <= has
    if "records" in facts and (has_grown or had == has):
        other = core.layout.as_saved(core, facts)
        if not has_grown and not other.fingerprint().items() <= facts.items():
            other = other.layout.as_released(other)
        if other is not core and (has_grown or other.fingerprint().items() <= facts.items()):
            core = other
    return data if core is data.core else data.with_core(core, same_records=False)


def as_released(data: IndexedSource) -> IndexedSource:
    core = data.layout.with_parts(data.core, lambda _, part: as_released(part))
    core = core.layout.as_released(core)
    return data if core is data.core else data.with_core(core, same_records=False)


def have_other_forms(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Of two fingerprints."""
    return any(fact.rpartition(" ")[2] in FACTS_OF_FORM for fact in one.keys() ^ other.keys())


def _of_part(facts: Mapping[str, Any], name: str) -> dict[str, Any]:
    start = f"{name} "
    return {fact.removeprefix(start): value for fact, value in facts.items() if fact.startswith(start)}
