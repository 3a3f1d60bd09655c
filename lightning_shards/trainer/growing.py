"""Folders that get new files during a run. The ranks list them at slightly different times, or on other machines."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

from ..base.errors import ShardsError, printable
from ..contract import IndexedSource, PathSource, file_names_of
from ..plan import key_of
from ..storage.remote.urls import is_remote
from .agreement import TrainerAgreement


def files_that_a_rank_lacks(ranks: TrainerAgreement, sets: Sequence[IndexedSource]) -> set[str]:
    """A collective. The names of this rank's files that another has not seen, or has seen with another size."""
    leaves = [leaf for data in sets for leaf in data.leaves()]
    names: dict[tuple[int, int], str] = {}
    for number, leaf in enumerate(leaves):
        alike = Counter[int]()
        for name, facts in leaf.layout.as_ranks_see_files():
            alike[key := key_of(number, ascii(facts))] += 1
            names[key, alike[key]] = name
    firsts = ranks.of_first(list(names))
    everywhere = set(compress(firsts, ranks.on_all([key in names for key in firsts])))
    lacking = {name for key, name in names.items() if key not in everywhere}
    if lacking:
        warnings.warn(
            f"Not all ranks see {printable(min(lacking))}{f' and {len(lacking) - 1:,} more' * (len(lacking) > 1)} yet. "
            "Such files are left out until a reload or a resume finds them on all ranks.",
            stacklevel=1,
        )
    return lacking


def warn_of_new_files(data: IndexedSource, cache_dir: Path) -> bool:
    """True if it did. Only disks are listed for this, since that costs no requests."""
    for leaf in data.leaves():
        if isinstance(source := leaf.core.source, PathSource) and not any(map(is_remote, source.paths)):
            with suppress(ShardsError):
                if new := sorted(set(file_names_of(source, cache_dir)).difference(leaf.layout.file_names())):
                    warnings.warn(
                        f"{printable(new[0])} has appeared since this run listed its files, and is not trained on. To "
                        'take in new files at each reload, pass on_change="continue".',
                        stacklevel=1,
                    )
                    return True
    return False
