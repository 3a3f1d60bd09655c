"""Several sources, drawn from by weight."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..checks import check_choice
from ..errors import DataError, OptionError
from ..plan.mixture import apportion
from .contract.source import Index, Source
from .detect import Data, as_source
from .indexed import IndexedSource, MadeOf

# Of a fingerprint.
COUNTS_FACT, WEIGHTS_BY_FACT = "records per pass by weight", "weights by"


@dataclass(frozen=True)
class MixLayout(MadeOf):
    counts: Sequence[int]
    """The records that each part gives to a pass, if weights are shares of records."""
    shares: Sequence[float]
    """The weights, or the sizes if there are none. An empty part's is 0."""
    by_tokens: bool

    def counts_for(self, lengths: Mapping[str, float]) -> list[int]:
        """The same for shares of tokens, given each part's tokens per record."""
        shares = zip(self.parts, self.shares, strict=True)
        return apportion([share and share / lengths[name] for name, share in shares], sum(self.counts))


class Mix(Source):
    """A record is one of a part's. `split.name` tells the hooks which part's.

    A pass has `length` records, shared out by weight and spread evenly over its steps. Each part goes on
    from where the last pass left it, and starts again, in a new order, only when all of it has been seen.

    Args:
        parts: Paths or sources by name. An empty part's weight goes to the others.
        weights: Each part's share. None means by size: each record once.
        length: Records in a pass. None means as many as the parts with a weight above 0 hold together.
        by: What the weights are shares of. "tokens" is `sample_length`, after the hooks and `too_long`. Each part's
            mean length is estimated from a fixed sample, and kept in the checkpoint.
    """

    _by = "records"  # Private, since users' subclasses may have an attribute `by` of their own.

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
        self._by = by
        self.parts, self.weights, self.length = dict(parts), weights and dict(weights), length

    def index(self, cache_dir: Path) -> Index:
        parts: dict[str, IndexedSource] = {}
        for name, part in self.parts.items():
            parts[name] = index_part(
                as_source(part, cache_dir), cache_dir, "Mix", sum(one.records for one in parts.values())
            )
        return index_of_mix(self, parts, self.weights, self.length)

    def __repr__(self) -> str:
        return f"Mix({', '.join(self.parts)})"


def index_of_mix(
    mix: Mix, parts: dict[str, IndexedSource], weights: Mapping[str, float] | None, length: int | None
) -> Index:
    shares = [(weights[name] if weights else part.records) * (part.records > 0) for name, part in parts.items()]
    if not any(shares):
        raise DataError(f"{mix!r} holds no records: every part with a weight is empty.")
    sizes = [part.records for part, share in zip(parts.values(), shares, strict=True) if share]
    counts = apportion(shares, int(length or sum(sizes)))
    facts = {f"{name} {fact}": value for name, part in parts.items() for fact, value in part.fingerprint().items()}
    if by_tokens := bool(weights) and mix._by == "tokens":  # noqa: SLF001 - this module's own
        facts[WEIGHTS_BY_FACT] = "tokens"
    return Index(
        counts=[sum(counts)],
        fingerprint={COUNTS_FACT: str(dict(zip(parts, counts, strict=True))), **facts},
        details=MixLayout(parts, counts, shares, by_tokens),
    )


def index_part(source: Source, cache_dir: Path, whole: str, first_id: int = 0) -> IndexedSource:
    """Indexes a source that another one, named `whole`, is made of."""
    if isinstance(source, Mix):
        raise OptionError(f"{source!r} cannot be a part of {whole}. Make a single Mix the outermost source.")
    part = IndexedSource(source, cache_dir, first_id=first_id)
    if part.index.open_ended:
        raise OptionError(f"{whole} needs each part's length, and {source!r} has none. Give it length=.")
    return part
