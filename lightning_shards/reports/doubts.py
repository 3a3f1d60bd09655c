"""Warns of what the user's own choices cost: the sources' doubts, and those that only the plan shows."""

from collections.abc import Sequence

from ..contract import IndexedSource, warn_of
from ..spec.spec import Spec
from .mixing import of_a_small_buffer


def warn_on_rank_zero(specs: Sequence[Spec]) -> None:
    told = (
        [*spec.opened.doubts(), *of_a_small_buffer(spec)]
        for spec in specs
        if spec.rank == 0 and isinstance(spec.opened, IndexedSource)
    )
    warn_of(dict.fromkeys(text for texts in told for text in texts))
