"""Several sources, drawn from by weight."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Literal

from ..base.checks import check_choice
from ..base.errors import DataError, OptionError
from ..catalog.detect import as_source
from ..contract import ChangeOfPart, Data, Index, IndexedSource, Layout, Source
from ..plan import apportion

# Of a fingerprint.
COUNTS_FACT, WEIGHTS_BY_FACT = "records per pass by weight", "weights by"


@dataclass(frozen=True)
class MixLayout(Layout):
    named: Mapping[str, IndexedSource]
    counts: Sequence[int]
    """The records that each part gives to a pass, if weights are shares of records."""
    shares: Sequence[float]
    """The weights, or the sizes if there are none. An empty part's is 0."""
    by_tokens: bool
    has_weights: bool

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
            means in proportion to size, so that each record comes once.
        length: The number of records in a pass. None means the total of the parts whose weight is above 0.
        by: Whether the weights are shares of "records" or of "tokens". Both count what reaches the batches, after the
            hooks and `too_long`, and tokens go by `sample_length`. What a part's records add is estimated from some of
            them, so such shares are approximate.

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
        weights: Mapping[str, float] | None = None,
        *,
        length: int | None = None,
        by: Literal["records", "tokens"] = "records",
    ) -> None:
        if not isinstance(parts, Mapping) or not parts:
            raise OptionError('Mix takes a dict of parts, such as {"web": "web/*.jsonl", "code": "code/"}.')
        if weights is not None:
            if not isinstance(weights, Mapping) or weights.keys() != parts.keys():
                raise OptionError(f"Mix needs one weight for each of {list(parts)}, and got {weights!r}.")
            if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
                raise OptionError(f"Mix's weights must be 0 or more, and not all 0. They are {dict(weights)}.")
        if length is not None and length < 1:
            raise OptionError(f"Mix got {length=}. It counts the records in a pass, so it must be at least 1.")
        check_choice("Mix's by", by, "records", "tokens")
        self.by = by
        self.parts, self.weights, self.length = dict(parts), weights and dict(weights), length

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


def index_of_mix(
    mix: Mix, parts: dict[str, IndexedSource], weights: Mapping[str, float] | None, length: int | None
) -> Index:
    shares = [(weights[name] if weights else part.records) * (part.records > 0) for name, part in parts.items()]
    if not any(shares):
        raise DataError(f"{mix!r} holds no records: every part with a weight is empty.")
    sizes = [part.records for part, share in zip(parts.values(), shares, strict=True) if share]
    counts = apportion(shares, int(length or sum(sizes)))
    facts = facts_of_parts(parts)
    if by_tokens := bool(weights) and mix.by == "tokens":
        facts[WEIGHTS_BY_FACT] = "tokens"
    return Index(
        counts=[sum(counts)],
        fingerprint={COUNTS_FACT: str(dict(zip(parts, counts, strict=True))), **facts},
        details=MixLayout(parts, counts, shares, by_tokens, bool(weights)),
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
