"""The source whose records are sliding windows."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...base.checks import check_count
from ...base.errors import DataError, OptionError
from ...catalog.detect import as_source
from ...contract import Data, Index, Records, Rows, Source, as_rows, concat, decoder
from ...plan import find
from ...storage import redact
from ..holdout import TO_JOIN_FIELDS
from ..mix import index_part
from ..wrapper import Wrapper
from .layout import WindowsLayout
from .rows import WindowRows, in_arrays, view_of
from .series import Stretches, decoded, stretches_of


class Windows(Wrapper):
    """Sliding windows over the rows of a table or of arrays. A record is `length` consecutive rows.

    It is a dict of arrays whose first axis is `length`, or one such array if the rows have no fields. So
    `transform_batch` gets arrays of the shape `[N, length, ...]`. Windows run across files, and are shuffled over all
    series. `val=0.1` holds out the end of each series, and no row is in windows of two splits.

    Args:
        source: The rows, in the order of time: paths, or any source with a length but a `Mix`.
        length: The rows in a window: those that the model sees, and those that it is to predict.
        stride: The rows from the start of one window to the start of the next.
        by: The field that names each row's series. The rows of a series must lie together, and no window has rows of
            two. None means that all rows are one series.

    Example:
        >>> np.savez("sales.npz", shop=[1, 1, 1, 2, 2], sold=[10, 11, 12, 20, 21])
        >>> windows = Windows(Arrays("sales.npz"), 2, by="shop")
        >>> (batch,) = ShardedDataModule(windows, shuffle=False).loader("train")
        >>> batch["sold"].tolist()
        [[10, 11], [11, 12], [20, 21]]
    """

    def __init__(self, source: Data, length: int, *, stride: int = 1, by: str | None = None) -> None:
        super().__init__(source)
        check_count("The length of Windows", length, 1)
        check_count("The stride of Windows", stride, 1)
        if not isinstance(by, str | None):
            raise OptionError(f"Windows takes the name of one field as by, not {by!r:.100}. {TO_JOIN_FIELDS}")
        self.length, self.stride, self.by = int(length), int(stride), by

    def index(self, cache_dir: Path) -> Index:
        rows = index_part(as_source(self.source, cache_dir), cache_dir, "Windows")
        if rows.weights or rows.layout.file_is_record:
            raise OptionError(f"Windows takes the rows of a table or of arrays, in their order, and not {rows.label}.")
        series = Stretches(np.zeros(1, np.int64), np.zeros(1, np.uint64))
        if self.by is not None and rows.records:
            series = stretches_of(rows, self.by)
        layout = WindowsLayout(rows, series, self.length, self.stride, self.by)
        if not layout.offsets[-1]:
            longest = "it" if self.by is None else f"the longest of its {len(series.starts):,} series"
            raise DataError(
                f"{rows.label} gives no window of {self.length:,} rows, since {longest} has {layout.lengths.max():,}. "
                f"Lower the length{'' if self.by is None else f', or see that {self.by!r} names the series'}."
            )
        files = rows.layout.leading_part() or rows
        for block, clause in files.layout.steps_back():
            if layout.runs_into(int(files.offsets[block])):
                raise DataError(
                    f"{clause}, so windows would run back in time. Files go by name: give a list of them in the order "
                    "of time. If each is a series of its own, give a Mix of one Windows for each."
                )
        return layout.index()

    def read(self, index: Index, start: int, stop: int) -> Iterator[Rows]:
        layout: WindowsLayout = index.details
        bounds, held, reached = layout.bounds[start : stop + 1], list[tuple[int, Rows]](), 0
        first, last = layout.first_rows(np.array([bounds[0], bounds[-1] - 1])).tolist()
        with closing(_raw_rows(layout, first, last + layout.length)) as coming:
            for ids in pairwise(bounds):
                starts = layout.first_rows(np.arange(*ids))
                first, end = int(starts[0]), int(starts[-1]) + layout.length
                held = [(at, rows) for at, rows in held if at + len(rows) > first]
                fresh = []
                while reached < end:
                    at, raws = next(coming)
                    if (reached := at + len(raws)) > first:
                        fresh.append(raws)
                if fresh:
                    at = reached - sum(map(len, fresh))
                    held.append((at, in_arrays(decoded(layout.rows, at, concat(fresh)))))
                pieces = [view_of(rows, max(first - at, 0), min(end - at, len(rows))) for at, rows in held]
                yield WindowRows(in_arrays(concat(pieces)), starts - first, layout.length).trimmed()

    def _decode_all(self, raws: Sequence[Any]) -> Any:
        """The rows were decoded as they were read, since each is in many windows."""
        return raws if type(self).convert is Wrapper.convert else self.convert(as_rows(raws).columns())

    @decoder(bulk=_decode_all, random=False)
    def decode(self, raw: Any) -> Any:
        return as_rows(self._decode_all(Records([raw])))[0]

    def locate(self, index: Index, block: int, row: int) -> str:
        layout: WindowsLayout = index.details
        first = int(layout.first_rows(layout.bounds[block : block + 1] + row)[0])
        return f"{layout.rows.locate(first)} (the first of {layout.length:,} rows)"

    def __repr__(self) -> str:
        rows = repr(self.source) if isinstance(self.source, Source) else f"{redact(repr(self.source)):.200}"
        options = f", stride={self.stride}" * (self.stride > 1) + f", by={self.by!r}" * (self.by is not None)
        return f"{type(self).__name__}({rows}, {self.length}{options})"


def _raw_rows(layout: WindowsLayout, first: int, end: int) -> Generator[tuple[int, Rows], None, None]:
    """The pieces that have these rows, each after the number of its first."""
    start, last = find(layout.edges, np.array([first, end - 1])).tolist()
    if layout.rows.index.random_access:
        for begin, stop in pairwise(layout.edges[start : last + 2].tolist()):
            yield begin, Records(layout.rows.layout.raw_records(range(begin, stop)))
    else:
        yield from layout.rows.raw_rows(start, last + 1)
