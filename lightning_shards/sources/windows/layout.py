"""Which rows each window has, how windows are grouped into blocks, and which of them a holdout takes.

Windows are numbered without regard to blocks, so an unpacked copy moves no holdout. Neighbours share rows, so the
layout chooses the sides itself, in `held_out`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...base.errors import DataError, OptionError
from ...contract import ChangeOfPart, Index, IndexedSource, Layout
from ...plan import Draw, Ints, Keys, Ranges, by_value, find, offsets_of
from ..mix import facts_of_parts
from .series import Stretches, stretches_of

# The last windows of a block reach into the next one's rows, which are then read twice. They may add this share.
_MOST_READ_TWICE = 0.4
# For a source that has random access, or gives no sizes.
_ROWS_AT_ONCE, _ROW_BYTES = 256, 256
_PART = "rows"


@dataclass(frozen=True, eq=False)
class WindowsLayout(Layout):
    rows: IndexedSource
    series: Stretches
    length: int
    stride: int
    by: str | None

    @cached_property
    def lengths(self) -> Ints:
        """The rows of each series."""
        return np.diff(self.series.starts, append=self.rows.records)

    @cached_property
    def offsets(self) -> Ints:
        """The id of each series' first window, followed by the number of windows."""
        return offsets_of(np.maximum((self.lengths - self.length) // self.stride + 1, 0))

    def first_rows(self, ids: Ints) -> Ints:
        series = find(self.offsets, ids)
        return self.series.starts[series] + (ids - self.offsets[series]) * self.stride

    def runs_into(self, row: int) -> bool:
        """Whether a window has both this row and the one before."""
        series = int(find(self.series.starts, np.array([row]))[0])
        place, windows = row - self.series.starts[series], self.offsets[series + 1] - self.offsets[series]
        last = min((place - 1) // self.stride, windows - 1)
        return bool(last >= 0 and last * self.stride + self.length > place)

    # Blocks.

    @cached_property
    def edges(self) -> Ints:
        """The rows at which reading can start, followed by their number."""
        rows = self.rows
        if rows.index.random_access:
            return np.append(np.arange(0, rows.records, _ROWS_AT_ONCE), rows.records)
        return rows.offsets

    @cached_property
    def bounds(self) -> Ints:
        """The id of each block's first window, followed by the number of windows.

        A block has the windows that start in some neighbouring blocks of rows: as few as keep the cost of its end low.
        """
        edges = self.edges[1:-1]
        series = find(self.series.starts, edges)
        started = -((self.series.starts[series] - edges) // self.stride)
        ids = np.minimum(self.offsets[series] + started, self.offsets[series + 1])
        ends = np.where(ids > 0, self.first_rows(np.maximum(ids - 1, 0)) + self.length, 0)
        twice = self.edges[self.edges.searchsorted(ends)] - edges
        if (joined := self.rows.joined).any():
            # A stream is read on, and not again. Where one starts, a block must too, or it could not be entered.
            twice = np.where(joined[1:], ends - edges, np.where(np.append(joined[2:], False), 0, twice))
        cuts, last = [0], 0
        for edge, cost, number in zip(edges.tolist(), twice.tolist(), ids.tolist(), strict=True):
            if cost <= _MOST_READ_TWICE * (edge - last):
                cuts.append(number)
                last = edge
        return np.unique([*cuts, self.offsets[-1]])

    def index(self) -> Index:
        rows, counts = self.rows, np.diff(self.bounds)
        firsts, ends = self.first_rows(self.bounds[:-1]), self.first_rows(self.bounds[1:] - 1) + self.length
        sizes = rows.counts * np.int64(_ROW_BYTES) if rows.sizes is None else rows.sizes
        begin, end = (np.interp(at, rows.offsets, offsets_of(sizes)) for at in (firsts, ends))
        held = np.minimum(counts * self.length / (ends - firsts), 1)
        digest = hashlib.blake2b(self.series.starts.astype("<i8").data, digest_size=8).hexdigest()
        facts: dict[str, int | str] = {"length": self.length, "stride": self.stride, "series": digest}
        return Index(
            counts=counts,
            sizes=np.maximum((end - begin) * held, 1).astype(np.int64),
            joined=np.diff(np.cumsum(~rows.joined)[rows.blocks_of(firsts)], prepend=0) == 0
            if rows.joined.any()
            else None,
            fingerprint=facts | facts_of_parts(self.parts()),
            concurrency=rows.index.concurrency,
            details=self,
            advice=rows.index.advice,
            releases_gil=rows.index.releases_gil and rows.is_built_in(),
        )

    # `Layout` says what these mean.

    def parts(self) -> Mapping[str, IndexedSource]:
        return {_PART: self.rows}

    def place(self, data: IndexedSource, number: int) -> tuple[str | None, str]:
        return self.rows.place(int(self.first_rows(np.array([number]))[0]))

    def with_parts(self, data: IndexedSource, change: ChangeOfPart) -> IndexedSource:
        rows = change(_PART, self.rows)
        if rows is self.rows:
            return data
        return IndexedSource(data.source, data.cache_dir, replace(self, rows=rows).index())

    def overlapping(self) -> int:
        return (self.length - 1 + self.rows.layout.overlapping()) // self.stride

    def short_series(self) -> list[tuple[int, int]]:
        return [(int((self.lengths < self.length).sum()), len(self.lengths))]

    def held_out(self, side: str, val: Any, test: Any) -> Ranges:
        for holdout in filter(None, (val, test)):
            for option in "stratify", "fold", "latest":
                if getattr(holdout, option) is not None:
                    raise OptionError(
                        f"{holdout!r} cannot divide Windows, which takes no {option}. Give a share, such as val=0.1, "
                        "for the end of each series, or Holdout(0.1, group=...) for whole series."
                    )
        begins, ends, group = self.offsets[:-1], self.offsets[1:], (val or test).group
        if group is not None:
            draws = [Draw(one.share, one.seed) if one else Draw(0.0, 0) for one in (val, test)]
            in_val, in_test = by_value(self._groups(group), None, *draws)
            chosen = np.union1d(in_val, in_test) if side == "train" else in_test if side == "test" else in_val
            return Ranges.of(begins[chosen], (ends - begins)[chosen])
        of_test, of_val, (_, trained) = self._sides(val, test)
        if side == "train":
            return Ranges.of(begins + trained, ends - begins - trained)
        return Ranges.of(*(of_test if side == "test" else of_val))

    def lost_to_boundaries(self, val: Any, test: Any) -> list[tuple[int, int]]:
        if (val or test).group is not None:
            return []
        windows, counts = np.diff(self.offsets), [count for _, count in self._sides(val, test)]
        return [(int(((windows > 0) & (counts[-1] == 0)).sum()), int(windows.sum() - np.sum(counts)))]

    def _sides(self, val: Any, test: Any) -> list[tuple[Ints, Ints]]:
        """For test, val and train: the first id and the number of windows in each series.

        From the end backwards, with a gap after each side. A gap's windows have rows of both its neighbours.
        """
        begins, stop, sides = self.offsets[:-1], self.offsets[1:], []
        for share in (one.share if one else 0.0 for one in (test, val)):
            first = np.maximum(stop - np.ceil(np.diff(self.offsets) * share * (1 - 1e-12)).astype(np.int64), begins)
            sides.append((first, stop - first))
            stop = np.maximum(first - self.overlapping() * (first < stop), begins)
        return [*sides, (begins, stop - begins)]

    def _groups(self, field: str | int) -> Keys:
        """A hash of the value that the field has in each series."""
        if field == self.by:
            return self.series.keys
        groups = stretches_of(self.rows, field, may_come_back=True)
        for row in np.setdiff1d(groups.starts, self.series.starts)[:1].tolist():
            raise DataError(
                f"{self.rows.locate(row)}: {field!r} changes within a series, and Holdout(group={field!r}) holds out "
                f"whole series. Pass by={field!r} to Windows, or group by a field that stays the same in each series."
            )
        return groups.keys[find(groups.starts, self.series.starts)]
