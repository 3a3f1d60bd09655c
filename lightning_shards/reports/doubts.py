"""Warns of what a run may get wrong: the sources' doubts, and those that only the plan shows."""

from collections.abc import Sequence

from ..contract import warn_of
from ..spec.planned.opening import OnRankZero
from ..spec.spec import Spec
from .mixing import of_a_small_buffer


def warn_on_rank_zero(specs: Sequence[Spec]) -> None:
    opened = ((spec, spec.opened) for spec in specs if spec.rank == 0)
    texts = ([*data.doubts(), *of_a_small_buffer(spec)] for spec, data in opened if not isinstance(data, OnRankZero))
    warn_of(dict.fromkeys(text for some in texts for text in some))
