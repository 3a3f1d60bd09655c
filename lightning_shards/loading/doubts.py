"""Warns of what a run may get wrong: the sources' doubts, and those that only the plan or the other splits show."""

from collections.abc import Sequence

from ..sources.doubts import doubts_about, warn_of
from .planned.opening import OnRankZero
from .spec import Spec


def doubts_of(specs: Sequence[Spec]) -> list[str]:
    opened = [spec.opened for spec in specs if not isinstance(spec.opened, OnRankZero)]
    return list(dict.fromkeys(text for data in opened for text in doubts_about(data)))


def warn_on_rank_zero(specs: Sequence[Spec]) -> None:
    warn_of(doubts_of([spec for spec in specs if spec.rank == 0]))
