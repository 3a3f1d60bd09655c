"""Once, equal steps, true length and resume."""

import copy
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..api.datamodule import ShardedDataModule
from ..api.splits import set_named
from ..base.errors import ShardsError
from ..cache import cache_path
from ..contract import Source
from ..sources.holdout import Side
from ._elsewhere import what_another_rank_sees
from ._job import Played, Step, play

_Topology = tuple[int, int]


class CheckError(ShardsError, AssertionError):
    """A guarantee does not hold."""


def check(
    data: ShardedDataModule | Source,
    split: str = "train",
    *,
    name: str | None = None,
    topologies: Sequence[tuple[int, int]] = ((1, 0), (2, 2), (3, 0)),
) -> None:
    r"""Tests that your own source or DataModule keeps the guarantees, by simulating jobs of several sizes.

    It checks that each record comes once, that all ranks take equal steps, that `len` is true, and that a resume is
    exact. It needs no GPU and no Trainer. It reads the split several times and keeps the batches in memory, so give it
    only a few thousand records.

    Args:
        data: A source, or a DataModule, whose hooks and options are then checked too. Its `keep` must not be random.
            Its `steps_per_epoch` and `canonical_ranks` are ignored.
        split: The DataModule's split to check.
        name: The key of the set, if that split was given as a dict.
        topologies: The jobs to simulate, as pairs of (world size, workers). Each is also resumed as the next one.

    Raises:
        AssertionError: If a guarantee is broken. The message says which.

    Example:
        >>> from lightning_shards.testing import check
        >>> _ = Path("words.txt").write_text("".join(f"word {number}\n" for number in range(40)))
        >>> check(TextLines("words.txt"), topologies=[(1, 0), (2, 0)])  # silent if all is well
    """
    module = ShardedDataModule(data, batch_size=8) if isinstance(data, Source) else copy.copy(data)
    module.steps_per_epoch = module.canonical_ranks = None
    try:
        checker = _Checker(module, "train" if isinstance(data, Source) else split, name)
        checker.check_records(topologies)
        for topology, following in zip(topologies, [*topologies[1:], topologies[0]], strict=True):
            checker.check_epoch(topology, following)
    except CheckError:
        raise
    except ShardsError as error:
        raise CheckError(f"Reading failed: {error}") from error


class _Checker:
    def __init__(self, module: ShardedDataModule, split: str, name: str | None) -> None:
        self._module, self._split, self._name = module, split, name
        self._drops = module.drop_last and split == "train"
        whole = copy.copy(module)
        whole.drop_last = False
        # Not simply each record once: a filter leaves some out, and a mixture may repeat its small parts.
        self._expected = _ids(play(whole, (1, 0), split, name).ranks)

    def check_records(self, topologies: Sequence[_Topology]) -> None:
        """Reads the source without hooks, in many small windows, to see that each id gives the same record."""
        given = set_named(self._module, self._split, self._name)
        source: Any = given.data if isinstance(given, Side) else given
        if fault := what_another_rank_sees(source, cache_path(self._module.cache_dir)):
            raise CheckError(f"Once, on another rank: {fault}")
        bare = _Records(source, cache_dir=self._module.cache_dir, on_error=self._module.on_error, batch_size=7)
        bare.max_bad_share, bare.shuffle = 1, False
        records = dict(_pairs(play(bare, (1, 0))))
        bare.seed = 1
        # A dataset may augment as it fetches. Such records cannot be compared, and only their ids are checked.
        records = {i: record for i, record in _pairs(play(bare, (1, 0))) if _same(record, records.get(i))}
        bare.shuffle, bare.shuffle_buffer = True, "32KB"
        for topology in topologies:
            for i, record in _pairs(play(bare, topology)):
                if not _same(record, records.get(i, record)):
                    raise CheckError(
                        f"Once, on {_words(topology)}: record {i} is {record!r:.200} here, and "
                        f"{records[i]!r:.200} when read front to back. The source must give the same records "
                        "for a block whichever blocks were read before it, and in every process."
                    )

    def check_epoch(self, topology: _Topology, following: _Topology) -> None:
        where = f"on {_words(topology)}"
        whole = self._rest(topology, None, where)
        self._check_once(whole, where)
        steps = len(whole[0])
        for done in sorted({1, steps // 2, steps}):
            state = play(self._module, topology, self._split, self._name, steps=done).state
            where = f"after step {done} on {_words(topology)}"
            if not _same(self._rest(topology, state, where), [rank[done:] for rank in whole]):
                raise CheckError(
                    f"Resume, {where}: the batches differ from an unbroken run's. Hooks and sources must keep no "
                    "state between records, and draw only on the global generators of random, NumPy and torch."
                )
            where += f", resumed on {_words(following)}"
            self._check_once([rank[:done] for rank in whole] + self._rest(following, state, where), where)

    def _rest(self, topology: _Topology, state: dict[str, Any] | None, where: str) -> list[list[Step]]:
        ranks, lengths, _ = play(self._module, topology, self._split, self._name, state=state)
        for steps, length in zip(ranks, lengths, strict=True):
            if length not in (None, len(steps)):
                raise CheckError(f"True length, {where}: len() is {length}, but {len(steps)} batches came.")
        if len(set(map(len, ranks))) > 1:
            raise CheckError(f"Equal steps, {where}: the ranks got {list(map(len, ranks))} batches.")
        return ranks

    def _check_once(self, ranks: list[list[Step]], where: str) -> None:
        seen = _ids(ranks)
        missing, repeated = (self._expected - seen).total(), (seen - self._expected).total()
        if repeated or (missing and not self._drops):
            raise CheckError(
                f"Once, {where}: of {self._expected.total()} records, {missing} are missing, {repeated} repeated."
            )


class _Records(ShardedDataModule):
    def sample_length(self, sample: Any) -> int:
        """For a `Mix` by tokens."""
        return 1

    def collate(self, samples: list[Any], split: str) -> list[Any]:
        return samples


def _ids(ranks: list[list[Step]]) -> Counter[int | None]:
    return Counter(i for steps in ranks for step in steps for i in step.ids)


def _pairs(played: Played) -> list[tuple[int | None, Any]]:
    return [pair for steps in played.ranks for step in steps for pair in zip(step.ids, step.value, strict=False)]


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Tensor | np.ndarray):
        return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, str | bytes | int | float):
        return repr(one) == repr(other)
    if hasattr(one, "__dict__") and "__eq__" not in vars(type(one)):
        return _same(vars(one), vars(other))
    return pickle.dumps(one) == pickle.dumps(other) or bool(one == other)


def _words(topology: _Topology) -> str:
    return f"{topology[0]} ranks x {topology[1]} workers"
