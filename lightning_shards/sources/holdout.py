"""A share of the training data that is held out for validation or test."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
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
from .dividing.choice import REACHES_TOGETHER, choose
from .field_hashes import field_hashes
from .forms import as_released
from .mix import Mix, index_of_mix, shares_of

LATEST_DRAW = 2
TO_JOIN_FIELDS = "To go by several, subclass Wrapper, and have its `convert` add a field that joins their values."
_IN_A_STATE = "share", "group", "stratify", "seed", "fold", "latest"
# YAML has no 1/3, so three decimals will do for the share of a fold.
_FOLD_TOLERANCE = 0.0025


class AbstractHoldout(KeepsArguments, ABC):
    """For annotations. LightningCLI's parser would take any dict of sets for the arguments of a concrete class."""

    @abstractmethod
    def __init__(self) -> None: ...


class Holdout(AbstractHoldout):
    r"""For `val=` or `test=`: takes a share of the training data for that split, and leaves it out of training.

    `val=0.1` is short for `val=Holdout(0.1)`. The data must have a known length. A record keeps its side when files
    are added, appended to, renamed or compressed. If you may also insert, delete or sort rows, group by an id column.
    As `predict=`, it gives the records that it would give as `val`, and takes nothing from training. If `val` is
    a holdout too, the two must be equal.

    Args:
        share: The share of the records to hold out, above 0 and below 1. With `group`, it is a share of the groups.
        group: A field of the records, such as "user". Records with the same value all go to the same split. It is a
            dict key or a position in a tuple, in the record as it is before any hook. 7, 7.0 and "7" are one value, and
            so are a date, its ISO text, and its midnight in UTC or no zone. Other times need one type in all files.
        stratify: A field, such as "label". The share is then taken from the records of each of its values. With
            `group`, a group goes by the value of its first record.
        fold: For cross-validation: which of the 1 / `share` folds to hold out, from 0. The folds are disjoint and
            even, and together they are all that `test` leaves.
        latest: A field of numbers or times, such as "date". The records with its highest values are held out, and
            equal values stay on one side. With `group`, those are the latest records of each group.
        seed: The seed that chooses the records. The DataModule's `seed` has no effect on that choice.

    Example:
        >>> _ = Path("rows.csv").write_text("label\n" + "common\n" * 16 + "rare\n" * 4)
        >>> data = ShardedDataModule("rows.csv", val=Holdout(0.25, stratify="label"))
        >>> data.plan("train").records
        15
        >>> list(data.loader("val"))
        [{'label': ['common', 'common', 'common', 'common', 'rare']}]
        >>> _ = Path("days.csv").write_text("day\n9\n10\n7\n8\n")
        >>> list(ShardedDataModule("days.csv", val=Holdout(0.25, latest="day")).loader("val"))
        [{'day': ['10']}]
    """

    def __init__(
        self,
        share: float,
        *,
        group: str | int | None = None,
        stratify: str | int | None = None,
        fold: int | None = None,
        latest: str | int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(share, Real) or not 0 < share < 1:
            raise OptionError(f"A holdout is a share of train, above 0 and below 1, such as 0.1. It is not {share!r}.")
        for name, given in ("group", group), ("stratify", stratify), ("latest", latest):
            if not isinstance(given, str | int | None) or (name == "latest" and isinstance(given, bool)):
                raise OptionError(
                    f"Holdout's {name} is the name of one field, or a place in a tuple, not {given!r}. {TO_JOIN_FIELDS}"
                )
        if group is not None and group == stratify:
            raise OptionError(
                f"The values of {group!r} cannot both stay on one side and give a share each. Choose one."
            )
        if latest is not None and (fold is not None or stratify is not None or group == latest):
            raise OptionError(
                f"latest={latest!r} alone says which records are held out, so it takes no fold or stratify. For the "
                "latest of each value of another field, give that field as group."
            )
        check_count("Holdout's seed", seed, 0)
        self.share: float = float(share) if fold is None else 1 / _count_of_folds(float(share), fold)
        self.group: str | int | None = group
        self.stratify: str | int | None = stratify
        self.fold: int | None = None if fold is None else int(fold)
        self.latest: str | int | None = latest
        self.seed: int = int(seed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Holdout) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.share)

    def __repr__(self) -> str:
        given = {name: getattr(self, name) for name in ("group", "stratify", "fold", "latest")}
        given["seed"] = self.seed or None
        return (
            f"Holdout({self.share}{''.join(f', {key}={value!r}' for key, value in given.items() if value is not None)})"
        )


