"""A share of the training data that is held out for validation or test."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..base.checks import check_count
from ..base.errors import DataError, OptionError
from ..catalog.detect import as_source
from ..contract import Data, IndexedSource, KeepsArguments, Subset
from ..plan import (
    SMALL_FILE,
    Draw,
    FileShapes,
    IdSet,
    Ints,
    Ranges,
    Spread,
    by_blocks,
    by_row,
    by_value,
    with_neighbours,
)
from .field_hashes import field_hashes
from .mix import Mix, index_of_mix

LATEST_DRAW = 2
# Where records overlap, so many times the reach of one stay together, and few are lost between the sides.
_REACHES_TOGETHER = 4


class AbstractHoldout(KeepsArguments, ABC):
    """For annotations. LightningCLI's parser would take any dict of sets for the arguments of a concrete class."""

    @abstractmethod
    def __init__(self) -> None: ...


class Holdout(AbstractHoldout):
    r"""For `val=` or `test=`: takes a share of the training data for that split, and leaves it out of training.

    `val=0.1` is short for `val=Holdout(0.1)`. The data must have a known length. A record keeps its side when files
    are added, appended to, renamed or compressed. If you may also insert, delete or sort rows, group by an id column.

    Args:
        share: The share of the records to hold out, above 0 and below 1. With `group`, it is a share of the groups.
        group: A field of the records, such as "user". Records with the same value all go to the same split. It is a
            dict key or a position in a tuple, in the record as it is before any hook.
        stratify: A field, such as "label". The share is then taken from the records of each of its values.
        seed: The seed that chooses the records. The DataModule's `seed` has no effect on that choice.

    Example:
        >>> _ = Path("rows.csv").write_text("label\n" + "common\n" * 16 + "rare\n" * 4)
        >>> data = ShardedDataModule("rows.csv", val=Holdout(0.25, stratify="label"))
        >>> data.plan("train").records
        15
        >>> list(data.loader("val"))
        [{'label': ['common', 'common', 'common', 'common', 'rare']}]
    """

    def __init__(
        self, share: float, *, group: str | int | None = None, stratify: str | int | None = None, seed: int = 0
    ) -> None:
        if not isinstance(share, Real) or not 0 < share < 1:
            raise OptionError(f"A holdout is a share of train, above 0 and below 1, such as 0.1. It is not {share!r}.")
        for name, given in ("group", group), ("stratify", stratify):
            if not isinstance(given, str | int | None):
                raise OptionError(f"Holdout's {name} is the name of one field, or a place in a tuple, not {given!r}.")
        if group is not None and group == stratify:
            raise OptionError(
                f"The values of {group!r} cannot both stay on one side and give a share each. Choose one."
            )
        check_count("Holdout's seed", seed, 0)
        self.share: float = float(share)
        self.group: str | int | None = group
        self.stratify: str | int | None = stratify
        self.seed: int = int(seed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Holdout) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.share)

    def __repr__(self) -> str:
        given = {"group": self.group, "stratify": self.stratify, "seed": self.seed or None}
        return (
            f"Holdout({self.share}{''.join(f', {key}={value!r}' for key, value in given.items() if value is not None)})"
        )


def is_holdout(given: object) -> bool:
    """Whether a split was given as a holdout, or as the number that is short for one."""
    return isinstance(given, Holdout | Real) and not isinstance(given, bool)


def check_holdouts(val: Holdout | None, test: Holdout | None) -> None:
    if val and test and (val.group, val.stratify) != (test.group, test.stratify):
        raise OptionError(f"val={val!r} and test={test!r} divide one set, so give both the same group and stratify.")
    if val and test and val.share + test.share >= 1:
        raise OptionError(f"val={val!r} and test={test!r} leave nothing to train on. Lower a share.")


class DrawInUse:
    """A DataModule's sides share one. Loading a state turns it to the draw that the state's model was trained with."""

    number = LATEST_DRAW

    def follow(self, state: Mapping[str, Any]) -> None:
        if any(fact.rpartition(" ")[2] == "holdout" for fact in state.get("data", ())):
            self.number = state["holdouts"]["draw"] if "holdouts" in state else 1


