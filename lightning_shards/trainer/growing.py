"""Folders that get new files during a run. The ranks list them at slightly different times, or on other machines."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from ..errors import ShardsError, printable
from ..formats.files.listing import FileListing
from ..formats.files.source import Files
from ..plan.hashing import key_of
from ..sources.arrivals import short_name
from ..sources.contract.files import FileSource, as_listed, list_files
from ..sources.doubts import files_of
from ..sources.indexed import IndexedSource
from ..storage.remote.urls import is_remote


def files_that_a_rank_lacks(trainer: Trainer, sets: Sequence[IndexedSource]) -> set[str]:
    """A collective. The names of this rank's files that another has not seen, or has seen with another size."""
    leaves = [leaf for data in sets for leaf in data.leaves()]
    names: dict[tuple[int, int], str] = {}
    for number, leaf in enumerate(leaves):
        alike = Counter[int]()
        for name, facts in _files_in(leaf):
            alike[key := key_of(number, ascii(facts))] += 1
            names[key, alike[key]] = name
    strategy = trainer.strategy
    firsts = strategy.broadcast(list(names))
    seen = torch.tensor([key in names for key in firsts], dtype=torch.float32, device=strategy.root_device)
    seen_by = strategy.reduce(seen, reduce_op="sum").tolist() if firsts else []
    everywhere = {key for key, ranks in zip(firsts, seen_by, strict=True) if ranks == trainer.world_size}
    lacking = {name for key, name in names.items() if key not in everywhere}
    if lacking:
        warnings.warn(
            f"Not all ranks see {printable(min(lacking))}{f' and {len(lacking) - 1:,} more' * (len(lacking) > 1)} yet. "
            "Such files are left out until a reload or a resume finds them on all ranks.",
            stacklevel=1,
        )
    return lacking


def _files_in(leaf: IndexedSource) -> Iterator[tuple[str, object]]:
    """Each with what another rank knows it by."""
    if isinstance(listing := leaf.index.details, FileListing):
        return zip(map(listing.path, range(len(listing))), listing.names(), strict=True)
    return ((file.name, (short_name(file), file.size)) for file in map(as_listed, files_of(leaf)))


def warn_of_new_files(data: IndexedSource, cache_dir: Path) -> bool:
    """True if it did. Only disks are listed for this, since that costs no requests."""
    for leaf in data.leaves():
        if isinstance(source := leaf.source, FileSource | Files) and not any(map(is_remote, source.paths)):
            with suppress(ShardsError):
                if isinstance(source, FileSource):
                    now = {file.name for file in list_files(copy(source), cache_dir)}
                else:
                    now = {name for name, _ in _files_in(IndexedSource(copy(source), cache_dir))}
                if new := sorted(now.difference(name for name, _ in _files_in(leaf))):
                    warnings.warn(
                        f"{printable(new[0])} has appeared since this run listed its files, and is not trained on. To "
                        'take in new files at each reload, pass on_change="continue".',
                        stacklevel=1,
                    )
                    return True
    return False