def _count_of_folds(share: float, fold: int) -> int:
    check_count("Holdout's fold", fold, 0)
    count = max(round(1 / share), 2)
    if abs(share * count - 1) > _FOLD_TOLERANCE:
        raise OptionError(
            f"With a fold, the share is 1 divided by the number of folds, and {share} is not. For {count} folds, give "
            f"{1 / count:.4g}."
        )
    if fold >= count:
        raise OptionError(
            f"A share of {share} makes {count} folds, so fold is from 0 to {count - 1}. It is not {fold}."
        )
    return count


def _is_drawn(one: Holdout | None) -> bool:
    return one is None or (one.fold is None and one.latest is None)


def is_holdout(given: object) -> bool:
    """Whether a split was given as a holdout, or as the number that is short for one."""
    return isinstance(given, Holdout | Real) and not isinstance(given, bool)


def check_holdouts(val: Holdout | None, test: Holdout | None, name: str = "val") -> None:
    if not (val and test):
        return
    both = f"{name}={val!r} and test={test!r}"
    if val.latest is not None and (val.latest, val.group) != (test.latest, test.group):
        raise OptionError(f"With {both}, test would not be the later one. Give both the same latest and group.")
    if test.latest is None and (val.group, val.stratify) != (test.group, test.stratify):
        raise OptionError(f"{both} divide one set, so give both the same group and stratify.")
    if val.fold is None and val.share + test.share >= 1:
        raise OptionError(f"{both} leave nothing to train on. Lower a share.")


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
    """For predict, its own holdout."""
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
        plain = {
            name: [one.share, one.group, one.stratify, one.seed, *([] if _is_drawn(one) else [one.fold, one.latest])]
            for name, one in sides.items()
            if one
        }
        return {"draw": self.draw, **plain}

    def trained_on(self, state: Mapping[str, Any]) -> "Side":
        """What a state's holdouts leave of this data. Before format 3, a state does not name them."""
        if "holdouts" not in state:
            return replace(self, name="train")
        val, test = (
            Holdout(**dict(zip(_IN_A_STATE, one, strict=False))) if one else None
            for one in map(state["holdouts"].get, ("val", "test"))
        )
        return replace(self, name="train", val=val, test=test)

    def open(self, cache_dir: Path) -> IndexedSource:
        if self.data is None:
            raise OptionError(f"{self.name} is a share of train, and there is no train data. Pass train=...")
        whole = IndexedSource(as_source(self.data, cache_dir), cache_dir)
        if self.draw < LATEST_DRAW:
            whole = as_released(whole)  # That draw goes by the records' numbers, on every side.
        if whole.index.open_ended:
            raise OptionError(f"A holdout needs the length of {whole.label}, which has none. Give it length=.")
        if not isinstance(mix := whole.source, Mix):
            side: IndexedSource = self._of(whole)
            self._check_has_records(side.records, whole)
            return side
        parts = self._of_parts(whole.layout.parts())
        self._check_has_records(sum(part.records for part in parts.values()), whole)
        weights, length = (mix.weights, mix.length) if self.name == "train" else (None, None)
        for name, part in parts.items():
            if weights and shares_of(weights)[name] and self._spans_parts(len(parts)):
                self._check_has_records(part.records, part.whole)
        return IndexedSource(mix, cache_dir, index_of_mix(mix, dict(parts), weights, length))

    def _spans_parts(self, count: int) -> bool:
        """If each part of a `Mix` chose for itself, a group or a time could be on two sides."""
        return any(
            one.latest is not None
            or (
                one.group is not None
                and (one.fold is not None or (one.stratify is not None and self.draw > 1 and count > 1))
            )
            for one in filter(None, (self.val, self.test))
        )

    def _of_parts(self, parts: Mapping[str, IndexedSource]) -> dict[str, Subset]:
        if not self._spans_parts(len(parts)):
            return {name: self._of(part) for name, part in parts.items()}
        for part in parts.values():
            part.layout.held_out(self.name, self.val, self.test)  # A part that divides itself refuses all of these.

        def alike(name: str, other: IndexedSource) -> Subset:
            return self._of_parts({**parts, name: other})[name]

        held = self._in_turn(parts)
        return {name: self._subset(part, held[name], partial(alike, name)) for name, part in parts.items()}

    def _of(self, whole: IndexedSource) -> Subset:
        if (own := whole.layout.held_out(self.name, self.val, self.test)) is not None:
            return Subset(whole, IdSet([own], whole.records), leaves_out=self.name == "train", alike=self._of)
        held: Sequence[Spread | Ranges | Ints] = (
            self._held(whole) if whole.records else list(np.zeros((2, 0), np.int64))
        )
        return self._subset(whole, held, self._of)

    def _subset(
        self, whole: IndexedSource, held: Sequence[Spread | Ranges | Ints], alike: Callable[[IndexedSource], Subset]
    ) -> Subset:
        sets = held[-1:] if self.name == "test" else held if self.name == "train" else held[:1]
        keyed = whole.layout.leading_part() or whole
        if self.name == "train" and isinstance(held[0], Ranges) and (reach := keyed.layout.overlapping()):
            sets = [with_neighbours(cast(Any, held), keyed.layout.file_bounds(keyed.core), reach)]
        return Subset(whole, IdSet(sets, whole.records), leaves_out=self.name == "train", alike=alike)

    def _in_turn(self, parts: Mapping[str, IndexedSource]) -> Mapping[str, Sequence[Ranges | Ints]]:
        """Test chooses as if it were alone, and val among the rest. So all folds have one test."""
        if self.val is None:
            return {name: held[::-1] for name, held in choose(cast(Holdout, self.test), parts, {}).items()}
        tests = Side._of_parts(replace(self, name="test", val=None), parts) if self.test else {}
        return choose(self.val, parts, {name: test.listed for name, test in tests.items()})

    def _fold_or_latest(self, whole: IndexedSource) -> Sequence[Ranges | Ints]:
        one, keyed = cast(Holdout, self.val or self.test), whole.layout.leading_part() or whole
        has_field = (one.group, one.stratify) != (None, None)
        if (self.val and self.test) or one.fold is None or has_field or keyed.layout.file_is_record:
            return self._in_turn({"": whole})[""]
        # As a plain share is, so that it takes little memory and reading, and new records move no others.
        held = _by_row(keyed, Draw(one.share, one.seed), Draw(0.0, 0), one.fold * one.share)
        return held if self.val else held[::-1]

    def _held(self, whole: IndexedSource) -> Sequence[Spread | Ranges | Ints]:
        if not (_is_drawn(self.val) and _is_drawn(self.test)):
            return self._fold_or_latest(whole)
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
            sides = {"predict" if self.name == "predict" else "val": self.val, "test": self.test}
            holdouts = " and ".join(f"{name}={side!r}" for name, side in sides.items() if side)
            cause = "There are too few records, groups or distinct values for that share"
            cure = "Change it, the field or the seed"
            if any(map(any, whole.layout.lost_to_boundaries(self.val, self.test))):
                cause = "The series are too short to divide, since the windows across a boundary are in no split"
                cure = "Shorten the windows, or hold out whole series with Holdout(share, group=...)"
            raise DataError(
                f"With {holdouts}, none of the {whole.records:,} records of {whole.label} is in {self.name}. "
                f"{cause}. {cure}."
            )


def _by_row(whole: IndexedSource, val: Draw, test: Draw, before: float = 0.0) -> tuple[Ranges, Ranges]:
    keys, together = whole.layout.first_records(whole.core), max(REACHES_TOGETHER * whole.layout.overlapping(), 1)
    if keys is None:
        return by_row(np.array([0, whole.records]), np.zeros(1, np.uint64), val, test, before=before)
    sides = by_row(whole.layout.file_bounds(whole.core), keys, val, test, together, before)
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