@dataclass(frozen=True)
class Side:
    """One split of data that has holdouts."""

    data: Data | None
    """None until a subclass sets `train`, which it may do as late as in `setup`."""
    name: str
    val: Holdout | None
    test: Holdout | None
    draw: int = LATEST_DRAW
    in_use: DrawInUse = field(default_factory=DrawInUse, compare=False)

    def __post_init__(self) -> None:
        check_holdouts(self.val, self.test)

    def as_in_use(self) -> "Side":
        return replace(self, draw=self.in_use.number)

    def dump(self) -> dict[str, Any]:
        """For a state."""
        sides = {"val": self.val, "test": self.test}
        plain = {name: [one.share, one.group, one.stratify, one.seed] for name, one in sides.items() if one}
        return {"draw": self.draw, **plain}

    def trained_on(self, state: Mapping[str, Any]) -> "Side":
        """What a state's holdouts leave of this data. Before format 3, a state does not name them."""
        if "holdouts" not in state:
            return replace(self, name="train")
        val, test = (
            Holdout(one[0], group=one[1], stratify=one[2], seed=one[3]) if one else None
            for one in map(state["holdouts"].get, ("val", "test"))
        )
        return replace(self, name="train", val=val, test=test)

    def open(self, cache_dir: Path) -> IndexedSource:
        if self.data is None:
            raise OptionError(f"{self.name} is a share of train, and there is no train data. Pass train=...")
        whole = IndexedSource(as_source(self.data, cache_dir), cache_dir)
        if whole.index.open_ended:
            raise OptionError(f"A holdout needs the length of {whole.label}, which has none. Give it length=.")
        if not isinstance(mix := whole.source, Mix):
            side: IndexedSource = self._of(whole)
            self._check_has_records(side.records, whole)
            return side
        parts = {name: self._of(part) for name, part in whole.layout.parts().items()}
        self._check_has_records(sum(part.records for part in parts.values()), whole)
        weights, length = (mix.weights, mix.length) if self.name == "train" else (None, None)
        return IndexedSource(mix, cache_dir, index_of_mix(mix, dict(parts), weights, length))

    def _of(self, whole: IndexedSource) -> Subset:
        if (own := whole.layout.held_out(self.name, self.val, self.test)) is not None:
            return Subset(whole, IdSet([own], whole.records), leaves_out=self.name == "train", alike=self._of)
        held: Sequence[Spread | Ranges | Ints] = (
            self._held(whole) if whole.records else list(np.zeros((2, 0), np.int64))
        )
        sets = held[-1:] if self.name == "test" else held[:1] if self.name == "val" else held
        keyed = whole.layout.leading_part() or whole
        if self.name == "train" and isinstance(held[0], Ranges) and (reach := keyed.layout.overlapping()):
            sets = [with_neighbours(cast(Any, held), keyed.layout.file_bounds(keyed.core), reach)]
        return Subset(whole, IdSet(sets, whole.records), leaves_out=self.name == "train", alike=self._of)

    def _held(self, whole: IndexedSource) -> Sequence[Spread | Ranges | Ints]:
        any_one: Any = self.val or self.test
        val, test = (Draw(side.share, side.seed) if side else Draw(0.0, 0) for side in (self.val, self.test))
        fields = [any_one.group, any_one.stratify]
        if fields == [None, None] and self.draw > 1:
            whole = whole.layout.leading_part() or whole
        if fields != [None, None]:
            groups, strata = field_hashes(whole, fields)
        elif whole.layout.file_is_record:
            # By name, so that a new file moves no other.
            groups, strata = whole.layout.name_hashes(), None
        elif self.draw == 1:
            return by_blocks(whole.units() or _as_one_file(whole), val, test)
        else:
            return _by_row(whole, val, test)
        return by_value(groups, strata, val, test)

    def _check_has_records(self, records: int, whole: IndexedSource) -> None:
        if whole.records and not records:
            holdouts = " and ".join(
                f"{name}={side!r}" for name, side in [("val", self.val), ("test", self.test)] if side
            )
            raise DataError(
                f"With {holdouts}, none of the {whole.records:,} records of {whole.label} is in {self.name}. "
                "There are too few records or groups for that share. Change it, or try another seed."
            )


def _by_row(whole: IndexedSource, val: Draw, test: Draw) -> tuple[Ranges, Ranges]:
    keys, together = whole.layout.first_records(whole.core), max(_REACHES_TOGETHER * whole.layout.overlapping(), 1)
    if keys is None:
        return by_row(np.array([0, whole.records]), np.zeros(1, np.uint64), val, test)
    sides = by_row(whole.layout.file_bounds(whole.core), keys, val, test, together)
    for side, draw in zip(sides, (val, test), strict=True):
        wanted = draw.share * whole.records
        if abs(side.total - wanted) > wanted / 2 + 6 * (wanted * together) ** 0.5 + together:
            raise DataError(
                f"A holdout of {draw.share} would take {side.total:,} of the {whole.records:,} records of "
                f"{whole.label}, since many short files start with the same record, and so give the same rows. Choose "
                f'by a field that tells records apart, as in Holdout({draw.share}, group="id").'
            )
    return sides


def _as_one_file(data: IndexedSource) -> FileShapes:
    size, units = SMALL_FILE if data.sizes is None else data.sizes.sum(), data.unit_counts()
    return FileShapes(units, np.array([len(units)]), np.array([size]), np.zeros(1, np.uint64))
