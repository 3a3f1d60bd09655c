"""Several sources, drawn from by weight."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..base.checks import check_choice
from ..base.errors import DataError, OptionError
from ..catalog.detect import as_source
from ..contract import ChangeOfPart, Data, Index, IndexedSource, Layout, Source
from ..plan import Ints, apportion, find

# Of a fingerprint.
COUNTS_FACT, WEIGHTS_BY_FACT, BATCHES_FACT = "records per pass by weight", "weights by", "batches"
_SCHEDULE_FACT = "weights by step"
OWN_FACTS = COUNTS_FACT, WEIGHTS_BY_FACT, BATCHES_FACT, _SCHEDULE_FACT

Weights = Mapping[str, float] | Mapping[int, Mapping[str, float]]


@dataclass(frozen=True)
class MixLayout(Layout):
    named: Mapping[str, IndexedSource]
    counts: Sequence[int]
    """The records that each part gives to a pass, if weights are shares of records."""
    shares: Sequence[float]
    """The weights, a schedule's on average, or the sizes if there are none. An empty part's is 0."""
    by_tokens: bool
    has_weights: bool
    one_part: bool
    schedule: Mapping[int, Sequence[float]]
    """The shares by step, in ascending order. Empty if they are constant."""

    def names_of(self, ids: Ints) -> list[str]:
        """Of the part that has each record."""
        firsts = np.array([part.first_id for part in self.named.values()])
        return list(map(list(self.named).__getitem__, find(firsts, ids).tolist()))

    def parts(self) -> Mapping[str, IndexedSource]:
        return self.named

    def with_parts(self, data: IndexedSource, change: ChangeOfPart) -> IndexedSource:
        parts = {name: change(name, part) for name, part in self.named.items()}
        if parts == self.named:
            return data
        mix, counts = data.source, [part.records for part in parts.values()]
        if isinstance(mix, Mix) and counts != [part.records for part in self.named.values()]:
            parts = {name: copy.copy(part) for name, part in parts.items()}
            for part, first_id in zip(parts.values(), accumulate(counts, initial=0), strict=False):
                part.first_id = first_id
            return IndexedSource(mix, data.cache_dir, index_of_mix(mix, parts, mix.weights, mix.length))
        stale = facts_of_parts(self.named)
        facts = {fact: value for fact, value in data.index.fingerprint.items() if fact not in stale}
        index = replace(data.index, fingerprint=facts | facts_of_parts(parts), details=replace(self, named=parts))
        return IndexedSource(data.source, data.cache_dir, index)

    def counts_for(self, lengths: Mapping[str, float] | None, repeats: bool) -> list[int]:
        """What each part gives to a pass, given the tokens or samples that one of its records adds to the batches.

        Unless it `repeats`, a part that has too few records gives them all, and the others make up for it.
        """
        shares = list(self.shares)
        if lengths and (self.by_tokens or len(set(lengths.values())) > 1):
            shares = [share and share / lengths[name] for name, share in zip(self.named, shares, strict=True)]
        if repeats:
            return apportion(shares, sum(self.counts))
        sizes = [part.records for part in self.named.values()]
        counts, left = [0] * len(shares), min(sum(self.counts), self.records_with_weight)
        waiting = sorted((part for part, share in enumerate(shares) if share), key=lambda n: -sizes[n] / shares[n])
        while waiting and sizes[waiting[-1]] * sum(shares) <= left * shares[waiting[-1]]:
            part = waiting.pop()
            counts[part], shares[part], left = sizes[part], 0, left - sizes[part]
        return [sum(both) for both in zip(counts, apportion(shares, left), strict=True)] if waiting else counts

    @property
    def records_with_weight(self) -> int:
        return sum(part.records for part, share in zip(self.named.values(), self.shares, strict=True) if share)


class Mix(Source):
    r"""Draws records from several sources, in proportion to their weights.

    Each part's records are spread evenly over a pass. In the next pass, a part continues where it stopped. It starts
    again, in a new order, only when all its records have been seen. So with weights, a pass may repeat a small part and
    cover only some of a large one. In evaluation, no record comes twice: a part that runs out leaves its share to the
    others. In the hooks, `split.name` is the name of the record's part.

    Args:
        parts: A dict of paths or sources, by name. Each needs a known length, and none can be a `Mix`.
        weights: Each part's share, by name. They need not add up to 1. An empty part's share goes to the others. None
            means in proportion to size, so that each record comes once. A dict of those by optimizer step, such as
            `{0: {...}, 9000: {...}}`, is a schedule: the shares are linear between those steps, else constant.
        length: The number of records in a pass. None means the total of the parts whose weight is above 0.
        by: Whether the weights are shares of "records" or of "tokens". Both count what reaches the batches, after the
            hooks and `too_long`, and tokens go by `sample_length`. What a part's records add is estimated from some of
            them, so such shares are approximate.
        batches: "one_part" takes all ranks' batches of a step from one part, as in-batch negatives need. A pass ends
            with a shorter step for each part. It needs planned batches, so no `keep`, `TokenBudget` or `Packing`.

    Example:
        >>> _ = Path("web.txt").write_text("web\n" * 100), Path("code.txt").write_text("code\n" * 100)
        >>> mix = Mix({"web": "web.txt", "code": "code.txt"}, weights={"web": 3, "code": 1}, length=8)
        >>> (batch,) = ShardedDataModule(mix).loader("train")
        >>> batch.count("web"), batch.count("code")
        (6, 2)
    """

    def __init__(
        self,
        parts: Mapping[str, Data],
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
        *,
        length: int | None = None,
        by: Literal["records", "tokens"] = "records",
        batches: Literal["mixed", "one_part"] = "mixed",
    ) -> None:
        if not isinstance(parts, Mapping) or not parts:
            raise OptionError('Mix takes a dict of parts, such as {"web": "web/*.jsonl", "code": "code/"}.')
        for its in _by_step(weights).values() or ([] if weights is None else [weights]):
            if not isinstance(its, Mapping) or its.keys() != parts.keys():
                raise OptionError(f"Mix needs one weight for each of {list(parts)}, and got {its!r}.")
            if not all(map(_is_weight, its.values())) or not any(its.values()):
                raise OptionError(f"Mix's weights must be 0 or more, and not all 0. They are {dict(its)}.")
        if length is not None and length < 1:
            raise OptionError(f"Mix got {length=}. It counts the records in a pass, so it must be at least 1.")
        check_choice("Mix's by", by, "records", "tokens")
        check_choice("Mix's batches", batches, "mixed", "one_part")
        if batches == "one_part" and _by_step(weights):
            raise OptionError(
                'Mix(batches="one_part") takes no schedule, which would give each pass another number of steps. To '
                'change its weights, resume with other ones and on_change="continue".'
            )
        self.by, self.batches = by, batches
        self.weights: Any = weights and dict(weights)
        self.parts, self.length = dict(parts), length

    def index(self, cache_dir: Path) -> Index:
        parts: dict[str, IndexedSource] = {}
        first_id = 0
        for name, part in self.parts.items():
            parts[name] = index_part(as_source(part, cache_dir), cache_dir, "Mix", first_id)
            first_id += parts[name].records
        return index_of_mix(self, parts, self.weights, self.length)

    def __repr__(self) -> str:
        return f"Mix({', '.join(self.parts)})"

    def _made_of(self) -> Iterable[Data]:
        return self.parts.values()


def mixture_of(data: object) -> MixLayout | None:
    """None unless it is an indexed `Mix`."""
    return data.layout if isinstance(data, IndexedSource) and isinstance(data.layout, MixLayout) else None


def _is_weight(value: Any) -> bool:
    return hasattr(value, "__float__") and 0 <= value < math.inf


def _by_step(weights: Any) -> dict[int, Mapping[str, float]]:
    """Empty unless they are a schedule. JSON gives its steps as text."""
    if not (isinstance(weights, Mapping) and any(isinstance(one, Mapping) for one in weights.values())):
        return {}
    if not all(str(step).removesuffix(".0").isdecimal() for step in weights):
        raise OptionError(
            f"The keys of Mix's schedule are optimizer steps, whole numbers from 0, and not {list(weights)}."
        )
    return {int(float(step)): weights[step] for step in sorted(weights, key=float)}


def shares_of(weights: Weights) -> Mapping[str, float]:
    """Of a schedule, the mean over the steps that it names."""
    if not (steps := list(_by_step(weights).values())):
        return weights  # type: ignore[return-value]
    return {name: sum(its[name] / sum(its.values()) for its in steps) / len(steps) for name in steps[0]}


def index_of_mix(mix: Mix, parts: dict[str, IndexedSource], weights: Weights | None, length: int | None) -> Index:
    def of_parts(given: Mapping[str, float] | None) -> list[float]:
        shares = [(given[name] if given else part.records) * (part.records > 0) for name, part in parts.items()]
        if not any(shares):
            raise DataError(f"{mix!r} holds no records: every part with a weight is empty.")
        return shares

    shares = of_parts(shares_of(weights) if weights else None)
    given = {step: list(map(float, of_parts(its))) for step, its in _by_step(weights).items()}
    schedule = {step: [one / sum(its) for one in its] for step, its in given.items()}
    sizes = [part.records for part, share in zip(parts.values(), shares, strict=True) if share]
    counts = apportion(shares, int(length or sum(sizes)))
    facts = facts_of_parts(parts)
    if by_tokens := bool(weights) and mix.by == "tokens":
        facts[WEIGHTS_BY_FACT] = "tokens"
    if one_part := mix.batches == "one_part":
        facts[BATCHES_FACT] = mix.batches
    if schedule:
        facts[_SCHEDULE_FACT] = str(schedule)
    return Index(
        counts=[sum(counts)],
        fingerprint={COUNTS_FACT: str(dict(zip(parts, counts, strict=True))), **facts},
        details=MixLayout(parts, counts, shares, by_tokens, bool(weights), one_part, schedule),
    )


def facts_of_parts(parts: Mapping[str, IndexedSource]) -> dict[str, int | str]:
    return {f"{name} {fact}": value for name, part in parts.items() for fact, value in part.fingerprint().items()}


def index_part(source: Source, cache_dir: Path, whole: str, first_id: int = 0) -> IndexedSource:
    """Indexes a source that another one, named `whole`, is made of."""
    if isinstance(source, Mix):
        raise OptionError(f"{source!r} cannot be a part of {whole}. Make a single Mix the outermost source.")
    part = IndexedSource(source, cache_dir, first_id=first_id)
    if part.index.open_ended:
        raise OptionError(f"{whole} needs each part's length, and {source!r} has none. Give it length=.")
    return part
