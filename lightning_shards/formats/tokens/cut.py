"""Token files as they are cut into records. Tokens need no decoding, so the cost is in copies and in opening files.

A local file is opened once for each window. It is not memory-mapped: a file that shrinks would then crash the process,
and mapped pages would count in each reader's memory.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from ...contract import HEADER_FACT, Block, FileLayout, IndexedSource, NarrowRows, Rows, is_built_in
from ...plan import Ints, find
from ...storage.stored import StoredFile

# The share of more records that joining the files may give.
_MOST_WASTE = 0.05


@dataclass(frozen=True, kw_only=True)
class CutFiles(FileLayout):
    """The `table` has the blocks as they were scanned. Those that are cut from them are too many to keep."""

    length: int
    overlap: int
    steps: Ints
    """For each row of the table: the records in a block that is cut from it."""
    widths: Ints
    """And the bytes of a token."""
    first_cuts: Ints

    def rows_at(self, blocks: Ints) -> Ints:
        """The fields of `Block`, for each of these."""
        scanned = find(self.first_cuts, blocks)
        rows, steps = self.table[scanned], self.steps[scanned]
        before, width = (blocks - self.first_cuts[scanned]) * steps, self.widths[scanned]
        rows[:, 0] = np.minimum(rows[:, 0] - before, steps)
        rows[:, 1] += before * width * (self.length - self.overlap)
        rows[:, 2] = rows[:, 0] * width * self.length
        rows[:, 3] += before
        return rows

    def blocks(self, start: int, stop: int) -> list[Block]:
        rows = self.rows_at(np.arange(start, min(stop, self.first_cuts[-1])))
        return [Block(a, b, c, d, bool(e)) for a, b, c, d, e in rows.tolist()]

    def left_over(self) -> tuple[int, int]:
        tokens = np.array([file.notes["tokens"] for file in self.files], np.int64)
        rest = np.where(tokens < self.length, tokens, (tokens - self.length) % (self.length - self.overlap))
        return int(rest.sum()), int(tokens.sum())

    def waste(self) -> str | None:
        """Says so, with the cure, if the ends of the files cost many records."""
        (left, tokens), records = self.left_over(), int(self.table[:, 0].sum())
        joined = (tokens - self.overlap) // (self.length - self.overlap)
        if joined <= records * (1 + _MOST_WASTE):
            return None
        shortest = min(self.files, key=lambda file: file.notes["tokens"])
        return (
            f"{left / tokens:.0%} of the tokens of {self.source!r} would never be used, since a record does not cross "
            f"files. {shortest.name} has {shortest.notes['tokens']:,} tokens, for length={self.length}. Join the "
            f"files, which gives {joined:,} records in place of {records:,}, or choose a length that divides them."
        )

    def doubts(self, data: IndexedSource) -> list[str]:
        waste = self.waste()
        return super().doubts(data) + ([waste] if waste else [])

    def as_saved(self, data: IndexedSource, facts: Mapping[str, Any]) -> IndexedSource:
        if HEADER_FACT not in facts and (earlier := self.as_released(data)) is not data:
            return earlier.layout.as_saved(earlier, facts)
        return super().as_saved(data, facts)

    def as_released(self, data: IndexedSource) -> IndexedSource:
        had_header = HEADER_FACT in data.index.fingerprint and getattr(self.format_of(data), "dtype", None)
        return self._again(data, _takes_header_for_tokens=True) if had_header else data

    def picked(self, data: IndexedSource, ids: Ints, on_open: Callable[[str], None]) -> Iterator[Rows] | None:
        """A subclass may read in another way."""
        is_ours = is_built_in(type(self.format_of(data)))
        return self._rows(data.offsets, ids, on_open) if is_ours and self._are_local else None

    @cached_property
    def _are_local(self) -> bool:
        return all(type(file.stored) is StoredFile and not file.codec for file in self.files)

    def _rows(self, offsets: Ints, ids: Ints, on_open: Callable[[str], None]) -> Iterator[NarrowRows]:
        """Each file is opened once, and checked for a change after its last row. So use no row before the end."""
        owners = find(offsets, ids)
        begins = np.flatnonzero(np.diff(owners, prepend=-1))
        blocks, ends = owners[begins], np.append(begins[1:], len(ids))
        skipped, counts = ids[begins] - offsets[blocks], ids[ends - 1] - ids[begins] + 1
        spans = np.stack([blocks, self.rows_at(blocks)[:, 1], skipped, counts, begins, ends], 1).tolist()
        for number, its_spans in groupby(spans, lambda span: self.number_of(span[0])):
            file = self.files[number]
            on_open(file.name)
            dtype = np.dtype(file.notes["dtype"])
            stride, shared = (self.length - self.overlap) * dtype.itemsize, self.overlap * dtype.itemsize
            with file.open() as stream:
                for _, offset, skip, count, begin, end in its_spans:
                    data = np.empty(count * stride + shared, np.uint8)
                    stream.seek(offset + skip * stride)
                    if stream.readinto(data.data) < len(data):  # type: ignore[attr-defined]
                        raise file.stored.changed()
                    rows = np.ndarray((count, self.length), dtype, data, 0, (stride, dtype.itemsize))
                    yield NarrowRows(rows if end - begin == count else rows[ids[begin:end] - ids[begin]])
            file.stored.check()
